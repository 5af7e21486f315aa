"""Workloads on random token prompts, with `ignore_eos` and no detokenizing, timed by the wall clock.

All but `sampling` are greedy. The roofline counts one token a step, so it does not bound decode with drafts.
"""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from eightfold.bench.roofline import Peaks, Roofline
from eightfold.config.sampling_params import SamplingParams
from eightfold.dispatch import Binding, Run
from eightfold.engine.engine import Engine
from eightfold.engine.runner.graphs import Graphs
from eightfold.errors import EightfoldError
from eightfold.kernels.moe.router.fused import NORM_ROUTE
from eightfold.kernels.moe.router.op import ROUTE

GREEDY = {"temperature": 0}
# Common settings of `SamplingParams`. Each request adds its number to a seed.
SAMPLED: dict[str, Mapping[str, Any]] = {
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-k": {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
    "penalty": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5},
    "seeded": {"temperature": 1, "seed": 0},
    "logprobs": {"temperature": 0, "logprobs": 5},
}


class Result(NamedTuple):
    workload: str
    tokens_per_second: float
    gigabytes_per_second: float | None  # of the bytes that the workload must move
    limit_tokens_per_second: float | None
    share_of_limit: float | None
    experts_per_layer: float | None = None  # distinct experts that a decode step reads
    share_of_greedy: float | None = None  # a sampled decode's rate over the greedy one's
    first_token_milliseconds: float | None = None
    drafts: int | None = None  # that the timed runs verified
    acceptance_length: float | None = None


class Timed(NamedTuple):
    seconds: float
    drafts: int
    accepted_tokens: int


class Workloads:
    def __init__(self, engine: Engine, peaks: Peaks, repeats: int) -> None:
        self._engine = engine
        self._repeats = repeats
        fp8 = any(binding.kernel.takes_fp8 for binding in engine.plan)
        self._roofline = Roofline(engine.runner.model, peaks, fp8)
        self._random = random.Random(1)

    def decode(self, batch: int, prompt: int, new: int) -> Result:
        return self._decode(f"decode, batch {batch}", batch, prompt, new, GREEDY)

    def sampling(self, batch: int, prompt: int, new: int) -> Iterator[Result]:
        """Greedy decode, and then the same decode with each of the `SAMPLED` settings."""
        greedy = self._decode(f"greedy, batch {batch}", batch, prompt, new, GREEDY)
        yield greedy
        for name, settings in SAMPLED.items():
            result = self._decode(f"{name}, batch {batch}", batch, prompt, new, settings)
            yield result._replace(share_of_greedy=result.tokens_per_second / greedy.tokens_per_second)

    def _decode(self, name: str, batch: int, prompt: int, new: int, settings: Mapping[str, Any]) -> Result:
        """Subtracting a run that makes a single token leaves `new` steps of pure decode."""
        if batch > self._engine.limits.sequences:
            raise EightfoldError(f"A batch of {batch} needs --max-num-seqs of at least that.")
        prompts = [prompt] * batch
        timed = self._time(prompts, [new + 1] * batch, settings)
        seconds = timed.seconds - self._time(prompts, [1] * batch, settings).seconds
        if self._engine.spec.draft:
            return _result_with_drafts(name, batch * new, timed._replace(seconds=seconds))
        experts = None
        if self._roofline.moe_layers:
            experts = self._count_experts(batch, prompt, min(new, 16), settings)
        work = self._roofline.decode(new, [range(prompt, prompt + new)] * batch, experts)
        least = self._roofline.least_seconds(work)
        return _result(name, batch * new, seconds, work.bytes, least)._replace(experts_per_layer=experts)

    def _count_experts(self, batch: int, prompt: int, new: int, settings: Mapping[str, Any]) -> float:
        """The mean number of experts that a MoE layer uses, over a few decode steps without graphs."""
        runner = self._engine.runner
        counts = defaultdict(list)  # by the step's number of tokens

        def watch(binding: Binding, run: Run, *arguments: Any) -> Any:
            result = run(*arguments)
            routes = result.routes if binding.op is NORM_ROUTE else result
            if binding.op in (ROUTE, NORM_ROUTE) and len(routes.experts) >= batch:
                counts[len(routes.experts)].append(routes.starts.diff().count_nonzero())
            return result

        graphs = runner.graphs
        runner.graphs = Graphs()
        try:
            with self._engine.plan.wrapped(watch):
                self._run([prompt] * batch, [new + 1] * batch, settings)
        finally:
            runner.graphs = graphs
        return statistics.mean(map(int, counts[min(counts)]))  # larger steps have prefill in them

    def prefill(self, count: int, prompt: int) -> Result:
        seconds = self._time([prompt] * count, [1] * count).seconds
        work = self._roofline.prefill([prompt] * count, self._engine.limits.tokens)
        least = self._roofline.least_seconds(work)
        return _result(f"prefill, {count} x {prompt}", count * prompt, seconds, work.bytes, least)

    def first_token(self, prompt: int) -> Result:
        """From adding one prompt to an idle engine until its first token is on the host."""
        result = self.prefill(1, prompt)
        milliseconds = 1000 * prompt / result.tokens_per_second
        return result._replace(workload=f"first token, {prompt}", first_token_milliseconds=milliseconds)

    def offline(self, count: int, shortest: int, longest: int) -> Result:
        """Counts output tokens. Its roofline time is that of all the prefill plus that of all the decode."""
        lengths = random.Random(0)
        prompts = [lengths.randint(shortest, longest) for _ in range(count)]
        outputs = [lengths.randint(shortest, longest) for _ in range(count)]
        name = f"offline, {count} requests"
        timed = self._time(prompts, outputs)
        if self._engine.spec.draft:
            return _result_with_drafts(name, sum(outputs), timed)
        limits = self._engine.limits
        steps = max(max(outputs), sum(outputs) / limits.sequences)
        positions = [range(prompt, prompt + new) for prompt, new in zip(prompts, outputs, strict=True)]
        prefill = self._roofline.prefill(prompts, limits.tokens)
        decode = self._roofline.decode(steps, positions)
        prefill_seconds = self._roofline.least_seconds(prefill)
        decode_seconds = self._roofline.least_seconds(decode)
        least = prefill_seconds + decode_seconds if prefill_seconds and decode_seconds else None
        moved = prefill.bytes + decode.bytes
        return _result(name, sum(outputs), timed.seconds, moved, least)

    def _time(self, prompts: list[int], outputs: list[int], settings: Mapping[str, Any] = GREEDY) -> Timed:
        """The median time of the repeats and the sum of their drafts, after one run to warm up."""
        needed = max(prompt + new for prompt, new in zip(prompts, outputs, strict=True))
        if needed > self._engine.limits.context:
            raise EightfoldError(
                f"This workload needs a context of {needed} tokens, and the engine's is "
                f"{self._engine.limits.context}. Lower --input-len and --output-len."
            )
        self._run(prompts, outputs, settings)
        drafts_before, accepted_before = self._drafts_and_accepted_tokens()
        seconds = statistics.median(self._run(prompts, outputs, settings) for _ in range(self._repeats))
        drafts, accepted = self._drafts_and_accepted_tokens()
        return Timed(seconds, drafts - drafts_before, accepted - accepted_before)

    def _drafts_and_accepted_tokens(self) -> tuple[int, int]:
        policy = self._engine.scheduler.draft_policy
        return (policy.counts.num_drafts, sum(policy.counts.accepted_by_position)) if policy else (0, 0)

    def _run(self, prompts: list[int], outputs: list[int], settings: Mapping[str, Any]) -> float:
        engine = self._engine
        vocabulary = range(engine.spec.config.vocabulary)
        token_ids = [self._random.choices(vocabulary, k=length) for length in prompts]
        start = time.perf_counter()
        for request_id, (tokens, new) in enumerate(zip(token_ids, outputs, strict=True)):
            params = SamplingParams(**settings, max_tokens=new, ignore_eos=True, detokenize=False)
            if params.seed is not None:
                params.seed += request_id
            engine.add(request_id, tokens, params)
        errors = [delta.error for delta in engine.run() if delta.error]
        seconds = time.perf_counter() - start
        if errors:
            raise errors[0]
        return seconds


def _result(name: str, tokens: int, seconds: float, moved: float | None, least: float | None) -> Result:
    if seconds <= 0:
        raise EightfoldError(f"The workload ({name}) is too short to time. Raise --output-len.")
    limit = tokens / least if least else None
    share = least / seconds if least else None
    return Result(name, tokens / seconds, moved / seconds / 1e9 if moved else None, limit, share)


def _result_with_drafts(name: str, tokens: int, timed: Timed) -> Result:
    length = 1 + timed.accepted_tokens / timed.drafts if timed.drafts else None
    result = _result(name, tokens, timed.seconds, moved=None, least=None)
    return result._replace(drafts=timed.drafts, acceptance_length=length)
