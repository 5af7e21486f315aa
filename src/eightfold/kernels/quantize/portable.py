"""Activation quantization in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels import fp8
from eightfold.kernels.quantize import QuantizeProblem
from eightfold.kernels.triton_binaries import for_any_tensor_size
from eightfold.kernels.triton_common import GROUP, RowOutput, overlapping, store_row, take_turn

_GROUPS_PER_PROGRAM = 16  # with fewer, a large step waits for programs to start and not for memory


@for_any_tensor_size
@triton.jit
def _quantize(
    X: tl.tensor,
    Codes: tl.tensor,
    Scale: tl.tensor,
    x_stride: int,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    row = tl.program_id(0).to(tl.int64)  # tokens go on axis 0, the only one that passes 65,535
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(X + row * x_stride + column, mask=column < WIDTH, other=0.0)
    store_row(Codes, Scale, row, group, values, WIDTH)


def build(problem: QuantizeProblem, device: Device) -> Run:
    width = problem.width
    programs = fp8.cdiv(width, _GROUPS_PER_PROGRAM * fp8.GROUP)

    def run(x: Tensor, block: fp8.Block = (1, fp8.GROUP)) -> Tensor | fp8.Quantized:
        out = RowOutput.like(x, width, True, device)
        _quantize[len(x), programs](
            x, out.values, out.scale, x.stride(0), width, _GROUPS_PER_PROGRAM, **overlapping(device)
        )
        return out.result

    return run
