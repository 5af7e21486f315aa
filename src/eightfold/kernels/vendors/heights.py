"""Keeps a library's GEMM to the binaries that were tried.

Both libraries pick a binary by the number of rows, and compile it if it is new. So they are only ever given
a few fixed numbers of rows, the *heights*, each of which has a trial. Other inputs are cut up and padded.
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


class Height(NamedTuple):
    rows: int


def dense_heights(problem: "LinearProblem", device: Device) -> list[Height]:
    """The tallest comes first."""
    if problem.tokens.high is None:
        return [Height(rows) for rows in _DENSE_ROWS]
    return [Height(problem.tokens.high)]


def grouped_heights(problem: "GroupedProblem", device: Device) -> list[Height]:
    if problem.tokens.high is None:
        return [Height(rows) for rows in _GROUPED_ROWS]
    return [Height(most_grouped_rows(problem.tokens.high * problem.top_k, problem.experts))]


def most_grouped_rows(pairs: int, experts: int) -> int:
    """The rows that the worst routing needs, once each expert's are aligned."""
    rows = pairs + min(experts, pairs) * (EXPERT_ALIGNMENT - 1)
    return cdiv(rows, EXPERT_ALIGNMENT) * EXPERT_ALIGNMENT


def cut(rows: int, heights: Sequence[Height]) -> list[slice]:
    """Pieces that cover `rows`, the tallest first. Only the last may reach beyond them."""
    pieces = []
    start = 0
    while start < rows:
        height = next((each for each in heights if start + each.rows <= rows), heights[-1])
        pieces.append(slice(start, start + height.rows))
        start += height.rows
    return pieces


def padded_pieces(x: Quantized, pieces: list[slice]) -> Iterator[tuple[slice, Quantized]]:
    """Each piece with its rows of `x`, whose codes are contiguous. Padding rows hold anything."""
    for piece in pieces:
        rows = piece.stop - piece.start
        yield piece, Quantized(_padded(x.codes[piece], rows).contiguous(), _padded(x.scale[piece], rows))


def _padded(matrix: Tensor, rows: int) -> Tensor:
    if len(matrix) == rows:
        return matrix
    padded = matrix.new_empty((rows, matrix.shape[1]))
    padded[: len(matrix)] = matrix
    return padded


def at_heights(multiply: Callable[..., Tensor], heights: list[Height]) -> Run:
    """Gives `multiply` the heights as its first argument.

    The first call runs each height, so that no later call waits for the disk or the compiler.
    """
    unloaded = heights.copy() if len(heights) > 1 else []

    def run(*arguments: Any) -> Tensor:
        while unloaded:
            multiply([unloaded.pop()], *arguments)
        return multiply(heights, *arguments)

    return run


def dense_gemm(
    launch: Callable[[Quantized, Tensor, Tensor, Tensor], object],
    problem: "LinearProblem",
    device: Device,
    tiling: Height | None,
) -> Run:
    """A kernel for `linear`, from a library's `launch(x, weight, scale, out)`."""

    def multiply(heights: list[Height], x: Quantized, weight: Tensor, scale: Tensor, *_: object) -> Tensor:
        rows = len(x.codes)
        pieces = cut(rows, heights)
        weight = weight.contiguous()
        out = weight.new_empty((pieces[-1].stop, problem.n), dtype=problem.dtype)
        for piece, part in padded_pieces(x, pieces):
            launch(part, weight, scale, out[piece])
        return out[:rows]

    return at_heights(multiply, [tiling] if tiling else dense_heights(problem, device))
