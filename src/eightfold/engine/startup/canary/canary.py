"""The last check before serving: a short made-up batch goes through the loaded model.

- Every kernel must agree with its reference on the inputs that it really gets.
- Every graph that the batch uses must equal an eager step bit for bit; see `repeat_check.py`.
- The code between the kernels must pass `wiring_check.py`.
- Several ranks go through it together, and must end each step with the same bits.
"""

import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import torch

from eightfold.dispatch import Binding, Plan, Run
from eightfold.dispatch.trial.check import disagreement
from eightfold.dispatch.trial.compare import map_tensors, same_bits
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.runner import Runner
from eightfold.engine.runner.step_buffer import Shape
from eightfold.engine.sequence import Chunk, Sequence
from eightfold.engine.startup.canary.findings import Findings
from eightfold.engine.startup.canary.repeat import RepeatCheck
from eightfold.engine.startup.canary.wiring import WiringCheck
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, KVCache
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.gemm.op import BUCKETS

_PAGES = 48
_FAR_POSITION = 3000  # far enough for decode attention to split
_LARGEST_COPY = 2**25  # bytes; no memory is left for a second copy of a large weight, which nothing writes to
_CALLS_IN_LARGE_STEPS = 2  # for each kernel; small steps have every call of every layer checked


class Canary:
    def __init__(self, runner: Runner, plan: Plan, limits: Limits, findings: Findings) -> None:
        self._findings, self._control = findings, findings.control
        self._runner, self._plan, self._limits = runner, plan, limits
        # The references work on copies of their arguments, so they are shown a few pages and not all.
        self._caches = [
            KVCache(keys[:_PAGES], values[:_PAGES], scales) for keys, values, scales in runner.caches
        ]
        slots, device = runner.model.adapters, runner.model.device.torch
        made_up = [slots.made_up(seed, device) for seed in range(min(slots.count, 2))] if slots else []
        self._adapters = [*made_up, None]

    def run(self) -> None:
        """Raises Disagreement at the first."""
        for cache in self._caches:
            for part in (cache.keys, cache.values):
                part.fill_(torch.nan)  # whatever reads a slot that nobody wrote shows itself
        repeat = RepeatCheck(self._runner, self._plan, self._findings, self._forward)
        wiring = WiringCheck(self._runner.model, self._plan, self._findings, self._forward)
        for chunks, thorough in self._steps():
            shape = self._runner.fill(chunks)
            tokens = sum(chunk.stop - chunk.start for chunk in chunks)
            replayed = self._runner.graphs.replay(shape).clone() if shape in self._runner.graphs else None
            eager = self._checked_step(shape, thorough)
            again = self._forward(shape) if replayed is None else replayed
            self._findings.raise_if_any()
            if not all(self._control.exchange(same_bits(again, eager))):
                repeat.explain(shape, chunks, in_graph=replayed is not None)
                self._findings.raise_if_any()
            if self._control.group.size > 1:
                self._compare_ranks(eager[:tokens])
            wiring.run(shape)
            self._findings.raise_if_any()

    def _compare_ranks(self, hidden: torch.Tensor) -> None:
        """Ranks that drift apart would send a token to different experts."""
        digest = zlib.crc32(hidden.contiguous().view(torch.uint8).cpu().numpy().tobytes())
        if digest != self._control.exchange(digest)[0]:
            self._findings.report(None, "gives other bits than on rank 0")

    def _forward(self, shape: Shape) -> torch.Tensor:
        return self._runner.model(*self._runner.buffer.inputs(shape), self._caches)

    def _checked_step(self, shape: Shape, thorough: bool) -> torch.Tensor:
        calls: Counter[Binding] = Counter()

        def compare(binding: Binding, run: Run, *arguments: Any) -> Any:
            calls[binding] += 1
            if binding.is_last_resort or (not thorough and calls[binding] > _CALLS_IN_LARGE_STEPS):
                return run(*arguments)
            copies = map_tensors(
                lambda tensor: tensor if tensor.nbytes > _LARGEST_COPY else tensor.clone(), arguments
            )
            result = run(*arguments)
            tolerance = binding.op.tolerance(binding.problem, binding.kernel.takes_fp8)
            if fault := disagreement(binding.op, result, arguments, copies, tolerance):
                self._findings.report(binding, f"differs from its reference inside the model: {fault}")
            return result

        with self._plan.wrapped(compare):
            model, hidden = self._runner.model, self._forward(shape)
            model.argmax.run(model.lm_head(hidden[: self._limits.logit_rows]))
        return hidden

    def _steps(self) -> Iterator[tuple[list[Chunk], bool]]:
        """Each step's chunks, and whether to check all of its layers. Each is cut to the engine's limits."""
        limits, pages = self._limits, min(_PAGES, len(self._caches[0].keys))
        # The first ends just short of a page border, and decodes across it. Their pages are out of order.
        lengths = [min(length, limits.context - 2) for length in (PAGE_SIZE - 1, PAGE_SIZE + 3, 3)]
        sequences = [
            self._sequence(length + 2, [2 * index + 1, 2 * index] if pages > 1 else [0])
            for index, length in enumerate(lengths[: min(limits.sequences, max(pages // 2, 1))])
        ]
        for sequence, adapter in zip(sequences, cycle(self._adapters)):
            sequence.adapter = adapter
        prefills = [Chunk(sequence, 0, sequence.length - 2, False) for sequence in sequences]
        yield from ((step, True) for step in _within_budget(prefills, limits.tokens))
        for back in (2, 1):
            yield [Chunk(s, s.length - back, s.length - back + 1, False) for s in sequences], back == 1

        # Positions far into a made-up context, which is one full page over and over: each chunk's border is
        # crossed once inside a prefill, and once between decodes.
        borders = {min(_FAR_POSITION, limits.context - 2), *filter(None, self._runner.model.config.chunks)}
        for border in sorted(borders):
            if PAGE_SIZE < border + 2 <= limits.context and pages > 3:
                full = max(border - 2, 0) // PAGE_SIZE
                sequence = self._sequence(border + 2, [sequences[0].pages[0]] * full + [pages - 1, pages - 2])
                tail = Chunk(sequence, full * PAGE_SIZE, border + 2, False)
                yield from ((step, False) for step in _within_budget([tail], limits.tokens))
                for position in range(border - 1, border + 2):
                    yield [Chunk(sequence, position, position + 1, False)], False

        # One padded prefill in each bucket, so that no linear kernel goes unseen.
        for low, _ in BUCKETS:
            if low <= min(limits.tokens, limits.context, pages * PAGE_SIZE):
                yield [Chunk(self._sequence(low, list(range(pages))), 0, low, False)], False

    def _sequence(self, length: int, pages: list[int]) -> Sequence:
        vocabulary = self._runner.model.config.vocabulary
        sequence = Sequence([(7919 * (index + length)) % vocabulary for index in range(length)], length)
        sequence.adapter = self._adapters[0]
        sequence.pages.extend(pages[: cdiv(length, PAGE_SIZE)])
        return sequence


def _within_budget(chunks: list[Chunk], budget: int) -> Iterator[list[Chunk]]:
    step: list[Chunk] = []
    room = budget
    for chunk in chunks:
        start = chunk.start
        while start < chunk.stop:
            step.append(chunk._replace(start=start, stop=min(chunk.stop, start + room)))
            room, start = room - (step[-1].stop - start), step[-1].stop
            if room == 0:
                yield step
                step, room = [], budget
    if step:
        yield step
