"""The `sample` op, and the inputs of its trial. `reference.py` says what it computes."""

import math
import random

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, build_from
from eightfold.kernels.common.contracts import triton_objections
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.sampling.op import LogitsProblem
from eightfold.kernels.sampling.sample.reference import sample, sample_given_result
from eightfold.kernels.sampling.sample.state import IN_PROMPT, IS_STOP, PLAIN, SamplingState, Settings

_LAST_POSITION = 8
_MAY_STOP_AT = _LAST_POSITION // 2
_PENALIZED = (
    PLAIN._replace(
        masked=1,
        biased=1,
        may_stop_at=_MAY_STOP_AT,
        repetition_penalty=1.1,
        frequency_penalty=0.3,
        presence_penalty=0.5,
        temperature=0.8,
        min_p_margin=-4,
        top_k=12,
        top_p=0.8,
    ),
    PLAIN._replace(repetition_penalty=1.5),
    PLAIN._replace(frequency_penalty=0.7, temperature=0),
    PLAIN._replace(presence_penalty=-1.5, top_p=0.9),
    PLAIN._replace(repetition_penalty=0.7, frequency_penalty=-0.2, presence_penalty=2, temperature=0),
)
_UNPENALIZED = (
    PLAIN,
    PLAIN._replace(temperature=0),
    PLAIN._replace(temperature=0.6, top_p=0.5),
    PLAIN._replace(temperature=3, top_p=0.02),
    PLAIN._replace(temperature=4, top_k=3),
    PLAIN._replace(temperature=2, top_k=6, top_p=0.6),
    PLAIN._replace(temperature=50, top_k=3000),
    PLAIN._replace(temperature=2, min_p_margin=-1.5),
    PLAIN._replace(temperature=2, min_p_margin=-3, top_p=0.7),
    PLAIN._replace(masked=1),
    PLAIN._replace(biased=1),
    PLAIN._replace(may_stop_at=_MAY_STOP_AT),
)
_MAX_PENALIZED_ROWS = 64  # each needs a slot of its own, and a slot's tables are large
_CONTENDERS = 16


def make_inputs(problem: LogitsProblem, tokens: int, _: bool, draw: Draw) -> tuple[object, ...]:
    """A wrong weight only shows if it changes a token, so most rows have a few close contenders."""
    width = problem.width
    logits = draw.normal(tokens, width)
    peaked = logits[: tokens - tokens // 4]  # the other rows stay flat, and keep most of their tokens
    places = draw.uniform(0, width, len(peaked), _CONTENDERS).long().clamp_(max=width - 1)
    places[:, 0] = width - 1
    # A repeated place must get one value, so the contenders are scattered from a table of all places.
    contenders = draw.normal(width).mul_(1.5).add_(math.log(width) + 4)
    peaked.scatter_(1, places, contenders[places])
    logits[1::3] -= 40  # a penalty treats negative logits differently, and padding with zeros shows
    logits[2::5].round_()  # ties
    logits[3::7, width // 2 :] = -torch.inf
    logits[20::41, width // 3] = torch.nan
    logits[21::43, width // 2] = torch.inf
    logits[22::47] = -torch.inf
    return arguments_for(logits.to(problem.dtype), draw)


def arguments_for(logits: Tensor, draw: Draw) -> tuple[Tensor, Tensor, Tensor, SamplingState]:
    """The op's arguments for these logits, with settings of every kind among the rows."""
    rows, width = logits.shape
    penalized_rows = range(0, rows, 3)[:_MAX_PENALIZED_ROWS]
    kinds = [*_UNPENALIZED, *(_PENALIZED[index % len(_PENALIZED)] for index in range(len(penalized_rows)))]
    slots = random.Random(rows).choices(range(len(_UNPENALIZED)), k=rows)
    for slot, row in enumerate(penalized_rows, len(_UNPENALIZED)):
        slots[row] = slot

    settings = torch.tensor(kinds, dtype=torch.float64, device=draw.device)
    columns = Settings(*settings.unbind(1))
    for half in (columns.seed_low, columns.seed_high):
        half.copy_(draw.uniform(-(2**30), 2**30, len(kinds)).round_())

    def share(fraction: float) -> Tensor:
        return draw.uniform(0, 1, len(kinds), width) < fraction

    counts = draw.uniform(1, 4, len(kinds), width).int() * share(0.4)
    state = SamplingState(
        settings=settings,
        masks=draw.uniform(0, 255.9, len(kinds), cdiv(width, 8)).to(torch.uint8),
        biases=draw.normal(len(kinds), width).mul_(2),
        history=(counts + IN_PROMPT * share(0.3) + IS_STOP * share(0.3)).int(),
    )
    positions = draw.uniform(1, _LAST_POSITION, rows).int()
    return logits, torch.tensor(slots, dtype=torch.int32, device=draw.device), positions, state


SAMPLE = Op(
    name="sample",
    reference=sample,
    make_inputs=make_inputs,
    tolerance=lambda *_: 0,
    kernels=(Kernel("triton", triton_objections, build_from("eightfold.kernels.sampling.sample.triton")),),
    reference_capturable=False,
    reference_given_result=sample_given_result,
)
