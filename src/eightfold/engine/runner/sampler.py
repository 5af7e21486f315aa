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

from eightfold.engine.logprobs import LogprobTable
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.step_buffer import aligned, upload
from eightfold.engine.sequence import Sequence
from eightfold.kernels.sampling.bindings import SamplingOps
from eightfold.kernels.sampling.logprobs.op import MAX_TOP, Logprobs, top_logprobs
from eightfold.kernels.sampling.sample.state import IN_PROMPT, IS_STOP, SamplingState, Settings

# In float32 copies of a step's logits. The kernels need 1, and the whole vocabulary's logprobs most.
_WORKING_COPIES = 10


def working_bytes(limits: Limits, vocabulary: int) -> int:
    """The most that the LM head and sampling hold while they run."""
    return _WORKING_COPIES * 4 * limits.logit_rows * vocabulary


def state_bytes(limits: Limits, vocabulary: int) -> int:
    """What a `Sampler` holds for as long as it lives."""
    tables = SamplingState.allocate(limits.sequences, vocabulary, torch.device("meta"))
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


class Sampler:
    """A sequence keeps its slot for as long as every call of `sample` has it.

    So the device counts the token that the host has not read yet. If a sequence misses a call, the host has
    read all its tokens by the next, and fills a slot from those.
    """

    def __init__(
        self, ops: SamplingOps, slots: int, vocabulary: int, seed: int, device: torch.device
    ) -> None:
        self._ops = ops
        self._vocabulary = vocabulary
        self._device = device
        self._state = SamplingState.allocate(slots, vocabulary, device)
        self._slots: dict[Sequence, int] = {}
        self._seeds = random.Random(seed)  # for sequences that have none of their own

    def sample(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """One int32 token for each row, or -1 where the logits are not finite."""
        if all(map(_takes_the_argmax, sequences)):
            self._slots = {}
            return cast(Tensor, self._ops.argmax.run(logits))
        return cast(Tensor, self._ops.sample.run(logits, *self.stage(sequences)))

    def stage(self, sequences: list[Sequence]) -> tuple[Tensor, Tensor, SamplingState]:
        """Brings the device's state up to date. Returns the `sample` op's arguments, without the logits."""
        self._assign_slots(sequences)
        constraints = {
            self._slots[sequence]: sequence.constraint for sequence in sequences if sequence.constraint
        }
        if constraints:
            masks = np.stack([constraint.next_mask() for constraint in constraints.values()])
            self._write_rows(self._state.masks, list(constraints), masks)

        count = len(sequences)
        columns = np.zeros((2, aligned(count)), dtype=np.int32)
        columns[0, :count] = [self._slots[sequence] for sequence in sequences]
        columns[1, :count] = list(map(_position, sequences))
        slots, positions = upload(columns, self._device)[:, :count].unbind()
        return slots, positions, self._state

    def logprobs(self, logits: Tensor, tokens: Tensor, tops: list[int | None]) -> list[PendingLogprobs]:
        """For each row that has a `top`: the logprobs of its int32 token, and of the `top` likeliest."""
        rows_by_top: dict[int, list[int]] = {}
        for row, top in enumerate(tops):
            if top is not None:
                rows_by_top.setdefault(top, []).append(row)

        pending = []
        if op_tops := [top for top in rows_by_top if top <= MAX_TOP]:
            column = np.array([-1 if top is None or top > MAX_TOP else top for top in tops], dtype=np.int32)
            tensors = _to_host(self._ops.logprobs.run(logits, tokens, upload(column, self._device)))
            pending = [PendingLogprobs(rows_by_top[top], top, tensors, rows_by_top[top]) for top in op_tops]
        # Longer lists do not fit the op's result. Each length goes alone, so as not to slow the others.
        for top, rows in rows_by_top.items():
            if top > MAX_TOP:
                index = upload(np.array(rows, dtype=np.int64), self._device)
                tensors = _to_host(top_logprobs(logits[index], tokens[index], top))
                pending.append(PendingLogprobs(rows, top, tensors, list(range(len(rows)))))
        return pending

    def _assign_slots(self, sequences: list[Sequence]) -> None:
        slots = {sequence: self._slots[sequence] for sequence in sequences if sequence in self._slots}
        self._slots = slots
        if len(slots) == len(sequences):
            return
        new = [sequence for sequence in sequences if sequence not in slots]
        free = sorted(set(range(len(self._state.settings))) - set(slots.values()))[: len(new)]
        self._write_rows(
            self._state.settings, free, np.array(list(map(self._settings, new)), dtype=np.float64)
        )
        for sequence, slot in zip(new, free, strict=True):
            slots[sequence] = slot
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


def _position(sequence: Sequence) -> int:
    """Of the token that is being sampled, which `length` counts already."""
    return sequence.length - 1


def _bans_stops(sequence: Sequence) -> bool:
    return _position(sequence) < sequence.prompt_length + sequence.params.min_tokens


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
