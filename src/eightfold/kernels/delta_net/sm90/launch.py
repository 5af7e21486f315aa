"""Launches `sm90_delta_step.cu`."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.fp8 import FP8, Quantized
from eightfold.kernels.common.nvrtc import CudaKernel
from eightfold.kernels.delta_net.op import L2_EPS, Decay, DeltaProblem
from eightfold.kernels.delta_net.state import StateBatch

_THREADS = 256


def build(problem: DeltaProblem, device: Device, quantized: bool = False) -> Run:
    heads = problem.value_heads
    kernel = CudaKernel(
        Path(__file__).with_name("sm90_delta_step.cu"),
        device,
        0,
        overlaps=True,
        KEY_HEADS=problem.key_heads,
        SHARE=heads // problem.key_heads,
        TAPS=problem.conv_size,
        ONE_ROW=int(problem.phase == "decode"),
        AHEAD=device.sm_count,  # twice as far ahead is slower
        QUANTIZED=int(quantized),
        BFLOAT16=int(problem.dtype == torch.bfloat16),
        L2_EPS=f"{L2_EPS}f",
    )

    def run(
        projected: Tensor,
        conv: Tensor,
        history: Tensor,
        batch: StateBatch,
        ba: Tensor,
        decay: Decay,
        matrices: Tensor,
        norm: Tensor,
        eps: float,
    ) -> Tensor | Quantized:
        rows = len(projected)
        out = projected.new_empty((rows, problem.value_width), dtype=FP8 if quantized else problem.dtype)
        scale = projected.new_empty((rows, heads), dtype=torch.float32) if quantized else None
        tensors = projected, conv, history, ba, *decay, matrices, norm, *batch, out, scale
        kernel.launch(
            len(batch.sources) * heads, _THREADS, *tensors, arrival_counters(out.device), float(eps)
        )
        return out if scale is None else Quantized(out, scale)

    return run


build_quantizing = partial(build, quantized=True)
