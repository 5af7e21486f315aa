"""Block-FP8 GEMMs that other engines refuse, because M is not a multiple of 4."""

import pytest
import torch

from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.kernels.gemm.op import LINEAR
from tests.support.kernels import assert_agrees, linear_problem


@pytest.mark.parametrize(
    ("m", "n", "k", "activations", "kernel"),
    [
        (1, 256, 128, "fp8", "stream_w8a8"),
        (1, 16384, 1024, "fp8", "stream_w8a8"),
        (33, 1024, 1024, "fp8", "stream_w8a8"),
        (33, 8192, 128, "fp8", "cuda_sm90"),
        (1, 256, 128, "either", "stream_w8a16"),
        (1, 16384, 1024, "either", "stream_w8a16"),
        (33, 1024, 1024, "either", "stream_w8a8"),
        (33, 8192, 128, "either", "cuda_sm90"),
    ],
)
def test_on_the_kernel_that_an_h100_binds(m, n, k, activations, kernel, card):
    problem = linear_problem(m, n, k, torch.bfloat16, activations=activations)
    binding = Plan(absent_device("h100"), tuned=False).bind(LINEAR, problem)
    assert binding.kernel.name == kernel
    assert_agrees(LINEAR, problem, card, tokens=m, kernel=kernel)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 256, 128), (1, 16384, 1024), (33, 1024, 1024), (33, 8192, 128)]
)
def test_on_the_triton_kernel_that_stands_in_for_them(m, n, k, device):
    if not device.is_gpu:
        n = min(n, 1024)  # the interpreter takes milliseconds for each tile
    problem = linear_problem(m, n, k, torch.float16, activations="fp8")
    assert_agrees(LINEAR, problem, device, tokens=m, kernel="triton_w8a8")
