"""Runs a batch file. Each request goes through the server's own routes, with no socket between."""

import asyncio
import json
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import httpx
from starlette.types import ASGIApp

from eightfold.api.engine_client import EngineClient
from eightfold.config.engine_options import DEFAULT_MAX_NUM_SEQS, EngineOptions
from eightfold.console import notice, progress, status
from eightfold.errors import Blockers, EightfoldError
from eightfold.server.batch_files import BatchRequest, ResultsFile, read_requests
from eightfold.server.options import BatchOptions
from eightfold.server.preflight import check_settings
from eightfold.server.run import build_app, start_engine

_MAX_NOTICES = 20  # for bad lines, and again for failures; the output file has them all
_RETRY_SECONDS = 0.25


def run_batch(
    engine_options: EngineOptions, options: BatchOptions, source: Path, target: Path, resume: bool
) -> int:
    """Returns the exit status: 1 if the engine died, 2 if the input has bad lines, and otherwise 0."""
    options.configure_hub()
    if engine_options.node_rank > 0:  # the first machine takes the requests
        from eightfold.engine.distributed.launch import follow

        follow(engine_options)
        return 0
    blockers = Blockers()
    check_settings(engine_options, options, blockers)
    blockers.raise_if_any()
    requests, bad_lines = read_requests(source)
    if target.is_file() and target.samefile(source):
        raise EightfoldError("The output file is the input file. Give it another name.")
    for bad in bad_lines[:_MAX_NOTICES]:  # now, so that nobody waits for the model to learn of them
        notice(f"Line {bad.line} is skipped. {bad.message}")

    with closing(ResultsFile(target, requests, resume)) as results:
        waiting = [request for request in requests if not results.has_result(request)]
        with closing(start_engine(engine_options, options)) as llm:
            app, _ = build_app(engine_options.model, options, llm, llm.wait_until_ready())
            batch = _Batch(app, llm, results, _concurrency(engine_options, options))
            results.start()
            for bad in bad_lines:
                results.add_bad_line(bad)
            with progress("Running", len(waiting), show=sys.stderr.isatty()) as advance:
                asyncio.run(batch.run(waiting, advance))
        results.put_in_order()

    if llm.cause_of_death:
        status(f"error: The engine has stopped. {llm.cause_of_death} To go on from here, add --resume.")
        return 1
    answered = len(requests) - batch.failures
    status(f"Wrote {target}. Answered: {answered}. Failed: {batch.failures}. Bad lines: {len(bad_lines)}.")
    return 2 if bad_lines else 0


def _concurrency(engine_options: EngineOptions, options: BatchOptions) -> int:
    """Twice what the engines can run, so that a request is always waiting when another finishes."""
    running = (engine_options.max_num_seqs or DEFAULT_MAX_NUM_SEQS) * engine_options.data_parallel_size
    return min(2 * running, options.max_num_queued_reqs)


class _Batch:
    def __init__(self, app: ASGIApp, llm: EngineClient, results: ResultsFile, concurrency: int) -> None:
        self._transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        self._llm = llm
        self._results = results
        self._concurrency = concurrency
        self.failures = 0

    async def run(self, requests: list[BatchRequest], advance: Callable[[int], None]) -> None:
        """Returns when every request has its result, or the engine has died."""
        self._llm.attach()
        waiting = iter(requests)  # shared, so that each worker takes the next request

        async def work() -> None:
            for request in waiting:
                response = await self._post(request)
                # Its replica died. It gets only one more try, because it may have been the cause.
                if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
                    response = await self._post(request)
                if not response.is_success and self._llm.cause_of_death:  # no fault of this request
                    return
                self._record(request, response)
                advance(1)

        await asyncio.gather(*(work() for _ in range(self._concurrency)))

    async def _post(self, request: BatchRequest) -> httpx.Response:
        content = json.dumps(request.body | {"stream": False})
        while True:
            sent = httpx.Request("POST", request.url, content=content)
            response = await self._transport.handle_async_request(sent)
            await response.aread()
            if response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                return response
            await asyncio.sleep(_RETRY_SECONDS)  # until the batch's other requests leave room in the queue

    def _record(self, request: BatchRequest, response: httpx.Response) -> None:
        body = response.json()
        self._results.add_response(request, response.status_code, body)
        if not response.is_success:
            self.failures += 1
            if self.failures <= _MAX_NOTICES:
                notice(f"Line {request.line} failed. {body['error']['message']}")
