"""Gated DeltaNet's two recurrent ops, for any mix of prefill and decode."""

from dataclasses import dataclass
from itertools import accumulate, cycle, pairwise, takewhile
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.delta_net.state import DeltaShape, StateBatch

# In decode every sequence owns exactly one row, padding too. In a verify step each owns a few.
PhaseName = Literal["decode", "verify", "mixed"]

L2_EPS = 1e-6  # under the root, where q and k are scaled to unit length
_LARGEST_KEY = 256


@dataclass(frozen=True, kw_only=True)
class DeltaProblem(DeltaShape):
    phase: PhaseName

    def describe(self) -> str:
        return f"{super().describe()}, {self.phase}"


class Decay(NamedTuple):
    """A token multiplies a state by exp(-rate * softplus(a + bias)). Both are float32 [value heads]."""

    rate: Tensor
    bias: Tensor


def causal_conv(x: Tensor, weight: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
    """A depthwise convolution over each sequence's tokens, and then SiLU. Returns [M, channels].

    `x` is contiguous, and only its first `channels` columns are read. `weight` is [conv size, channels], and
    its last row multiplies the token itself. `history` is a `RecurrentState.conv`, and is updated.
    """
    size, channels = weight.shape
    out = x.new_empty((len(x), channels))
    for rows, source, target in batch.sequences():
        before = history[source] if source >= 0 else torch.zeros_like(history[0])
        inputs = torch.cat([before, x[rows.start : rows.stop, :channels]])
        windows = inputs.float().unfold(0, size, 1)
        out[rows.start : rows.stop] = F.silu((windows * weight.T).sum(2))
        if target >= 0:
            history[target] = inputs[len(rows) :]
    return out


def delta_rule(
    qkv: Tensor, ba: Tensor, decay: Decay, matrices: Tensor, batch: StateBatch, key_size: int
) -> Tensor:
    """The gated delta rule, a token at a time and in float32. Returns [M, value heads * value size].

    `qkv` is contiguous [M, channels]. `ba` is contiguous [M, 2 * value heads]: each head's b, then each
    head's a. `matrices` is a `RecurrentState.matrices`, and is updated.

    In decode, a kernel may read `batch` and `matrices` before earlier kernels have finished.
    """
    matrices = matrices.unflatten(2, (key_size, -1))
    _, heads, _, value_size = matrices.shape
    value_width = heads * value_size
    key_width = (qkv.shape[1] - value_width) // 2
    q, k, v = qkv.float().split([key_width, key_width, value_width], dim=1)

    def unit_rows(x: Tensor) -> Tensor:
        """As [M, value heads, 1, key size]."""
        x = x.unflatten(1, (-1, 1, key_size))
        x = x * torch.rsqrt(x.square().sum(3, keepdim=True) + L2_EPS)
        return x.repeat_interleave(heads // x.shape[1], dim=1)

    q = unit_rows(q) * key_size**-0.5
    k = unit_rows(k)
    v = v.unflatten(1, (heads, 1, value_size))
    b, a = ba.float().chunk(2, dim=1)
    strength = b.sigmoid()[:, :, None, None]
    kept = torch.exp(-decay.rate * F.softplus(a + decay.bias))[:, :, None, None]

    out = torch.empty_like(v)
    for rows, source, target in batch.sequences():
        state = matrices[source] if source >= 0 else torch.zeros_like(matrices[0])
        for row in rows:
            state = state * kept[row]
            state += k[row].mT * (strength[row] * (v[row] - _times(k[row], state)))
            out[row] = _times(q[row], state)
        if target >= 0:
            matrices[target] = state
    return out.flatten(1).to(qkv.dtype)


def _times(rows: Tensor, state: Tensor) -> Tensor:
    """`rows @ state`, but in float32 even if the program lets matmul use TF32."""
    return (rows.mT * state).sum(1, keepdim=True)


# The (source, target) pages of a trial's first sequences: in place, from a snapshot, new, from the same
# snapshot, and in place again. Later sequences are padding, as a page takes megabytes.
_TRIAL_PAGES = ((4, 4), (1, 3), (-1, 0), (1, 5), (2, 2))
_TRIAL_PAGE_COUNT = 7
_WRITTEN_PAGES = (1, 2, 4)
_FEW_ROWS = (2, 1, 6, 4, 0, 3)  # of one sequence after another


def trial_batch(problem: DeltaProblem, tokens: int, device: torch.device) -> StateBatch:
    counts = [1] * tokens
    if problem.phase == "verify":
        ends = [0, *takewhile(lambda end: end < tokens, accumulate(cycle(_FEW_ROWS))), tokens]
        counts = [stop - start for start, stop in pairwise(ends)]
    elif problem.phase == "mixed":
        # One is shorter than the convolution, one decodes, and the last two are padding.
        later = [tokens // 5, tokens // 4, min(tokens // 8, 2), min(tokens // 8, 1), tokens // 8, 0]
        counts = [tokens - sum(later), *later]
    pages = [*_TRIAL_PAGES, *[(-1, -1)] * len(counts)][: len(counts)]
    columns = [0, *accumulate(counts)], [source for source, _ in pages], [target for _, target in pages]
    return StateBatch(*(torch.tensor(column, dtype=torch.int32, device=device) for column in columns))


def _trial_pages(draw: Draw, *shape: int) -> Tensor:
    """Pages that no sequence may read hold NaN."""
    pages = torch.full((_TRIAL_PAGE_COUNT, *shape), torch.nan, device=draw.device)
    for page in _WRITTEN_PAGES:
        pages[page] = draw.normal(*shape)
    return pages


def _conv_inputs(problem: DeltaProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    x = draw.activations(tokens, problem.channels + problem.value_width, problem.dtype)
    weight = (0.5 * draw.normal(problem.conv_size, problem.channels)).to(problem.dtype)
    history = _trial_pages(draw, problem.conv_size - 1, problem.channels).to(problem.dtype)
    return x, weight, history, trial_batch(problem, tokens, draw.device)


def _rule_inputs(problem: DeltaProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    heads = problem.value_heads
    # Tokens have much in common, as after SiLU. With unrelated keys the rule would hardly correct anything.
    qkv = draw.normal(tokens, problem.channels) + draw.normal(problem.channels)
    ba = 2 * draw.normal(tokens, 2 * heads)
    # From heads that remember a thousand tokens to heads that forget at once.
    rates = torch.logspace(-3, 1, heads, device=draw.device)
    decay = Decay(rates, draw.normal(heads))
    matrices = 0.3 * _trial_pages(draw, heads, problem.key_size * problem.value_size)
    batch = trial_batch(problem, tokens, draw.device)
    return qkv.to(problem.dtype), ba.to(problem.dtype), decay, matrices, batch, problem.key_size


def _rule_tolerance(problem: Problem, takes_fp8: bool) -> float:
    """With 16-bit activations, a chunk goes through a dozen TF32 or 16-bit dots in a row."""
    return 2e-4 if problem.dtype == torch.float32 else 2e-2


def _rule_objections(problem: DeltaProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if problem.key_size > _LARGEST_KEY:
        objections.append("keys this large do not fit in registers")
    return objections


CAUSAL_CONV = Op(
    name="causal_conv",
    reference=causal_conv,
    make_inputs=_conv_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("triton", triton_objections, build_from("eightfold.kernels.delta_net.conv")),),
    reference_capturable=False,
)

DELTA_RULE = Op(
    name="delta_rule",
    reference=delta_rule,
    make_inputs=_rule_inputs,
    tolerance=_rule_tolerance,
    kernels=(Kernel("triton", _rule_objections, build_from("eightfold.kernels.delta_net.triton")),),
    reference_capturable=False,
)
