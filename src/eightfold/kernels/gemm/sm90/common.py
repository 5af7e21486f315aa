"""What the launchers of Hopper's two GEMMs share."""

from torch import Tensor


def wgmma_macros(
    columns: int, types: str = "k32.f32.e4m3.e4m3", in_registers: bool = False
) -> dict[str, str]:
    """wgmma's inline assembly lists every accumulator register, which C++ cannot generate from a width.

    The tall operand is one descriptor, or four values if it is `in_registers`.
    """
    registers = range(columns // 2)
    sums = ", ".join(f"%{index}" for index in registers)
    *tall, narrow = (f"%{len(registers) + index}" for index in range(5 if in_registers else 2))
    tall_operand = f"{{{', '.join(tall)}}}" if in_registers else tall[0]
    return {
        "WGMMA_ARGUMENTS": f'"m64n{columns}{types} {{{sums}}}, {tall_operand}, {narrow}"',
        "WGMMA_OUTPUTS": ", ".join(f'"+f"(sum[{index}])' for index in registers),
    }


def with_aligned_rows(matrix: Tensor) -> Tensor:
    """Copies `matrix` unless its rows are 16-byte aligned, as TMA needs. Only unusual views are copied."""
    aligned = matrix.stride(0) * matrix.itemsize % 16 == 0 and matrix.data_ptr() % 16 == 0
    rows_overlap = matrix.stride(0) < matrix.shape[1]
    if not aligned or rows_overlap:
        return matrix.new_empty(matrix.shape).copy_(matrix)
    return matrix
