"""What `LLM.get_metrics` returns. The classes and the names are vLLM's."""

from dataclasses import dataclass

from eightfold.api.messages import SchedulerStats


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    """A counter for each draft position."""

    values: list[int]


@dataclass
class Histogram(Metric):
    """Never returned. It exists because vLLM's examples import it for an `isinstance` test."""

    count: int
    sum: float
    buckets: dict[str, int]


def read_metrics(model: str, stats: SchedulerStats) -> list[Metric]:
    labels = {"model_name": model, "engine": "0"}
    metrics = [
        Gauge("vllm:num_requests_running", labels, stats.running),
        Gauge("vllm:num_requests_waiting", labels, stats.waiting),
        Gauge("vllm:kv_cache_usage_perc", labels, stats.cache_usage),
        Counter("vllm:num_preemptions", labels, stats.preemptions),
    ]
    if stats.draft_counts:
        metrics += [Counter(name, labels, total) for name, total in stats.draft_counts.totals().items()]
        metrics += [Vector(name, labels, counts) for name, counts in stats.draft_counts.by_position().items()]
    return metrics
