"""The FP8 kernels as `torch.library` custom ops, which bind a shape on its first call.

They work on the CPU and the GPU, under `torch.compile` and inside CUDA graphs, for inference only. An FP8
argument is `float8_e4m3fn`, or the same bytes as `uint8`.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from eightfold.dispatch.on_demand import bind_on_demand
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import FP8, GROUP, Quantized, ScaleBlock, cdiv
from eightfold.kernels.gemm.op import LINEAR, LinearProblem, bucket_of
from eightfold.kernels.rowwise.op import QUANTIZE, QuantizeProblem
from eightfold.ops.checks import as_block, as_fp8, as_grid, require_float, require_shape
from eightfold.ops.no_gradients import refuse_gradients


# In a schema, `int[2]? block=128` is the only spelling of an optional block_size that defaults to (128, 128).
@torch.library.custom_op(
    "eightfold::fp8_linear",
    mutates_args=(),
    schema="(Tensor x, Tensor weight, Tensor scale, int[2]? block=128, Tensor? bias=None) -> Tensor",
)
def fp8_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    block: Sequence[int] | None = (128, 128),
    bias: Tensor | None = None,
) -> Tensor:
    """`x @ (weight * scale).T + bias`, for float `x` [..., K] and an FP8 `weight` [N, K].

    `scale` has one entry per `block` of the weight; with `block=None`, one per tensor or per row. Above 16
    rows, a GPU with FP8 hardware quantizes 16-bit `x` as `quantize_fp8` does.
    """
    require_float("x", x.dtype)
    return _multiply(x, None, weight, scale, block, bias, x.dtype)


@torch.library.custom_op(
    "eightfold::scaled_mm",
    mutates_args=(),
    schema="(Tensor xq, Tensor x_scale, Tensor weight, Tensor scale, int[2]? block=128, "
    "ScalarType out_dtype=bfloat16) -> Tensor",
)
def scaled_mm(
    xq: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    scale: Tensor,
    block: Sequence[int] | None = (128, 128),
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`fp8_linear` for FP8 `xq` [M, K], whose `x_scale` is [M, ceil(K / 128)] with any strides."""
    require_float("out_dtype", out_dtype)
    return _multiply(as_fp8("xq", xq), x_scale, weight, scale, block, None, out_dtype)


@torch.library.custom_op(
    "eightfold::quantize_fp8", mutates_args=(), schema="(Tensor t, int[] block=[1, 128]) -> (Tensor, Tensor)"
)
def quantize_fp8(t: Tensor, block: Sequence[int] = (1, 128)) -> tuple[Tensor, Tensor]:
    """FP8 codes in the shape of `t`, and a float32 scale for each `block` of its last two axes.

    Each block's largest magnitude becomes 448, and `t` is about `codes * scale`.
    """
    require_float("t", t.dtype)
    block_size = as_block(block)
    scale_shape = _scale_shape(t, block_size)
    if t.numel() == 0:
        return t.new_empty(t.shape, dtype=FP8), t.new_empty(scale_shape, dtype=torch.float32)
    problem = QuantizeProblem(dtype=t.dtype, width=t.shape[-1], block=block_size)
    with torch.cuda.device_of(t):
        codes, scale = bind_on_demand(QUANTIZE, problem, t.device).run(_as_rows(t), block_size)
    return codes.view(t.shape), scale.reshape(scale_shape).contiguous()


@fp8_linear.register_fake
def _(x: Tensor, weight: Tensor, scale: Tensor, block: object = None, bias: object = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@scaled_mm.register_fake
def _(
    xq: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    scale: Tensor,
    block: object = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    return xq.new_empty((*xq.shape[:-1], weight.shape[0]), dtype=out_dtype)


@quantize_fp8.register_fake
def _(t: Tensor, block: Sequence[int] = (1, 128)) -> tuple[Tensor, Tensor]:
    scale_shape = _scale_shape(t, as_block(block))
    return t.new_empty(t.shape, dtype=FP8), t.new_empty(scale_shape, dtype=torch.float32)


for _op in (fp8_linear, scaled_mm, quantize_fp8):
    refuse_gradients(_op)


def _multiply(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    block: Sequence[int] | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    weight = as_fp8("weight", weight)
    if weight.dim() != 2 or weight.numel() == 0 or x.shape[-1:] != weight.shape[1:]:
        raise EightfoldError(
            f"Expected x [..., K] and weight [N, K], got {[*x.shape]} and {[*weight.shape]}."
        )
    for name, tensor in (("x_scale", x_scale), ("weight", weight), ("scale", scale), ("bias", bias)):
        if tensor is not None and tensor.device != x.device:
            raise EightfoldError(f"{name} is on {tensor.device}, but the activations are on {x.device}.")
    n, k = weight.shape
    scale, block_size = as_grid(scale, block, n, k)
    if bias is not None:
        require_shape("bias", bias, (n,))
        bias = _as_rows(bias.to(dtype))[0]
    if x_scale is not None:
        require_shape("x_scale", x_scale, (*x.shape[:-1], cdiv(k, GROUP)))
    shape = (*x.shape[:-1], n)
    m = math.prod(x.shape[:-1])
    if m == 0:
        return x.new_empty(shape, dtype=dtype)

    problem = LinearProblem(
        dtype=dtype,
        tokens=bucket_of(m),
        n=n,
        k=k,
        block=block_size,
        bias=bias is not None,
        activations="either" if x_scale is None else "fp8",
    )
    # Autocast would change the types inside plain PyTorch kernels.
    with torch.cuda.device_of(x), torch.autocast(x.device.type, enabled=False):
        binding = bind_on_demand(LINEAR, problem, x.device)
        rows: Tensor | Quantized = _as_rows(x)
        if x_scale is not None:
            rows = Quantized(_as_rows(x), x_scale.float().reshape(m, -1))
        elif binding.kernel.takes_fp8:
            quantizer = bind_on_demand(QUANTIZE, QuantizeProblem(dtype=dtype, width=k), x.device)
            rows = quantizer.run(rows, (1, GROUP))
        out: Tensor = binding.run(rows, _as_rows(weight), scale, block_size, bias, dtype)
    return out.view(shape)


def _as_rows(tensor: Tensor) -> Tensor:
    """`tensor` as a matrix, aligned as in the trial. Another alignment would compile an untried binary.

    A column slice of a wider tensor is not copied if it is aligned.
    """
    rows = tensor.reshape(-1, tensor.shape[-1])
    is_dense = rows.stride(0) == rows.shape[1]
    is_aligned_slice = rows.stride(0) % 16 == 0 and rows.shape[1] % 16 == 0
    if (is_dense or is_aligned_slice) and rows.stride(1) == 1 and rows.data_ptr() % 16 == 0:
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


def _scale_shape(t: Tensor, block: ScaleBlock) -> tuple[int, ...]:
    if t.dim() == 0 or (block[0] > 1 and t.dim() != 2):
        raise EightfoldError(f"Cannot cut shape {[*t.shape]} into blocks of {block}; pass a 2-D tensor.")
    rows = t.shape[:-1] if block[0] == 1 else (cdiv(t.shape[0], block[0]),)
    return (*rows, cdiv(t.shape[-1], block[1]))
