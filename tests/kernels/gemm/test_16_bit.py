"""Hopper's GEMMs for few tokens and a 16-bit weight."""

from dataclasses import replace

import pytest

from eightfold.dispatch.trial.check import check
from eightfold.kernels.gemm import gemv, narrow
from eightfold.kernels.gemm.op import LINEAR
from tests.support.kernels import assert_takes, inputs, linear_problem

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("m", "n", "k"), [(1, 96, 5120), (13, 64, 2048), (5, 3, 1030)], ids=str)
def test_narrow(m, n, k, device, half):
    """It is offered only to Hopper, but its source runs anywhere."""
    problem = linear_problem(m, n, k, half, block=None, constant_weight=True)
    assert_takes(LINEAR, "triton_narrow", problem)
    arguments = tuple(inputs(LINEAR, problem, m, device))
    _, fault = check(LINEAR, narrow.build(problem, device), arguments, LINEAR.tolerance(problem, False))
    assert fault is None


@pytest.mark.parametrize(("m", "k", "bias"), [(1, 4096, False), (4, 2880, True), (3, 2050, True)], ids=str)
def test_gemv(m, k, bias, device, half):
    problem = linear_problem(m, 2883, k, half, block=None, constant_weight=True, bias=bias)
    assert_takes(LINEAR, "triton_gemv", problem)
    if not device.is_gpu:
        problem = replace(problem, n=7)  # the interpreter runs one program at a time
    arguments = tuple(inputs(LINEAR, problem, m, device))
    _, fault = check(LINEAR, gemv.build(problem, device), arguments, LINEAR.tolerance(problem, False))
    assert fault is None
