"""A request from when it is tokenized to the last byte of its answer, streamed or whole."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import ClassVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from eightfold.api.async_llm import EngineClient, Updates
from eightfold.api.messages import Delta, Submission
from eightfold.engine.logprobs import Position, Score
from eightfold.server.admission import EngineQuotas
from eightfold.server.errors import APIError
from eightfold.server.json_reply import Json, LazyList, Sender, json_pieces, lazy_if_long
from eightfold.server.openai.protocol import Generation
from eightfold.server.served_model import ServedModel

_LEAST_LOGPROB = -9999.0  # JSON has no -inf
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Writer(ABC):
    """One route's reading of a request, and its way of writing choices. Making one tokenizes."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    submission: Submission

    def __init__(self, served: ServedModel, body: Generation) -> None:
        self.served, self.body = served, body.without_inputs()
        asked = body.return_tokens_as_token_ids
        self._tokens_as_ids = served.options.return_tokens_as_token_ids if asked is None else asked

    @abstractmethod
    def choices(self, delta: Delta) -> list[Json]:
        """One for each chunk of a stream; for a whole answer, just one."""

    def prompt_of(self, choice: int) -> Sequence[int]:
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
        prompt = self.prompt_of(delta.choice)
        if delta.start and self.body.return_token_ids:
            fields["prompt_token_ids"] = lazy_if_long(prompt, len(prompt))
        if delta.start and delta.start.prompt_logprobs is not None and self.body.prompt_logprobs is not None:
            positions = map(self._in_full, delta.start.prompt_logprobs)
            fields["prompt_logprobs"] = lazy_if_long(chain([None], positions), len(prompt))
        return fields

    def _in_full(self, found: Position) -> dict[int, Json]:
        spell = self.served.tokenizer.piece if self.served.engine.tokenizer else lambda _: None
        return {
            token: {"logprob": finite(score), "rank": score.rank, "decoded_token": spell(token)}
            for token, score in found.items()
        }


def finite(score: Score) -> float:
    return max(score.logprob, _LEAST_LOGPROB)


class GenerationResponse(Response):
    """The work is done while it is sent, so that whatever ends the sending also ends the work."""

    def __init__(
        self, engine: EngineClient, queue: EngineQuotas, sender: Sender, writer: Writer, arrived: float
    ) -> None:
        super().__init__()
        self._engine, self._queue, self._sender = engine, queue, sender
        self._writer, self._arrived = writer, arrived
        self._generated_tokens = self._cached_tokens = 0
        self._head = {
            "id": f"{writer.id_prefix}-{uuid.uuid4().hex}",
            "object": writer.chunk_object if writer.body.stream else writer.whole_object,
            "created": int(time.time()),
            "model": writer.body.model or writer.served.names[0],
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        submission = self._writer.submission
        with ExitStack() as places:
            places.enter_context(self._queue.hold(submission))
            # The places are freed when generation ends, however slowly the client then reads.
            with self._engine.submit(submission, self._arrived, on_end=places.close) as updates:
                if self._writer.body.stream:
                    await self._stream(updates, send)
                else:
                    await self._sender.send_json(self._whole(await updates.take_all()), scope, receive, send)

    def _whole(self, deltas: list[Delta]) -> Json:
        self._count(deltas)
        deltas.sort(key=lambda delta: delta.choice)
        choices = LazyList(chain.from_iterable(map(self._writer.choices, deltas)), batch=1)
        return {**self._head, **self._writer.preamble(deltas[0]), "choices": choices, "usage": self._usage()}

    async def _stream(self, updates: Updates, send: Send) -> None:
        asked = self._writer.body.stream_options
        forced = self._writer.served.options.enable_force_include_usage
        ends_with_usage = forced or bool(asked and asked.include_usage)
        always_usage = ends_with_usage and bool(asked and asked.continuous_usage_stats)
        # The status waits for the first token: until then the engine may still refuse.
        deltas = await updates.take()
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        ending: list[Json] = []
        try:
            while True:
                await self._sender.send_text(_events(self._chunks(deltas, always_usage)), send, last=False)
                if not updates.unfinished:
                    break
                deltas = await updates.take()
            if ends_with_usage:
                ending = [{**self._head, "choices": [], "usage": self._usage()}]
        except Exception as error:
            ending = [APIError.of(error).body()]
        await self._sender.send_text([*_events(ending), "data: [DONE]\n\n"], send, last=True)

    def _chunks(self, deltas: list[Delta], with_usage: bool) -> Iterator[Json]:
        preamble = self._writer.preamble(deltas[0]) if self._generated_tokens == 0 else {}
        self._count(deltas)
        usage = {"usage": self._usage()} if with_usage else {}
        for delta in deltas:
            for choice in self._writer.choices(delta):
                yield {**self._head, "choices": [choice], **usage, **preamble}
                preamble = {}

    def _count(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._generated_tokens += len(delta.token_ids)
            if delta.start and delta.choice % self._writer.submission.params.n == 0:
                self._cached_tokens += delta.start.cached_tokens

    def _usage(self) -> Json:
        prompt = sum(map(len, self._writer.submission.prompts))
        output = 0 if self._writer.body.max_tokens == 0 else self._generated_tokens
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        if self._writer.served.options.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self._cached_tokens}
        return usage


class ConversionResponse(Response):
    """The reply of /tokenize or /detokenize. Its tokens count in the queue until they are sent."""

    def __init__(self, queue: EngineQuotas, sender: Sender, tokens: int, content: Json) -> None:
        super().__init__()
        self._queue, self._sender = queue, sender
        self._tokens, self._content = tokens, content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._queue.prompt_tokens.hold(self._tokens):
            await self._sender.send_json(self._content, scope, receive, send)


def _events(chunks: Iterable[Json]) -> Iterator[str]:
    for chunk in chunks:
        yield "data: "
        yield from json_pieces(chunk)
        yield "\n\n"
