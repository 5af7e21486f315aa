"""A generating request from its arrival to its last byte, streamed or whole."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, ClassVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from eightfold.engine.outputs import Logprob, Logprobs
from eightfold.server.engine_client import EngineClient, Updates
from eightfold.server.protocol import Generation
from eightfold.server.refusals import Refusal
from eightfold.server.served import Served
from eightfold.server.wire import Delta, Submission

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no -inf
_BULKY_POSITIONS = 256  # with logprobs
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# In ASCII, since a client's text may hold lone surrogates, and some readers break lines at U+2028.
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_to_json(content), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    refusal = Refusal.of(error)
    return json_response(refusal.body(), refusal.status, refusal.headers)


class Writer(ABC):
    """One route's reading of a request, and its way of writing choices. Making one tokenizes."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    submission: Submission

    def __init__(self, served: Served, body: Generation) -> None:
        self.served, self.body = served, body
        asked = body.return_tokens_as_token_ids
        self._tokens_as_ids = served.options.return_tokens_as_token_ids if asked is None else asked

    @abstractmethod
    def choices(self, delta: Delta) -> list[Json]:
        """One for each chunk of a stream; for a whole answer, just one."""

    def prompt_of(self, choice: int) -> list[int]:
        return self.submission.prompts[choice // self.submission.params.n]

    def preamble(self, first: Delta) -> Json:
        """Further fields of the whole answer, or of its first chunk."""
        return {}

    def token_text(self, token: int) -> str:
        data = self.served.token_bytes(token)
        if self._tokens_as_ids or not data:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def about_prompt(self, delta: Delta) -> Json:
        fields: Json = {}
        if delta.start and self.body.return_token_ids:
            fields["prompt_token_ids"] = self.prompt_of(delta.choice)
        if delta.start and delta.start.prompt_logprobs and self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [found and _in_full(found) for found in delta.start.prompt_logprobs]
        return fields


def finite(score: Logprob) -> float:
    return max(score.logprob, _LEAST_LOGPROB)


def _in_full(found: Logprobs) -> dict[int, Json]:
    return {token: vars(score) | {"logprob": finite(score)} for token, score in found.items()}


class Queue:
    """Counts the completions that the server has taken on."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0

    @contextmanager
    def hold(self, count: int) -> Iterator[None]:
        if self._held and self._held + count > self._limit:  # alone, any request has its turn
            raise Refusal(429, f"The queue of {self._limit} completions is full. Try again shortly.")
        self._held += count
        try:
            yield
        finally:
            self._held -= count


class Answer(Response):
    """The work is done while it is sent, so that whatever ends the sending also ends the work."""

    def __init__(
        self,
        engine: EngineClient,
        queue: Queue,
        served: Served,
        body: Generation,
        kind: type[Writer],
        bulky: bool,
    ) -> None:
        super().__init__()
        self._engine, self._queue, self._served, self._body, self._kind = engine, queue, served, body, kind
        self._bulky, self._arrived, self._generated, self._cached = bulky, time.monotonic(), 0, 0
        self._head = {
            "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
            "object": kind.chunk_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": body.model or served.names[0],
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._queue.hold(self._body.count_choices()):
            self._writer = await self._served.off_the_loop(
                self._kind, self._served, self._body, bulky=self._bulky
            )
            with self._engine.submit(self._writer.submission, self._arrived) as updates:
                if self._body.stream:
                    return await self._stream(updates, send)
                deltas = []
                while updates.unfinished:
                    deltas += await updates.take()
            whole = await self._served.off_the_loop(self._whole, deltas, bulky=_are_bulky(deltas))
        return await whole(scope, receive, send)

    def _whole(self, deltas: list[Delta]) -> Response:
        merged = sorted(self._merge(deltas), key=lambda delta: delta.choice)
        choices = [choice for delta in merged for choice in self._writer.choices(delta)]
        preamble = self._writer.preamble(merged[0])
        return json_response({**self._head, **preamble, "choices": choices, "usage": self._usage()})

    async def _stream(self, updates: Updates, send: Send) -> None:
        async def emit(events: list[str], more: bool = True) -> None:
            data = "".join(f"data: {event}\n\n" for event in events).encode()
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def next_events() -> list[str]:
            if _are_bulky(deltas := await updates.take()):
                return await self._served.off_the_loop(self._chunks, deltas, always, bulky=True)
            return self._chunks(deltas, always)

        asked = self._body.stream_options
        counts = self._served.options.enable_force_include_usage or bool(asked and asked.include_usage)
        always = counts and bool(asked and asked.continuous_usage_stats)
        # The status waits for the first token: until then the engine may still refuse.
        events = await next_events()
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        try:
            while updates.unfinished:
                if events:
                    await emit(events)
                events = await next_events()
            if counts:
                events.append(_to_json({**self._head, "choices": [], "usage": self._usage()}))
        except Exception as error:
            events = [_to_json(Refusal.of(error).body())]
        await emit([*events, "[DONE]"], more=False)

    def _chunks(self, deltas: list[Delta], with_usage: bool) -> list[str]:
        preamble = self._writer.preamble(deltas[0]) if self._generated == 0 else {}
        choices = [choice for delta in self._merge(deltas) for choice in self._writer.choices(delta)]
        usage = {"usage": self._usage()} if with_usage else {}
        chunks = [{**self._head, "choices": [choice], **usage} for choice in choices]
        if chunks:
            chunks[0] |= preamble
        return [_to_json(chunk) for chunk in chunks]

    def _merge(self, deltas: list[Delta]) -> list[Delta]:
        """One delta for each choice. Counts their tokens."""
        by_choice: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_choice.setdefault(delta.choice, []).append(delta)
            self._generated += len(delta.token_ids)
            if delta.start and delta.choice % self._writer.submission.params.n == 0:
                self._cached += delta.start.cached_tokens
        return [parts[0] if len(parts) == 1 else _joined(parts) for parts in by_choice.values()]

    def _usage(self) -> Json:
        prompt = sum(map(len, self._writer.submission.prompts))
        output = 0 if self._body.max_tokens == 0 else self._generated
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        if self._served.options.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self._cached}
        return usage


def _are_bulky(deltas: list[Delta]) -> bool:
    prompts = (delta.start.prompt_logprobs for delta in deltas if delta.start)
    scored = chain(prompts, (delta.logprobs for delta in deltas))
    return sum(len(positions or ()) for positions in scored) > _BULKY_POSITIONS


def _joined(parts: list[Delta]) -> Delta:
    return parts[-1]._replace(
        start=parts[0].start,
        text="".join(part.text for part in parts),
        token_ids=list(chain.from_iterable(part.token_ids for part in parts)),
        logprobs=parts[0].logprobs and list(chain.from_iterable(part.logprobs or () for part in parts)),
    )
