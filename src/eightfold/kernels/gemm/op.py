"""x @ weight.T + bias, for weights of every format."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Bucket, Device, Draw, Kernel, Op, Problem, Run, build_from, tilings_from
from eightfold.dispatch.op import TUNED_AS
from eightfold.kernels.common.contracts import rounding_tolerance
from eightfold.kernels.common.fp8 import Quantized, ScaleBlock, cdiv, dequantize, quantize
from eightfold.kernels.gemm.four_bit import objections as four_bit
from eightfold.kernels.gemm.four_bit.alias import Coding, coded_weight, four_bit_alias
from eightfold.kernels.gemm.four_bit.codes import Table, usual_table
from eightfold.kernels.gemm.objections import (
    cublaslt_objections,
    decode_blas_objections,
    dense_sm75_objections,
    gemv_objections,
    narrow_objections,
    norm_stream_objections,
    sm90_objections,
    stream_w8a8_objections,
    stream_w8a16_objections,
    torch_objections,
    w8a8_objections,
    weight_only_objections,
)
from eightfold.kernels.gemm.weight import Weight, WeightFormat
from eightfold.kernels.rowwise.op import Activation, named_unless_silu
from eightfold.kernels.vendors.kernels import DEEPGEMM_LINEAR, FLASHINFER_LINEAR

_EDGES = (4, 16, 32, 64, 128, 256, 512)
BUCKETS = tuple(Bucket(low + 1, high) for low, high in zip((0, *_EDGES), (*_EDGES, None), strict=True))

DENSE_STREAM = "eightfold.kernels.gemm.sm90.stream"
DENSE_SM90 = "eightfold.kernels.gemm.sm90.launch"

_LARGE_STEP = 4096  # the token count that represents the last bucket, which has no upper limit
_DECODED_AT_ONCE = 2**25  # elements; a whole LM head would take gigabytes in float32
_FOUR_BIT_DECODED_AT_ONCE = 2**23  # each of these elements needs more temporary memory to become float32


def bucket_index(tokens: int) -> int:
    return bisect_left(_EDGES, tokens)


def bucket_of(tokens: int) -> Bucket:
    return BUCKETS[bucket_index(tokens)]


def buckets_up_to(tokens: int) -> tuple[Bucket, ...]:
    return BUCKETS[: bucket_index(tokens) + 1]


def _float16_as_bfloat16(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == torch.float16 else dtype


@dataclass(frozen=True, kw_only=True)
class LinearProblem(Problem):
    n: int
    k: int
    # The fields of the weight's `WeightFormat`.
    block: ScaleBlock | None  # None for a weight in `dtype`
    # A checkpoint's table differs from dummy weights' in its last bits, but must share their tuned winners.
    table: Table | None = field(default=None, metadata={TUNED_AS: usual_table})
    # Likewise, a config does not tell which 16-bit type the scales have.
    scale_dtype: torch.dtype = field(default=torch.float32, metadata={TUNED_AS: _float16_as_bfloat16})
    zero_points: bool = False
    global_scale: bool = False

    bias: bool = False
    # "float" must stay unquantized, "fp8" arrives quantized, "either" is the kernel's choice.
    activations: Literal["float", "fp8", "either"] = "either"
    # True for a model's weight. No kernel writes it, so it may be read while the previous kernel still runs.
    constant_weight: bool = field(default=False, metadata={TUNED_AS: lambda _: False})
    gate_activation: Activation = "silu"  # in a fusion with `silu_mul`

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(self.block, self.table, self.scale_dtype, self.zero_points, self.global_scale)

    @property
    def coding(self) -> Coding | None:
        """For the objections of kernels that are registered as `linear_4bit`."""
        return Coding(self.table, self.format.group) if self.table else None

    @property
    def rows(self) -> int:
        """How many rows of x one weight matrix multiplies, at the top of the bucket."""
        return self.tokens.high or _LARGE_STEP

    @property
    def matrices(self) -> int:
        """How many weight matrices a call reads."""
        return 1

    @property
    def is_memory_bound(self) -> bool:
        """Whether reading the weight takes most of the time, so that quantizing x gains nothing."""
        return self.rows <= 16

    def describe(self) -> str:
        shape = f"{self.n}x{self.k} {self.format.describe(self.n, self.k)}"
        return ", ".join([shape, *(["bias"] if self.bias else []), *named_unless_silu(self.gate_activation)])

    def private_features(self) -> list[str]:
        return self.features_besides_format() + (["4-bit weights"] if self.table else [])

    def features_besides_format(self) -> list[str]:
        """The private features that do not depend on the weight's format."""
        return [*named_unless_silu(self.gate_activation)]


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Weight,
    scale: Tensor | None,
    block: ScaleBlock | None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x` is [M, K] and `weight` is [N, K]; both may have any row stride. Returns [M, N].

    An FP8 weight comes with its contiguous scale grid and block size; any other has None for both. `x` is
    quantized only for a kernel with `takes_fp8`. `out_dtype` is then required; otherwise it defaults to x's.
    Only built-in kernels get a 4-bit weight, which is a `Weight` of contiguous tensors.
    """
    weight = Weight.from_arguments(weight, scale, block)
    values = dequantize(*x) if isinstance(x, Quantized) else x
    out_dtype = out_dtype or values.dtype
    values = values.float()
    at_once = _FOUR_BIT_DECODED_AT_ONCE if weight.format.table else _DECODED_AT_ONCE
    height = cdiv(at_once, values.shape[1] or 1)
    bands = []
    for first in range(0, len(weight.values) or 1, height):
        rows = slice(first, first + height)
        band_bias = None if bias is None else bias[rows].float()
        bands.append(F.linear(values, weight.rows(rows).decode(), band_bias).to(out_dtype))
    return bands[0] if len(bands) == 1 else torch.cat(bands, dim=1)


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
    return linear(x, coded_weight(weight, scale, coding), None, None, bias, out_dtype)


def as_linear(launch: Run) -> Run:
    """Adapts a GEMM's `launch` to the arguments of `linear`."""
    return lambda x, weight, scale, block, bias=None, out_dtype=None: launch(x, weight, scale, bias)


def as_norm_linear(launch: Run) -> Run:
    """Adapts a GEMM's `launch` to the arguments of `norm_linear`."""

    def run(
        x: Tensor,
        residual: Tensor,
        norm: Tensor,
        eps: float,
        weight: Tensor | Weight,
        scale: Tensor | None,
        block: ScaleBlock | None,
        bias: Tensor | None,
        out_dtype: torch.dtype | None,
    ) -> tuple[Tensor, Tensor]:
        new_residual = torch.empty_like(x)
        return launch(x, weight, scale, bias, norm=(residual, norm, new_residual, eps)), new_residual

    return run


def rows_and_experts(x: Tensor, weight: Tensor, order: Tensor | None) -> tuple[int, int]:
    """The number of output rows and of experts in a launch. A dense GEMM has no `order`, and one expert."""
    if order is None:
        return len(x), 1
    return len(order), len(weight)


def make_inputs(problem: LinearProblem, tokens: int, takes_fp8: bool, draw: Draw) -> tuple[Any, ...]:
    dtype = problem.dtype
    x = draw.activations(tokens, problem.k, dtype)
    bias = draw.normal(problem.n).to(dtype) if problem.bias else None
    weight = problem.format.draw(problem.n, problem.k, dtype, draw)
    if takes_fp8 or problem.activations == "fp8":
        return quantize(x), *weight.arguments, bias, dtype
    return x, *weight.arguments, bias, dtype


def _build_torch(problem: LinearProblem, device: Device) -> Run:
    return lambda x, weight, scale, block, bias=None, out_dtype=None: F.linear(x, weight, bias)


def streaming_kernel(module: str, **form: bool) -> Kernel:
    """A variant of the weight-streaming kernel. `module` launches it, as a dense or a grouped GEMM."""
    fp8_x = form.get("fp8_x", False)
    w8a16_objections = norm_stream_objections if form.get("norm") else stream_w8a16_objections
    return Kernel(
        "stream_w8a8" if fp8_x else "stream_w8a16",
        stream_w8a8_objections if fp8_x else w8a16_objections,
        partial(build_from(module), **form),
        takes_fp8=fp8_x,
        tilings=partial(tilings_from(module), **form),
    )


def sm90_w4a16_kernel(gated: bool = False, grouped: bool = False) -> Kernel:
    return Kernel(
        "sm90_w4a16",
        partial(four_bit.sm90_objections, gated=gated, grouped=grouped),
        partial(build_from(four_bit.SM90), gated=gated),
        tilings=tilings_from(four_bit.SM90, "ranked"),
    )


def gemm_tolerance(problem: LinearProblem, takes_fp8: bool) -> float:
    roundings = 4 if problem.dtype == torch.float16 else 2
    tolerance = rounding_tolerance(roundings)(problem, takes_fp8)
    if takes_fp8 or problem.activations == "fp8":
        return max(tolerance, 5e-3)  # Hopper's FP8 instruction keeps about 14 bits of each 128-term sum
    return tolerance


_DECODE_BLAS = Kernel("decode_blas", decode_blas_objections, build_from("eightfold.kernels.gemm.decode_blas"))
_SM90_W4A16 = sm90_w4a16_kernel()
_CUDA_W4A16 = Kernel("cuda_w4a16", four_bit.cuda_objections, build_from(four_bit.CUDA))
_TRITON_W4A16 = Kernel("triton_w4a16", four_bit.triton_w4a16_objections, build_from(four_bit.TRITON))

LINEAR = Op(
    name="linear",
    reference=linear,
    make_inputs=make_inputs,
    tolerance=gemm_tolerance,
    kernels=(
        Kernel("triton_gemv", gemv_objections, build_from("eightfold.kernels.gemm.gemv")),
        Kernel("torch", torch_objections, _build_torch),
        streaming_kernel(DENSE_STREAM),
        streaming_kernel(DENSE_STREAM, fp8_x=True),
        Kernel(
            "cuda_sm90",
            sm90_objections,
            build_from(DENSE_SM90),
            takes_fp8=True,
            tilings=tilings_from(DENSE_SM90),
            served_tilings=tilings_from(DENSE_SM90, "served_tilings"),
        ),
        Kernel(
            "cublaslt", cublaslt_objections, build_from("eightfold.kernels.gemm.cublaslt"), takes_fp8=True
        ),
        DEEPGEMM_LINEAR,
        FLASHINFER_LINEAR,
        Kernel(
            "triton_w8a8",
            w8a8_objections,
            build_from("eightfold.kernels.gemm.triton", "build_w8a8"),
            takes_fp8=True,
            tilings=tilings_from("eightfold.kernels.gemm.triton", "tilings_w8a8"),
        ),
        Kernel("cuda_sm75", dense_sm75_objections, build_from("eightfold.kernels.gemm.sm75.launch")),
        _SM90_W4A16,
        _CUDA_W4A16,
        _DECODE_BLAS,
        _TRITON_W4A16,
        Kernel("triton_narrow", narrow_objections, build_from("eightfold.kernels.gemm.narrow")),
        Kernel(
            "triton_w8a16",
            weight_only_objections,
            build_from("eightfold.kernels.gemm.triton"),
            tilings=tilings_from("eightfold.kernels.gemm.triton"),
        ),
    ),
    alias=four_bit_alias(linear_4bit, _SM90_W4A16, _CUDA_W4A16, _DECODE_BLAS, _TRITON_W4A16),
)
