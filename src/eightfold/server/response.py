"""Runs a submission on the engine and sends its response, as one JSON body or as server-sent events."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from eightfold.api.async_llm import AsyncLLM, DeltaStream
from eightfold.engine.delta import Delta
from eightfold.server import limits
from eightfold.server.admission import EngineQuotas
from eightfold.server.errors import APIError
from eightfold.server.json_reply import Json, Sender, json_pieces
from eightfold.server.metrics import Metrics
from eightfold.server.openai.writer import Writer

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ServerState(NamedTuple):
    """What all responses share."""

    llm: AsyncLLM
    metrics: Metrics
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
            llm.require_alive()  # a request that cannot start is not counted in the metrics
            stats = metrics.request_stats(submission, self._arrived)
            while_generating.callback(stats.close, "abort")

            def on_delta(delta: Delta) -> None:
                stats.add(delta)
                if not stats.unfinished:  # the quotas are freed now, however slowly the client then reads
                    while_generating.close()

            with llm.submit(submission, limits.MAX_UNSENT_ENTRIES, on_delta) as stream:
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
        try:
            while True:
                await sender.send_text(_events(self._writer.chunks(deltas)), send, last=False)
                if stream.exhausted:
                    break
                deltas = await stream.take()
            last_chunks = self._writer.last_chunks()
        except Exception as error:
            last_chunks = [APIError.of(error).body()]
        await sender.send_text([*_events(last_chunks), "data: [DONE]\n\n"], send, last=True)


def _events(chunks: Iterable[Json]) -> Iterator[str]:
    for chunk in chunks:
        yield "data: "
        yield from json_pieces(chunk)
        yield "\n\n"
