"""The output gates' kernels against their references."""

import pytest
import torch

from eightfold.kernels.gates.op import GATED_NORM, ROW_GATE, SIGMOID_MUL, GatedNormProblem, GateProblem
from tests.support.kernels import assert_agrees

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("op", [SIGMOID_MUL, ROW_GATE], ids=lambda op: op.name)
def test_sigmoid_gates(op, device, half):
    assert_agrees(op, GateProblem(dtype=half, width=2048), device, tokens=5)
    assert_agrees(op, GateProblem(dtype=torch.float32, width=1030), device, tokens=3)


def test_gated_norm(device, half):
    usual = GatedNormProblem(dtype=half, heads=16, head_size=128, projected_width=6144)
    odd = GatedNormProblem(dtype=torch.float32, heads=19, head_size=35, projected_width=701)
    for problem in (usual, odd):
        assert_agrees(GATED_NORM, problem, device, tokens=4)
