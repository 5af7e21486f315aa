"""SiLU-multiply in Triton."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels import fp8
from eightfold.kernels.silu import SiluProblem
from eightfold.kernels.triton_binaries import for_any_tensor_size
from eightfold.kernels.triton_common import GROUP, RowOutput, overlapping, store_row, take_turn

_GROUPS_PER_PROGRAM = 8


@for_any_tensor_size
@triton.jit
def _silu_mul(
    GateUp: tl.tensor,
    Out: tl.tensor,
    Scale: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    Gate = GateUp + row * (2 * WIDTH) + column
    gate = tl.load(Gate, mask=column < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(Gate + WIDTH, mask=column < WIDTH, other=0.0).to(tl.float32)
    store_row(Out, Scale, row, group, (gate * tl.sigmoid(gate) * up).to(GateUp.dtype.element_ty), WIDTH)


def build(problem: SiluProblem, device: Device, quantized: bool = False) -> Run:
    programs = fp8.cdiv(problem.width, _GROUPS_PER_PROGRAM * fp8.GROUP)

    def run(gate_up: Tensor) -> Tensor | fp8.Quantized:
        out = RowOutput.like(gate_up, problem.width, quantized, device)
        _silu_mul[len(gate_up), programs](
            gate_up, out.values, out.scale, problem.width, _GROUPS_PER_PROGRAM, **overlapping(device)
        )
        return out.result

    return run


build_quantizing = partial(build, quantized=True)
