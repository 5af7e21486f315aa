"""One op for all that lies between Gated DeltaNet's projections, in a step that decodes or verifies."""

from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, build_from
from eightfold.kernels.common.arrivals import COUNTERS
from eightfold.kernels.common.fp8 import GROUP, Quantized, quantize
from eightfold.kernels.delta_net.op import (
    CAUSAL_CONV,
    DELTA_RULE,
    Decay,
    DeltaProblem,
    causal_conv,
    delta_rule,
)
from eightfold.kernels.delta_net.state import StateBatch
from eightfold.kernels.gates.op import gated_norm
from eightfold.kernels.rowwise.op import then_quantize

_SM90 = "eightfold.kernels.delta_net.sm90.launch"
_LONGEST_CONV = 8


def delta_step(
    projected: Tensor,
    conv: Tensor,
    history: Tensor,
    batch: StateBatch,
    ba: Tensor,
    decay: Decay,
    matrices: Tensor,
    norm: Tensor,
    eps: float,
) -> Tensor:
    """`causal_conv`, `delta_rule` and `gated_norm`.

    In decode, a kernel may read all but `projected` and `ba` before earlier kernels have finished.
    """
    key_size = matrices.shape[2] // len(norm)
    recalled = delta_rule(causal_conv(projected, conv, history, batch), ba, decay, matrices, batch, key_size)
    return gated_norm(recalled, projected, norm, eps)


def delta_step_quantize(*arguments: Any) -> Quantized:
    return quantize(delta_step(*arguments))


def _make_inputs(problem: DeltaProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    projected, conv, history, batch = CAUSAL_CONV.make_inputs(problem, tokens, False, draw)
    _qkv, ba, decay, matrices, *_rest = DELTA_RULE.make_inputs(problem, tokens, False, draw)
    norm = draw.uniform(0.3, 1.7, problem.value_size)
    # About the mean square of the rule's result, so that both it and the epsilon matter.
    eps = 1e-3
    return projected, conv, history, batch, ba, decay, matrices, norm, eps


def _sm90_objections(problem: DeltaProblem, device: Device) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    objections = []
    if problem.dtype == torch.float32:
        objections.append("for 16-bit activations only")
    if problem.key_size != GROUP or problem.value_size != GROUP:
        objections.append(f"for heads of {GROUP} only")
    # Each sequence's key heads have a counter each. No step has more sequences than tokens.
    most_tokens = COUNTERS // problem.key_heads
    if problem.tokens.high is None or problem.tokens.high > most_tokens:
        objections.append(f"for buckets that end at {most_tokens:,} tokens or fewer")
    if problem.conv_size > _LONGEST_CONV:
        objections.append("so long a convolution does not fit in registers")
    return objections


DELTA_STEP = Op(
    name="delta_step",
    reference=delta_step,
    make_inputs=_make_inputs,
    tolerance=DELTA_RULE.tolerance,
    kernels=(Kernel("cuda_sm90", _sm90_objections, build_from(_SM90)),),
    reference_capturable=False,
)

DELTA_STEP_QUANTIZE = then_quantize(
    DELTA_STEP,
    delta_step_quantize,
    Kernel("cuda_sm90", _sm90_objections, build_from(_SM90, "build_quantizing")),
    sums_may_cancel=True,
)
