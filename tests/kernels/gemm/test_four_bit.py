"""GEMMs with 4-bit weights. Without a GPU, the CUDA kernel runs on stand-ins for its instructions."""

import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch

import eightfold
from eightfold.checkpoint.formats.scheme import MXFP4, NVFP4, int4
from eightfold.dispatch import Draw, Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.hardware.device import INTERPRETER
from eightfold.dispatch.trial.check import check
from eightfold.kernels.common.occupancy import half_an_sm
from eightfold.kernels.gemm.four_bit import cuda, cuda_tiles
from eightfold.kernels.gemm.four_bit.alias import Coding
from eightfold.kernels.gemm.four_bit.codes import BITSANDBYTES_TABLES
from eightfold.kernels.gemm.four_bit.gather import GATHER_COLUMNS, GatherProblem
from eightfold.kernels.gemm.four_bit.permute import arrange_for_wgmma
from eightfold.kernels.gemm.four_bit.sm90_tiles import Tiling, ranked
from eightfold.kernels.gemm.fused import GATED_LINEAR, GROUPED_GATED_LINEAR, NORM_GATED_LINEAR, NORM_LINEAR
from eightfold.kernels.gemm.op import LINEAR, LinearProblem, bucket_of
from eightfold.kernels.gemm.weight import WeightFormat
from eightfold.kernels.moe.op import GROUPED_LINEAR, GroupedProblem
from tests.support.cuda_on_cpu import CpuKernel
from tests.support.kernels import assert_agrees, assert_takes, inputs, kernel_named
from tests.support.tiny import FP4, NF4


def nf4(group):
    return WeightFormat((1, group), BITSANDBYTES_TABLES["nf4"])


def symmetric(group):
    return int4(group, True, torch.bfloat16)


def zero_points(group):
    return int4(group, False, torch.float16)


def dense(m, n, k, format, dtype, **rest):
    return LinearProblem(dtype=dtype, tokens=bucket_of(m), n=n, k=k, **vars(format), **rest)


def grouped(m, n, k, format, dtype, first=True, **rest):
    routing = {"experts": 5, "top_k": 2, "x_per_token": first, "weighted": not first}
    return GroupedProblem(**vars(dense(m, n, k, format, dtype, **rest)), **routing)


def many_experts(m, n, k, format, dtype, early_routes=False):
    """More than a warp looks at in one go. A trial routes unevenly, so only some tiles are narrow."""
    problem = grouped(m, n, k, format, dtype, constant_weight=True)
    return replace(problem, experts=70, top_k=6, early_routes=early_routes)


def test_the_reference_takes_the_high_nibble_first():
    assert list(BITSANDBYTES_TABLES["nf4"]) == pytest.approx(NF4, abs=1e-6)
    assert list(BITSANDBYTES_TABLES["fp4"]) == FP4
    weight, scale = torch.tensor([[0x0F, 0x7C]], dtype=torch.uint8), torch.tensor([[3.0, 0.7]])
    out = eightfold.reference("linear_4bit")(
        torch.eye(4), weight, scale, Coding(BITSANDBYTES_TABLES["nf4"], 2)
    )
    assert out.flatten().tolist() == pytest.approx([-3, 3, 0, 0.7 * NF4[12]])


@pytest.mark.parametrize(
    ("kernel", "m", "n", "k", "format"),
    [
        ("triton_w4a16", 3, 40, 328, nf4(8)),
        ("triton_w4a16", 33, 70, 192, nf4(64)),
        ("triton_w4a16", 3, 20, 384, zero_points(96)),
        ("triton_w4a16", 33, 70, 256, symmetric(128)),
        ("triton_w4a16", 5, 20, 304, NVFP4),
        ("triton_w4a16", 33, 70, 96, MXFP4),
        ("decode_blas", 130, 21, 328, nf4(4)),
        ("decode_blas", 130, 21, 304, NVFP4),
        ("decode_blas", 130, 21, 384, zero_points(128)),
        ("cuda_w4a16", 1, 2104, 1376, nf4(32)),
        ("cuda_w4a16", 13, 20_000, 192, WeightFormat((1, 64), BITSANDBYTES_TABLES["fp4"])),
        ("cuda_w4a16", 70, 584, 2560, nf4(64)),
        ("cuda_w4a16", 3, 4100, 12288, symmetric(128)),
        ("cuda_w4a16", 16, 40_004, 1056, zero_points(96)),
        ("cuda_w4a16", 9, 1000, 5152, zero_points(16)),
        ("cuda_w4a16", 33, 2104, 1376, NVFP4),
        ("cuda_w4a16", 2, 2884, 2880, MXFP4),
    ],
)
def test_dense(kernel, m, n, k, format, device, half):
    assert_agrees(LINEAR, dense(m, n, k, format, half, bias=m != 1), device, tokens=m, kernel=kernel)


def test_decoding_in_bands(device, half, monkeypatch):
    monkeypatch.setattr("eightfold.kernels.gemm.decode_blas._BAND_BYTES", 2**14)
    assert_agrees(LINEAR, dense(130, 150, 64, NVFP4, half), device, tokens=130, kernel="decode_blas")


@pytest.mark.parametrize("kernel", ["triton_w4a16", "cuda_w4a16"])
@pytest.mark.parametrize(
    ("format", "first", "bias"),
    [(nf4(32), True, False), (MXFP4, False, True), (NVFP4, False, False), (zero_points(32), True, True)],
)
def test_experts(kernel, format, first, bias, device, half):
    problem = grouped(19, 40, 96, format, half, first, bias=bias)
    assert_agrees(GROUPED_LINEAR, problem, device, tokens=19, kernel=kernel)


@pytest.mark.parametrize("format", [symmetric(128), NVFP4])
@pytest.mark.parametrize(
    "op", [GATED_LINEAR, NORM_LINEAR, NORM_GATED_LINEAR, GROUPED_GATED_LINEAR], ids=lambda op: op.name
)
def test_fusions(op, format, card):
    make = grouped if op is GROUPED_GATED_LINEAR else dense
    problem = make(3, 2 * 1012, 1152, format, torch.bfloat16, bias=True, constant_weight=True)
    assert_agrees(op, problem, card, tokens=3, kernel="stream_w4a16")


BF16, F16 = torch.bfloat16, torch.float16
CLAMPED = {"gate_activation": "clamped_swiglu"}
# A model's layer, and its blocks and warps on an H100.
LONG_BLOCKS = [
    (LINEAR, dense(3, 4100, 12320, symmetric(32), BF16, constant_weight=True), 132, 16),
    (NORM_LINEAR, dense(3, 4100, 12352, nf4(64), BF16, constant_weight=True), 132, 16),
    (NORM_GATED_LINEAR, dense(3, 2 * 12300, 4096, symmetric(128), BF16, constant_weight=True), 132, 16),
    (NORM_GATED_LINEAR, dense(3, 2 * 12300, 4128, NVFP4, BF16, constant_weight=True), 264, 8),
]


@pytest.mark.parametrize(("op", "problem", "blocks", "warps"), LONG_BLOCKS)
def test_long_blocks_get_more_warps(op, problem, blocks, warps, card):
    tiling = cuda_tiles.choose_tiling(problem, absent_device("h100"))
    assert (tiling.rows.tiles, tiling.warps) == (blocks, warps)
    assert_agrees(op, problem, card, tokens=3, kernel="cuda_w4a16" if op is LINEAR else "stream_w4a16")


@pytest.mark.parametrize(
    ("n", "sm_count", "two_fit"), [(6144, 132, False), (57344, 132, True), (6144, 8, True)]
)
def test_two_blocks_fit_on_an_sm_only_if_none_is_then_idle(n, sm_count, two_fit):
    h100 = replace(absent_device("h100"), sm_count=sm_count)
    problem = dense(1, n, 4096, symmetric(128), BF16, constant_weight=True)
    with mock.patch.object(cuda, "CudaKernel") as kernel:
        cuda.build(problem, h100)(*LINEAR.make_inputs(problem, 1, False, Draw(0, torch.device("meta"))))
    requested = kernel.call_args.args[2] - kernel.return_value.launch.call_args.kwargs["unused_shared_memory"]
    assert (requested <= half_an_sm(h100)) == two_fit


@pytest.mark.parametrize(
    ("op", "problem", "tokens", "tiling"),
    [
        (LINEAR, dense(50, 4100, 4096, symmetric(128), BF16, constant_weight=True), 50, Tiling(64, 1, 2)),
        (LINEAR, dense(17, 2104, 1376, nf4(32), BF16, bias=True), 17, Tiling(32, 2, 3)),
        (LINEAR, dense(19, 1000, 5152, zero_points(16), F16), 19, Tiling(16, 3, 8)),
        (LINEAR, dense(100, 20_000, 1376, NVFP4, F16, bias=True), 100, Tiling(128, 2)),
        (LINEAR, dense(300, 2884, 1056, zero_points(96), BF16), 300, Tiling(256, 2)),  # ends in a narrow tile
        (LINEAR, dense(40, 12, 32, symmetric(32), BF16), 40, Tiling(64, 3)),  # smaller than any box
        (GATED_LINEAR, dense(33, 2 * 1012, 1152, nf4(64), BF16, bias=True), 33, Tiling(64, 3, 2)),
        (GATED_LINEAR, dense(700, 2 * 5500, 2880, MXFP4, BF16, **CLAMPED), 700, Tiling(256, 2)),  # two bands
        (GROUPED_LINEAR, grouped(19, 2884, 2880, MXFP4, BF16, first=False, bias=True), 19, Tiling(16, 3)),
        (GROUPED_LINEAR, many_experts(60, 2884, 416, MXFP4, BF16, early_routes=True), 60, Tiling(32, 3)),
        (GROUPED_GATED_LINEAR, many_experts(30, 2 * 500, 288, NVFP4, F16), 30, Tiling(16, 2)),
        (GROUPED_LINEAR, grouped(700, 300, 160, NVFP4, F16, first=False), 700, Tiling(256, 2)),
        (GROUPED_GATED_LINEAR, grouped(5, 72, 192, zero_points(64), BF16), 5, Tiling(8, 1)),
        (
            GROUPED_GATED_LINEAR,
            grouped(600, 5760, 2880, MXFP4, BF16, bias=True, **CLAMPED),
            600,
            Tiling(256, 2),
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_hoppers_tilings(op, problem, tokens, tiling, card):
    kernel = kernel_named(op, "sm90_w4a16", problem, card).tiled(tiling.with_max_stages(problem, card))
    arguments = tuple(inputs(op, problem, tokens, card))
    assert check(op, kernel.build(problem, card), arguments, op.tolerance(problem, False))[1] is None


@pytest.mark.parametrize("step", [64, 128])
@pytest.mark.parametrize("order", [None, [5, 0, 3, 2, 4, 1]])
def test_x_is_arranged_so_that_each_thread_gets_a_quarter_of_a_step(step, order, device):
    x = torch.arange(1.0, 3 * 160 + 1, device=device.torch).view(3, 160).half()
    pairs = order and torch.tensor(order, dtype=torch.int32, device=device.torch)
    arranged = arrange_for_wgmma(x, pairs, step, device)
    rows = x if order is None else x[pairs // 2]
    quarters = torch.nn.functional.pad(rows, (0, -160 % step)).view(len(rows), -1, 4, step // 4)
    for thread in range(4):  # wgmma gives it two of every eight columns
        own = arranged.view(len(rows), -1, step // 8, 8)[..., 2 * thread : 2 * thread + 2]
        assert torch.equal(own.flatten(2), quarters[:, :, thread])


def test_gpt_oss_experts_at_batch_64_get_room_for_popular_ones():
    problem = replace(grouped(64, 2880, 2880, MXFP4, BF16), experts=32, top_k=4)
    tiling = ranked(problem, absent_device("h100"))[0]
    assert (tiling.tokens, tiling.narrow_tokens(problem), tiling.consumers) == (32, 16, 3)


@pytest.mark.parametrize("format", [symmetric(128), zero_points(16), nf4(64), MXFP4])
@pytest.mark.parametrize("k", [128, 1152, 12288])
def test_hoppers_slots_of_scales_outlast_its_stages(format, k):
    """A slot is refilled without a wait of its own, so no stage in the ring may still need it."""
    problem = dense(64, 4096, k, format, BF16)
    for tiling in ranked(problem, absent_device("h100")):
        slot_columns = 16 // format.scale_dtype.itemsize * format.group
        columns = range(0, k, tiling.step)
        slots = [(tile, column // slot_columns) for tile in range(tiling.stages + 1) for column in columns]
        in_ring = (set(slots[first : first + tiling.stages]) for first in range(len(slots)))
        assert tiling.slots(problem) == max(map(len, in_ring))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize(
    ("op", "problem", "card", "sm_count"),
    [
        (LINEAR, dense(1, 40, 5280, nf4(32), BF16), "h100", 132),  # the rings wrap, and K ends within a step
        (LINEAR, dense(1, 32, 10368, symmetric(128), BF16, constant_weight=True), "h100", 1),  # 16 warps
        (LINEAR, dense(37, 70, 384, zero_points(96), F16, bias=True), "t4", 1),
        (LINEAR, dense(9, 40, 160, zero_points(16), BF16), "a100", 1),
        (NORM_LINEAR, dense(4, 300, 1152, NVFP4, BF16, bias=True), "h100", 1),
        (NORM_GATED_LINEAR, dense(3, 140, 512, symmetric(256), BF16, bias=True), "h100", 1),
        (GROUPED_LINEAR, grouped(19, 40, 96, MXFP4, F16, first=False, bias=True), "t4", 40),
        (GROUPED_GATED_LINEAR, grouped(4, 40, 192, MXFP4, BF16, bias=True, **CLAMPED), "h100", 132),
        (GATED_LINEAR, dense(2, 72, 256, symmetric(64), BF16, gate_activation="gelu_tanh"), "h100", 132),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_cuda_kernel_on_stand_in_instructions(op, problem, card, sm_count, monkeypatch):
    monkeypatch.setattr("eightfold.kernels.gemm.four_bit.cuda.CudaKernel", CpuKernel)
    kernel = next(kernel for kernel in op.kernels if kernel.name in ("cuda_w4a16", "stream_w4a16"))
    assert_takes(op, kernel.name, problem)
    run = kernel.build(problem, replace(absent_device(card), sm_count=sm_count))
    tokens = min(problem.tokens.low + 2, problem.tokens.high)
    arguments = op.make_inputs(problem, tokens, False, Draw(0, torch.device("cpu")))
    assert check(op, run, arguments, op.tolerance(problem, False))[1] is None


@pytest.mark.parametrize("routing", [{}, {"top_k": 3}, {"top_k": 3, "x_per_token": True}], ids=str)
def test_gathering_columns(routing, device, half):
    assert_agrees(GATHER_COLUMNS, GatherProblem(dtype=half, width=1000, k=1056, **routing), device, tokens=5)


def test_gathering_takes_each_pairs_own_order():
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    columns = torch.tensor([[1, -1, 0], [0, 1, -1]], dtype=torch.int32)
    gathered = GATHER_COLUMNS.reference(x, columns, torch.tensor([[0, 1], [1, 1]], dtype=torch.int32))
    assert gathered.tolist() == [[2, 0, 1], [1, 2, 0], [3, 4, 0], [3, 4, 0]]


def chosen(op, problem, forced=None):
    binding = Plan(INTERPRETER, forced).choose(op, problem)
    return binding.op_name, binding.kernel.name


@pytest.mark.parametrize(
    ("op", "make"), [(LINEAR, dense), (GROUPED_LINEAR, grouped)], ids=["dense", "experts"]
)
def test_a_kernel_registered_under_the_4_bit_name_gets_bitsandbytes_weights_alone(op, make, own_kernels):
    name = f"{op.name}_4bit"
    codings = []

    def run(x, weight, scale, coding, *rest):
        table, group = coding
        codings.append((table, group))
        return eightfold.reference(name)(x, weight, scale, coding, *rest)

    eightfold.register_kernel(op=name, name="mine", run=run)
    eightfold.register_kernel(op=op.name, name="for FP8", run=op.reference)
    problem = make(3, 8, 64, nf4(32), torch.float32)
    assert chosen(op, problem) == (name, "mine")
    assert chosen(op, make(3, 8, 64, MXFP4, torch.float32)) == (name, "triton_w4a16")
    assert chosen(op, make(3, 8, 64, WeightFormat((1, 64)), torch.float32)) == (op.name, "for FP8")

    arguments = inputs(op, problem, 3, INTERPRETER)
    mine = Plan(INTERPRETER).choose(op, problem).kernel.build(problem, INTERPRETER)
    assert torch.equal(mine(*arguments), op.reference(*arguments))
    assert codings == [(BITSANDBYTES_TABLES["nf4"], 32)]


def test_each_name_forces_its_own_problems():
    four_bit, fp8 = (dense(3, 8, 64, format, torch.float32) for format in (NVFP4, WeightFormat((1, 64))))
    assert [chosen(LINEAR, each, {"linear": "reference"})[1] for each in (four_bit, fp8)] == [
        "triton_w4a16",
        "reference",
    ]
    assert [chosen(LINEAR, each, {"linear_4bit": "reference"})[1] for each in (four_bit, fp8)] == [
        "reference",
        "triton_w8a16",
    ]


def test_a_kernel_registered_for_a_fusion_is_not_offered_4_bit_weights(own_kernels):
    eightfold.register_kernel(op="gated_linear", name="mine", run=GATED_LINEAR.reference)
    binding = Plan(INTERPRETER).choose(GATED_LINEAR, dense(3, 8, 64, nf4(32), torch.float32))
    assert binding.set_aside["mine"] == ["only built-in kernels are offered 4-bit weights"]
