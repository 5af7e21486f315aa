"""Running one kernel against its reference, on NaN-filled outputs between guard bytes."""

import pytest

from eightfold.dispatch import Draw
from eightfold.dispatch.check import check
from eightfold.kernels.linear import BUCKETS, LinearProblem, bucket_index


def kernel_named(op, name, problem, device):
    kernel = next(kernel for kernel in op.kernels if kernel.name == name)
    if objections := kernel.objections(problem, device):
        pytest.skip("; ".join(objections))
    return kernel


def inputs(op, problem, tokens, device, takes_fp8=False):
    return list(op.make_inputs(problem, tokens, takes_fp8, Draw(tokens, device.torch)))


def assert_agrees(op, problem, device, *, tokens=None, arguments=None, kernel="triton"):
    """Returns the kernel's result."""
    chosen = kernel_named(op, kernel, problem, device)
    if arguments is None:
        arguments = inputs(op, problem, tokens, device, chosen.takes_fp8)
    result, fault = check(
        op, chosen.build(problem, device), tuple(arguments), op.tolerance(problem, chosen.takes_fp8)
    )
    assert fault is None
    return result


def linear_problem(m, n, k, dtype, block=(128, 128), **rest):
    return LinearProblem(dtype=dtype, tokens=BUCKETS[bucket_index(m)], n=n, k=k, block=block, **rest)
