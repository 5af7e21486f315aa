"""An RMSNorm over all heads of q together, and one over all heads of k.

A rank has only some of the heads. So the norm is two ops, and the ranks add up their mean squares in between.
The norm of each head on its own is part of `rope_cache`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections

_TRITON = "eightfold.kernels.attention.qk_norm.triton"


@dataclass(frozen=True, kw_only=True)
class QKNormProblem(Problem):
    q_width: int  # of this rank's heads together
    kv_width: int

    @property
    def width(self) -> int:
        return self.q_width + 2 * self.kv_width

    def describe(self) -> str:
        return f"q of {self.q_width}, k of {self.kv_width}"


def qk_mean_squares(qkv: Tensor, kv_width: int) -> Tensor:
    """`qkv` is contiguous [M, q width + 2 * kv_width]. Returns q's and k's mean squares, float32 [M, 2]."""
    q, k, _ = _split(qkv, kv_width)
    return torch.stack([part.float().square().mean(1) for part in (q, k)], dim=1)


def qk_norm(qkv: Tensor, mean_squares: Tensor, ranks: int, weight: Tensor, eps: float) -> Tensor:
    """Returns `qkv` with q and k normed. `weight` is q's, and then k's.

    `mean_squares` is the sum of every rank's `qk_mean_squares`. The ranks have equal shares, and hold each KV
    head equally often, so the mean over ranks is the mean over all heads.
    """
    q, k, v = _split(qkv, qkv.shape[1] - len(weight))
    inverse_rms = torch.rsqrt(mean_squares / ranks + eps)
    normed = torch.cat([q * inverse_rms[:, :1], k * inverse_rms[:, 1:]], dim=1) * weight
    return torch.cat([normed.to(qkv.dtype), v], dim=1)


def _split(qkv: Tensor, kv_width: int) -> tuple[Tensor, ...]:
    return tuple(qkv.split([qkv.shape[1] - 2 * kv_width, kv_width, kv_width], dim=1))


def _mean_squares_inputs(problem: QKNormProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    return draw.activations(tokens, problem.width, problem.dtype), problem.kv_width


def _norm_inputs(problem: QKNormProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    qkv = draw.activations(tokens, problem.width, problem.dtype)
    mean_squares = draw.uniform(1, 9, tokens, 2)
    weight = draw.uniform(0.3, 1.7, problem.q_width + problem.kv_width).to(problem.dtype)
    return qkv, mean_squares, 3, weight, 0.3


QK_MEAN_SQUARES = Op(
    name="qk_mean_squares",
    reference=qk_mean_squares,
    make_inputs=_mean_squares_inputs,
    tolerance=lambda *_: 1e-4,  # a float32 sum in another order
    kernels=(Kernel("triton", triton_objections, build_from(_TRITON, "build_mean_squares")),),
)

QK_NORM = Op(
    name="qk_norm",
    reference=qk_norm,
    make_inputs=_norm_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("triton", triton_objections, build_from(_TRITON, "build_norm")),),
)
