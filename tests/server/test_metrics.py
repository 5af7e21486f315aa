"""The metrics, as vLLM's dashboard and production-stack's router read them."""

from array import array

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import Response
from starlette.testclient import TestClient

from eightfold import SamplingParams
from eightfold.api.messages import EngineInfo, SchedulerStats, Submission
from eightfold.engine.delta import Delta, Prefill
from eightfold.engine.speculative.counts import DraftCounts
from eightfold.server.logs import LoadLog, log_ready
from eightfold.server.metrics import ReplicaMetrics, scrape
from eightfold.server.middleware import RequestGuard
from eightfold.server.options import ServerOptions

ENGINE_INFO = EngineInfo(100, 4096, frozenset(), None, 64, 16, {}, {})


@pytest.fixture(scope="module")
def samples():
    """After two prompts of 40 tokens with n = 2, whose outputs have 1, 3, 4 and 2 tokens."""
    metrics = ReplicaMetrics("m", ENGINE_INFO)
    metrics.set_stats(SchedulerStats(running=3, waiting=2, cache_usage=0.5))
    stats = metrics.request_stats(Submission([array("i", [1] * 40)] * 2, SamplingParams(n=2)), arrived=0)
    for choice, length in enumerate([1, 3, 4, 2]):
        for position in range(length):
            prefill = None if position else Prefill(0, 32 * (choice % 2), None)
            reason = "stop" if position == length - 1 else None
            stats.add(Delta(0, choice, "", [1], prefill=prefill, finish_reason=reason))
    families = text_string_to_metric_families(scrape(metrics.registry).decode())
    return [sample for family in families for sample in family.samples]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *{
            "num_requests_running": 3,
            "num_requests_waiting": 2,
            "kv_cache_usage_perc": 0.5,
            "gpu_cache_usage_perc": 0.5,
            "gpu_prefix_cache_queries_total": 160,
            "gpu_prefix_cache_hits_total": 64,
            "gpu_prefix_cache_hit_rate": 0.4,
            "prompt_tokens_total": 160,
            "generation_tokens_total": 10,
            "request_success_total": 4,
            "e2e_request_latency_seconds_count": 4,
            "time_to_first_token_seconds_count": 4,
            "inter_token_latency_seconds_count": 6,
            "time_per_output_token_seconds_count": 6,
            "request_queue_time_seconds_count": 4,
            "request_prefill_time_seconds_count": 4,
            "request_decode_time_seconds_count": 4,
            "request_prompt_tokens_sum": 160,
            "request_generation_tokens_sum": 10,
            "request_max_num_generation_tokens_sum": 3 + 4,
        }.items()
    ],
)
def test_what_the_dashboard_and_the_router_read(samples, name, value):
    found = [sample for sample in samples if sample.name == f"vllm:{name}"]
    assert {sample.labels["model_name"] for sample in found} == {"m"}
    assert sum(sample.value for sample in found) == value


@pytest.mark.parametrize(
    ("name", "count", "first", "last"),
    [
        ("time_to_first_token_seconds", 22, "0.001", "2560.0"),
        ("inter_token_latency_seconds", 19, "0.01", "80.0"),
        ("request_time_per_output_token_seconds", 19, "0.01", "80.0"),
        ("e2e_request_latency_seconds", 21, "0.3", "7680.0"),
        ("request_queue_time_seconds", 21, "0.3", "7680.0"),
        ("request_prompt_tokens", 11, "1.0", "2000.0"),
        ("request_params_n", 5, "1.0", "20.0"),
    ],
)
def test_the_buckets_are_vllms(samples, name, count, first, last):
    *borders, infinite = [sample.labels["le"] for sample in samples if sample.name == f"vllm:{name}_bucket"]
    assert (len(borders), borders[0], borders[-1], infinite) == (count, first, last, "+Inf")


@pytest.mark.parametrize("public", [False, True])
def test_only_the_flag_opens_the_metrics(public):
    options = ServerOptions(api_key=["key"], public_metrics=public, root_path="/llm")
    client = TestClient(RequestGuard(Response(), options))
    for path in ("/metrics", "/llm/metrics"):
        assert client.get(path).status_code == (200 if public else 401)
    for path in ("/metrics/", "/v1/models/metrics", "/plan"):
        assert client.get(path).status_code == 401


def test_the_line_of_the_load_covers_the_time_since_the_last():
    metrics = ReplicaMetrics("m", ENGINE_INFO)
    load_log = LoadLog(metrics.registry)
    assert load_log.next_line(10) is None
    for cached in (0, 30):
        stats = metrics.request_stats(Submission([array("i", [1] * 40)], SamplingParams()), arrived=0)
        stats.add(Delta(0, 0, "", [1, 2], prefill=Prefill(0, cached, None)))
        metrics.set_stats(SchedulerStats(running=3, waiting=2, cache_usage=0.5))
        line = load_log.next_line(10)
    assert line == (
        "Avg prompt throughput: 4.0 tokens/s, Avg generation throughput: 0.2 tokens/s, Running: 3 reqs, "
        "Waiting: 2 reqs, Preemptions: 0, GPU KV cache usage: 50.0%, Prefix cache hit rate: 75.0%"
    )
    metrics.set_stats(SchedulerStats())
    assert load_log.next_line(10) is None


def test_the_start_names_the_kernels_that_failed(caplog):
    rows = [{"op": "linear", "failed": ["mine"]}] * 2 + [{"op": "attention", "failed": []}]
    with caplog.at_level("INFO", "eightfold"):
        log_ready(ENGINE_INFO._replace(plan={"device": "CPU", "plan": rows}), seconds=1)
    assert "Kernels set aside: mine for linear. GET /plan says why." in caplog.messages


def test_the_line_of_the_load_has_the_acceptance_length_since_the_last():
    metrics = ReplicaMetrics("m", ENGINE_INFO)
    load_log = LoadLog(metrics.registry)
    for counts, ending in (
        (DraftCounts([4, 4], [4, 2]), "Mean acceptance length: 2.50"),
        (DraftCounts([8, 8], [5, 2]), "Mean acceptance length: 1.25"),
        (DraftCounts([8, 8], [5, 2]), "hit rate: 0.0%"),
    ):
        metrics.set_stats(SchedulerStats(running=1, draft_counts=counts))
        assert load_log.next_line(10).endswith(ending)
