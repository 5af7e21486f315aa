"""Runs the scheduler's steps on the device: `forward`, and then `sample`. Neither waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eightfold.checkpoint.adapter import Adapter
from eightfold.engine.logprobs import LogprobTable
from eightfold.engine.runner.graphs import Graphs
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.sampler import PendingLogprobs, Sampler
from eightfold.engine.runner.step_buffer import Shape, Shapes, StepBuffer, exact_shape, upload
from eightfold.engine.sequence import Chunk, Sequence
from eightfold.kernels.gemm.op import BUCKETS, bucket_index
from eightfold.models.decoder import Decoder


class ForwardPass(NamedTuple):
    """The model's pass over a step's tokens. It may still be running."""

    chunks: list[Chunk]
    shape: Shape
    hidden: Tensor  # only valid until the next pass


class StepResults(NamedTuple):
    tokens: list[int]  # one for each of `LaunchedStep.sequences`; -1 if its logits are not finite
    logprobs: dict[Sequence, LogprobTable]
    prompt_logprobs: list[tuple[Sequence, LogprobTable]]


@dataclass
class LaunchedStep:
    """A step whose results are being copied to the host."""

    sequences: list[Sequence]  # those that sample a token
    tokens: Tensor | None = None
    logprobs: list[PendingLogprobs] = field(default_factory=list)
    prompt_logprobs: list[tuple[Sequence, PendingLogprobs]] = field(default_factory=list)
    done: torch.cuda.Event | None = None

    def read(self) -> StepResults:
        """Waits for the device to finish the step."""
        if self.done is not None:
            self.done.synchronize()
        tokens = [] if self.tokens is None else self.tokens.tolist()
        logprobs = {}
        for pending in self.logprobs:
            table = pending.to_table()
            for index, row in enumerate(pending.rows):
                logprobs[self.sequences[row]] = table.row(index)
        prompt_logprobs = [(sequence, pending.to_table()) for sequence, pending in self.prompt_logprobs]
        return StepResults(tokens, logprobs, prompt_logprobs)


class Runner:
    def __init__(self, model: Decoder, limits: Limits, seed: int) -> None:
        self.model = model
        self.graphs = Graphs()
        self._limits = limits
        self._device = model.device.torch
        self.shapes = Shapes(limits.sequences, limits.tokens)
        self._kinds = [group.kind for group in model.cache_groups]
        self.buffer = StepBuffer(limits, self._kinds, self._device, lora=model.adapters is not None)
        self._sampler = Sampler(model.sampling, limits.sequences, model.config.vocabulary, seed, self._device)
        self.allocate_cache([1 for _ in self._kinds])  # enough for steps of nothing but padding

    def allocate_cache(self, pages: list[int]) -> None:
        """`pages` has a count for each of the model's cache groups."""
        self.pages = dict(zip(self._kinds, pages, strict=True))
        self.caches = self.model.new_caches(self.pages)

    def warm_up(self) -> None:
        """Runs every bound kernel once, and the largest step, so that nothing is left to compile."""
        limits = self._limits
        sizes = [bucket.high or limits.tokens for bucket in BUCKETS[: bucket_index(limits.tokens) + 1]]
        if self.model.parallel.overlap:
            # An overlapped step runs as two halves, and only these halves use the second-to-last bucket.
            sizes.append(2 * BUCKETS[-1].low - 2)
        sizes = [min(size, limits.tokens) for size in sizes]
        batch_sizes = [min(size, limits.sequences) for size in sizes]
        shapes = [Shape(batch, batch, decode_only=True) for batch in batch_sizes]
        shapes += [Shape(size, min(size, limits.sequences), decode_only=False) for size in sizes]
        for shape in dict.fromkeys(shapes):
            self.buffer.fill(shape, [])
            self.model.sampling.exercise(self.model.lm_head(self.run_eagerly(shape)[: limits.logit_rows]))

    def capture_graphs(self) -> None:
        self.buffer.fill(self.shapes.all[0], [])
        self.graphs.capture(self.shapes.all, self.run_eagerly)

    def run_eagerly(self, shape: Shape) -> Tensor:
        """Runs the model, without a graph, on what the step buffer holds."""
        return self.model(*self.buffer.inputs(shape), self.caches)

    def fill(self, chunks: list[Chunk], write: Callable[[int, Adapter], None] | None = None) -> Shape:
        """Fills the step buffer and the LoRA slots. By default `write` fills only this rank's slot."""
        shape = exact_shape(chunks)
        if self.model.device.runs_triton:  # with graphs or without, so that both give the same bits
            shape = self.shapes.pad(shape)
        if self.model.adapters:
            adapted = [chunk.sequence for chunk in chunks if chunk.sequence.adapter]
            slots = self.model.adapters.place(
                [sequence.adapter for sequence in adapted], write or self.model.adapters.write
            )
            for sequence in adapted:
                sequence.adapter_slot = slots[sequence.adapter.digest]
        # This must come last. Kernels read adapters before their dependent-launch wait, and this copy is
        # the barrier that no kernel starts ahead of.
        self.buffer.fill(shape, chunks)
        return shape

    def forward(self, chunks: list[Chunk]) -> ForwardPass:
        """Queues the model's pass over a step."""
        shape = self.fill(chunks, self._write_adapter)
        return ForwardPass(chunks, shape, self._run(shape))

    def sample(self, forward_pass: ForwardPass) -> LaunchedStep:
        """Queues the LM head, the sampler, and the copies of their results to the host.

        Each sequence's constraint must have accepted the previous step's token.
        """
        chunks, shape, hidden = forward_pass
        step = LaunchedStep([chunk.sequence for chunk in chunks if chunk.samples])
        count = len(step.sequences)
        if shape.decode_only and count == len(chunks):
            self._sample_tokens(step, hidden[:count])
        elif count:
            self._sample_tokens(step, hidden.index_select(0, self.buffer.sampled_rows(shape, count)))
        first_row = 0
        for chunk in chunks:
            if chunk.prompt_logprobs:
                self._score_prompt(step, chunk, hidden[first_row:])
            first_row += chunk.stop - chunk.start
        if self.model.device.is_gpu:
            step.done = torch.cuda.current_stream().record_event()
        return step

    # These three methods use weights, so under tensor parallelism `SharedRunner` runs them on every rank.

    def _run(self, shape: Shape) -> Tensor:
        return self.graphs.replay(shape) if shape in self.graphs else self.run_eagerly(shape)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.model.lm_head(hidden)

    def _write_adapter(self, slot: int, adapter: Adapter) -> None:
        assert self.model.adapters is not None
        self.model.adapters.write(slot, adapter)

    def _sample_tokens(self, step: LaunchedStep, hidden: Tensor) -> None:
        logits = self._logits(hidden)
        tokens = self._sampler.sample(logits, step.sequences)
        valid_tokens = self.buffer.keep_samples(tokens)
        for row, sequence in enumerate(step.sequences):
            sequence.pending_row = row
        step.tokens = tokens.to("cpu", non_blocking=True)
        tops = [sequence.params.logprobs for sequence in step.sequences]
        step.logprobs = self._sampler.logprobs(logits, valid_tokens, tops)

    def _score_prompt(self, step: LaunchedStep, chunk: Chunk, hidden: Tensor) -> None:
        """`hidden` starts at the chunk's first row. Logits are large, so a few rows are scored at a time."""
        sequence = chunk.sequence
        max_rows = self._limits.logit_rows
        for position in chunk.prompt_logprobs[::max_rows]:
            tokens = sequence.token_ids[position : min(position + max_rows, chunk.prompt_logprobs.stop)]
            first_row = position - 1 - chunk.start  # a token is predicted by the row before it
            logits = self._logits(hidden[first_row : first_row + len(tokens)].clone())
            targets = upload(np.array(tokens, dtype=np.int32), self._device)
            (pending,) = self._sampler.logprobs(
                logits, targets, [sequence.params.prompt_logprobs or 0] * len(tokens)
            )
            step.prompt_logprobs.append((sequence, pending))
