"""What the public functions and modules require of their arguments."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import FP8, ScaleBlock, grid_shape

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def as_dense(tensor: Tensor) -> Tensor:
    """`tensor`, contiguous and aligned as in the trial. Another alignment would compile an untried binary."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_fp8(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in (FP8, torch.uint8):
        raise EightfoldError(f"{name} must be float8_e4m3fn, not {tensor.dtype}. quantize_fp8 makes one.")
    return tensor.view(FP8)


def as_block(block: Sequence[int], name: str = "block") -> ScaleBlock:
    try:
        sizes = [operator.index(size) for size in block]
    except TypeError:
        sizes = []
    if len(sizes) != 2 or min(sizes) < 1:
        given = "a tensor. Pass a bias by keyword" if isinstance(block, Tensor) else repr(block)
        raise EightfoldError(f"{name} must be two positive sizes, such as (128, 128), not {given}.")
    return sizes[0], sizes[1]


def as_grid(scale: Tensor, block: Sequence[int] | None, n: int, k: int) -> tuple[Tensor, ScaleBlock]:
    require_float("scale", scale.dtype)
    if block is not None:
        block_size = as_block(block)
        require_shape(
            f"scale (one per {block_size[0]}x{block_size[1]} block)", scale, grid_shape(n, k, block_size)
        )
    elif scale.numel() == 1:
        block_size = n, k
    elif scale.shape in ((n,), (n, 1)):
        block_size = 1, k
    else:
        raise EightfoldError(f"With block=None, scale needs 1 or {n} entries, not shape {[*scale.shape]}.")
    return as_dense(scale.float().reshape(grid_shape(n, k, block_size))), block_size


def require_float(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        if not isinstance(dtype, torch.dtype):
            raise EightfoldError(f"{name} must be a torch.dtype, such as torch.bfloat16, not {dtype!r}.")
        raise EightfoldError(f"{name} must be bfloat16, float16 or float32, not {dtype}.")


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise EightfoldError(f"{name} must be a tensor, not {type(value).__name__}.")


def require_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise EightfoldError(f"{name} must have shape {[*shape]}, not {[*tensor.shape]}.")
