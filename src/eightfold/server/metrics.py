"""Prometheus metrics, under vLLM's names and labels so that its dashboards and autoscalers work."""

import time
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client import Metric as Family
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from eightfold.api.messages import EngineInfo, SchedulerStats, Submission
from eightfold.engine.delta import Delta

_MetricT = TypeVar("_MetricT", Counter, Gauge, Histogram)

# The buckets are vLLM's, so that a query can add up the histograms of both kinds of server.
# fmt: off
_FIRST_TOKEN_BUCKETS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160,
    640, 2560,
)
_TOKEN_BUCKETS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
_REQUEST_BUCKETS = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on

# vLLM has renamed these. Older dashboards and production-stack's router still read the older names.
_OLDER_NAMES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:prefix_cache_queries": "vllm:gpu_prefix_cache_queries",
    "vllm:prefix_cache_hits": "vllm:gpu_prefix_cache_hits",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
}


def _count_buckets(highest: int) -> list[int]:
    """The series 1, 2, 5, 10, 20 and so on."""
    steps = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
    return [step for step in steps if step <= highest]


def scrape(registry: CollectorRegistry) -> bytes:
    """The text of `/metrics`."""
    return generate_latest(_WithOlderNames(registry))


class _WithOlderNames(Collector):
    """Derives the older metrics at each scrape, so that no token is counted twice."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Family]:
        families = {family.name: family for family in self._registry.collect()}
        yield from families.values()
        for name, older_name in _OLDER_NAMES.items():
            older = copy(families[name])
            older.name = older_name
            older.samples = [
                each._replace(name=each.name.replace(name, older_name)) for each in older.samples
            ]
            yield older
        hit_rate = GaugeMetricFamily("vllm:gpu_prefix_cache_hit_rate", "Hits over queries, since the start.")
        all_hits = families["vllm:prefix_cache_hits"].samples
        all_queries = families["vllm:prefix_cache_queries"].samples
        for hits, queries in zip(all_hits, all_queries, strict=True):
            if hits.name.endswith("_total"):
                hit_rate.add_sample(hit_rate.name, hits.labels, hits.value / max(queries.value, 1))
        yield hit_rate


class ReplicaMetrics:
    """One replica's metrics. Their `engine` label is its index."""

    def __init__(self, model: str, engine_info: EngineInfo, replica: int = 0) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        labels = {"model_name": model, "engine": str(replica)}

        def make(kind: type[_MetricT], name: str, meaning: str, **rest: Any) -> _MetricT:
            return kind(f"vllm:{name}", meaning, list(labels), registry=registry, **rest).labels(**labels)

        def seconds(name: str, meaning: str, buckets: tuple[float, ...] = _REQUEST_BUCKETS) -> Histogram:
            return make(Histogram, f"{name}_seconds", meaning, buckets=buckets)

        def counts(name: str, meaning: str, highest: int = engine_info.context) -> Histogram:
            return make(Histogram, name, meaning, buckets=_count_buckets(highest))

        self._running = make(Gauge, "num_requests_running", "Sequences that are running.")
        self._waiting = make(Gauge, "num_requests_waiting", "Sequences that wait for room.")
        self._usage = make(Gauge, "kv_cache_usage_perc", "Share of the KV cache in use.")
        self._preemptions = make(Counter, "num_preemptions", "Sequences preempted.")
        self._stats = SchedulerStats()
        self._labels = labels
        registry.register(self)  # see `collect`
        self.prompt_tokens = make(Counter, "prompt_tokens", "Prompt tokens.")
        self.generation_tokens = make(Counter, "generation_tokens", "Tokens generated.")
        self.cache_queries = make(Counter, "prefix_cache_queries", "Tokens looked up in the prefix cache.")
        self.cache_hits = make(Counter, "prefix_cache_hits", "Tokens found in the prefix cache.")
        self.first_token = seconds(
            "time_to_first_token", "From arrival to the first token.", _FIRST_TOKEN_BUCKETS
        )
        self.between_tokens = seconds("inter_token_latency", "From one token to the next.", _TOKEN_BUCKETS)
        self.per_token = seconds(
            "request_time_per_output_token", "A completion's mean time between tokens.", _TOKEN_BUCKETS
        )
        self.end_to_end = seconds("e2e_request_latency", "From arrival to the last token.")
        self.queue_time = seconds("request_queue_time", "From arrival to the first step.")
        self.prefill = seconds("request_prefill_time", "From the first step to the first token.")
        self.decode = seconds("request_decode_time", "From the first token to the last.")
        self.inference = seconds("request_inference_time", "From the first step to the last token.")
        self.prompt_length = counts("request_prompt_tokens", "A completion's prompt tokens.")
        self.output_length = counts("request_generation_tokens", "A completion's generated tokens.")
        self.longest_output = counts("request_max_num_generation_tokens", "The longest of a prompt's n.")
        self.asked_n = counts("request_params_n", "A request's n.", highest=20)
        self.asked_tokens = counts("request_params_max_tokens", "A request's max_tokens.")
        ended = Counter(
            "vllm:request_success", "Completions that ended.", [*labels, "finished_reason"], registry=registry
        )
        self.ended = {
            reason: ended.labels(*labels.values(), reason) for reason in ("stop", "length", "abort", "error")
        }
        cache = {"block_size": engine_info.page_size, "num_gpu_blocks": engine_info.pages, "engine": replica}
        cache_info = Gauge("vllm:cache_config_info", "The KV cache.", list(cache), registry=registry)
        cache_info.labels(**cache).set(1)

    def set_stats(self, stats: SchedulerStats) -> None:
        self._running.set(stats.running)
        self._waiting.set(stats.waiting)
        self._usage.set(stats.cache_usage)
        self._preemptions.inc(stats.preemptions - self._stats.preemptions)
        self._stats = stats

    def collect(self) -> Iterator[CounterMetricFamily]:
        """Prometheus calls this for the counters of speculative decoding, which the engine keeps."""
        drafts = self._stats.draft_counts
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


class ServerMetrics:
    """Every replica's metrics, and those of the server's process, in one registry."""

    def __init__(self, model: str, engine_infos: list[EngineInfo]) -> None:
        self.replicas = [ReplicaMetrics(model, info, replica) for replica, info in enumerate(engine_infos)]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def set_stats(self, replica: int, stats: SchedulerStats) -> None:
        self.replicas[replica].set_stats(stats)

    def collect(self) -> Iterator[Family]:
        """Prometheus takes each name only once, so the replicas' samples are joined under it."""
        families: dict[str, Family] = {}
        for metrics in self.replicas:
            for family in metrics.registry.collect():
                if family.name in families:
                    families[family.name].samples += family.samples
                else:
                    families[family.name] = family
        yield from families.values()


@dataclass
class _Progress:
    """Of one choice. Times are by the monotonic clock."""

    admitted: float
    first_token: float
    last_token: float
    tokens: int = 0


class RequestStats:
    """Records the metrics of one submission, from its deltas."""

    def __init__(self, metrics: ReplicaMetrics, submission: Submission, arrived: float) -> None:
        self.unfinished = submission.choices
        self._metrics = metrics
        self._submission = submission
        self._arrived = arrived
        self._progress: dict[int, _Progress] = {}  # by choice
        self._finished_lengths: dict[int, list[int]] = {}  # by prompt

    def add(self, delta: Delta) -> None:
        if delta.error:
            self.close("error")
            return
        metrics = self._metrics
        now = time.monotonic()
        if delta.prefill:
            progress = _Progress(delta.prefill.admitted, first_token=now, last_token=now)
            self._progress[delta.choice] = progress
            prompt_tokens = len(self._submission.prompt_of(delta.choice))
            metrics.first_token.observe(now - self._arrived)
            metrics.prompt_tokens.inc(prompt_tokens)
            metrics.cache_queries.inc(prompt_tokens)
            metrics.cache_hits.inc(delta.prefill.cached_tokens)
        else:
            progress = self._progress[delta.choice]
            metrics.between_tokens.observe(now - progress.last_token)
        metrics.generation_tokens.inc(len(delta.token_ids))
        progress.last_token = now
        progress.tokens += len(delta.token_ids)
        if delta.finish_reason:
            self._finish(delta.choice, delta.finish_reason)

    def close(self, reason: str) -> None:
        """Counts the unfinished choices as having ended for this reason."""
        self._metrics.ended[reason].inc(self.unfinished)
        self.unfinished = 0

    def _finish(self, choice: int, reason: str) -> None:
        metrics = self._metrics
        progress = self._progress[choice]
        self.unfinished -= 1
        metrics.ended[reason].inc()
        metrics.prompt_length.observe(len(self._submission.prompt_of(choice)))
        metrics.output_length.observe(progress.tokens)

        decode_seconds = progress.last_token - progress.first_token
        metrics.end_to_end.observe(progress.last_token - self._arrived)
        metrics.queue_time.observe(progress.admitted - self._arrived)
        metrics.prefill.observe(progress.first_token - progress.admitted)
        metrics.decode.observe(decode_seconds)
        metrics.inference.observe(progress.last_token - progress.admitted)
        if progress.tokens > 1:
            metrics.per_token.observe(decode_seconds / (progress.tokens - 1))

        n = self._submission.params.n
        lengths = self._finished_lengths.setdefault(choice // n, [])
        lengths.append(progress.tokens)
        if len(lengths) == n:
            metrics.longest_output.observe(max(lengths))
