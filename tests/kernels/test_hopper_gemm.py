"""Every way in which Hopper's GEMM can be laid out, on shapes with short edges on every axis."""

import pytest
import torch

from eightfold.dispatch.cards import absent_device
from eightfold.dispatch.check import check
from eightfold.dispatch.compare import same_bits
from eightfold.kernels.experts import GROUPED_LINEAR, GroupedProblem
from eightfold.kernels.fp8 import Quantized
from eightfold.kernels.linear import BUCKETS, LINEAR, LinearProblem
from eightfold.kernels.linear.sm90 import Gemm
from eightfold.kernels.linear.sm90_tiles import Tiling, candidates
from tests.support.kernels import inputs

SHAPE = {"n": 2120, "k": 1040, "dtype": torch.bfloat16, "block": (128, 128), "activations": "fp8"}


@pytest.fixture
def hopper(gpu):
    if gpu.capability != 90:
        pytest.skip("for sm_90 only")
    return gpu


def assert_right(op, problem, run, arguments):
    result, fault = check(op, run, tuple(arguments), op.tolerance(problem, True))
    assert fault is None
    return result


@pytest.mark.parametrize(
    ("tiling", "changes"),
    [
        (Tiling(1, 1, 16), {"bias": True}),
        (Tiling(2, 1, 176), {"block": (16, 128)}),
        (Tiling(2, 1, 96), {"block": (1, 1040), "bias": True, "dtype": torch.float16}),
        (Tiling(2, 1, 192), {"block": (2120, 1040)}),
        (Tiling(2, 2, 128), {"block": (64, 1040)}),
        (Tiling(2, 2, 128), {"k": 48}),
    ],
)
def test_one_weight(tiling, changes, hopper):
    problem = LinearProblem(**SHAPE | changes)
    gemm = Gemm(problem, hopper, 0, tiling.filling(hopper, 0))
    for tokens in (1, 33, 4097):
        arguments = inputs(LINEAR, problem, tokens, hopper)
        assert_right(
            LINEAR, problem, lambda x, w, scale, _, bias, __: gemm.launch(x, w, scale, bias), arguments
        )


@pytest.mark.parametrize("x_per_token", [True, False])
@pytest.mark.parametrize(
    "tiling", [Tiling(1, 1, 128, panels=2), Tiling(2, 1, 128, panels=2)], ids=["small", "large"]
)
def test_experts(tiling, x_per_token, hopper):
    problem = GroupedProblem(**SHAPE, experts=37, top_k=3, x_per_token=x_per_token, weighted=not x_per_token)
    gemm = Gemm(problem, hopper, 37, tiling.filling(hopper, 37))

    def run(x, weight, scale, block, order, starts, row_weights, dtype):
        return gemm.launch(x, weight, scale, None, order, starts, row_weights)

    for tokens in (1, 1031):
        assert_right(GROUPED_LINEAR, problem, run, inputs(GROUPED_LINEAR, problem, tokens, hopper, True))


def test_odd_slices_and_launches_that_overlap(hopper):
    problem = LinearProblem(**SHAPE)
    gemm, (x, weight, scale, *_) = Gemm(problem, hopper), inputs(LINEAR, problem, 777, hopper)
    expected = gemm.launch(x, weight, scale)
    codes, weight = (torch.cat([part[:, :7], part], dim=1)[:, 7:] for part in (x.codes, weight))
    assert same_bits(gemm.launch(Quantized(codes, x.scale.T.contiguous().T), weight, scale), expected)
    weight = weight.contiguous()
    assert same_bits([gemm.launch(x, weight, scale) for _ in range(100)], [expected] * 100)


@pytest.mark.parametrize("experts", [0, 256])
def test_every_candidate_fits_and_has_a_pipeline(experts):
    device = absent_device("h100")
    for bucket in BUCKETS:
        for tiling in candidates(LinearProblem(**SHAPE, tokens=bucket), device, experts):
            assert tiling.stages >= 3 and tiling.shared_memory(experts) <= device.shared_memory
