"""What sampling knows about each running sequence. It stays on the device, in the sequence's slot."""

import math
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from eightfold.kernels.common.fp8 import cdiv

# The bits of an entry in `SamplingState.history`.
IN_PROMPT = 1 << 30
IS_STOP = 1 << 29
OUTPUT_COUNT = IS_STOP - 1

Value = TypeVar("Value")


class Settings(NamedTuple, Generic[Value]):
    """One sequence's settings as numbers, or several sequences' as columns."""

    masked: Value  # 1 if its row of `masks` applies
    biased: Value  # 1 if its row of `biases` applies
    may_stop_at: Value  # the first position at which a stop token may be sampled
    repetition_penalty: Value
    frequency_penalty: Value
    presence_penalty: Value
    temperature: Value  # 0 is greedy
    min_p_margin: Value  # temperature * ln(min_p): how far below the largest logit a kept one may be
    top_k: Value  # 0 keeps all
    top_p: Value
    seed_low: Value  # the seed's two halves, each as a signed 32-bit integer
    seed_high: Value


PLAIN = Settings[float](
    masked=0,
    biased=0,
    may_stop_at=0,
    repetition_penalty=1,
    frequency_penalty=0,
    presence_penalty=0,
    temperature=1,
    min_p_margin=-math.inf,
    top_k=0,
    top_p=1,
    seed_low=0,
    seed_high=0,
)


class SamplingState(NamedTuple):
    """Each table has a row for each slot. A row of a large one is only read if the settings call for it."""

    settings: Tensor  # float64 [slots, fields of `Settings`], which holds any float32 or int32 exactly
    masks: Tensor  # uint8 [slots, ceil(width / 8)]: a bit for each allowed token, lowest first
    biases: Tensor  # float32 [slots, width]
    history: Tensor  # int32 [slots, width]: for penalties and for min_tokens

    @staticmethod
    def allocate(slots: int, width: int, device: torch.device) -> "SamplingState":
        """Every slot starts as plain greedy, which reads none of the large tables."""
        greedy = PLAIN._replace(temperature=0)
        return SamplingState(
            settings=torch.tensor([greedy] * slots, dtype=torch.float64, device=device),
            masks=torch.empty((slots, cdiv(width, 8)), dtype=torch.uint8, device=device),
            biases=torch.empty((slots, width), dtype=torch.float32, device=device),
            history=torch.empty((slots, width), dtype=torch.int32, device=device),
        )
