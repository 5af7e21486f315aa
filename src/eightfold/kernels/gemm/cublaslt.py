"""cuBLASLt on Hopper, for a weight with one scale in all or one for each row.

It pairs activations' 1x128 scales only with a grid, so the weight's scales are repeated to form one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import GROUP, Block, Quantized
from eightfold.kernels.gemm.op import LinearProblem


def build(problem: LinearProblem, device: Device) -> Run:
    n, depth, recipes = problem.n, problem.k // GROUP, F.ScalingType

    def run(
        x: Quantized,
        weight: Tensor,
        scale: Tensor,
        block: Block,
        bias: None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        # Both grids of 1x128 scales must be column-major, with columns of whole 16-byte pieces.
        tokens = len(x.codes)
        padding = -tokens % 4
        codes = (
            F.pad(x.codes.view(torch.uint8), (0, 0, 0, padding)).view(weight.dtype) if padding else x.codes
        )
        x_grid = F.pad(x.scale.T, (0, padding), value=1).contiguous().T
        if len(scale) == 1:
            grid, recipe = scale.repeat(n // GROUP, depth + -depth % 4).T, recipes.BlockWise128x128
        else:
            grid, recipe = scale.T.repeat(depth, 1).T, recipes.BlockWise1x128
        operands = codes.contiguous(), weight.contiguous().T
        out = F.scaled_mm(*operands, x_grid, recipes.BlockWise1x128, grid, recipe, output_dtype=problem.dtype)
        return out[:tokens]

    return run
