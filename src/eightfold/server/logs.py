"""What the server logs: uvicorn's lines, a summary of the start, and the load."""

import asyncio
import logging
import sys
import time
from collections import defaultdict
from typing import NoReturn

from prometheus_client import CollectorRegistry

import eightfold
from eightfold.api.messages import EngineInfo
from eightfold.console import TimestampFormatter, log
from eightfold.server.request_id import current_request_id

_LOAD_LOG_SECONDS = 10


class _RequestFormatter(TimestampFormatter):
    """Ends a line with the id of the request that caused it."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        request_id = current_request_id.get()
        return f"{line} request_id={request_id.escaped}" if request_id else line


def format_request_logs() -> None:
    """Uvicorn's access log stays on standard output, and all else on standard error."""
    for logger, stream in (
        (log, sys.stderr),
        (logging.getLogger("uvicorn"), sys.stderr),
        (logging.getLogger("uvicorn.access"), sys.stdout),
    ):
        handler = logging.StreamHandler(stream)
        handler.setFormatter(_RequestFormatter())
        logger.handlers = [handler]
        logger.propagate = False


def log_ready(info: EngineInfo, seconds: float) -> None:
    log.info("Eightfold %s on %s.", eightfold.__version__, info.plan["device"])
    cache_tokens = info.pages * info.page_size
    log.info(
        "Context: %s tokens. KV cache: %s tokens, or %.1f full contexts.",
        f"{info.context:,}",
        f"{cache_tokens:,}",
        cache_tokens / info.context,
    )
    if info.speculation:
        log.info("%s", info.speculation)
    failed = sorted({f"{kernel} for {row['op']}" for row in info.plan["plan"] for kernel in row["failed"]})
    log.info("Kernels set aside: %s", f"{', '.join(failed)}. GET /plan says why." if failed else "none.")
    log.info("Started in %.1f s.", seconds)


class LoadLog:
    """Logs throughput, queue and cache use in vLLM's words. It reads the metrics, and so counts nothing."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._before = self._read()

    def start(self) -> None:
        """Logs for as long as the running event loop does."""
        self._task = asyncio.create_task(self._log_periodically())  # the loop holds tasks only weakly

    async def _log_periodically(self) -> NoReturn:
        while True:
            start = time.monotonic()
            await asyncio.sleep(_LOAD_LOG_SECONDS)
            if line := self.next_line(time.monotonic() - start):
                log.info("%s", line)

    def next_line(self, seconds: float) -> str | None:
        """For the `seconds` since the last call. None if the server was idle."""
        before = self._before
        now = self._read()
        self._before = now

        def increase(name: str) -> float:
            return sum(now[f"{name}_total"]) - sum(before[f"{name}_total"])

        running = sum(now["num_requests_running"])
        waiting = sum(now["num_requests_waiting"])
        if not (running or waiting or increase("generation_tokens")):
            return None
        hit_rate = increase("prefix_cache_hits") / max(increase("prefix_cache_queries"), 1)
        line = (
            f"Avg prompt throughput: {increase('prompt_tokens') / seconds:.1f} tokens/s, "
            f"Avg generation throughput: {increase('generation_tokens') / seconds:.1f} tokens/s, "
            f"Running: {running:.0f} reqs, Waiting: {waiting:.0f} reqs, "
            f"Preemptions: {increase('num_preemptions'):.0f}, "
            f"GPU KV cache usage: {max(now['kv_cache_usage_perc']):.1%}, "
            f"Prefix cache hit rate: {hit_rate:.1%}"
        )
        if drafts := increase("spec_decode_num_drafts"):
            line += (
                f", Mean acceptance length: {1 + increase('spec_decode_num_accepted_tokens') / drafts:.2f}"
            )
        return line

    def _read(self) -> dict[str, list[float]]:
        """Each metric's value for each engine."""
        values = defaultdict(list)
        for family in self._registry.collect():
            for sample in family.samples:
                values[sample.name.removeprefix("vllm:")].append(sample.value)
        return values
