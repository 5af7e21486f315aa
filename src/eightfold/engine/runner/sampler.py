"""Keeps each running sequence's sampling state on the device, and queues the ops that read it.

Nothing here waits for the device.
"""

import math
import random
from array import array
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eightfold.engine.constraint import next_masks
from eightfold.engine.logprobs import LogprobTable
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.shapes import HeadShape
from eightfold.engine.runner.step_buffer import upload
from eightfold.engine.sequence import Sequence
from eightfold.kernels.sampling.bindings import SamplingOps
from eightfold.kernels.sampling.logprobs.op import MAX_TOP, NO_TOP, Logprobs, top_for_op, top_logprobs
from eightfold.kernels.sampling.sample.state import IN_PROMPT, IS_STOP, SamplingState, Settings
from eightfold.kernels.step.op import SlotTables

# Peak memory, in float32 copies of the logits. Logprobs of the whole vocabulary need the most.
_WORKING_COPIES = 10


def working_bytes(limits: Limits, vocabulary: int) -> int:
    """The most that the LM head and sampling hold while they run."""
    return _WORKING_COPIES * 4 * limits.logit_rows * vocabulary


def state_bytes(limits: Limits, vocabulary: int) -> int:
    """What a `Sampler` holds for as long as it lives."""
    tables = SamplingState.allocate(limits.slots, vocabulary, torch.device("meta"))
    return sum(table.nbytes for table in tables)


class PendingLogprobs(NamedTuple):
    """The logprobs of the rows that asked for the same number of tokens, as they are copied to the host."""

    rows: list[int]  # of the logits
    top: int
    tensors: Logprobs
    places: list[int]  # where `tensors` has those rows

    def to_table(self) -> LogprobTable:
        """The copies must have finished."""
        entries = self.places, slice(1 + self.top)
        return LogprobTable(
            width=1 + self.top,
            token_ids=array("i", self.tensors.token_ids.numpy()[entries].tobytes()),
            logprobs=array("f", self.tensors.logprobs.numpy()[entries].tobytes()),
            ranks=array("i", self.tensors.ranks.numpy()[self.places].tobytes()),
        )


class Samples(NamedTuple):
    """On the device, with a row for each row of the logits."""

    tokens: Tensor  # int32; -1 where the logits are not finite
    logprobs: Logprobs | None
    logits: Tensor | None  # a graph does not keep them
    draft_counts: Tensor | None = None  # int32 [2, sequences]: how many drafts each had, and accepted


class Sampler:
    """The device counts a sequence's tokens for its penalties, those that the host has not read included."""

    def __init__(self, ops: SamplingOps, tables: SlotTables, vocabulary: int, seed: int) -> None:
        self._ops = ops
        self._tables = tables
        self._vocabulary = vocabulary
        self._device = tables.lengths.device
        self._state = SamplingState.allocate(len(tables.lengths), vocabulary, self._device)
        self._seeds = random.Random(seed)  # for sequences that have none of their own

    def stage(self, sequences: list[Sequence], padded_batch: int, query_len: int = 1) -> HeadShape:
        """Sends the settings and masks that these sequences need, and says what `sample` must do for them."""
        logprobs = any(top_for_op(sequence.params.logprobs) != NO_TOP for sequence in sequences)
        if all(map(_takes_the_argmax, sequences)):
            return HeadShape(padded_batch, query_len, argmax=True, logprobs=logprobs)
        if new := [sequence for sequence in sequences if not sequence.settings_sent]:
            self._send_settings(new)
        constraints = {sequence.slot: sequence.constraint for sequence in sequences if sequence.constraint}
        if constraints:
            masks = next_masks(list(constraints.values()))
            self._write_rows(self._state.masks, list(constraints), masks)
        return HeadShape(padded_batch, query_len, argmax=False, logprobs=logprobs)

    def sample(self, shape: HeadShape, logits: Tensor, slots: Tensor, tops: Tensor) -> Samples:
        """Each token also becomes its slot's next token. A CUDA graph can capture this."""
        if shape.argmax:
            tokens = self.argmax(logits)
        else:
            tokens = self.draw(logits, slots, self._tables.lengths.index_select(0, slots))
        self._tables.next_tokens[:, 0].scatter_(0, slots, tokens)
        return Samples(tokens, self.logprobs(logits, tokens, tops) if shape.logprobs else None, logits)

    def argmax(self, logits: Tensor) -> Tensor:
        return cast(Tensor, self._ops.argmax.run(logits))

    def draw(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        return cast(Tensor, self._ops.sample.run(logits, slots, positions, self._state))

    def logprobs(self, logits: Tensor, tokens: Tensor, tops: Tensor) -> Logprobs:
        return cast(Logprobs, self._ops.logprobs.run(logits, tokens.clamp(min=0), tops))

    def can_capture(self, shape: HeadShape) -> bool:
        choice = self._ops.argmax if shape.argmax else self._ops.sample
        return choice.capturable and (self._ops.logprobs.capturable or not shape.logprobs)

    def score(self, logits: Tensor, tokens: list[int], top: int) -> PendingLogprobs:
        """The logprobs of given tokens, and of the `top` likeliest in each row."""
        targets = upload(np.array(tokens, dtype=np.int32), self._device)
        logprobs = None
        if top <= MAX_TOP:
            logprobs = self.logprobs(logits, targets, torch.full_like(targets, top))
        (pending,) = send_logprobs(Samples(targets, logprobs, logits), [top] * len(tokens))
        return pending

    def _send_settings(self, sequences: list[Sequence]) -> None:
        """A sequence that needs a history comes here before it samples, so the host has all its tokens."""
        slots = [sequence.slot for sequence in sequences]
        settings = np.array(list(map(self._settings, sequences)), dtype=np.float64)
        self._write_rows(self._state.settings, slots, settings)
        for sequence, slot in zip(sequences, slots, strict=True):
            sequence.settings_sent = True
            if sequence.params.logit_bias:
                self._state.biases[slot].copy_(upload(self._biases(sequence.params.logit_bias), self._device))
            if sequence.params.penalized or _bans_stops(sequence):
                self._state.history[slot].copy_(upload(self._history(sequence), self._device))

    def _settings(self, sequence: Sequence) -> Settings[float]:
        params = sequence.params
        seed = self._seeds.getrandbits(64) if sequence.seed is None else sequence.seed
        return Settings(
            masked=sequence.constraint is not None,
            biased=bool(params.logit_bias),
            may_stop_at=min(sequence.prompt_length + params.min_tokens, sequence.max_length),
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            temperature=0 if params.greedy else params.temperature,
            min_p_margin=params.temperature * math.log(params.min_p) if params.min_p else -math.inf,
            top_k=params.top_k if 0 < params.top_k < self._vocabulary else 0,
            top_p=params.top_p,
            seed_low=_as_int32(seed),
            seed_high=_as_int32(seed >> 32),
        )

    def _biases(self, logit_bias: dict[int, float]) -> NDArray[np.float32]:
        biases = np.zeros(self._vocabulary, dtype=np.float32)
        biases[list(logit_bias)] = list(logit_bias.values())
        return biases

    def _history(self, sequence: Sequence) -> NDArray[np.int32]:
        history = np.zeros(self._vocabulary, dtype=np.int32)
        tokens = np.array(sequence.token_ids)
        history[tokens[: sequence.prompt_length]] = IN_PROMPT
        history[list(sequence.stop_ids)] |= IS_STOP
        np.add.at(history, tokens[sequence.prompt_length :], 1)
        return history

    def _write_rows(self, table: Tensor, slots: list[int], rows: NDArray[np.generic]) -> None:
        table.index_copy_(
            0, upload(np.array(slots, dtype=np.int64), self._device), upload(rows, self._device)
        )


def needs_logits(tops: list[int | None]) -> bool:
    """Whether a row asks for more logprobs than the op gives."""
    return any(top is not None and top > MAX_TOP for top in tops)


def send_logprobs(samples: Samples, tops: list[int | None]) -> list[PendingLogprobs]:
    """Starts the copies to the host, for each row that has a `top`."""
    rows_by_top: dict[int, list[int]] = {}
    for row, top in enumerate(tops):
        if top is not None:
            rows_by_top.setdefault(top, []).append(row)

    from_op = _to_host(samples.logprobs) if samples.logprobs else None
    pending = []
    for top, rows in rows_by_top.items():
        if top <= MAX_TOP:
            assert from_op is not None
            pending.append(PendingLogprobs(rows, top, from_op, rows))
        else:  # each longer length goes alone, so as not to slow the others
            assert samples.logits is not None
            index = upload(np.array(rows, dtype=np.int64), samples.tokens.device)
            found = top_logprobs(samples.logits[index], samples.tokens[index].clamp(min=0), top)
            pending.append(PendingLogprobs(rows, top, _to_host(found), list(range(len(rows)))))
    return pending


def _bans_stops(sequence: Sequence) -> bool:
    """Whether it may still do so. The host may be a few tokens behind, and the device decides."""
    return len(sequence.token_ids) < sequence.prompt_length + sequence.params.min_tokens


def _takes_the_argmax(sequence: Sequence) -> bool:
    params = sequence.params
    is_adjusted = params.penalized or params.logit_bias or sequence.constraint or _bans_stops(sequence)
    return params.greedy and not is_adjusted


def _as_int32(bits: int) -> int:
    """The low 32 bits, as a signed integer."""
    return (bits + 2**31) % 2**32 - 2**31


def _to_host(tensors: Logprobs) -> Logprobs:
    """Starts the copies, and does not wait for them."""
    return Logprobs(*(tensor.to("cpu", non_blocking=True) for tensor in tensors))
