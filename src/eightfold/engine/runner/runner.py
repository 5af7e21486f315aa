"""Runs the scheduler's steps on the device: `forward`, and then `sample`. Neither waits for the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from eightfold.checkpoint.adapter import Adapter
from eightfold.engine.runner.graphs import Graphs
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.results import LaunchedStep
from eightfold.engine.runner.sampler import Sampler, Samples, needs_logits, send_logprobs
from eightfold.engine.runner.shapes import MIXED, HeadShape, Shape, Shapes, exact_shape
from eightfold.engine.runner.step_buffer import StepBuffer
from eightfold.engine.sequence import Chunk
from eightfold.engine.speculative.drafter import Drafter, DraftShape
from eightfold.engine.speculative.rollback import Rollback
from eightfold.engine.speculative.verifier import Verifier
from eightfold.kernels.gemm.op import BUCKETS, bucket_index
from eightfold.layers.aligned import aligned_rows
from eightfold.models.decoder import Decoder


class Runner:
    """A step is two graphs: the forward pass, and the head. A constraint's mask is sent between them.

    With speculation, the graphs of the rollback and of the drafter follow. A draft model that has
    fallen behind catches up first.
    """

    def __init__(self, model: Decoder, limits: Limits, seed: int) -> None:
        self.model = model
        self.graphs: Graphs[Shape, Tensor] = Graphs()
        self.head_graphs: Graphs[HeadShape, Samples] = Graphs()
        self._limits = limits
        self._device = model.device.torch
        self.shapes = Shapes(limits)
        # Steps are padded with graphs or without, so that both give the same bits.
        self._pads = model.device.runs_triton
        self._kinds = [group.kind for group in model.cache_groups]
        self.buffer = StepBuffer(limits, self._kinds, self._device, lora=model.adapters is not None)
        self.sampler = Sampler(model.sampling, self.buffer.tables, model.config.vocabulary, seed)
        # Every forward pass leaves its result here, where the head's graphs find it.
        self._hidden = torch.zeros(limits.tokens, model.config.hidden, dtype=model.dtype, device=self._device)
        self.drafter = Drafter(model, self.buffer, limits) if model.proposer else None
        self.rollback = (
            Rollback(model, self.buffer, limits) if model.proposer and model.is_recurrent else None
        )
        forced = model.speculation is not None and model.speculation.forced_rates is not None
        self._verifier = Verifier(self.sampler, self.buffer.tables, limits.spare_slot, forced)
        self.allocate_cache([1 for _ in self._kinds])  # enough for steps of nothing but padding

    def allocate_cache(self, pages: list[int]) -> None:
        """`pages` has a count for each of the model's cache groups."""
        self.pages = dict(zip(self._kinds, pages, strict=True))
        self.caches = self.model.new_caches(self.pages)
        if self.drafter:
            self.drafter.caches = self.caches
        if self.rollback:
            self.rollback.caches = self.caches

    def warm_up(self) -> None:
        """Runs every bound kernel once, and the largest step, so that nothing is left to compile."""
        limits = self._limits
        sizes = [bucket.high or limits.tokens for bucket in BUCKETS[: bucket_index(limits.tokens) + 1]]
        if self.model.parallel.overlap:
            # An overlapped step runs as two halves, and only these halves use the second-to-last bucket.
            sizes.append(2 * BUCKETS[-1].low - 2)
        sizes = [min(size, limits.tokens) for size in sizes]
        batch_sizes = [min(size, limits.sequences) for size in sizes]
        shapes = [Shape.uniform(batch) for batch in batch_sizes]
        shapes += [Shape(size, min(size, limits.sequences), MIXED) for size in sizes]
        shapes += self.shapes.verifying
        for shape in dict.fromkeys(shapes):
            self.buffer.fill(shape, [])
            self.model.sampling.exercise(self.model.lm_head(self.run_eagerly(shape)[: limits.logit_rows]))
            if self.drafter and self.drafter.falls_behind and shape.query_len == MIXED:
                self.drafter.catch_up(shape)
            if self.drafter and shape.query_len != MIXED:
                self.run_head_eagerly(
                    HeadShape(shape.sequences, shape.query_len, argmax=True, logprobs=False)
                )
                self._roll_back_and_draft(DraftShape(shape.sequences, shape.query_len - 1), shape.query_len)

    def capture_graphs(self, most_tokens: int) -> None:
        """Steps of more than `most_tokens` run without."""
        shapes = [shape for shape in self.shapes.all if shape.tokens <= most_tokens]
        self.buffer.fill(shapes[0], [])
        self.graphs.capture(shapes, self.run_eagerly)
        heads = [shape for shape in self.shapes.heads if shape.sequences * shape.query_len <= most_tokens]
        self.head_graphs.capture(
            list(filter(self.sampler.can_capture, heads)),
            lambda shape: self.run_head_eagerly(shape)._replace(logits=None),
        )
        if self.drafter:
            self.drafter.capture_graphs(self.shapes, most_tokens)
        if self.rollback:
            self.rollback.capture_graphs(self.shapes, most_tokens)

    def run_eagerly(self, shape: Shape) -> Tensor:
        """Runs the model, without a graph, on what the step buffer holds."""
        token_ids, step = self.buffer.inputs(shape, self.model.prepare_step)
        hidden = self.model(token_ids, step, self.caches)
        if self.drafter:
            self.drafter.observe(shape, token_ids, step, hidden)
        return self._hidden[: shape.tokens].copy_(hidden)

    def run_head_eagerly(self, shape: HeadShape) -> Samples:
        """Runs the LM head and the sampler, without a graph, on the last forward pass."""
        sampled = self.buffer.sampled_rows(shape.sequences)
        if shape.query_len == 1:
            logits = self.model.lm_head(self._hidden.index_select(0, sampled.rows))
            return self.sampler.sample(shape, logits, sampled.slots, sampled.tops)
        by_sequence = self._hidden[: shape.sequences * shape.query_len].unflatten(0, (shape.sequences, -1))
        logits = self.model.lm_head(by_sequence.transpose(0, 1).contiguous().flatten(0, 1))
        return self._verifier.sample(shape, logits, sampled)

    def fill(self, chunks: list[Chunk], write: Callable[[int, Adapter], None] | None = None) -> Shape:
        """Fills the step buffer and the LoRA slots. By default `write` fills only this rank's slot."""
        shape = self._padded_shape(chunks)
        if self.model.adapters:
            adapted = [chunk.sequence for chunk in chunks if chunk.sequence.adapter]
            slots = self.model.adapters.place(
                [sequence.adapter for sequence in adapted], write or self.model.adapters.write
            )
            for sequence in adapted:
                sequence.adapter_slot = slots[sequence.adapter.digest]
        self.buffer.fill(shape, chunks)
        return shape

    def forward(self, chunks: list[Chunk]) -> None:
        """Queues the model's pass over a step."""
        if self.drafter and self.drafter.falls_behind:
            for one_pass in self.drafter.catch_up_passes(chunks):
                shape = self._padded_shape(one_pass)
                self.buffer.fill(shape, one_pass)
                self._catch_up(shape)
        shape = self.fill(chunks, self._write_adapter)
        self._run(shape, replay=shape in self.graphs)

    def sample(self, chunks: list[Chunk]) -> LaunchedStep:
        """Queues the head of the step that `forward` queued, and the copies of its results to the host.

        Each sequence's constraint must have accepted the previous step's token.
        """
        step = LaunchedStep([chunk.sequence for chunk in chunks if chunk.samples], chunks[0].num_draft_tokens)
        if step.sequences:
            self._sample_tokens(step)
        first_row = 0
        for chunk in chunks:
            if chunk.prompt_logprobs:
                self._score_prompt(step, chunk, first_row)
            first_row += chunk.stop - chunk.start
        if self.model.device.is_gpu:
            step.done = torch.cuda.current_stream().record_event()
        if self.drafter and step.sequences:  # after the event, so that the host need not wait for it
            self.drafter.admit(step.sequences)
            num_draft_tokens = step.sequences[0].held_draft_tokens
            self._draft(
                DraftShape(self._padded_batch(step), num_draft_tokens), query_len=1 + step.num_draft_tokens
            )
        return step

    # These six methods use weights, so under tensor parallelism `SharedRunner` runs them on every rank.

    def _run(self, shape: Shape, replay: bool) -> Tensor:
        return self.graphs.replay(shape) if replay else self.run_eagerly(shape)

    def _run_head(self, shape: HeadShape, replay: bool) -> Samples:
        return self.head_graphs.replay(shape) if replay else self.run_head_eagerly(shape)

    def _draft(self, shape: DraftShape, query_len: int) -> None:
        self._roll_back_and_draft(shape, query_len)

    def _catch_up(self, shape: Shape) -> None:
        assert self.drafter is not None
        self.drafter.catch_up(shape)

    def _logits(self, first_row: int, rows: int) -> Tensor:
        """Of rows of the last forward pass."""
        return self.model.lm_head(aligned_rows(self._hidden[first_row : first_row + rows]))

    def _write_adapter(self, slot: int, adapter: Adapter) -> None:
        assert self.model.adapters is not None
        self.model.adapters.write(slot, adapter)

    def _roll_back_and_draft(self, shape: DraftShape, query_len: int) -> None:
        """`query_len` is that of the step that has just sampled."""
        assert self.drafter is not None
        if self.rollback and query_len > 1:
            self.rollback.run(Shape.uniform(shape.sequences, query_len))
        self.drafter.propose(shape)

    def _padded_shape(self, chunks: list[Chunk]) -> Shape:
        shape = exact_shape(chunks)
        return self.shapes.pad(shape) if self._pads else shape

    def _padded_batch(self, step: LaunchedStep) -> int:
        return self.shapes.pad_batch(len(step.sequences)) if self._pads else len(step.sequences)

    def _sample_tokens(self, step: LaunchedStep) -> None:
        shape = self.sampler.stage(step.sequences, self._padded_batch(step), 1 + step.num_draft_tokens)
        tops = [sequence.params.logprobs for sequence in step.sequences]
        samples = self._run_head(shape, replay=shape in self.head_graphs and not needs_logits(tops))
        step.tokens = samples.tokens.to("cpu", non_blocking=True)
        if samples.draft_counts is not None:
            step.draft_counts = samples.draft_counts.to("cpu", non_blocking=True)
        padding = [None] * (shape.sequences - len(tops))
        step.logprobs = send_logprobs(samples, [*tops, *padding] * shape.query_len)

    def _score_prompt(self, step: LaunchedStep, chunk: Chunk, first_row: int) -> None:
        """`first_row` is the chunk's. Logits are large, so a few rows are scored at a time."""
        sequence = chunk.sequence
        max_rows = self._limits.logit_rows
        for position in chunk.prompt_logprobs[::max_rows]:
            tokens = sequence.token_ids[position : min(position + max_rows, chunk.prompt_logprobs.stop)]
            row = first_row + position - 1 - chunk.start  # a token is predicted by the row before it
            logits = self._logits(row, len(tokens))
            pending = self.sampler.score(logits, tokens, sequence.params.prompt_logprobs or 0)
            step.prompt_logprobs.append((sequence, pending))
