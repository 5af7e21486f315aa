"""What the launchers of Hopper's two GEMMs share."""

from torch import Tensor


def wgmma_macros(columns: int) -> dict[str, str]:
    """The instruction names each register of its sum, which C++ cannot spell for any width."""
    registers = range(columns // 2)
    sums = ", ".join(f"%{index}" for index in registers)
    operands = f"{{{sums}}}, %{len(registers)}, %{len(registers) + 1}"
    return {
        "WGMMA_ARGUMENTS": f'"m64n{columns}k32.f32.e4m3.e4m3 {operands}"',
        "WGMMA_OUTPUTS": ", ".join(f'"+f"(sum[{index}])' for index in registers),
    }


def with_aligned_rows(matrix: Tensor) -> Tensor:
    """TMA needs it, and only an odd slice of a wider tensor lacks it."""
    if (matrix.stride(0) * matrix.itemsize | matrix.data_ptr()) % 16 or matrix.stride(0) < matrix.shape[1]:
        return matrix.new_empty(matrix.shape).copy_(matrix)
    return matrix
