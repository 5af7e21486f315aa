"""Three workloads on random token prompts: greedy, `ignore_eos`, no detokenizing, timed by the wall clock."""

import random
import statistics
import time
from collections import defaultdict
from typing import Any, NamedTuple

from eightfold.bench.roofline import Peaks, Roofline
from eightfold.config.sampling_params import SamplingParams
from eightfold.dispatch import Binding, Run
from eightfold.engine.engine import Engine
from eightfold.engine.runner.graphs import Graphs
from eightfold.errors import EightfoldError
from eightfold.kernels.moe.router.fused import NORM_ROUTE
from eightfold.kernels.moe.router.op import ROUTE


class Result(NamedTuple):
    workload: str
    tokens_per_second: float
    gigabytes_per_second: float  # of the bytes that the workload must move
    limit_tokens_per_second: float | None
    share_of_limit: float | None
    experts_per_layer: float | None = None  # the distinct ones that a decode step reads


class Workloads:
    def __init__(self, engine: Engine, peaks: Peaks, repeats: int) -> None:
        self._engine, self._repeats = engine, repeats
        fp8 = any(binding.kernel.takes_fp8 for binding in engine.plan)
        self._roofline = Roofline(engine.runner.model, peaks, fp8)
        self._random = random.Random(1)

    def decode(self, batch: int, prompt: int, new: int) -> Result:
        """Subtracting a run that makes a single token leaves `new` steps of pure decode."""
        if batch > self._engine.limits.sequences:
            raise EightfoldError(f"A batch of {batch} needs --max-num-seqs of at least that.")
        seconds = self._time([prompt] * batch, [new + 1] * batch) - self._time([prompt] * batch, [1] * batch)
        experts = self._count_experts(batch, prompt, min(new, 16)) if self._roofline.mixtures else None
        work = self._roofline.decode(new, batch * new * (prompt + new / 2), experts)
        least = self._roofline.least_seconds(work)
        return _result(f"decode, batch {batch}", batch * new, seconds, work.bytes, least)._replace(
            experts_per_layer=experts
        )

    def _count_experts(self, batch: int, prompt: int, new: int) -> float:
        """Watches the routers through a few steps, without graphs."""
        runner, counts = self._engine.runner, defaultdict(list)

        def watch(binding: Binding, run: Run, *arguments: Any) -> Any:
            result = run(*arguments)
            routes = result.routes if binding.op is NORM_ROUTE else result
            if binding.op in (ROUTE, NORM_ROUTE) and len(routes.experts) >= batch:
                counts[len(routes.experts)].append(routes.starts.diff().count_nonzero())
            return result

        graphs, runner.graphs = runner.graphs, Graphs()
        try:
            with self._engine.plan.wrapped(watch):
                self._run([prompt] * batch, [new + 1] * batch)
        finally:
            runner.graphs = graphs
        return statistics.mean(map(int, counts[min(counts)]))  # larger steps have prefill in them

    def prefill(self, count: int, prompt: int) -> Result:
        seconds = self._time([prompt] * count, [1] * count)
        work = self._roofline.prefill([prompt] * count, self._engine.limits.tokens)
        least = self._roofline.least_seconds(work)
        return _result(f"prefill, {count} x {prompt}", count * prompt, seconds, work.bytes, least)

    def offline(self, count: int, shortest: int, longest: int) -> Result:
        """Counts output tokens. Its limit is that of all the prefill, plus that of all the decode."""
        lengths = random.Random(0)
        prompts, outputs = ([lengths.randint(shortest, longest) for _ in range(count)] for _ in range(2))
        seconds = self._time(prompts, outputs)
        limits = self._engine.limits
        steps = max(max(outputs), sum(outputs) / limits.sequences)
        cached = sum(new * (prompt + new / 2) for prompt, new in zip(prompts, outputs, strict=True))
        phases = self._roofline.prefill(prompts, limits.tokens), self._roofline.decode(steps, cached)
        first, second = map(self._roofline.least_seconds, phases)
        moved = sum(phase.bytes for phase in phases)
        least = first + second if first and second else None
        return _result(f"offline, {count} requests", sum(outputs), seconds, moved, least)

    def _time(self, prompts: list[int], outputs: list[int]) -> float:
        """The median of the repeats, after one run to warm up."""
        needed = max(prompt + new for prompt, new in zip(prompts, outputs, strict=True))
        if needed > self._engine.limits.context:
            raise EightfoldError(
                f"This workload needs a context of {needed} tokens, and the engine's is "
                f"{self._engine.limits.context}. Lower --input-len and --output-len."
            )
        return statistics.median([self._run(prompts, outputs) for _ in range(self._repeats + 1)][1:])

    def _run(self, prompts: list[int], outputs: list[int]) -> float:
        engine = self._engine
        vocabulary = range(engine.spec.config.vocabulary)
        token_ids = [self._random.choices(vocabulary, k=length) for length in prompts]
        start = time.perf_counter()
        requests = [
            engine.add(
                tokens, SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
            )
            for tokens, new in zip(token_ids, outputs, strict=True)
        ]
        while engine.busy:
            engine.step()
        seconds = time.perf_counter() - start
        for request in requests:
            if request.output.error:
                raise request.output.error
        return seconds


def _result(name: str, tokens: int, seconds: float, moved: float, least: float | None) -> Result:
    if seconds <= 0:
        raise EightfoldError(f"The workload ({name}) is too short to time. Raise --output-len.")
    limit, share = (tokens / least, least / seconds) if least else (None, None)
    return Result(name, tokens / seconds, moved / seconds / 1e9, limit, share)
