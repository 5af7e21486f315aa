"""The `logprobs` op: its reference, and the inputs of its trial."""

from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, build_from
from eightfold.kernels.common.contracts import triton_objections
from eightfold.kernels.sampling.op import LogitsProblem, row_blocks

MAX_TOP = 31  # the op's results have a fixed width. OpenAI's API asks for 20 at most
NO_TOP = -1  # for a row that the op skips
_ROUNDING = 1e-4  # the absolute error allowed in a logprob, and a tenth of it relative


class Logprobs(NamedTuple):
    """Each row has its own token, and then its likeliest tokens in order."""

    token_ids: Tensor  # int32 [rows, columns]
    logprobs: Tensor  # float32 [rows, columns]
    ranks: Tensor  # int32 [rows]: of the row's own token, from 1


def top_for_op(top: int | None) -> int:
    """A request's count of logprobs, as an entry of the op's `tops`."""
    return NO_TOP if top is None or top > MAX_TOP else top


def top_logprobs(logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
    """1 + `top` columns, for any `top`. A row that is not finite has logprobs of NaN, ids of 0 and rank 0."""
    result = _zeros(tokens, len(logits), 1 + top)
    for rows in row_blocks(logits):
        values = logits[rows].float()
        own_tokens = tokens[rows, None].long()
        token_ids = torch.cat([own_tokens, values.topk(top, dim=1).indices], dim=1)
        result.logprobs[rows] = values.log_softmax(dim=1).gather(1, token_ids)
        is_finite = ~result.logprobs[rows, 0].isnan()
        result.token_ids[rows] = token_ids * is_finite[:, None]
        result.ranks[rows] = ((values > values.gather(1, own_tokens)).count_nonzero(dim=1) + 1) * is_finite
    return result


def logprobs(logits: Tensor, tokens: Tensor, tops: Tensor) -> Logprobs:
    """`top_logprobs` with a `top` for each contiguous row, padded with zeros to 1 + MAX_TOP columns.

    `tokens` and `tops` are int32 [rows]. A `top` is at most MAX_TOP and the width. A row whose `top` is
    NO_TOP is all zeros.
    """
    result = _zeros(tokens, len(logits), 1 + MAX_TOP)
    for top in set(tops.tolist()) - {NO_TOP}:
        rows = (tops == top).nonzero()[:, 0]
        found = top_logprobs(logits.index_select(0, rows), tokens[rows], top)
        result.token_ids[rows, : 1 + top] = found.token_ids
        result.logprobs[rows, : 1 + top] = found.logprobs
        result.ranks[rows] = found.ranks
    return result


def logprobs_given_result(result: Logprobs, logits: Tensor, tokens: Tensor, tops: Tensor) -> Logprobs:
    """`logprobs`, but with a kernel's order among equal logits, and its logprobs where they are close.

    A relative tolerance would not do: a confident token's logprob is near 0, and is mostly rounding.
    """
    expected = logprobs(logits, tokens, tops)
    if not isinstance(result, Logprobs) or list(map(_form, result)) != list(map(_form, expected)):
        return expected
    columns = torch.arange(1 + MAX_TOP, device=tops.device)
    is_top = (columns > 0) & (columns <= tops[:, None]) & (expected.ranks[:, None] > 0)
    claimed = result.token_ids.clamp(0, logits.shape[1] - 1)
    ties = logits.gather(1, claimed.long()) == logits.gather(1, expected.token_ids.long())
    token_ids = torch.where(is_top & ties, claimed, expected.token_ids)
    copies = ((token_ids[:, :, None] == token_ids[:, None, :]) & is_top[:, None, :]).sum(dim=2)
    repeats_a_token = ((copies > 1) & is_top).any(dim=1, keepdim=True)
    is_close = result.logprobs.isclose(expected.logprobs, rtol=_ROUNDING / 10, atol=_ROUNDING)
    return Logprobs(
        token_ids=torch.where(repeats_a_token, expected.token_ids, token_ids),
        logprobs=torch.where(is_close, result.logprobs, expected.logprobs),
        ranks=expected.ranks,
    )


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _zeros(tokens: Tensor, rows: int, columns: int) -> Logprobs:
    return Logprobs(
        token_ids=tokens.new_zeros((rows, columns), dtype=torch.int32),
        logprobs=tokens.new_zeros((rows, columns), dtype=torch.float32),
        ranks=tokens.new_zeros(rows, dtype=torch.int32),
    )


def make_inputs(problem: LogitsProblem, tokens: int, _: bool, draw: Draw) -> tuple[Tensor, ...]:
    """All logits are negative, which exposes a kernel that pads with zeros."""
    width = problem.width
    logits = draw.normal(tokens, width).mul_(3).sub_(50)
    logits[::2, -5:] += 12  # several of the likeliest tokens side by side, at the row's end
    logits[1::3].round_()  # ties
    logits[2::5, width // 2] = -1  # nearly certain
    logits[3::7, 3:] = -torch.inf
    logits[4::11, width // 3] = torch.nan
    logits[5::13, width // 2] = torch.inf
    logits[6::17] = -torch.inf
    return arguments_for(logits.to(problem.dtype), draw)


def arguments_for(logits: Tensor, draw: Draw) -> tuple[Tensor, Tensor, Tensor]:
    """The op's arguments for these logits, with every kind of `top` among the rows."""
    rows, width = logits.shape
    own_tokens = draw.uniform(0, width, rows).int().clamp_(max=width - 1)
    own_tokens[2::5] = width // 2
    kinds = [5, MAX_TOP, 0, 5, 1, 0, 1, NO_TOP, 20]
    tops = [min(kinds[row % len(kinds)], width) for row in range(rows)]
    return logits, own_tokens, torch.tensor(tops, dtype=torch.int32, device=draw.device)


LOGPROBS = Op(
    name="logprobs",
    reference=logprobs,
    make_inputs=make_inputs,
    tolerance=lambda *_: 0,
    kernels=(Kernel("triton", triton_objections, build_from("eightfold.kernels.sampling.logprobs.triton")),),
    reference_capturable=False,
    reference_given_result=logprobs_given_result,
)
