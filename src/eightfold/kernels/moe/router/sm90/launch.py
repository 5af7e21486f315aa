"""Launches `sm90_norm_route.cu`."""

from pathlib import Path

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.fp8 import FP8, GROUP, Quantized, cdiv
from eightfold.kernels.common.nvrtc import CudaKernel
from eightfold.kernels.moe.router.fused import NormRouteProblem, Routed
from eightfold.kernels.moe.router.op import LOWEST_SCORE, Routes
from eightfold.kernels.moe.router.sm90.layout import Layout

_THREADS = 256


def build(problem: NormRouteProblem, device: Device) -> Run:
    layout = Layout.of(problem)
    routing = problem.routing
    kernel = CudaKernel(
        Path(__file__).with_name("sm90_norm_route.cu"),
        device,
        layout.shared_memory,
        overlaps=True,
        **{name.upper(): value for name, value in layout._asdict().items()},
        **{name.upper(): str(value).lower() for name, value in routing._asdict().items()},
        THREADS=_THREADS,
        MOST_TOKENS=str(problem.tokens.high),
        EXPERTS=problem.experts,
        LOWEST_SCORE=f"{LOWEST_SCORE}f",
        HAS_BIAS=int(problem.bias),
        QUANTIZES=int(problem.quantizes),
        BFLOAT16=int(problem.dtype == torch.bfloat16),
    )

    def run(
        x: Tensor, residual: Tensor, norm: Tensor, eps: float, router: Tensor, bias: Tensor | None, *_: object
    ) -> Routed:
        m = len(x)
        quantized = None
        if problem.quantizes:
            scale = x.new_empty((m, problem.width // GROUP), dtype=torch.float32)
            quantized = Quantized(torch.empty_like(x, dtype=FP8), scale)
        quantized_outputs = quantized or (None, None)
        normed = torch.empty_like(x)
        new_residual = torch.empty_like(x)
        routes = Routes.empty(x, problem)
        kernel.launch(
            cdiv(m, layout.tokens) * layout.cluster,
            _THREADS,
            x,
            residual,
            norm,
            router,
            bias,
            normed,
            new_residual,
            *quantized_outputs,
            *routes,
            arrival_counters(x.device),
            m,
            float(eps),
            cluster=layout.cluster,
        )
        return Routed(normed, quantized, new_residual, routes)

    return run
