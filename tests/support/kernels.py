"""Running one kernel against its reference, on NaN-filled outputs between guard bytes.

A test that names a kernel claims that the kernel takes the test's problem. The claim is checked for every
kind of GPU that the kernel is written for, present or not, and an objection fails the test. Only then may the
test be skipped, for want of such a GPU.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from eightfold.dispatch import Device, Draw
from eightfold.dispatch.hardware.cards import SHARED_MEMORY, absent_device
from eightfold.dispatch.trial.check import check
from eightfold.kernels.gemm.op import BUCKETS, LinearProblem, bucket_index


class Hardware(NamedTuple):
    name: str
    includes: Callable[[Device], bool]


ANY_GPU = Hardware("a GPU", lambda device: device.runs_triton)
FP8_GPU = Hardware("FP8 matrix instructions", lambda device: device.fp8 is not None)
NVIDIA = Hardware("an NVIDIA GPU", lambda device: device.vendor == "nvidia")
TURING = Hardware("sm_75", lambda device: device.capability == 75)
HOPPER = Hardware("sm_90", lambda device: device.capability == 90)

# Stated here, and not asked of the kernels, whose objections are under test. Others run on any GPU.
WRITTEN_FOR = {
    "cuda_sm90": HOPPER,
    "cublaslt": HOPPER,
    "sm90_w4a16": HOPPER,
    "stream_w4a16": HOPPER,
    "stream_w8a16": HOPPER,
    "stream_w8a8": HOPPER,
    "triton_narrow": HOPPER,
    "triton_gemv": HOPPER,
    "cuda_sm75": TURING,
    "cuda_w4a16": NVIDIA,
    "triton_w8a8": FP8_GPU,
}


def assert_takes(op, name, problem, hardware=None):
    """Fails if the kernel objects on a card that it is written for. `hardware` narrows those cards."""
    hardware = hardware or WRITTEN_FOR.get(name, ANY_GPU)
    cards = [absent_device(arch=arch) for arch in SHARED_MEMORY]
    for card in filter(hardware.includes, cards):
        # As in the engine, float16 stands in on a card that has no bfloat16.
        own = replace(problem, dtype=torch.float16) if _lacks_dtype(card, problem) else problem
        _assert_no_objections(op, name, own, card)


def kernel_named(op, name, problem, device, hardware=None):
    """The kernel, which takes `problem`. Skips the test if `device` cannot run it."""
    hardware = hardware or WRITTEN_FOR.get(name, ANY_GPU)
    assert_takes(op, name, problem, hardware)
    if device.absent or not hardware.includes(device):
        pytest.skip(f"needs {hardware.name}")
    if _lacks_dtype(device, problem):
        pytest.skip("needs bfloat16")
    _assert_no_objections(op, name, problem, device)
    return _find(op, name)


def inputs(op, problem, tokens, device, takes_fp8=False):
    return list(op.make_inputs(problem, tokens, takes_fp8, Draw(tokens, device.torch)))


def assert_agrees(op, problem, device, *, tokens=None, arguments=None, kernel="triton", hardware=None):
    """Returns the kernel's result."""
    chosen = kernel_named(op, kernel, problem, device, hardware)
    if arguments is None:
        arguments = inputs(op, problem, tokens, device, chosen.takes_fp8)
    result, fault = check(
        op, chosen.build(problem, device), tuple(arguments), op.tolerance(problem, chosen.takes_fp8)
    )
    assert fault is None
    return result


def linear_problem(m, n, k, dtype, block=(128, 128), **rest):
    return LinearProblem(dtype=dtype, tokens=BUCKETS[bucket_index(m)], n=n, k=k, block=block, **rest)


def _find(op, name):
    return next(kernel for kernel in op.kernels if kernel.name == name)


def _lacks_dtype(device, problem):
    return problem.dtype == torch.bfloat16 and not device.has_bf16


def _assert_no_objections(op, name, problem, device):
    if objections := _find(op, name).objections(problem, device):
        pytest.fail(f"{op.name} kernel {name!r} objects on {device} to {problem}: {'; '.join(objections)}")
