"""Keeps a library's GEMM to the binaries that were tried.

Both libraries pick a binary by the number of rows, and compile it if it is new. So they are only ever given
a few fixed row counts, each of which has a trial. Other inputs are cut up and padded.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import Quantized, cdiv

if TYPE_CHECKING:
    from eightfold.kernels.gemm.op import LinearProblem
    from eightfold.kernels.moe.op import GroupedProblem

EXPERT_ALIGNMENT = 128  # in DeepGEMM's grouped layout, each expert's rows start at a multiple of this

# For the last bucket, which has no upper limit.
_DENSE_ROWS = (4096, 1024, 256)
_GROUPED_ROWS = (32_768, 8192, 2048)


class RowCount(NamedTuple):
    rows: int


def dense_row_counts(problem: "LinearProblem", device: Device) -> list[RowCount]:
    """The largest comes first."""
    if problem.tokens.high is None:
        return [RowCount(rows) for rows in _DENSE_ROWS]
    return [RowCount(problem.tokens.high)]


def grouped_row_counts(problem: "GroupedProblem", device: Device) -> list[RowCount]:
    if problem.tokens.high is None:
        return [RowCount(rows) for rows in _GROUPED_ROWS]
    return [RowCount(most_grouped_rows(problem.tokens.high * problem.top_k, problem.experts))]


def most_grouped_rows(pairs: int, experts: int) -> int:
    """The rows that the worst routing needs, once each expert's are aligned."""
    rows = pairs + min(experts, pairs) * (EXPERT_ALIGNMENT - 1)
    return cdiv(rows, EXPERT_ALIGNMENT) * EXPERT_ALIGNMENT


def cut(rows: int, row_counts: Sequence[RowCount]) -> list[slice]:
    """Pieces that cover `rows`, the largest first. Only the last may reach beyond them."""
    pieces = []
    start = 0
    while start < rows:
        count = next((each for each in row_counts if start + each.rows <= rows), row_counts[-1])
        pieces.append(slice(start, start + count.rows))
        start += count.rows
    return pieces


def padded_pieces(x: Quantized, pieces: list[slice]) -> Iterator[tuple[slice, Quantized]]:
    """Each piece with its rows of `x`, whose codes are contiguous. Padding rows hold anything."""
    for piece in pieces:
        rows = piece.stop - piece.start
        yield piece, Quantized(_padded(x.codes[piece], rows).contiguous(), _padded(x.scale[piece], rows))


def for_tma(x: Quantized) -> tuple[Tensor, Tensor]:
    """The codes, and column-major scales. Every row count is a multiple of 4, so each column is aligned."""
    rows, groups = x.scale.shape
    return x.codes, x.scale.new_empty((groups, rows)).T.copy_(x.scale)


def _padded(matrix: Tensor, rows: int) -> Tensor:
    if len(matrix) == rows:
        return matrix
    padded = matrix.new_empty((rows, matrix.shape[1]))
    padded[: len(matrix)] = matrix
    return padded


def at_row_counts(multiply: Callable[..., Tensor], row_counts: list[RowCount]) -> Run:
    """Gives `multiply` the row counts as its first argument.

    The first call runs each count, so that no later call waits for the disk or the compiler.
    """
    unloaded = row_counts.copy() if len(row_counts) > 1 else []

    def run(*arguments: Any) -> Tensor:
        while unloaded:
            multiply([unloaded.pop()], *arguments)
        return multiply(row_counts, *arguments)

    return run


def dense_gemm(
    launch: Callable[[Quantized, Tensor, Tensor, Tensor], object],
    problem: "LinearProblem",
    device: Device,
    tiling: RowCount | None,
) -> Run:
    """A kernel for `linear`, from a library's `launch(x, weight, scale, out)`."""

    def multiply(
        row_counts: list[RowCount], x: Quantized, weight: Tensor, scale: Tensor, *_: object
    ) -> Tensor:
        rows = len(x.codes)
        pieces = cut(rows, row_counts)
        weight = weight.contiguous()
        out = weight.new_empty((pieces[-1].stop, problem.n), dtype=problem.dtype)
        for piece, part in padded_pieces(x, pieces):
            launch(part, weight, scale, out[piece])
        return out[:rows]

    return at_row_counts(multiply, [tiling] if tiling else dense_row_counts(problem, device))
