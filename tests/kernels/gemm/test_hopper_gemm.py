"""Every way in which Hopper's GEMM can be laid out, on shapes with short edges on every axis."""

from operator import itemgetter
from unittest import mock

import pytest
import torch

from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.trial.check import check
from eightfold.dispatch.trial.compare import map_tensors, mismatch, same_bits
from eightfold.kernels.common.fp8 import SMALLEST_SCALE, Quantized, cdiv
from eightfold.kernels.gemm import cublaslt
from eightfold.kernels.gemm.op import BUCKETS, LINEAR, LinearProblem
from eightfold.kernels.gemm.sm90 import launch as sm90
from eightfold.kernels.gemm.sm90.launch import Sm90Gemm
from eightfold.kernels.gemm.sm90.tiles import Tiling, candidates, choose_tilings
from eightfold.kernels.moe.op import GROUPED_LINEAR, GroupedProblem, as_grouped_linear
from eightfold.kernels.rowwise.op import silu_mul_quantize
from tests.support.kernels import inputs, kernel_named

SHAPE = {"n": 2120, "k": 1040, "dtype": torch.bfloat16, "block": (128, 128), "activations": "fp8"}
GATED_SHAPE = {"n": 2304, "k": 1024}
SHORT_GROUP = {"n": 1408, "k": 1024, "block": (1, 1024)}  # a gated width of five groups and a half


def require_hopper(problem, card, kernel="cuda_sm90"):
    """These tests choose their own tilings, but only for problems that the plan could give the kernel."""
    kernel_named(GROUPED_LINEAR if isinstance(problem, GroupedProblem) else LINEAR, kernel, problem, card)


def assert_right(op, problem, run, arguments):
    result, fault = check(op, run, tuple(arguments), op.tolerance(problem, True))
    assert fault is None
    return result


@pytest.mark.parametrize(
    ("tiling", "changes"),
    [
        (Tiling(1, 16), {"bias": True}),
        (Tiling(1, 64, cluster=2), {"k": 1536}),
        (Tiling(2, 176), {"block": (16, 128), "k": 1280}),
        (Tiling(2, 96), {"block": (1, 1040), "bias": True, "dtype": torch.float16}),
        (Tiling(2, 192, cluster=2), {"block": (2120, 1040)}),
        (Tiling(2, 112, panels=2), {"block": (64, 1040)}),
        (Tiling(2, 128, panels=2), {"k": 48}),
        (Tiling(2, 128, panels=2, cluster=2), {"k": 2000}),
        (Tiling(3, 128), {"bias": True}),
        (Tiling(3, 96, cluster=2), {"block": (32, 128)}),
        (Tiling(3, 48), {"block": (1, 1040), "n": 40}),
    ],
)
def test_one_weight(tiling, changes, card):
    problem = LinearProblem(**SHAPE | changes)
    require_hopper(problem, card)
    run = sm90.build(problem, card, tiling.with_max_stages(card, 0))
    for tokens in (1, 33, 200, 4097):
        assert_right(LINEAR, problem, run, inputs(LINEAR, problem, tokens, card))


@pytest.mark.parametrize("gated", [False, True])
def test_the_first_call_loads_every_tiling_and_all_give_the_same_bits(gated, card):
    problem = LinearProblem(**SHAPE | GATED_SHAPE, tokens=BUCKETS[-1])
    require_hopper(problem, card)
    run = sm90.build(problem, card, gated=gated)
    x, *rest = inputs(LINEAR, problem, 20_000, card)
    expected = run(x, *rest)
    with mock.patch("eightfold.kernels.common.nvrtc._compile", side_effect=AssertionError):
        for tokens in range(513, 5000, 63):
            result = run(Quantized(x.codes[:tokens], x.scale[:tokens]), *rest)
            assert same_bits(result, map_tensors(itemgetter(slice(tokens)), expected))


def test_a_few_tilings_keep_most_sms_busy_at_every_token_count():
    device = absent_device("h100")
    for n, k in [(2560, 4096), (4096, 4096), (5120, 8192), (19456, 2560)]:
        problem = LinearProblem(**SHAPE | {"n": n, "k": k}, tokens=BUCKETS[-1])
        assert 1 < len(sm90.served_tilings(problem, device)) <= 10
        for tokens in range(640, 8193, 128):
            tiling = choose_tilings(problem, device)[tokens // 64 - 1]
            tiles = cdiv(tokens, tiling.m * tiling.cluster) * tiling.cluster * cdiv(n, tiling.n)
            computed = cdiv(tiles, device.sm_count) * device.sm_count * tiling.m * tiling.n
            assert tokens * n > 0.72 * computed, (n, k, tokens)


@pytest.mark.parametrize("block", [(128, 128), (48, 128), (1, 1040), (4096, 1040)])
@pytest.mark.parametrize("n", [8, 40, 2112, 2120])
def test_the_last_tile_covers_the_edge_and_no_segment_straddles_two_scales(n, block):
    problem = LinearProblem(**SHAPE | {"n": n, "block": block})
    for tiling in candidates(problem, absent_device("h100"), experts=0):
        last = tiling.last_column(problem)
        assert n - tiling.n <= last <= (cdiv(n, tiling.n) - 1) * tiling.n and last % 16 == 0
        if 1 < block[0] < n:
            segment = tiling.segment(problem)
            starts = range(last, last + tiling.n, segment)
            assert all(start // block[0] == (start + segment - 1) // block[0] for start in starts)


def grouped(x_per_token, **changes):
    return GroupedProblem(
        **SHAPE | changes, experts=37, top_k=3, x_per_token=x_per_token, weighted=not x_per_token
    )


@pytest.mark.parametrize(("x_per_token", "k"), [(True, 1040), (False, 768), (True, 1024)])
@pytest.mark.parametrize("consumers", [1, 2])
def test_experts(consumers, x_per_token, k, card):
    problem = grouped(x_per_token, k=k)
    require_hopper(problem, card)
    run = as_grouped_linear(
        Sm90Gemm(problem, card, 37, Tiling(consumers, 128, 2).with_max_stages(card, 37)).launch
    )
    for tokens in (1, 1031):
        assert_right(GROUPED_LINEAR, problem, run, inputs(GROUPED_LINEAR, problem, tokens, card, True))


@pytest.mark.parametrize(
    ("tiling", "problem"),
    [
        (Tiling(2, 128, 2), LinearProblem(**SHAPE | GATED_SHAPE)),
        (Tiling(1, 128, 2), LinearProblem(**SHAPE | GATED_SHAPE | {"dtype": torch.float16})),
        (Tiling(2, 128, 2, cluster=2), LinearProblem(**SHAPE | GATED_SHAPE | {"block": (1, 1024)})),
        (Tiling(1, 128, 2), grouped(True, **GATED_SHAPE)),
        (Tiling(2, 128, 2), grouped(False, **GATED_SHAPE)),
        (Tiling(2, 128, 2), grouped(True, **SHORT_GROUP, gate_activation="gelu_tanh")),
        (Tiling(2, 128, 2, cluster=2), LinearProblem(**SHAPE | SHORT_GROUP, gate_activation="gelu_tanh")),
        (Tiling(1, 128, 2), LinearProblem(**SHAPE | GATED_SHAPE | {"n": 96, "block": (16, 128)})),
        (Tiling(1, 128, 2), LinearProblem(**SHAPE | GATED_SHAPE, gate_activation="clamped_swiglu")),
    ],
)
def test_gating_equals_the_separate_steps(tiling, problem, card):
    require_hopper(problem, card)
    experts = getattr(problem, "experts", 0)
    plain, gated = (
        Sm90Gemm(problem, card, experts, tiling.with_max_stages(card, experts, gates), gates)
        for gates in (False, True)
    )
    for tokens in (3, 1031):
        x, weight, scale, _, *rest = inputs(
            GROUPED_LINEAR if experts else LINEAR, problem, tokens, card, True
        )
        x.scale.clamp_(max=0.05)  # keeps products inside float16
        x.codes.view(torch.uint8)[0] = 0
        x.scale[1, 2] = torch.nan
        arguments = x, weight, scale, None, *(rest[:3] if experts else ())
        result = gated.launch(*arguments)
        expected = silu_mul_quantize(plain.launch(*arguments), problem.gate_activation)
        assert mismatch(result, expected, 2 * torch.finfo(problem.dtype).eps) is None
        assert (result.scale[0] == SMALLEST_SCALE).all() and result.scale.isnan().any()


def test_odd_slices_and_launches_that_overlap(card):
    problem = LinearProblem(**SHAPE | {"k": 1024})
    require_hopper(problem, card)
    gemm, (x, weight, scale, *_) = Sm90Gemm(problem, card), inputs(LINEAR, problem, 777, card)
    expected = gemm.launch(x, weight, scale)

    def shifted(matrix, columns):
        return torch.cat([matrix[:, :columns], matrix], dim=1)[:, columns:]

    for x_scale in (x.scale.T.contiguous().T, *(shifted(x.scale, columns) for columns in (1, 2, 4))):
        assert same_bits(
            gemm.launch(Quantized(shifted(x.codes, 7), x_scale), shifted(weight, 7), scale), expected
        )
    assert same_bits([gemm.launch(x, weight, scale) for _ in range(100)], [expected] * 100)


@pytest.mark.parametrize("block", [(1, 1152), (512, 1152)], ids=["per row", "per tensor"])
def test_cublaslt(block, card):
    problem = LinearProblem(**SHAPE | {"n": 512, "k": 1152, "block": block})
    require_hopper(problem, card, "cublaslt")
    for tokens in (513, 600):
        assert_right(LINEAR, problem, cublaslt.build(problem, card), inputs(LINEAR, problem, tokens, card))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("experts", [0, 256])
def test_every_candidate_fits_and_has_a_pipeline(experts, gated):
    device = absent_device("h100")
    for bucket in BUCKETS:
        tilings = list(candidates(LinearProblem(**SHAPE, tokens=bucket), device, experts, gated))
        assert tilings
        for tiling in tilings:
            assert tiling.stages >= 3 and tiling.shared_memory(experts, gated) <= device.shared_memory
