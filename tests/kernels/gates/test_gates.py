"""The output gates' kernels against their references."""

import pytest
import torch

from eightfold.kernels.gates.op import (
    GATED_NORM,
    GATED_NORM_QUANTIZE,
    SIGMOID_MUL,
    SIGMOID_MUL_QUANTIZE,
    GatedNormProblem,
    GateProblem,
)
from tests.support.kernels import assert_agrees

pytestmark = pytest.mark.slow


def test_sigmoid_gates(device, half):
    assert_agrees(SIGMOID_MUL, GateProblem(dtype=half, width=2048), device, tokens=5)
    assert_agrees(SIGMOID_MUL, GateProblem(dtype=torch.float32, width=1030), device, tokens=3)


def test_gated_norm(device, half):
    usual = GatedNormProblem(dtype=half, heads=16, head_size=128, projected_width=6144)
    odd = GatedNormProblem(dtype=torch.float32, heads=19, head_size=35, projected_width=701)
    for problem in (usual, odd):
        assert_agrees(GATED_NORM, problem, device, tokens=4)


def test_gates_that_quantize(device, half):
    for width in (6144, 1030):
        assert_agrees(SIGMOID_MUL_QUANTIZE, GateProblem(dtype=half, width=width), device, tokens=5)
    for heads in (48, 3):
        problem = GatedNormProblem(dtype=half, heads=heads, head_size=128, projected_width=16384)
        assert_agrees(GATED_NORM_QUANTIZE, problem, device, tokens=5)
