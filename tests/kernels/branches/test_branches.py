"""The kernels of the norms around two branches, against their references."""

import pytest
import torch

from eightfold.kernels.branches.op import (
    COMBINE_JOIN_NORM,
    COMBINE_JOIN_NORM_QUANTIZE,
    JOIN,
    NORM_TWICE,
    NORM_TWICE_QUANTIZE,
    BranchProblem,
    CombineJoinProblem,
)
from tests.support.kernels import assert_agrees

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("op", [NORM_TWICE, NORM_TWICE_QUANTIZE, JOIN], ids=lambda op: op.name)
def test_the_norms(op, device, half):
    assert_agrees(op, BranchProblem(dtype=half, width=2816), device, tokens=5)
    assert_agrees(op, BranchProblem(dtype=torch.float32, width=331), device, tokens=1)


@pytest.mark.parametrize("op", [COMBINE_JOIN_NORM, COMBINE_JOIN_NORM_QUANTIZE], ids=lambda op: op.name)
def test_from_the_experts_to_the_next_layers_norm(op, device, half):
    assert_agrees(op, CombineJoinProblem(dtype=half, width=2816, top_k=8, scaled=True), device, tokens=5)
    assert_agrees(op, CombineJoinProblem(dtype=half, width=331, top_k=3, scaled=False), device, tokens=1)
