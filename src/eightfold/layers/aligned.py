"""Making a slice of a tensor fit to be a kernel's input."""

import torch
from torch import Tensor


def aligned_rows(rows: Tensor) -> Tensor:
    """The matrix `rows`, copied unless it is dense and 16-byte aligned, as a kernel's trial inputs are."""
    is_dense = rows.stride() == (rows.shape[1], 1)
    if is_dense and rows.data_ptr() % 16 == 0:
        return rows
    return rows.clone(memory_format=torch.contiguous_format)
