"""`linear` and `grouped_linear` for 4-bit weights. Activations are never quantized."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, build_from
from eightfold.dispatch.op import TUNED_AS
from eightfold.kernels.common.contracts import triton_objections
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.gemm.four_bit.coding import Coding, Table, dequantize, draw_weight, usual_table
from eightfold.kernels.gemm.op import LinearProblem, gemm_tolerance
from eightfold.kernels.moe.op import GROUPED_LINEAR, GroupedProblem, reference_ignoring_unlisted_rows

_FEW_TOKENS = 128  # with more, decoding a weight once beats decoding it for every tile of tokens
_DECODED_AT_ONCE = 2**23  # elements; each needs 17 bytes of temporary memory to become float32


@dataclass(frozen=True, kw_only=True)
class FourBitProblem(LinearProblem):
    """Its `block` is (1, group). The group is even, and divides K."""

    # A checkpoint's table differs from dummy weights' in its last bits, but must share their tuned winners.
    table: Table = field(metadata={TUNED_AS: usual_table})

    @property
    def coding(self) -> Coding:
        assert self.block is not None
        return Coding(self.table, self.block[1])

    def describe(self) -> str:
        return f"{self.n}x{self.k} 4-bit in groups of {self.coding.group}" + (", bias" if self.bias else "")


@dataclass(frozen=True, kw_only=True)
class GroupedFourBitProblem(GroupedProblem, FourBitProblem):
    pass


def linear_4bit(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    coding: Coding,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x` is [M, K], `weight` contiguous uint8 [N, K / 2] and `scale` contiguous float32 [N, K / group].

    Weight (n, k) is `coding.table[code] * scale[n, k // coding.group]`. A byte's high nibble comes first.
    """
    values = x.float()
    k = x.shape[1]
    height = cdiv(_DECODED_AT_ONCE, k)
    bands = []
    for codes, band_scale in zip(weight.split(height), scale.split(height), strict=True):
        bands.append(F.linear(values, dequantize(codes, band_scale, coding, k)))
    out = torch.cat(bands, dim=1)
    if bias is not None:
        out = out + bias
    return out.to(out_dtype or x.dtype)


def grouped_linear_4bit(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    coding: Coding,
    order: Tensor,
    starts: Tensor,
    row_weights: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `grouped_linear`, with `linear_4bit`'s weight and scale for each expert."""
    out = x.new_empty((len(order), weight.shape[1]), dtype=torch.float32)
    pairs_by_expert = order.long().tensor_split(starts.tolist())[1:-1]
    for expert, pairs in enumerate(pairs_by_expert):
        if len(pairs):
            rows = x[pairs // (len(order) // len(x))]
            out[pairs] = linear_4bit(rows, weight[expert], scale[expert], coding, None, torch.float32)
    if row_weights is not None:
        out = out * row_weights.view(-1, 1)
    return out.to(out_dtype or x.dtype)


def _inputs(problem: FourBitProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    x = draw.activations(tokens, problem.k, problem.dtype)
    coding = problem.coding
    bias = draw.normal(problem.n).to(problem.dtype) if problem.bias else None
    weight, scale = draw_weight(problem.n, problem.k, coding.group, draw)
    return x, weight, scale, coding, bias, problem.dtype


def _grouped_inputs(problem: GroupedFourBitProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    unquantized = replace(problem, block=None)
    x, float_weight, _, _, *routes = GROUPED_LINEAR.make_inputs(unquantized, tokens, False, draw)
    experts = len(float_weight)
    weight, scale = draw_weight(experts * problem.n, problem.k, problem.coding.group, draw)
    by_expert = (experts, problem.n)
    return x, weight.unflatten(0, by_expert), scale.unflatten(0, by_expert), problem.coding, *routes


def _mma_objections(problem: FourBitProblem, device: Device) -> list[str]:
    if device.vendor != "nvidia":
        return ["for NVIDIA GPUs only"]
    objections = []
    if problem.dtype == torch.float32 or (problem.dtype == torch.bfloat16 and not device.has_bf16):
        objections.append("takes the card's 16-bit activations only")
    if problem.coding.group % 32:
        objections.append("needs groups that are a multiple of 32 wide")
    # On sm_75 experts have no better kernel: there is no vendor GEMM for them, and no tensor cores in Triton.
    best_available = isinstance(problem, GroupedProblem) and device.capability == 75
    if problem.rows > _FEW_TOKENS and not best_available:
        objections.append("decodes the weight again for every 32 tokens")
    return objections


def _decode_blas_objections(problem: FourBitProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if problem.rows <= _FEW_TOKENS and device.capability != 75:
        objections.append("too few tokens to pay for decoding")
    return objections


LINEAR_4BIT = Op(
    name="linear_4bit",
    reference=linear_4bit,
    make_inputs=_inputs,
    tolerance=gemm_tolerance,
    kernels=(
        Kernel("cuda_w4a16", _mma_objections, build_from("eightfold.kernels.gemm.four_bit.cuda")),
        Kernel(
            "decode_blas",
            _decode_blas_objections,
            build_from("eightfold.kernels.gemm.four_bit.triton", "build_blas"),
        ),
        Kernel("triton_w4a16", triton_objections, build_from("eightfold.kernels.gemm.four_bit.triton")),
    ),
)

GROUPED_LINEAR_4BIT = Op(
    name="grouped_linear_4bit",
    reference=grouped_linear_4bit,
    make_inputs=_grouped_inputs,
    tolerance=gemm_tolerance,
    kernels=(
        Kernel(
            "cuda_w4a16", _mma_objections, build_from("eightfold.kernels.gemm.four_bit.cuda", "build_grouped")
        ),
        Kernel(
            "triton_w4a16",
            triton_objections,
            build_from("eightfold.kernels.gemm.four_bit.triton", "build_grouped"),
        ),
    ),
    reference_capturable=False,
    reference_given_result=partial(reference_ignoring_unlisted_rows, grouped_linear_4bit),
)
