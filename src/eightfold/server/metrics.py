"""Prometheus metrics, under vLLM's names and labels so that its dashboards and autoscalers work."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily

from eightfold.api.messages import EngineInfo, SchedulerStats, Submission
from eightfold.engine.delta import Delta

Metric = TypeVar("Metric", Counter, Gauge, Histogram)


def _buckets(low: float, high: float) -> list[float]:
    """Histogram buckets in the series 1, 2, 5, 10, 20 and so on."""
    steps = (float(f"{digit}e{power}") for power in range(-3, 9) for digit in (1, 2, 5))
    return [step for step in steps if low <= step <= high]


class Metrics:
    def __init__(self, model: str, engine_info: EngineInfo) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        labels = {"model_name": model, "engine": "0"}

        def make(kind: type[Metric], name: str, meaning: str, **rest: Any) -> Metric:
            return kind(f"vllm:{name}", meaning, list(labels), registry=registry, **rest).labels(**labels)

        def seconds(name: str, meaning: str) -> Histogram:
            return make(Histogram, f"{name}_seconds", meaning, buckets=_buckets(0.001, 5000))

        def counts(name: str, meaning: str) -> Histogram:
            return make(Histogram, name, meaning, buckets=_buckets(1, 2.5 * engine_info.context))

        self._running = make(Gauge, "num_requests_running", "Sequences that are running.")
        self._waiting = make(Gauge, "num_requests_waiting", "Sequences that wait for room.")
        self._usage = [  # the second is the name in older dashboards
            make(Gauge, f"{name}_cache_usage_perc", "Share of the KV cache in use.") for name in ("kv", "gpu")
        ]
        self._preemptions = make(Counter, "num_preemptions", "Sequences preempted.")
        self._stats = SchedulerStats()
        self._labels = labels
        registry.register(self)
        self.prompt_tokens = make(Counter, "prompt_tokens", "Prompt tokens.")
        self.generation_tokens = make(Counter, "generation_tokens", "Tokens generated.")
        self.cache_queries = make(Counter, "prefix_cache_queries", "Tokens looked up in the prefix cache.")
        self.cache_hits = make(Counter, "prefix_cache_hits", "Tokens found in the prefix cache.")
        self.first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self.between_tokens = seconds("inter_token_latency", "From one token to the next.")
        self.per_token = seconds("request_time_per_output_token", "A completion's mean time between tokens.")
        self.end_to_end = seconds("e2e_request_latency", "From arrival to the last token.")
        self.queue_time = seconds("request_queue_time", "From arrival to the first step.")
        self.prefill = seconds("request_prefill_time", "From the first step to the first token.")
        self.decode = seconds("request_decode_time", "From the first token to the last.")
        self.inference = seconds("request_inference_time", "From the first step to the last token.")
        self.prompt_length = counts("request_prompt_tokens", "A completion's prompt tokens.")
        self.output_length = counts("request_generation_tokens", "A completion's generated tokens.")
        self.asked_n = counts("request_params_n", "A request's n.")
        self.asked_tokens = counts("request_params_max_tokens", "A request's max_tokens.")
        ended = Counter(
            "vllm:request_success", "Completions that ended.", [*labels, "finished_reason"], registry=registry
        )
        self.ended = {
            reason: ended.labels(*labels.values(), reason) for reason in ("stop", "length", "abort", "error")
        }
        cache = {"block_size": engine_info.page_size, "num_gpu_blocks": engine_info.pages, "engine": 0}
        cache_info = Gauge("vllm:cache_config_info", "The KV cache.", list(cache), registry=registry)
        cache_info.labels(**cache).set(1)

    def set_stats(self, stats: SchedulerStats) -> None:
        self._running.set(stats.running)
        self._waiting.set(stats.waiting)
        for gauge in self._usage:
            gauge.set(stats.cache_usage)
        self._preemptions.inc(stats.preemptions - self._stats.preemptions)
        self._stats = stats

    def collect(self) -> Iterator[CounterMetricFamily]:
        """Prometheus calls this for the counters of speculative decoding, which the engine keeps."""
        drafts = self._stats.drafts
        if drafts is None:
            return
        labels = list(self._labels.values())
        for name, total in drafts.totals().items():
            counter = CounterMetricFamily(name, "Speculative decoding.", labels=list(self._labels))
            counter.add_metric(labels, total)
            yield counter
        for name, counts in drafts.by_position().items():
            counter = CounterMetricFamily(name, "By draft position.", labels=[*self._labels, "position"])
            for position, count in enumerate(counts):
                counter.add_metric([*labels, str(position)], count)
            yield counter

    def request_stats(self, submission: Submission, arrived: float) -> "RequestStats":
        self.asked_n.observe(submission.params.n)
        if submission.params.max_tokens:
            self.asked_tokens.observe(submission.params.max_tokens)
        return RequestStats(self, submission, arrived)


@dataclass
class _Times:
    admitted: float
    first: float
    last: float
    tokens: int = 0


class RequestStats:
    """Records the metrics of one submission, from its deltas."""

    def __init__(self, metrics: Metrics, submission: Submission, arrived: float) -> None:
        self.unfinished = submission.choices
        self._metrics = metrics
        self._submission = submission
        self._arrived = arrived
        self._times: dict[int, _Times] = {}  # by choice

    def add(self, delta: Delta) -> None:
        if delta.error:
            self.close("error")
            return
        metrics = self._metrics
        now = time.monotonic()
        prompt = len(self._submission.prompt_of(delta.choice))
        if delta.prefill:
            times = _Times(delta.prefill.admitted, first=now, last=now)
            self._times[delta.choice] = times
            metrics.first_token.observe(now - self._arrived)
            metrics.prompt_tokens.inc(prompt)
            metrics.cache_queries.inc(prompt)
            metrics.cache_hits.inc(delta.prefill.cached_tokens)
        else:
            times = self._times[delta.choice]
            metrics.between_tokens.observe(now - times.last)
        metrics.generation_tokens.inc(len(delta.token_ids))
        times.last = now
        times.tokens += len(delta.token_ids)
        if delta.finish_reason:
            self.unfinished -= 1
            metrics.ended[delta.finish_reason].inc()
            metrics.prompt_length.observe(prompt)
            metrics.output_length.observe(times.tokens)
            metrics.end_to_end.observe(now - self._arrived)
            metrics.queue_time.observe(times.admitted - self._arrived)
            metrics.prefill.observe(times.first - times.admitted)
            metrics.decode.observe(now - times.first)
            metrics.inference.observe(now - times.admitted)
            if times.tokens > 1:
                metrics.per_token.observe((now - times.first) / (times.tokens - 1))

    def close(self, reason: str) -> None:
        """Counts the unfinished choices as having ended for this reason."""
        self._metrics.ended[reason].inc(self.unfinished)
        self.unfinished = 0
