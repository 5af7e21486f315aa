"""A run's figures, with the keys and the table of `vllm bench serve`."""

from collections import defaultdict
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from eightfold.bench.serve.client import Outcome
from eightfold.bench.serve.options import BenchOptions

_WIDTH = 50
_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrency": "Maximum request concurrency",
    "request_rate": "Request rate configured (RPS)",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total token throughput (tok/s)",
}
_LATENCIES = {
    "ttft": "Time to First Token",
    "tpot": "Time per Output Token (excl. 1st token)",
    "itl": "Inter-token Latency",
    "e2el": "End-to-end Latency",
}


def summarize(options: BenchOptions, outcomes: list[Outcome], duration: float) -> dict[str, Any]:
    """At least one request must have succeeded. Failed ones count in no throughput or latency."""
    succeeded = [outcome for outcome in outcomes if not outcome.error]
    latencies = list(map(_latencies, succeeded))
    prompt_tokens = sum(outcome.prompt_tokens for outcome in succeeded)
    output_tokens = sum(outcome.output_tokens for outcome in succeeded)
    limits = options.goodput_limits
    in_time = sum(_within(own, limits) for own in latencies)
    result: dict[str, Any] = {
        "request_rate": "inf" if np.isinf(options.request_rate) else options.request_rate,
        "burstiness": "inf" if np.isinf(options.burstiness) else options.burstiness,
        "max_concurrency": options.max_concurrency,
        "duration": duration,
        "completed": len(succeeded),
        "failed": len(outcomes) - len(succeeded),
        "total_input_tokens": prompt_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": len(succeeded) / duration,
        "request_goodput": in_time / duration if limits else None,
        "output_throughput": output_tokens / duration,
        "total_token_throughput": (prompt_tokens + output_tokens) / duration,
        "max_output_tokens_per_s": _peak_throughput(succeeded),
        "max_concurrent_requests": _peak_concurrency(succeeded),
    }
    for name in options.latencies:
        milliseconds = [1000 * seconds for own in latencies for seconds in own[name]] or [0]
        result[f"mean_{name}_ms"] = float(np.mean(milliseconds))
        result[f"median_{name}_ms"] = float(np.median(milliseconds))
        result[f"std_{name}_ms"] = float(np.std(milliseconds))
        for percentile in options.percentiles:
            result[f"p{percentile:g}_{name}_ms"] = float(np.percentile(milliseconds, percentile))
    return result


def details(outcomes: list[Outcome]) -> dict[str, list[Any]]:
    """An entry for each request, with times in seconds."""
    return {
        "input_lens": [outcome.prompt_tokens for outcome in outcomes],
        "output_lens": [0 if outcome.error else outcome.output_tokens for outcome in outcomes],
        "start_times": [outcome.start for outcome in outcomes],
        "ttfts": [0 if outcome.error else _latencies(outcome)["ttft"][0] for outcome in outcomes],
        "itls": [[] if outcome.error else _latencies(outcome)["itl"] for outcome in outcomes],
        "generated_texts": [outcome.text for outcome in outcomes],
        "errors": [outcome.error for outcome in outcomes],
    }


def table(options: BenchOptions, result: dict[str, Any]) -> str:
    def row(label: str, value: float) -> str:
        text = str(value) if isinstance(value, int) else f"{value:.2f}"
        return f"{label + ':':<40} {text}"

    lines = [" Serving Benchmark Result ".center(_WIDTH, "=")]
    lines += [row(label, result[key]) for key, label in _TOTALS.items() if result[key] not in (None, "inf")]
    statistics = ["mean", "median", *(f"p{percentile:g}" for percentile in options.percentiles)]
    for name, title in _LATENCIES.items():
        if name in options.latencies:
            lines.append(f"{title:-^{_WIDTH}}")
            for statistic in statistics:
                label = f"{statistic.capitalize()} {name.upper()} (ms)"
                lines.append(row(label, result[f"{statistic}_{name}_ms"]))
    return "\n".join([*lines, "=" * _WIDTH])


def _latencies(outcome: Outcome) -> dict[str, list[float]]:
    """In seconds. As in vLLM, ITL is the time between chunks, which may hold several tokens."""
    times = outcome.chunk_times
    later_tokens = outcome.output_tokens - 1
    return {
        "ttft": [times[0] - outcome.start],
        "tpot": [(times[-1] - times[0]) / later_tokens] if later_tokens > 0 else [],
        "itl": [later - earlier for earlier, later in pairwise(times)],
        "e2el": [times[-1] - outcome.start],
    }


def _within(latencies: dict[str, list[float]], limits: dict[str, float]) -> bool:
    """Whether one request meets every limit of --goodput."""
    return all(seconds <= limit for name, limit in limits.items() for seconds in latencies[name])


def _peak_throughput(outcomes: list[Outcome]) -> float:
    """The tokens in the run's busiest second. A request's tokens are spread evenly over its chunks."""
    start = min(outcome.start for outcome in outcomes)
    tokens_by_second: defaultdict[int, float] = defaultdict(float)
    for outcome in outcomes:
        per_chunk = outcome.output_tokens / len(outcome.chunk_times)
        for time in outcome.chunk_times:
            tokens_by_second[int(time - start)] += per_chunk
    return max(tokens_by_second.values())


def _peak_concurrency(outcomes: list[Outcome]) -> int:
    starts = [(outcome.start, 1) for outcome in outcomes]
    ends = [(outcome.chunk_times[-1], -1) for outcome in outcomes]
    return max(accumulate(change for _, change in sorted(starts + ends)))
