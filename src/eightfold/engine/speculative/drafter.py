"""Runs a proposer beside the target, and rolls recurrent states back to the last accepted token."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eightfold.engine.runner.graphs import Graphs
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.shapes import Shape, Shapes
from eightfold.engine.runner.step_buffer import StepBuffer, upload
from eightfold.engine.sequence import NULL_STATE, Sequence
from eightfold.kernels.delta_net.state import StateBatch
from eightfold.kernels.rowwise.op import TokenIds
from eightfold.kernels.step.op import PADDING, Schedule
from eightfold.layers.step import LayerCache, Step
from eightfold.models.decoder import Decoder
from eightfold.models.drafts.proposer import Drafting, TargetPass


class DraftShape(NamedTuple):
    sequences: int  # padding included
    drafts: int


class Drafter:
    def __init__(self, model: Decoder, buffer: StepBuffer, limits: Limits) -> None:
        assert model.proposer is not None
        self._model = model
        self._proposer = model.proposer
        self._buffer = buffer
        self._limits = limits
        self.caches: list[LayerCache] = []
        self.graphs: Graphs[DraftShape, None] = Graphs()
        self.rollback_graphs: Graphs[Shape, None] = Graphs()
        self._proposer.allocate(limits.slots, limits.tokens, limits.context)
        model.allocate_rollback(limits.verify_tokens)
        # A draft's passes must not move the target's lengths.
        self._tables = buffer.tables._replace(lengths=torch.zeros_like(buffer.tables.lengths))
        self._no_entries = buffer.tables.lengths.new_zeros(len(buffer.tables.pages) * limits.sequences + 1)

    @staticmethod
    def shapes_of(shapes: Shapes) -> list[DraftShape]:
        """The largest first."""
        with_drafts = [DraftShape(shape.sequences, shape.query_len - 1) for shape in shapes.verifying]
        return with_drafts + [DraftShape(size, 0) for size in reversed(shapes.decode_sizes)]

    def capture_graphs(self, shapes: Shapes, most_tokens: int) -> None:
        """Passes of more than `most_tokens` run without."""
        drafts = [
            each for each in self.shapes_of(shapes) if each.sequences * (each.drafts + 1) <= most_tokens
        ]
        self.graphs.capture(drafts, self._propose)
        verifying = [shape for shape in shapes.verifying if shape.tokens <= most_tokens]
        if self._model.is_recurrent and verifying:
            self._buffer.fill(verifying[0], [])
            self.rollback_graphs.capture(verifying, self.roll_back)

    def admit(self, sequences: list[Sequence]) -> None:
        """Gives the proposer the tokens of each sequence that samples for the first time in its slot."""
        for sequence in sequences:
            if not sequence.tokens_sent:
                sequence.tokens_sent = True
                token_ids = upload(np.array(sequence.token_ids, dtype=np.int32), self._no_entries.device)
                self._proposer.admit(sequence.slot, token_ids)

    def observe(self, shape: Shape, token_ids: TokenIds, step: Step, hidden: Tensor) -> None:
        """The end of a forward pass."""
        known = self._buffer.following_tokens(shape)
        following = torch.where(known >= 0, known, token_ids.pool.roll(-1))
        step = step._replace(caches=self._draft_caches, adapters=None)
        self._proposer.observe(TargetPass(token_ids, token_ids._replace(pool=following), hidden, step))

    def finish_step(self, shape: DraftShape, query_len: int) -> None:
        """After sampling: rolls back what the step rejected, and drafts for the next."""
        if query_len > 1 and self._model.is_recurrent:
            self.rollback_graphs.run(Shape.uniform(shape.sequences, query_len), self.roll_back)
        self.graphs.run(shape, self._propose)

    def roll_back(self, shape: Shape) -> None:
        """A verify step writes no recurrent state. This runs the recurrence again, over the accepted rows."""
        states = self._buffer.states(shape)
        last_rows = self._buffer.sampled_rows(shape.sequences).rows
        # Each sequence becomes two: its accepted rows, and then its rejected ones, which have no state.
        null = torch.full_like(states.sources, NULL_STATE)
        first_rows = states.query_start[:-1]
        starts = _interleave(first_rows, last_rows.maximum(first_rows) + 1)
        batch = StateBatch(
            query_start=torch.cat([starts, states.query_start[-1:]]),
            sources=_interleave(states.sources, null),
            targets=_interleave(states.targets, null),
        )
        self._model.roll_back(shape.tokens, batch, self.caches)

    @property
    def _draft_caches(self) -> list[LayerCache]:
        return self.caches[len(self._model.blocks) :]

    def _propose(self, shape: DraftShape) -> None:
        sampled = self._buffer.sampled_rows(shape.sequences)
        tables = self._buffer.tables
        is_padding = sampled.slots == self._limits.spare_slot
        lengths = tables.lengths.index_select(0, sampled.slots).masked_fill(is_padding, 0)
        token_ids = tables.next_tokens[:, 0].index_select(0, sampled.slots).clamp(min=0)
        make_step = partial(self._make_step, sampled.slots.masked_fill(is_padding, PADDING), lengths)
        sequences = Drafting(sampled.slots, token_ids, lengths, sampled.rows, make_step)
        drafts = self._proposer.propose(sequences, shape.drafts)
        if shape.drafts:
            tables.next_tokens[sampled.slots, 1 : 1 + shape.drafts] = drafts

    def _make_step(
        self, slots: Tensor, lengths: Tensor, token_ids: Tensor, offset: int, causal: bool = True
    ) -> tuple[TokenIds, Step]:
        shape = Shape.uniform(*token_ids.shape)
        tables = len(self._tables.pages) * shape.sequences
        schedule = Schedule(
            query_start=torch.arange(
                0, shape.tokens + 1, shape.query_len, dtype=torch.int32, device=slots.device
            ),
            slots=slots,
            starts=lengths + offset,
            token_ids=token_ids.int().clamp(min=0).flatten(),
            first_entries=self._no_entries[:tables],
            entry_start=self._no_entries[: tables + 1],
            entries=self._no_entries,
        )
        inputs = self._model.prepare_step.run(schedule, self._tables)
        ids, step = self._buffer.model_inputs(shape, schedule.query_start, inputs, causal)
        return ids, step._replace(caches=self._draft_caches)


def _interleave(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], dim=1).flatten()
