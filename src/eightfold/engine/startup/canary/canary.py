"""The last check before serving: a short made-up batch goes through the loaded model.

- Every kernel must agree with its reference on the inputs that it really gets.
- Every graph that the batch uses must equal an eager step bit for bit; see `repeat.py`.
- The code between the kernels must pass `wiring.py`.
- Several ranks go through it together, and must end each step with the same bits.
"""

import math
import zlib
from collections import Counter
from typing import Any

import torch

from eightfold.dispatch import Binding, Plan, Run
from eightfold.dispatch.trial.check import disagreement
from eightfold.dispatch.trial.compare import map_tensors, same_bits, tensors_in
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.runner import Runner
from eightfold.engine.runner.shapes import Shape
from eightfold.engine.sequence import Chunk
from eightfold.engine.startup.canary.batch import CanaryBatch
from eightfold.engine.startup.canary.findings import Findings
from eightfold.engine.startup.canary.repeat import RepeatCheck
from eightfold.engine.startup.canary.wiring import WiringCheck
from eightfold.kernels.attention.kv_cache import KVCache
from eightfold.kernels.delta_net.state import RecurrentState
from eightfold.kernels.indexer.cache import IndexedCache
from eightfold.layers.cache_kind import STATE
from eightfold.layers.step import LayerCache

_PAGES = 48  # references work on copies of their arguments, so the canary uses only this much of the KV cache
_STATES = 6  # and only so many recurrent states
_LARGEST_COPY = 2**25  # bytes; a larger tensor is a weight, which nothing writes to, and no copy would fit
_FIRST_CALLS = 2  # of each kernel, compared in a step that does not compare every layer


class Canary:
    def __init__(self, runner: Runner, plan: Plan, limits: Limits, findings: Findings) -> None:
        self._runner = runner
        self._plan = plan
        self._limits = limits
        self._findings = findings
        self._control = findings.control
        self._pages = min(_PAGES, *(count for kind, count in runner.pages.items() if kind != STATE))
        self._states = min(_STATES, runner.pages.get(STATE, 0))
        self._caches = [self._first_pages(cache) for cache in runner.caches]

    def run(self) -> None:
        """Raises Disagreement at the first fault."""
        for cache in self._caches:
            for part in cache[:2]:
                part.fill_(torch.nan)  # a kernel that reads an unwritten slot then gives NaN
            if isinstance(cache, IndexedCache):
                cache.index_keys.fill_(torch.nan)
        repeat = RepeatCheck(self._runner, self._plan, self._findings, self._forward)
        wiring = WiringCheck(self._runner.model, self._plan, self._findings, self._forward)
        batch = CanaryBatch(self._runner.model, self._limits, self._pages, self._states)
        for chunks, every_layer in batch.steps():
            shape = self._runner.fill(chunks)
            tokens = sum(chunk.stop - chunk.start for chunk in chunks)
            replayed = self._runner.graphs.replay(shape).clone() if shape in self._runner.graphs else None
            eager = self._checked_step(shape, every_layer)
            again = self._forward(shape) if replayed is None else replayed
            self._findings.raise_if_any()
            if not all(self._control.exchange(same_bits(again, eager))):
                repeat.explain(shape, chunks, in_graph=replayed is not None)
                self._findings.raise_if_any()
            if self._control.group.size > 1:
                self._compare_ranks(eager[:tokens])
            wiring.run(shape)
            if replayed is not None:
                self._check_head_graphs(shape, chunks)
                self._check_rollback_graph(shape)
            self._findings.raise_if_any()

    def _check_head_graphs(self, shape: Shape, chunks: list[Chunk]) -> None:
        """On the forward pass that a graph just replayed."""
        runner = self._runner
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        if not sequences:
            return
        runner.sampler.stage(sequences, shape.sequences, shape.query_len)
        step = runner.buffer.first_words(runner.buffer.length)
        unsampled = step.clone()  # verifying moves the lengths back
        for head in runner.shapes.heads:
            if (head.sequences, head.query_len) != (shape.sequences, shape.query_len):
                continue
            if head in runner.head_graphs:
                step.copy_(unsampled)
                eager = runner.run_head_eagerly(head)._replace(logits=None)
                step.copy_(unsampled)
                if not same_bits(runner.head_graphs.replay(head), eager):
                    self._findings.report(None, "samples other tokens in a CUDA graph than outside it")

    def _check_rollback_graph(self, shape: Shape) -> None:
        """Drafts cannot change the output, so their graphs go unchecked. A recurrent state can."""
        rollback = self._runner.rollback
        if rollback is None or shape not in rollback.graphs:
            return
        states = tuple(cache for cache in self._caches if isinstance(cache, RecurrentState))
        before = map_tensors(torch.clone, states)
        rollback.run_eagerly(shape)
        eager = map_tensors(torch.clone, states)
        for state, earlier in zip(tensors_in(states), tensors_in(before), strict=True):
            state.copy_(earlier)
        rollback.graphs.replay(shape)
        if not same_bits(states, eager):
            self._findings.report(None, "rolls back to other states in a CUDA graph than outside it")

    def _first_pages(self, cache: LayerCache) -> LayerCache:
        if isinstance(cache, RecurrentState):
            return RecurrentState(cache.conv[: self._states], cache.matrices[: self._states])
        first = KVCache(cache.keys[: self._pages], cache.values[: self._pages], cache.scales)
        if isinstance(cache, IndexedCache):
            return IndexedCache(*first, cache.index_keys[: self._pages])
        return first

    def _compare_ranks(self, hidden: torch.Tensor) -> None:
        """Ranks that drift apart would send a token to different experts."""
        digest = zlib.crc32(hidden.contiguous().view(torch.uint8).cpu().numpy().tobytes())
        if digest != self._control.exchange(digest)[0]:
            self._findings.report(None, "gives other bits than on rank 0")

    def _forward(self, shape: Shape) -> torch.Tensor:
        model = self._runner.model
        return model(*self._runner.buffer.inputs(shape, model.prepare_step), self._caches)

    def _checked_step(self, shape: Shape, every_layer: bool) -> torch.Tensor:
        """An eager step in which kernels are compared with their references."""
        calls: Counter[Binding] = Counter()

        def compare(binding: Binding, run: Run, *arguments: Any) -> Any:
            calls[binding] += 1
            if binding.is_last_resort or (not every_layer and calls[binding] > _FIRST_CALLS):
                return run(*arguments)
            # Sampling takes no weights, and writes to a table that grows with the vocabulary.
            largest = math.inf if binding in self._runner.model.sampling else _LARGEST_COPY
            copies = map_tensors(
                lambda tensor: tensor if tensor.nbytes > largest else tensor.clone(), arguments
            )
            result = run(*arguments)
            tolerance = binding.op.tolerance(binding.problem, binding.kernel.takes_fp8)
            fault = disagreement(binding.op, result, arguments, copies, tolerance)
            if fault:
                self._findings.report(binding, f"differs from its reference inside the model: {fault}")
            return result

        with self._plan.wrapped(compare):
            model = self._runner.model
            hidden = self._forward(shape)
            model.sampling.exercise(model.lm_head(hidden[: self._limits.logit_rows]))
        return hidden
