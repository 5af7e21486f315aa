"""cuBLASLt on Hopper, for a weight with a per-tensor or per-row scale.

cuBLASLt accepts the activations' 1x128 scales only if the weight has block scales too, so the weight's scales
are repeated to form a grid.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import GROUP, Quantized, ScaleBlock, cdiv
from eightfold.kernels.gemm.op import LinearProblem


def build(problem: LinearProblem, device: Device) -> Run:
    n_blocks = problem.n // GROUP
    k_blocks = problem.k // GROUP

    def run(
        x: Quantized,
        weight: Tensor,
        scale: Tensor,
        block: ScaleBlock,
        bias: None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        # Both grids of 1x128 scales must be column-major, and each column a multiple of 16 bytes.
        tokens = len(x.codes)
        padding = -tokens % 4
        codes = x.codes
        if padding:
            codes = F.pad(codes.view(torch.uint8), (0, 0, 0, padding)).view(weight.dtype)
        x_grid = F.pad(x.scale.T, (0, padding), value=1).contiguous().T
        if len(scale) == 1:
            weight_grid = scale.repeat(n_blocks, cdiv(k_blocks, 4) * 4).T
            weight_scaling = F.ScalingType.BlockWise128x128
        else:
            weight_grid = scale.T.repeat(k_blocks, 1).T
            weight_scaling = F.ScalingType.BlockWise1x128
        out = F.scaled_mm(
            codes.contiguous(),
            weight.contiguous().T,
            x_grid,
            F.ScalingType.BlockWise1x128,
            weight_grid,
            weight_scaling,
            output_dtype=problem.dtype,
        )
        return out[:tokens]

    return run
