"""Every kernel that claims a GPU compiles for it, fits its shared memory, and uses its matrix instruction."""

import re
import shutil
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton

from eightfold.checkpoint.formats.scheme import MXFP4, NVFP4, int4
from eightfold.dispatch import Kernel
from eightfold.dispatch.hardware.cards import SHARED_MEMORY, absent_device
from eightfold.dispatch.op import no_objections
from eightfold.dispatch.trial.ahead_of_time import compiled
from eightfold.dispatch.trial.compare import map_tensors
from eightfold.dispatch.trial.judge import Trials
from eightfold.dispatch.trial.run import Job
from eightfold.kernels.attention.fused import ROPE_ATTENTION, RopeAttentionProblem
from eightfold.kernels.attention.op import ATTENTION, ATTENTION_QUANTIZE, AttentionProblem
from eightfold.kernels.attention.qk_norm.op import QK_MEAN_SQUARES, QK_NORM, QKNormProblem
from eightfold.kernels.attention.rope.op import ROPE_CACHE, RopeProblem
from eightfold.kernels.branches.op import (
    COMBINE_JOIN_NORM,
    COMBINE_JOIN_NORM_QUANTIZE,
    JOIN,
    NORM_TWICE,
    NORM_TWICE_QUANTIZE,
    BranchProblem,
    CombineJoinProblem,
)
from eightfold.kernels.catalog import OPS
from eightfold.kernels.delta_net.fused import DELTA_STEP, DELTA_STEP_QUANTIZE
from eightfold.kernels.delta_net.op import CAUSAL_CONV, DELTA_RULE, DeltaProblem
from eightfold.kernels.gates.op import (
    GATED_NORM,
    GATED_NORM_QUANTIZE,
    SIGMOID_MUL,
    SIGMOID_MUL_QUANTIZE,
    GatedNormProblem,
    GateProblem,
)
from eightfold.kernels.gemm.four_bit.codes import BITSANDBYTES_TABLES
from eightfold.kernels.gemm.four_bit.gather import GATHER_COLUMNS, GatherProblem
from eightfold.kernels.gemm.fused import (
    GATED_LINEAR,
    GATED_LINEAR_QUANTIZE,
    GROUPED_GATED_LINEAR,
    GROUPED_GATED_LINEAR_QUANTIZE,
    NORM_GATED_LINEAR,
    NORM_LINEAR,
)
from eightfold.kernels.gemm.op import BUCKETS, LINEAR, LinearProblem
from eightfold.kernels.indexer.op import INDEX_CACHE, INDEX_TOP_K, IndexProblem
from eightfold.kernels.lora.op import (
    FEW,
    LORA_EXPAND,
    LORA_EXPAND_GATED,
    LORA_SHRINK,
    MANY,
    NORM_LORA_SHRINK,
    LoraProblem,
)
from eightfold.kernels.mla.op import (
    MLA_ATTENTION,
    MLA_CACHE,
    MLA_OUTPUT,
    MLA_QUERY,
    SPARSE_MLA_ATTENTION,
    MLAProblem,
    SparseProblem,
)
from eightfold.kernels.moe.combine.op import COMBINE, COMBINE_NORM, COMBINE_NORM_QUANTIZE, CombineProblem
from eightfold.kernels.moe.op import GROUPED_LINEAR, GroupedProblem
from eightfold.kernels.moe.router.fused import NORM_ROUTE, NormRouteProblem
from eightfold.kernels.moe.router.op import ROUTE, RouteProblem, Routing
from eightfold.kernels.ngram.op import FIND_NGRAM, NgramProblem
from eightfold.kernels.rowwise.op import (
    ADD_NORM,
    ADD_NORM_QUANTIZE,
    EMBED,
    NORM,
    QUANTIZE,
    SILU_MUL,
    SILU_MUL_QUANTIZE,
    SOFT_CAP,
    EmbedProblem,
    NormProblem,
    PlainNormProblem,
    QuantizeProblem,
    SiluProblem,
    SoftCapProblem,
)
from eightfold.kernels.sampling.logprobs.op import LOGPROBS
from eightfold.kernels.sampling.op import ARGMAX, LogitsProblem
from eightfold.kernels.sampling.sample.op import SAMPLE
from eightfold.kernels.step.op import PREPARE_STEP, StepProblem
from tests.support.kernels import ANY_GPU, WRITTEN_FOR

pytestmark = pytest.mark.slow

# Only --whole-matrix compiles everything for every GPU, which takes a quarter of an hour of one core.
# These always get it all: Hopper, and the NVIDIA and AMD GPUs with the least shared memory.
ALWAYS_WHOLE = ("sm_86", "sm_90", "gfx942")

MMA_16, MMA_8 = r"mma\.sync.*m16n8k16.*bf16", r"mma\.sync.*e4m3"
# What a large 16-bit dot and an FP8 dot must compile to.
INSTRUCTIONS = {
    "sm_75": (None, None),
    "sm_80": (MMA_16, None),
    "sm_86": (MMA_16, None),
    "sm_89": (MMA_16, MMA_8),
    "sm_90": (r"wgmma\S*bf16", r"wgmma\S*e4m3"),
    "sm_100": (r"tcgen05\S*kind::f16", r"tcgen05\S*f8f6f4"),
    "sm_120": (MMA_16, MMA_8),
    "gfx90a": (r"v_mfma\S*bf16", None),
    "gfx942": (r"v_mfma\S*bf16", r"v_mfma\S*fp8_fp8"),
    "gfx950": (r"v_mfma\S*bf16", r"v_mfma\S*(f8f6f4|fp8_fp8)"),
}


def problems(dtype):
    """One for each tiling that a rule can choose."""
    block = LinearProblem(dtype=dtype, n=4096, k=4096, block=(128, 128))
    yield from ((LINEAR, replace(block, tokens=BUCKETS[index])) for index in (1, 2, 4, 5, 7))
    yield LINEAR, replace(block, tokens=BUCKETS[3], n=2112, k=1368, block=(1, 1368), bias=True)
    yield LINEAR, replace(block, tokens=BUCKETS[7], block=None)
    yield LINEAR, replace(block, tokens=BUCKETS[1], n=96, k=5120, block=None, constant_weight=True)
    yield LINEAR, replace(block, tokens=BUCKETS[0], n=5120, k=2880, block=None, constant_weight=True)
    heads = {"dtype": dtype, "heads": 32, "kv_heads": 8, "head_size": 128}
    yield ATTENTION, AttentionProblem(**heads, decode_only=False)
    yield ATTENTION_QUANTIZE, AttentionProblem(**heads, decode_only=False, fp8_cache=True, chunk=8192)
    yield ATTENTION_QUANTIZE, AttentionProblem(**heads, decode_only=True, fp8_cache=True, shared_pages=True)
    yield ROPE_CACHE, RopeProblem(**heads, qk_norm=True, rope="interleaved", fp8_cache=True)
    temperature = {"temperature": True, "zero_based_temperature": True}
    yield ROPE_CACHE, RopeProblem(**heads, qk_norm=True, rotary_size=64, **temperature)
    across_heads = QKNormProblem(dtype=dtype, q_width=6144, kv_width=1024)
    yield from ((op, across_heads) for op in (QK_MEAN_SQUARES, QK_NORM))
    yield ROPE_ATTENTION, RopeAttentionProblem(**heads, qk_norm=True, quantizes=True)
    yield ATTENTION_QUANTIZE, AttentionProblem(**heads | {"head_size": 256}, decode_only=False, window=1024)
    wide = heads | {"head_size": 256, "rotary_size": 64, "value_norm": True, "window": 1024}
    yield ROPE_ATTENTION, RopeAttentionProblem(**wide, qk_norm=True)
    with_sinks = heads | {"heads": 64, "head_size": 64, "window": 128, "sinks": True}
    yield ATTENTION, AttentionProblem(**with_sinks, decode_only=False)
    yield ROPE_ATTENTION, RopeAttentionProblem(**with_sinks, qk_norm=False)
    widest = heads | {"kv_heads": 4, "head_size": 512, "fp8_cache": True}
    yield ATTENTION_QUANTIZE, AttentionProblem(**widest, decode_only=False)
    yield ROPE_CACHE, RopeProblem(**widest, qk_norm=True, value_norm=True, projections="qk")
    heads |= {"heads": 128, "kv_heads": 1, "head_size": 64, "latent": 512}
    yield MLA_ATTENTION, AttentionProblem(**heads, decode_only=False)
    yield MLA_ATTENTION, AttentionProblem(**heads | {"heads": 16}, decode_only=False, fp8_cache=True)
    latent = MLAProblem(
        **heads, query_width=1536, query_norm=True, qk_nope_head_dim=128, out_size=128, interleaved=True
    )
    yield from ((op, latent) for op in (MLA_CACHE, MLA_QUERY, MLA_OUTPUT))
    yield SPARSE_MLA_ATTENTION, SparseProblem(**heads, top_k=2048)
    index = IndexProblem(dtype=dtype, heads=64, head_size=128, rotary_size=64, interleaved=False, top_k=2048)
    yield from ((op, index) for op in (INDEX_CACHE, INDEX_TOP_K))
    delta = {"key_heads": 16, "value_heads": 48, "key_size": 128, "value_size": 128, "conv_size": 4}
    yield from ((op, DeltaProblem(dtype=dtype, **delta, phase="mixed")) for op in (CAUSAL_CONV, DELTA_RULE))
    delta["tokens"] = BUCKETS[1]
    yield from ((op, DeltaProblem(dtype=dtype, **delta, phase="decode")) for op in (DELTA_RULE, DELTA_STEP))
    yield from (
        (op, DeltaProblem(dtype=dtype, **delta, phase="verify")) for op in (DELTA_RULE, DELTA_STEP_QUANTIZE)
    )
    gated_norm = GatedNormProblem(dtype=dtype, heads=48, head_size=128, projected_width=16384)
    yield from ((op, gated_norm) for op in (GATED_NORM, GATED_NORM_QUANTIZE))
    yield from ((op, GateProblem(dtype=dtype, width=2048)) for op in (SIGMOID_MUL, SIGMOID_MUL_QUANTIZE))
    routing = Routing(8, sigmoid=True, normalize=True, groups=8, kept_groups=4)
    route = RouteProblem(dtype=dtype, experts=256, width=7168, routing=routing, bias=True)
    yield ROUTE, replace(route, tokens=BUCKETS[-1])
    yield (
        ROUTE,
        RouteProblem(dtype=dtype, experts=32, width=2880, routing=Routing(4), logit_bias=True, scaled=True),
    )
    yield NORM_ROUTE, NormRouteProblem(**vars(replace(route, tokens=BUCKETS[1])))
    yield NORM_ROUTE, NormRouteProblem(**vars(replace(route, tokens=BUCKETS[-1])), quantizes=True)
    grouped = GroupedProblem(**vars(block), experts=128, top_k=8, x_per_token=True, weighted=True)
    early = replace(grouped, constant_weight=True, early_routes=True)
    yield from ((GROUPED_LINEAR, replace(early, tokens=BUCKETS[index])) for index in (1, 7))
    yield GROUPED_LINEAR, replace(grouped, tokens=BUCKETS[5], block=None)
    nf4 = {"block": (1, 64), "table": BITSANDBYTES_TABLES["nf4"]}
    with_zero_points = vars(int4(128, False, torch.float16))
    yield LINEAR, replace(block, tokens=BUCKETS[1], **nf4)
    yield LINEAR, replace(block, tokens=BUCKETS[2], **nf4)
    yield LINEAR, replace(block, tokens=BUCKETS[7], **with_zero_points)
    yield GATED_LINEAR, replace(block, tokens=BUCKETS[7], **with_zero_points)
    yield GROUPED_LINEAR, replace(grouped, tokens=BUCKETS[1], **vars(NVFP4))
    yield GROUPED_GATED_LINEAR, replace(grouped, tokens=BUCKETS[1], **vars(MXFP4), bias=True)
    for op in (GATED_LINEAR, NORM_LINEAR, NORM_GATED_LINEAR):
        yield op, replace(block, tokens=BUCKETS[0], constant_weight=True, **with_zero_points)
    yield GATHER_COLUMNS, GatherProblem(dtype=dtype, width=2048, k=2304, top_k=8, x_per_token=True)
    for op in (GATED_LINEAR, NORM_LINEAR, NORM_GATED_LINEAR):
        yield op, replace(block, tokens=BUCKETS[0], constant_weight=True)
    yield GATED_LINEAR_QUANTIZE, replace(block, tokens=BUCKETS[7], n=24576)
    gelu = {"n": 1408, "block": (1, 4096), "gate_activation": "gelu_tanh"}
    yield GROUPED_GATED_LINEAR_QUANTIZE, replace(grouped, tokens=BUCKETS[7], **gelu)
    yield GROUPED_GATED_LINEAR, replace(grouped, tokens=BUCKETS[1])
    lora = LoraProblem(dtype=dtype, tokens=FEW, k=4096, widths=(12288, 12288), rank=16, slots=4, normed=True)
    yield from ((op, lora) for op in (NORM_LORA_SHRINK, LORA_EXPAND_GATED))
    lora = replace(lora, widths=(4096, 1024, 1024), normed=False)
    for op in (LORA_SHRINK, LORA_EXPAND):
        yield op, lora
        yield op, replace(lora, tokens=MANY, rank=64)
    combine = CombineProblem(dtype=dtype, width=7168, top_k=8, shared=True, gated=True)
    yield from ((op, combine) for op in (COMBINE, COMBINE_NORM, COMBINE_NORM_QUANTIZE))
    yield from (
        (op, BranchProblem(dtype=dtype, width=2816)) for op in (NORM_TWICE, NORM_TWICE_QUANTIZE, JOIN)
    )
    joined = CombineJoinProblem(dtype=dtype, width=2816, top_k=8, scaled=True)
    yield from ((op, joined) for op in (COMBINE_JOIN_NORM, COMBINE_JOIN_NORM_QUANTIZE))
    yield PREPARE_STEP, StepProblem(dtype=dtype, groups=2)
    yield FIND_NGRAM, NgramProblem(dtype=dtype, shortest=2, longest=5)
    yield EMBED, EmbedProblem(dtype=dtype, width=4096)
    yield from ((op, LogitsProblem(dtype=dtype, width=151_936)) for op in (ARGMAX, SAMPLE, LOGPROBS))
    yield QUANTIZE, QuantizeProblem(dtype=dtype, width=4096)
    yield from ((op, NormProblem(dtype=dtype, width=4096)) for op in (ADD_NORM, ADD_NORM_QUANTIZE))
    yield from ((op, SiluProblem(dtype=dtype, width=12288)) for op in (SILU_MUL, SILU_MUL_QUANTIZE))
    yield SILU_MUL_QUANTIZE, SiluProblem(dtype=dtype, width=704, activation="gelu_tanh")
    yield SILU_MUL_QUANTIZE, SiluProblem(dtype=dtype, width=2880, activation="clamped_swiglu")
    yield ADD_NORM_QUANTIZE, NormProblem(dtype=dtype, width=5376, output_norm=True, scaled=True)
    yield NORM, PlainNormProblem(dtype=dtype, width=2816, adds=True)
    yield SOFT_CAP, SoftCapProblem(dtype=dtype, width=262_144)


def expected_instruction(job):
    wide, fp8 = INSTRUCTIONS[job.device.arch]
    if job.kernel.name == "cuda_sm75":
        return r"mma\.sync.*m16n8k8.*f16"
    if job.kernel.name in ("cuda_w4a16", "stream_w4a16"):
        return MMA_16 if wide else r"mma\.sync.*m16n8k8.*f16"
    if job.kernel.name == "sm90_w4a16":
        return wide
    if wide and (job.kernel.name == "triton_w4a16" or "lora" in job.op.name):
        return "mma|mfma"
    if job.kernel.takes_fp8 or job.kernel.name == "stream_w8a16":
        return fp8
    if wide and job.kernel.name == "triton_w8a16" and job.problem.tokens in BUCKETS[:2]:
        return wide if job.device.vendor == "amd" else MMA_16  # on purpose: see the tile rule
    if wide and job.op in (SPARSE_MLA_ATTENTION, INDEX_TOP_K):
        return "mma|mfma"
    if wide and job.op in (ATTENTION_QUANTIZE, MLA_ATTENTION, ROPE_ATTENTION, ROUTE, NORM_ROUTE):
        return "mma|mfma"  # which one depends on the tile, and an FP8 cache makes it float16
    return wide if job.op is ATTENTION or job.kernel.name == "triton_w8a16" else None


def judge(jobs):
    with closing(Trials(jobs[0].device, quiet=True)) as trials:
        return trials.judge(jobs)


def jobs_for(device):
    return [
        Job(op, kernel, problem, device)
        for op, problem in problems(torch.bfloat16 if device.has_bf16 else torch.float16)
        for kernel in op.kernels
        if not kernel.objections(problem, device)
    ]


def own_share(jobs, arch):
    """Every `linear`, whose instructions differ most between GPUs, and a share of the other problems."""
    sharing = [other for other in SHARED_MEMORY if other not in ALWAYS_WHOLE]
    others = [job for job in jobs if job.op is not LINEAR]
    return [job for job in jobs if job.op is LINEAR] + others[sharing.index(arch) :: len(sharing)]


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_no_kernel_drops_out_of_the_matrix_by_objecting(arch):
    device = absent_device(arch=arch)
    assert {(job.op.name, job.kernel.name) for job in jobs_for(device)} == {
        (op.name, kernel.name)
        for op in OPS.values()
        for kernel in op.kernels
        if WRITTEN_FOR.get(kernel.name, ANY_GPU).includes(device)
        and kernel.name != "cublaslt"  # the vendor's, with nothing to compile
        and not kernel.library  # compiles only on the GPU that it runs on
    }


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_every_kernel(arch, forked_trials, pytestconfig):
    jobs = jobs_for(absent_device(arch=arch))
    if arch not in ALWAYS_WHOLE and not pytestconfig.getoption("whole_matrix"):
        jobs = own_share(jobs, arch)
    assert any(job.kernel.takes_fp8 for job in jobs) == (INSTRUCTIONS[arch][1] is not None)
    wrong = [
        (job.kernel.name, job.problem, verdict)
        for job, verdict in zip(jobs, judge(jobs), strict=True)
        if verdict.fault or not re.search(expected_instruction(job) or "", verdict.matrix_instructions)
    ]
    assert wrong == []


def in_large_storage(tensor):
    """The same tensor as a view of 4 GiB, as one layer's KV cache is a view of all layers'."""
    return tensor.new_empty(2**32 // tensor.itemsize).as_strided(tensor.shape, tensor.stride())


def build_for_both_sizes(build, problem, device):
    """A kernel that fails to compile unless small and large tensors get the same binaries."""
    run = build(problem, device)

    def run_twice(*arguments):
        binaries = compiled.get()
        run(*arguments)
        for_small = binaries.copy()
        binaries.clear()
        run(*map_tensors(in_large_storage, arguments))
        if binaries != for_small:
            raise ValueError("large tensors get another binary")

    return run_twice


def faults_at_both_sizes(jobs):
    checked = []
    for job in jobs:
        kernel = Kernel(
            f"{job.kernel.name} at both sizes",
            no_objections,
            partial(build_for_both_sizes, job.kernel.build),
            takes_fp8=job.kernel.takes_fp8,
        )
        checked.append(job._replace(kernel=kernel))
    verdicts = zip(jobs, judge(checked), strict=True)
    return {(job.op.name, job.kernel.name): verdict.fault for job, verdict in verdicts if verdict.fault}


def build_plain_triton(problem, device):
    @triton.jit
    def clear(Out, first):
        triton.language.store(Out + first + triton.language.arange(0, 64), 0)

    return lambda x, *rest: clear[(1,)](x, 64)


def test_on_amd_tensors_above_2_gib_get_the_binary_that_was_tried(forked_trials, monkeypatch):
    """A user's own Triton kernel, compiled in the same process, keeps Triton's two binaries."""
    monkeypatch.setattr("eightfold.dispatch.trial.judge._MAX_COMPILERS", 1)
    jobs = jobs_for(absent_device("mi300x"))
    users = jobs[0]._replace(kernel=Kernel("plain", no_objections, build_plain_triton))
    assert faults_at_both_sizes([*jobs, users]) == {
        ("linear", "plain"): "does not compile: ValueError: large tensors get another binary"
    }


@pytest.mark.parametrize("card", ["rtx4090", "rtx5090"])
def test_the_largest_fp8_tile_has_two_buffers_where_shared_memory_is_small(card, forked_trials):
    device = absent_device(card)
    problem = LinearProblem(dtype=torch.bfloat16, tokens=BUCKETS[-1], n=4096, k=4096, block=(128, 128))
    (kernel,) = (kernel for kernel in LINEAR.kernels if kernel.name == "triton_w8a8")
    # A limit that nothing meets makes the verdict say what the binary needs.
    measuring = replace(kernel, build=lambda problem, _: kernel.build(problem, device))
    (verdict,) = judge([Job(LINEAR, measuring, problem, replace(device, shared_memory=0))])
    needed = int(re.search(r"needs ([\d,]+) bytes", verdict.fault)[1].replace(",", ""))
    assert 2 * 128 * (128 + 128) <= needed <= device.shared_memory


def build_broken(problem, device):
    @triton.jit
    def broken(Out):
        triton.language.static_assert(False, "no such instruction")

    return lambda x, *rest: broken[(1,)](x)


def build_unlaunchable(problem, device):
    @triton.jit
    def scaled(Out, factor: float):
        pass

    return lambda x, *rest: scaled[(1,)](x, None)


def build_for_an_h100(problem, device):
    return LINEAR.kernels[-1].build(problem, replace(device, shared_memory=SHARED_MEMORY["sm_90"]))


def test_a_compiler_failure_and_a_tile_that_does_not_fit_are_one_line_each(forked_trials):
    device = absent_device("rtx3090")
    problem = LinearProblem(dtype=torch.bfloat16, tokens=BUCKETS[-1], n=4096, k=4096, block=None)
    builds = build_broken, build_unlaunchable, build_for_an_h100
    kernels = (Kernel(build.__name__, no_objections, build) for build in builds)
    broken, unlaunchable, too_large = judge([Job(LINEAR, kernel, problem, device) for kernel in kernels])
    assert re.fullmatch(r"does not compile: \w+: .*no such instruction", broken.fault)
    assert "factor is annotated as a number" in unlaunchable.fault
    assert re.fullmatch(r"needs [\d,]+ bytes of shared memory, and the card has 101,376", too_large.fault)


def test_processes_that_meet_kernels_in_another_order_share_their_binaries(
    tmp_path, monkeypatch, empty_cache
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr("eightfold.dispatch.trial.judge._MAX_COMPILERS", 1)
    device = absent_device("h100")
    jobs = [
        Job(op, op.kernels[0], p, device) for op, p in problems(torch.bfloat16) if op in (QUANTIZE, SILU_MUL)
    ]
    for ordered in (jobs, jobs[::-1]):
        judge(ordered)
        shutil.rmtree(empty_cache)
    assert len(list(tmp_path.glob("triton/*/*.cubin"))) == len(jobs)
