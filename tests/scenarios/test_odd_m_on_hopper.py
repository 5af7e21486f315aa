"""Block-FP8 GEMMs that other engines refuse, because M is not a multiple of 4."""

import pytest
import torch

from eightfold.kernels.linear import LINEAR
from tests.support.kernels import assert_agrees, linear_problem


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 256, 128), (1, 16384, 1024), (33, 1024, 1024), (33, 8192, 128)]
)
def test_any_m(m, n, k, device):
    if not device.is_gpu:
        n = min(n, 1024)  # the interpreter takes milliseconds for each tile
    problem = linear_problem(m, n, k, torch.float16, activations="fp8")
    assert_agrees(LINEAR, problem, device, tokens=m, kernel="triton_w8a8")
