"""The 4-bit GEMMs. The CUDA kernel needs a GPU."""

import pytest
import torch

from eightfold.kernels.gemm.four_bit.coding import TABLES, Coding
from eightfold.kernels.gemm.four_bit.op import (
    GROUPED_LINEAR_4BIT,
    LINEAR_4BIT,
    FourBitProblem,
    GroupedFourBitProblem,
    linear_4bit,
)
from eightfold.kernels.gemm.op import bucket_of
from tests.support.kernels import assert_agrees
from tests.support.tiny import FP4, NF4


def facts(m, n, k, group, dtype, kind="nf4"):
    return {
        "dtype": dtype,
        "tokens": bucket_of(m),
        "n": n,
        "k": k,
        "block": (1, group),
        "table": TABLES[kind],
    }


def test_the_reference_takes_the_high_nibble_first():
    assert list(TABLES["nf4"]) == pytest.approx(NF4, abs=1e-6)
    assert list(TABLES["fp4"]) == FP4
    weight, scale = torch.tensor([[0x0F, 0x7C]], dtype=torch.uint8), torch.tensor([[3.0, 0.7]])
    out = linear_4bit(torch.eye(4), weight, scale, Coding(TABLES["nf4"], 2))
    assert out.flatten().tolist() == pytest.approx([-3, 3, 0, 0.7 * NF4[12]])


@pytest.mark.parametrize(
    ("kernel", "m", "n", "k", "group"),
    [
        ("triton_w4a16", 3, 40, 328, 8),
        ("triton_w4a16", 33, 70, 192, 64),
        ("decode_blas", 130, 21, 328, 4),
        ("cuda_w4a16", 1, 2104, 1376, 32),
        ("cuda_w4a16", 13, 20_000, 192, 64),
        ("cuda_w4a16", 70, 584, 2560, 64),
    ],
)
def test_dense(kernel, m, n, k, group, device, half):
    problem = FourBitProblem(**facts(m, n, k, group, half, "fp4" if m == 13 else "nf4"), bias=m != 1)
    assert_agrees(LINEAR_4BIT, problem, device, tokens=m, kernel=kernel)


def test_decoding_in_bands(device, half, monkeypatch):
    monkeypatch.setattr("eightfold.kernels.gemm.four_bit.triton._BAND_BYTES", 2**14)
    problem = FourBitProblem(**facts(130, 150, 64, 64, half))
    assert_agrees(LINEAR_4BIT, problem, device, tokens=130, kernel="decode_blas")


@pytest.mark.parametrize("kernel", ["triton_w4a16", "cuda_w4a16"])
@pytest.mark.parametrize("first", [True, False], ids=["gate and up", "down"])
def test_experts(kernel, first, device, half):
    problem = GroupedFourBitProblem(
        **facts(19, 40, 96, 32, half), experts=5, top_k=2, x_per_token=first, weighted=not first
    )
    assert_agrees(GROUPED_LINEAR_4BIT, problem, device, tokens=19, kernel=kernel)
