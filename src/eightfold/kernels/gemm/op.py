"""x @ weight.T + bias, for weights of every format."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Bucket, Device, Draw, Kernel, Op, Problem, Run, build_from, tilings_from
from eightfold.dispatch.op import TUNED_AS
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.common.fp8 import GROUP, Quantized, ScaleBlock, cdiv, dequantize, quantize
from eightfold.kernels.gemm.four_bit import objections as four_bit
from eightfold.kernels.gemm.four_bit.alias import Coding, coded_weight, four_bit_alias
from eightfold.kernels.gemm.four_bit.codes import Table, usual_table
from eightfold.kernels.gemm.weight import Weight, WeightFormat

_EDGES = (4, 16, 32, 64, 128, 256, 512)
BUCKETS = tuple(Bucket(low + 1, high) for low, high in zip((0, *_EDGES), (*_EDGES, None), strict=True))

DENSE_STREAM = "eightfold.kernels.gemm.sm90.stream"
DENSE_SM90 = "eightfold.kernels.gemm.sm90.launch"

_SM75_TOKENS = 128
_FP8_DOT_DEPTH = 32  # the K of one FP8 matrix instruction
_LARGE_STEP = 4096  # the token count that represents the last bucket, which has no upper limit
_LM_HEAD_ELEMENTS = 2**28  # only an LM head has a weight this large
_NARROW_ROWS = 128
_NARROW_WIDTHS = range(1024, 8192 + 1)  # a row fills a thread block, and fits in its registers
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
        return f"{self.n}x{self.k} {self.format.describe(self.n, self.k)}" + (", bias" if self.bias else "")

    def private_features(self) -> list[str]:
        return self.features_besides_format() + (["4-bit weights"] if self.table else [])

    def features_besides_format(self) -> list[str]:
        """The private features that do not depend on the weight's format."""
        return []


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


def streams_lm_head(problem: LinearProblem, device: Device) -> bool:
    """Whether this is a 16-bit LM head on Hopper, with so few tokens that reading it takes all the time."""
    is_16_bit = problem.block is None and problem.dtype != torch.float32
    is_lm_head = problem.n * problem.k >= _LM_HEAD_ELEMENTS
    return device.capability == 90 and is_16_bit and is_lm_head and problem.rows <= 64


def _torch_objections(problem: LinearProblem, device: Device) -> list[str]:
    if not _narrow_objections(problem, device):
        return ["it would not overlap the launches around so short a GEMM"]
    if problem.block is not None:
        return ["the weight is quantized"]
    if not device.is_gpu and problem.dtype != torch.float32 and problem.tokens.low > 1:
        return ["most CPUs multiply this many tokens faster in float32"]
    if streams_lm_head(problem, device):
        return ["Triton reads so large a weight faster"]
    return []


def _narrow_objections(problem: LinearProblem, device: Device) -> list[str]:
    if problem.block is not None:
        return ["the weight is quantized"]
    if device.capability != 90:
        return ["for sm_90 only"]
    is_narrow = problem.n <= _NARROW_ROWS and problem.k in _NARROW_WIDTHS
    is_plain = problem.constant_weight and problem.dtype != torch.float32 and not problem.bias
    if not (is_narrow and is_plain and problem.is_memory_bound):
        return ["for few tokens, and a model's narrow 16-bit weight without a bias"]
    return []


def _build_torch(problem: LinearProblem, device: Device) -> Run:
    return lambda x, weight, scale, block, bias=None, out_dtype=None: F.linear(x, weight, bias)


def w8a8_objections(problem: LinearProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if device.runs_triton and device.fp8 is None:
        objections.append(f"{device.arch} has no FP8 matrix instruction")
    return objections + _fp8_dot_objections(problem)


def _fp8_dot_objections(problem: LinearProblem) -> list[str]:
    objections = []
    if problem.block is None or problem.table:
        objections.append("the weight is not FP8")
    elif problem.block[1] < problem.k and math.gcd(problem.block[1], GROUP) < _FP8_DOT_DEPTH:
        objections.append(f"scale blocks of {problem.block[1]} are too fine for the FP8 matrix instruction")
    elif problem.activations == "float":
        objections.append("the checkpoint is weight-only")
    elif problem.activations == "either":
        if problem.dtype == torch.float32:
            objections.append("float32 keeps activations unquantized")
        elif problem.is_memory_bound:
            objections.append("so few tokens keep 16-bit activations")
    return objections


def sm90_objections(problem: LinearProblem, device: Device) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    objections = _fp8_dot_objections(problem)
    if objections or problem.block is None:
        return objections
    rows, columns = problem.block
    in_blocks = (rows % 16 == 0 or rows >= problem.n) and (columns == GROUP or columns >= problem.k)
    per_row = rows == 1 and columns >= problem.k
    if not in_blocks and not per_row:
        objections.append(f"needs a scale for each row, or for blocks of 16n rows by {GROUP} or all columns")
    if problem.k % 16 or problem.n % 8:
        objections.append("TMA needs rows of whole 16-byte pieces")
    if problem.dtype == torch.float32:
        objections.append("writes 16-bit results only")
    max_tiles = problem.matrices * cdiv(problem.rows, 128) * cdiv(problem.n, 16)
    if max_tiles < device.sm_count and problem.k > 4096:
        objections.append("does not split K, which so few tiles need")
    return objections


def _cublaslt_objections(problem: LinearProblem, device: Device) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    objections = _fp8_dot_objections(problem)
    if objections or problem.block is None:
        return objections
    if problem.block[1] < problem.k or 1 < problem.block[0] < problem.n:
        objections.append("for one scale in all or one for each row")
    if problem.n % GROUP or problem.k % GROUP:
        objections.append(f"needs a weight of whole {GROUP}x{GROUP} blocks")
    if problem.bias or problem.dtype == torch.float32:
        objections.append("writes 16-bit results with no bias only")
    if problem.tokens.high is not None:
        objections.append("too few tokens to pay for rearranging the scales")
    return objections


def _streaming_objections(problem: LinearProblem, device: Device, max_rows: int) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    if problem.block is None or problem.table:
        return ["the weight is not FP8"]
    if problem.rows > max_rows:
        return ["for few tokens only"]
    objections = []
    if problem.block[1] < problem.k and (problem.block[0] % 8 or problem.block[1] != GROUP):
        objections.append(f"needs a scale for whole rows, or for blocks of 8n rows by {GROUP} columns")
    if problem.k % 64 or problem.k < GROUP or problem.n % 16:
        objections.append(f"needs a weight of whole 16x64 pieces, at least {GROUP} wide")
    return objections


def _stream_w8a16_objections(problem: LinearProblem, device: Device) -> list[str]:
    objections = _streaming_objections(problem, device, max_rows=16)
    if objections:
        return objections
    if problem.dtype != torch.bfloat16 or problem.activations == "fp8":
        return ["takes bfloat16 activations only"]
    return []


def _norm_stream_objections(problem: LinearProblem, device: Device) -> list[str]:
    objections = _stream_w8a16_objections(problem, device)
    if not objections and problem.k % GROUP:
        return [f"norms whole groups of {GROUP} only"]
    return objections


def _stream_w8a8_objections(problem: LinearProblem, device: Device) -> list[str]:
    # With many tokens, x leaves little room for weights in the ring buffer. But a small N needs split-K,
    # which cuda_sm90 lacks, so there this kernel takes more tokens.
    rows_per_sm = problem.n / device.sm_count
    if rows_per_sm <= 8:
        max_rows = 128
    elif rows_per_sm <= 32:
        max_rows = 64
    else:
        max_rows = 32
    objections = _streaming_objections(problem, device, max_rows) or _fp8_dot_objections(problem)
    if not objections and problem.dtype == torch.float32:
        return ["writes 16-bit results only"]
    return objections


def streaming_kernel(module: str, **form: bool) -> Kernel:
    """A variant of the weight-streaming kernel. `module` launches it, as a dense or a grouped GEMM."""
    fp8_x = form.get("fp8_x", False)
    w8a16_objections = _norm_stream_objections if form.get("norm") else _stream_w8a16_objections
    return Kernel(
        "stream_w8a8" if fp8_x else "stream_w8a16",
        _stream_w8a8_objections if fp8_x else w8a16_objections,
        partial(build_from(module), **form),
        takes_fp8=fp8_x,
        tilings=partial(tilings_from(module), **form),
    )


def weight_only_objections(problem: LinearProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if problem.table:
        objections.append("the weight is 4-bit")
    if problem.activations == "fp8":
        objections.append("the activations are already FP8")
    return objections


def sm75_objections(problem: LinearProblem, device: Device) -> list[str]:
    if device.capability != 75:
        return ["for sm_75 only"]
    if problem.table:
        return ["the weight is 4-bit"]
    if problem.dtype != torch.float16 or problem.activations == "fp8":
        return ["takes float16 activations only"]
    if problem.block and problem.block[1] < problem.k and problem.block[1] % 64:
        return ["needs scale blocks that are a multiple of 64 wide"]
    return []


def _dense_sm75_objections(problem: LinearProblem, device: Device) -> list[str]:
    objections = sm75_objections(problem, device)
    if not objections and problem.tokens.low > _SM75_TOKENS:
        return ["rereads the weight for every 32 tokens"]
    return objections


def _decode_blas_objections(problem: LinearProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if problem.activations == "fp8":
        objections.append("the activations are already FP8")
    is_large_step = problem.rows > four_bit.FEW_TOKENS if problem.table else problem.tokens.high is None
    if problem.block is None:
        objections.append("the weight is not quantized")
    # On sm_75 the next candidate, Triton, has no tensor cores. So this kernel wins there at any size.
    elif not is_large_step and device.capability != 75:
        objections.append("too few tokens to pay for decoding")
    return objections


def gemm_tolerance(problem: LinearProblem, takes_fp8: bool) -> float:
    roundings = 4 if problem.dtype == torch.float16 else 2
    tolerance = rounding_tolerance(roundings)(problem, takes_fp8)
    if takes_fp8 or problem.activations == "fp8":
        return max(tolerance, 5e-3)  # Hopper's FP8 instruction keeps about 14 bits of each 128-term sum
    return tolerance


_DECODE_BLAS = Kernel(
    "decode_blas", _decode_blas_objections, build_from("eightfold.kernels.gemm.decode_blas")
)
_CUDA_W4A16 = Kernel("cuda_w4a16", four_bit.cuda_objections, build_from(four_bit.CUDA))
_TRITON_W4A16 = Kernel("triton_w4a16", four_bit.triton_w4a16_objections, build_from(four_bit.TRITON))

LINEAR = Op(
    name="linear",
    reference=linear,
    make_inputs=make_inputs,
    tolerance=gemm_tolerance,
    kernels=(
        Kernel("torch", _torch_objections, _build_torch),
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
            "cublaslt", _cublaslt_objections, build_from("eightfold.kernels.gemm.cublaslt"), takes_fp8=True
        ),
        Kernel(
            "triton_w8a8",
            w8a8_objections,
            build_from("eightfold.kernels.gemm.triton", "build_w8a8"),
            takes_fp8=True,
            tilings=tilings_from("eightfold.kernels.gemm.triton", "tilings_w8a8"),
        ),
        Kernel("cuda_sm75", _dense_sm75_objections, build_from("eightfold.kernels.gemm.sm75.launch")),
        _CUDA_W4A16,
        _DECODE_BLAS,
        _TRITON_W4A16,
        Kernel("triton_narrow", _narrow_objections, build_from("eightfold.kernels.gemm.narrow")),
        Kernel(
            "triton_w8a16",
            weight_only_objections,
            build_from("eightfold.kernels.gemm.triton"),
            tilings=tilings_from("eightfold.kernels.gemm.triton"),
        ),
    ),
    alias=four_bit_alias(linear_4bit, _CUDA_W4A16, _DECODE_BLAS, _TRITON_W4A16),
)
