"""Finds an FP8 weight's block size, from the config and the shape of its stored scales."""

from eightfold.checkpoint.formats import Scheme
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import ScaleBlock, grid_shape


def block_of(scheme: Scheme, scale_name: str, shape: tuple[int, ...], n: int, k: int) -> ScaleBlock:
    """Which of the config's block sizes a scale tensor has. Its shape alone would not determine one."""
    blocks = scheme.fp8_blocks_for(n, k)
    fitting = [block for block in blocks if shape in _stored_shapes(grid_shape(n, k, block))]
    if len(fitting) == 1:
        return fitting[0]
    if not blocks:
        raise EightfoldError(f"{scale_name!r} scales an FP8 weight, but the config has only 4-bit formats.")
    if fitting:
        raise EightfoldError(f"{scale_name!r} fits more than one of the config's block sizes: {fitting}.")
    expected = " or ".join(str([*grid_shape(n, k, block)]) for block in blocks)
    raise EightfoldError(f"Tensor {scale_name!r} has shape {[*shape]}, but the config implies {expected}.")


def _stored_shapes(grid: tuple[int, int]) -> set[tuple[int, ...]]:
    """The shapes that a stored scale grid may have. ModelOpt's is 4-D; others drop axes of length 1."""
    rows, columns = grid
    shapes: set[tuple[int, ...]] = {grid, (rows, 1, columns, 1)}
    if columns == 1:
        shapes.add((rows,))
    if grid == (1, 1):
        shapes.add(())
    return shapes


def fused_expert_blocks(
    scheme: Scheme, name: str, count: int, n: int, k: int, input_major: bool
) -> dict[tuple[int, ...], ScaleBlock]:
    """Maps each shape that the scales of fused experts may have to the block size that it implies."""
    blocks: dict[tuple[int, ...], ScaleBlock] = {}
    for block in reversed(scheme.fp8_blocks_for(n, k)):
        rows, columns = grid_shape(n, k, block)
        shape = (count, columns, rows) if input_major else (count, rows, columns)
        blocks[shape] = block
        # ModelOpt gives its grid an output-major shape, yet encodes as if it were input-major.
        blocks[count, rows, 1, columns, 1] = block
    # fbgemm has one scale per output channel: on the last axis for gate_up, on the middle axis for down.
    per_channel: list[tuple[int, ...]] = [(count, n)]
    if input_major:
        per_channel.append((count, 1, n))
    if name.endswith("down_proj") or not input_major:
        per_channel.append((count, n, 1))
    per_tensor = [(), (1,), (count,), (count, 1), (count, 1, 1)]
    blocks |= dict.fromkeys(per_channel, (1, k))
    blocks |= dict.fromkeys(per_tensor, (n, k))
    return blocks
