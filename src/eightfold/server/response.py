"""Runs a submission on the engine and sends its response, as one JSON body or as server-sent events."""

from contextlib import ExitStack
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from eightfold.api.engine_client import DeltaStream, EngineClient
from eightfold.engine.delta import Delta
from eightfold.server import limits
from eightfold.server.admission import EngineQuotas
from eightfold.server.errors import APIError
from eightfold.server.json_reply import Sender
from eightfold.server.metrics import ServerMetrics
from eightfold.server.writer import STREAM_HEADERS, Writer

_STREAM_HEADERS = [(name.encode(), value.encode()) for name, value in STREAM_HEADERS.items()]


class ServerState(NamedTuple):
    """What all responses share."""

    llm: EngineClient
    metrics: ServerMetrics
    quotas: EngineQuotas
    sender: Sender


class GenerationResponse(Response):
    """Generation runs inside the sending of the response. So whatever ends the sending also aborts it."""

    def __init__(self, state: ServerState, writer: Writer, arrived: float) -> None:
        super().__init__()
        self._state = state
        self._writer = writer
        self._arrived = arrived

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        llm, metrics, quotas, sender = self._state
        submission = self._writer.submission
        with ExitStack() as while_generating:
            while_generating.enter_context(quotas.hold(submission))

            def on_delta(delta: Delta) -> None:
                stats.add(delta)
                if not stats.unfinished:  # the quotas are freed now, however slowly the client then reads
                    while_generating.close()

            with llm.submit(submission, limits.MAX_UNSENT_ENTRIES, on_delta) as stream:
                stats = metrics.replicas[stream.replica].request_stats(submission, self._arrived)
                while_generating.callback(stats.close, "abort")
                if self._writer.stream:
                    await self._send_events(stream, send)
                else:
                    deltas = await stream.take_all()
                    await sender.send_json(self._writer.response(deltas), scope, receive, send)

    async def _send_events(self, stream: DeltaStream, send: Send) -> None:
        sender = self._state.sender
        # The status waits for the first token, because until then the engine may still reject the request.
        deltas = await stream.take()
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        failure = None
        try:
            while True:
                await sender.send_text(self._writer.events(deltas), send, last=False)
                if stream.exhausted:
                    break
                deltas = await stream.take()
        except Exception as error:
            failure = APIError.of(error)
        await sender.send_text(self._writer.last_events(failure), send, last=True)
