"""Runs a batch file. Each request goes through the server's own routes, with no socket between."""

import asyncio
import json
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import httpx

from eightfold.api.engine_client import EngineClient
from eightfold.api.messages import EngineInfo
from eightfold.config.engine_options import EngineOptions
from eightfold.console import notice, progress, status
from eightfold.errors import Blockers, EightfoldError
from eightfold.server.batch_files import BatchRequest, ResultsFile, read_requests
from eightfold.server.options import ServerOptions
from eightfold.server.preflight import check_settings
from eightfold.server.run import start_engine

_MAX_NOTICES = 20  # of each kind; the output has every error
_RETRY_SECONDS = 0.25


def run_batch(
    engine_options: EngineOptions, options: ServerOptions, source: Path, target: Path, resume: bool
) -> int:
    """Returns the exit status: 1 if the engine died, 2 if the input has bad lines, and otherwise 0."""
    options.configure_hub()
    options.api_key = []  # the environment may hold one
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
            engine_info = llm.wait_until_ready()
            batch = _Batch(engine_options, options, llm, engine_info, results)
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


class _Batch:
    def __init__(
        self,
        engine_options: EngineOptions,
        options: ServerOptions,
        llm: EngineClient,
        engine_info: EngineInfo,
        results: ResultsFile,
    ) -> None:
        # As in `serve`, these slow imports wait until the engine's process has been started.
        from eightfold.server.app import make_app
        from eightfold.server.metrics import ServerMetrics
        from eightfold.server.served_model import ServedModel

        model = ServedModel(engine_options.model, options, engine_info)
        metrics = ServerMetrics(model.names[0], [replica.info for replica in llm.replicas])
        app = make_app(model, llm, metrics)
        self._transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        self._llm = llm
        self._results = results
        running = engine_options.max_num_seqs * engine_options.data_parallel_size
        # Twice that many, so that a request is always waiting when another finishes.
        self._concurrency = min(2 * running, options.max_num_queued_reqs)
        self.failures = 0

    async def run(self, requests: list[BatchRequest], advance: Callable[[int], None]) -> None:
        """Returns when every request has its result, or the engine has died."""
        self._llm.attach()
        waiting = iter(requests)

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
            await asyncio.sleep(_RETRY_SECONDS)  # the batch's other requests fill the queue

    def _record(self, request: BatchRequest, response: httpx.Response) -> None:
        body = response.json()
        self._results.add_response(request, response.status_code, body)
        if not response.is_success:
            self.failures += 1
            if self.failures <= _MAX_NOTICES:
                notice(f"Line {request.line} failed. {body['error']['message']}")
