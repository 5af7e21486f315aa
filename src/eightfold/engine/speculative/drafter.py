"""Runs a proposer beside the target: it observes each step, and drafts for the next."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eightfold.engine.runner.graphs import Graphs
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.shapes import MIXED, Shape, Shapes
from eightfold.engine.runner.step_buffer import StepBuffer, upload
from eightfold.engine.sequence import Chunk, Sequence
from eightfold.kernels.rowwise.op import TokenIds
from eightfold.kernels.step.op import PADDING, Schedule
from eightfold.layers.step import LayerCache, Step
from eightfold.models.decoder import Decoder
from eightfold.models.drafts.proposer import DraftBatch, TargetPass

_MAX_CATCH_UP_TOKENS = 2048  # in one pass. Its graphs have a memory pool of their own, which this keeps small


class DraftShape(NamedTuple):
    sequences: int  # padding included
    num_draft_tokens: int

    @property
    def tokens(self) -> int:
        """The most rows that one of its passes has."""
        return self.sequences * (1 + self.num_draft_tokens)


class Drafter:
    def __init__(self, model: Decoder, buffer: StepBuffer, limits: Limits) -> None:
        assert model.proposer is not None and model.speculation is not None
        self.falls_behind = model.speculation.draft_falls_behind
        self._model = model
        self._proposer = model.proposer
        self._buffer = buffer
        self._limits = limits
        self.caches: list[LayerCache] = []
        self.graphs: Graphs[DraftShape, None] = Graphs()
        self.catch_up_graphs: Graphs[Shape, None] = Graphs()
        self._catch_up_tokens = min(limits.tokens, _MAX_CATCH_UP_TOKENS)
        self._proposer.allocate(limits.slots, limits.tokens, limits.context)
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
        fitting = [shape for shape in self.shapes_of(shapes) if shape.tokens <= most_tokens]
        self.graphs.capture(fitting, self._propose)
        largest_pass = min(most_tokens, self._catch_up_tokens)
        passes = [shape for shape in shapes.all if shape.query_len == MIXED and shape.tokens <= largest_pass]
        if self.falls_behind and passes:
            self._buffer.fill(passes[0], [])
            self.catch_up_graphs.capture(passes, self._catch_up)

    def catch_up_passes(self, chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        """Cuts a step's catch-up into passes. The order stays, since a later sequence may share pages."""
        one_pass: list[Chunk] = []
        room = self._catch_up_tokens
        for chunk in chunks:
            positions = chunk.catch_up
            while positions:
                taken = positions[:room]
                positions = positions[room:]
                one_pass.append(Chunk(chunk.sequence, taken.start, taken.stop, samples=False))
                room -= len(taken)
                if room == 0:
                    yield one_pass
                    one_pass = []
                    room = self._catch_up_tokens
        if one_pass:
            yield one_pass

    def catch_up(self, shape: Shape) -> None:
        """Runs the draft alone, on what the step buffer holds."""
        self.catch_up_graphs.run(shape, self._catch_up)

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

    def propose(self, shape: DraftShape) -> None:
        """After sampling: drafts for the next step."""
        self.graphs.run(shape, self._propose)

    @property
    def _draft_caches(self) -> list[LayerCache]:
        return self.caches[len(self._model.blocks) :]

    def _catch_up(self, shape: Shape) -> None:
        token_ids, step = self._buffer.inputs(shape, self._model.prepare_step, self._tables)
        self._proposer.catch_up(token_ids, step._replace(caches=self._draft_caches, adapters=None))

    def _propose(self, shape: DraftShape) -> None:
        sampled = self._buffer.sampled_rows(shape.sequences)
        tables = self._buffer.tables
        is_padding = sampled.slots == self._limits.spare_slot
        lengths = tables.lengths.index_select(0, sampled.slots).masked_fill(is_padding, 0)
        token_ids = tables.next_tokens[:, 0].index_select(0, sampled.slots).clamp(min=0)
        make_step = partial(self._make_step, sampled.slots.masked_fill(is_padding, PADDING), lengths)
        batch = DraftBatch(sampled.slots, token_ids, lengths, sampled.rows, make_step)
        drafts = self._proposer.propose(batch, shape.num_draft_tokens)
        if shape.num_draft_tokens:
            tables.next_tokens[sampled.slots, 1 : 1 + shape.num_draft_tokens] = drafts

    def _make_step(
        self, slots: Tensor, lengths: Tensor, token_ids: Tensor, offset: int, causal: bool = True
    ) -> tuple[TokenIds, Step]:
        shape = Shape.uniform(*token_ids.shape)
        num_page_tables = len(self._tables.pages) * shape.sequences
        schedule = Schedule(
            query_start=torch.arange(
                0, shape.tokens + 1, shape.query_len, dtype=torch.int32, device=slots.device
            ),
            slots=slots,
            starts=lengths + offset,
            token_ids=token_ids.int().clamp(min=0).flatten(),
            first_entries=self._no_entries[:num_page_tables],
            entry_start=self._no_entries[: num_page_tables + 1],
            entries=self._no_entries,
        )
        inputs = self._model.prepare_step.run(schedule, self._tables)
        ids, step = self._buffer.model_inputs(shape, schedule.query_start, inputs, causal)
        return ids, step._replace(caches=self._draft_caches)
