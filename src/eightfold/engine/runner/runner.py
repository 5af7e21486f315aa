"""Runs the scheduler's steps on the device."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from eightfold.checkpoint.adapter import Adapter
from eightfold.engine.runner.graphs import Graphs
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.sampler import Sampler, Scores, score
from eightfold.engine.runner.step_buffer import Shape, Shapes, StepBuffer, exact_shape, upload
from eightfold.engine.sequence import Chunk, Sequence
from eightfold.kernels.gemm.op import BUCKETS, bucket_index
from eightfold.models.decoder import Decoder


@dataclass
class LaunchedStep:
    """A step's results, on their way to the host. They may be read after `wait`."""

    sequences: list[Sequence]  # those that sample
    tokens: Tensor | None = None
    scores: list[tuple[list[int], Scores]] = field(default_factory=list)  # with the rows that they are for
    prompt_scores: list[tuple[Sequence, Scores]] = field(default_factory=list)
    done: torch.cuda.Event | None = None

    def wait(self) -> None:
        if self.done is not None:
            self.done.synchronize()


class Runner:
    def __init__(self, model: Decoder, limits: Limits, seed: int) -> None:
        self.model, self.graphs = model, Graphs()
        self._limits, self._device = limits, model.device.torch
        self.shapes = Shapes(limits.sequences, limits.tokens)
        self.buffer = StepBuffer(
            limits.sequences, limits.tokens, limits.context, self._device, lora=model.adapters is not None
        )
        self._sampler = Sampler(seed, self._device, lambda logits: model.argmax.run(logits))
        self.allocate_cache(pages=1)  # enough for steps of nothing but padding

    def allocate_cache(self, pages: int) -> None:
        self.caches = self.model.new_caches(pages)

    def warm_up(self) -> None:
        """Runs every bound kernel once, and the largest step, so that nothing is left to compile."""
        limits = self._limits
        sizes = [bucket.high or limits.tokens for bucket in BUCKETS[: bucket_index(limits.tokens) + 1]]
        if self.model.split.overlap:  # its two pieces are the only ones in the last bucket but one
            sizes.append(2 * BUCKETS[-1].low - 2)
        sizes = list(dict.fromkeys(min(size, limits.tokens) for size in sizes))
        for shape in [
            *(
                Shape(size, size, True)
                for size in dict.fromkeys(min(size, limits.sequences) for size in sizes)
            ),
            *(Shape(size, min(size, limits.sequences), False) for size in sizes),
        ]:
            self.buffer.fill(shape, [])
            self.model.argmax.run(self.model.vocabulary.logits(self.forward(shape)[: limits.logit_rows]))

    def capture_graphs(self) -> None:
        self.buffer.fill(self.shapes.all[0], [])
        self.graphs.capture(self.shapes.all, self.forward)

    def forward(self, shape: Shape) -> Tensor:
        """Runs the model eagerly on what the buffer holds."""
        return self.model(*self.buffer.inputs(shape), self.caches)

    def fill(self, chunks: list[Chunk], write: Callable[[int, Adapter], None] | None = None) -> Shape:
        """`write` puts an adapter in a slot, if that is to do more than on this rank."""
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
        # Last, since no kernel starts early past this copy, and kernels read adapters early.
        self.buffer.fill(shape, chunks)
        return shape

    def launch(self, chunks: list[Chunk], catch_up: Callable[[], None]) -> LaunchedStep:
        """Queues a step, sampling included, and returns without waiting for it.

        A constraint must have seen the last step's token. So with one, `catch_up` is called before sampling,
        when the model's pass is queued and keeps the device busy.
        """
        shape = self.fill(chunks, self._write_adapter)
        hidden = self._run(shape)

        step = LaunchedStep([chunk.sequence for chunk in chunks if chunk.samples])
        if any(sequence.constraint for sequence in step.sequences):
            catch_up()
        count = len(step.sequences)
        if shape.decode_only and count == len(chunks):
            self._sample(step, hidden[:count])
        elif count:
            self._sample(step, hidden.index_select(0, self.buffer.sampled_rows(shape, count)))
        first_row = 0
        for chunk in chunks:
            if chunk.scores:
                self._score_prompt(step, chunk, hidden[first_row:])
            first_row += chunk.stop - chunk.start
        if self.model.device.is_gpu:
            step.done = torch.cuda.current_stream().record_event()
        return step

    # What needs weights, and so needs the other ranks if there are any.

    def _run(self, shape: Shape) -> Tensor:
        return self.graphs.replay(shape) if shape in self.graphs else self.forward(shape)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.model.vocabulary.logits(hidden)

    def _write_adapter(self, slot: int, adapter: Adapter) -> None:
        assert self.model.adapters is not None
        self.model.adapters.write(slot, adapter)

    def _sample(self, step: LaunchedStep, hidden: Tensor) -> None:
        logits = self._logits(hidden)
        tokens = self._sampler.sample(logits, step.sequences)
        valid = self.buffer.keep_samples(tokens)
        rows_by_top: dict[int, list[int]] = {}  # one request for many logprobs must not slow the others
        for row, sequence in enumerate(step.sequences):
            sequence.pending_row = row
            if sequence.params.logprobs is not None:
                rows_by_top.setdefault(sequence.params.logprobs, []).append(row)
        step.tokens = _to_host(tokens)
        for top, rows in rows_by_top.items():
            index = upload(np.array(rows), self._device)
            step.scores.append((rows, Scores(*map(_to_host, score(logits[index], valid[index].long(), top)))))

    def _score_prompt(self, step: LaunchedStep, chunk: Chunk, hidden: Tensor) -> None:
        """`hidden` starts at the chunk's first row. Logits are large, so rows go a few at a time."""
        sequence, rows = chunk.sequence, self._limits.logit_rows
        for first in chunk.scores[::rows]:
            tokens = sequence.token_ids[first : min(first + rows, chunk.scores.stop)]
            logits = self._logits(hidden[first - 1 - chunk.start :][: len(tokens)].clone())
            targets = upload(np.array(tokens, dtype=np.int64), self._device)
            scores = score(logits, targets, sequence.params.prompt_logprobs or 0)
            step.prompt_scores.append((sequence, Scores(*map(_to_host, scores))))


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
