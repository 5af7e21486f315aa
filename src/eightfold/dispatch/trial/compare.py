"""Comparing a kernel's result with the reference's."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# Rounding differences move a few FP8 codes by one. A cast that truncates moves half of them.
_MAX_MOVED_CODES = 0.3
# In a result of one row, a column is an outlier if its error exceeds the others' by this many interquartile
# ranges. Rounding in a 4-bit kernel reaches 6 on random weights, and rarely 30 on real ones, whose rows
# differ in magnitude.
_OUTLIER_FENCE = 32
_TYPICAL_CODE = 160  # the standard deviation of 128 normal values, scaled so that the largest is 448


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Every tensor in a result or an argument list, depth first."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to every tensor in it."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def same_bits(first: Any, second: Any) -> bool:
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    matches: dict[torch.device, list[Tensor]] = {}  # read together, as each read waits for the GPU
    for a, b in zip(tensors_in(first), tensors_in(second), strict=True):
        if (a.shape, a.itemsize, a.device) != (b.shape, b.itemsize, b.device):
            return False
        if a is not b:
            same = a.view(integers[a.itemsize]) == b.view(integers[b.itemsize])
            matches.setdefault(a.device, []).append(same.all())
    return all(torch.stack(each).all() for each in matches.values())


def _outline(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}({', '.join(map(_outline, value))})"
    return "Tensor" if isinstance(value, Tensor) else type(value).__name__


def mismatch(actual: Any, expected: Any, tolerance: float, sums_may_cancel: bool = False) -> str | None:
    """How two results differ, in one line, or None if they agree."""
    if _outline(actual) != _outline(expected):
        return f"returned {_outline(actual)}, expected {_outline(expected)}"
    ours = list(tensors_in(actual))
    theirs = list(tensors_in(expected))
    for index, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        if problem := _tensor_mismatch(got, want, tolerance, sums_may_cancel):
            return f"tensor {index}: {problem}" if len(theirs) > 1 else problem
    return None


def _tensor_mismatch(got: Tensor, want: Tensor, tolerance: float, sums_may_cancel: bool) -> str | None:
    if (got.shape, got.dtype, got.device) != (want.shape, want.dtype, want.device):
        forms = [f"{t.dtype} {list(t.shape)} on {t.device}" for t in (got, want)]
        return f"returned {forms[0]}, expected {forms[1]}"
    if same_bits(got, want):  # far cheaper than what follows, and true of most arguments
        return None
    if not want.is_floating_point():
        return "integers differ"
    got = torch.atleast_2d(got.reshape(-1, *got.shape[-1:]))
    want = torch.atleast_2d(want.reshape(-1, *want.shape[-1:]))
    if want.dtype.itemsize == 1:
        return _code_mismatch(got, want, tolerance * _TYPICAL_CODE if sums_may_cancel else 0)
    limits = torch.finfo(want.dtype)
    return _value_mismatch(got.double(), want.double(), tolerance, limits.smallest_normal * limits.eps)


def _code_mismatch(got: Tensor, want: Tensor, slack: float) -> str | None:
    """FP8 codes may be adjacent, or any distance apart if their values differ by at most `slack`."""

    def ordinal(codes: Tensor) -> Tensor:
        """The position of each code when all codes are sorted by value."""
        byte = codes.view(torch.uint8).int()
        return torch.where(byte < 128, byte, 128 - byte)

    if not torch.equal(got.float().isnan(), want.float().isnan()):
        return "NaN among the FP8 codes"
    distance = (ordinal(got) - ordinal(want)).abs()
    if slack:
        distance[(got.float() - want.float()).abs() <= slack] = 0
    if distance.max() > 1:
        row, column = divmod(int(distance.argmax()), distance.shape[1])
        return f"row {row}, column {column} is {int(distance.max())} FP8 codes off"
    moved = float(distance.float().mean())
    return f"{moved:.0%} of the FP8 codes are one off" if moved > _MAX_MOVED_CODES else None


def _value_mismatch(got: Tensor, want: Tensor, tolerance: float, finest_step: float) -> str | None:
    """Judges each row and each column on its own: one score for the whole would hide a bad tile.

    If every row is within the tolerance, so is the whole tensor.
    """
    stale = ~want.isfinite()  # memory that neither side should have touched, or a true overflow
    wrong = stale == got.isfinite()
    # Among subnormals, rounding the other way is a large relative error and no fault.
    error = ((got - want).abs() - finest_step).clamp(min=0).masked_fill(stale, 0)
    finite = want.masked_fill(stale, 0)

    # With rows at unit length an outlier row cannot mask the others, and a zero row must be exact.
    row_size = finite.norm(dim=1, keepdim=True).clamp(min=1e-100)
    error = error / row_size
    finite = finite / row_size
    # A short column can cancel to almost nothing, so its norm is raised to that of a typical column.
    column_size = finite.norm(dim=0)
    column_size = column_size.clamp(min=column_size.square().mean().sqrt().clamp(min=1e-100))
    by_row = error.norm(dim=1)
    by_column = error.norm(dim=0) / column_size
    if not (wrong.any() | (by_row.max() > tolerance) | (by_column.max() > tolerance)):  # one wait for the GPU
        return None
    if wrong.any():
        row, column = wrong.nonzero()[0].tolist()
        return f"row {row}, column {column} is {got[row, column]:.4g}, expected {want[row, column]:.4g}"
    column_tolerance = max(tolerance, _noise_ceiling(by_column, row_size))
    limits = ("row", by_row, tolerance), ("column", by_column, column_tolerance)
    for axis, errors, allowed in limits:
        if errors.max() > allowed:
            worst = int(errors.argmax())
            return f"{axis} {worst} has relative error {errors[worst]:.2g} (allowed {allowed:.2g})"
    return None


def _noise_ceiling(by_column: Tensor, row_size: Tensor) -> float:
    """The largest error that rounding noise can plausibly give one column, however many there are.

    A row's error is a mean over all its columns, but in a step of one token a column's error is a single
    draw, and the worst of 25,000 draws is several times their mean. So a column must also be an outlier
    among the columns. With more rows their errors bunch together, and this falls below the tolerance.
    """
    # Padding rows are copies of one another, with the same error, so together they count as one draw.
    _, copies = row_size.unique(return_counts=True)
    draws = float(copies.sum() ** 2 / copies.square().sum())
    lower, upper = by_column.quantile(by_column.new_tensor([0.25, 0.75])).tolist()
    return float(upper + _OUTLIER_FENCE / math.sqrt(draws) * (upper - lower))
