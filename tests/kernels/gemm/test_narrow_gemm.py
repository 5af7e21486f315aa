"""The GEMM for a 16-bit weight of few rows."""

import pytest

from eightfold.dispatch.trial.check import check
from eightfold.kernels.gemm import narrow
from eightfold.kernels.gemm.op import LINEAR
from tests.support.kernels import assert_takes, inputs, linear_problem

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("m", "n", "k"), [(1, 96, 5120), (13, 64, 2048), (5, 3, 1030)], ids=str)
def test_against_the_reference(m, n, k, device, half):
    """It is offered only to Hopper, but its source runs anywhere."""
    problem = linear_problem(m, n, k, half, block=None, constant_weight=True)
    assert_takes(LINEAR, "triton_narrow", problem)
    arguments = tuple(inputs(LINEAR, problem, m, device))
    _, fault = check(LINEAR, narrow.build(problem, device), arguments, LINEAR.tolerance(problem, False))
    assert fault is None
