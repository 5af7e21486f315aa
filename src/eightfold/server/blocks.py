"""What the Responses and Messages APIs share on the way out: an output is a list of blocks.

A block is a thought, a text or a call. One is open at a time, and a stream tells when it opens, grows and
closes. The unstreamed response is made of the same blocks, so a stream adds up to it.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from eightfold.engine.delta import Delta
from eightfold.server.chat_request import ChatRequest
from eightfold.server.errors import APIError
from eightfold.server.json_reply import Json
from eightfold.server.writer import Writer, server_sent_event
from eightfold.text.parsers.events import Arguments, CallEnd, CallStart, Content, Event, Reasoning

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""  # of a call's function
    pieces: list[str] = field(default_factory=list)
    complete: bool = False  # it has closed, and was not cut short or malformed

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockWriter(Writer):
    """For a request with one choice. Each `_on_*` method yields a stream's events, which have a `type`."""

    def __init__(self, request: ChatRequest, stream: bool, include_reasoning: bool = True) -> None:
        super().__init__(request.submission, stream)
        (self._parser,) = request.parsers
        self._include_reasoning = include_reasoning
        self._blocks: list[Block] = []
        self._open_block: Block | None = None
        self._finish_reason: str | None = None
        self._stop_reason: int | str | None = None

    def response(self, deltas: list[Delta]) -> Json:
        for _ in self._read(deltas):
            pass
        return self._whole()

    def events(self, deltas: list[Delta]) -> Iterator[str]:
        for event in self._read(deltas):
            yield from self._frame(event)

    def last_events(self, error: APIError | None) -> Iterator[str]:
        for event in self._on_error(error) if error else self._on_finish():
            yield from self._frame(event)

    def _frame(self, event: Json) -> Iterator[str]:
        return server_sent_event(event, event["type"])

    def _read(self, deltas: list[Delta]) -> Iterator[Json]:
        self._count(deltas)
        for delta in deltas:
            if delta.prefill:
                yield from self._on_start()
            for event in self._parser.feed(delta.text, delta.finish_reason):
                yield from self._take(event)
            if delta.finish_reason:
                self._finish_reason = delta.finish_reason
                self._stop_reason = delta.stop_reason
                yield from self._close(complete=delta.finish_reason == "stop")

    def _take(self, event: Event) -> Iterator[Json]:
        match event:
            case Reasoning(text) if self._include_reasoning:
                yield from self._append("reasoning", text)
            case Content(text):
                yield from self._append("text", text)
            case CallStart(call_id, name):
                yield from self._open(Block(len(self._blocks), "call", call_id, name))
            case Arguments(text):
                yield from self._append("call", text)
            case CallEnd(complete):
                yield from self._close(complete)

    def _open(self, block: Block) -> Iterator[Json]:
        yield from self._close(complete=True)
        self._blocks.append(block)
        self._open_block = block
        yield from self._on_open(block)

    def _append(self, kind: Kind, text: str) -> Iterator[Json]:
        if not text:
            return
        if self._open_block is None or self._open_block.kind != kind:
            yield from self._open(Block(len(self._blocks), kind))
        block = self._blocks[-1]
        block.pieces.append(text)
        yield from self._on_text(block, text)

    def _close(self, complete: bool) -> Iterator[Json]:
        block = self._open_block
        if block:
            self._open_block = None
            block.complete = complete
            yield from self._on_close(block)

    @abstractmethod
    def _whole(self) -> Json:
        """The unstreamed response, once every block has closed."""

    @abstractmethod
    def _on_start(self) -> Iterator[Json]: ...

    @abstractmethod
    def _on_open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _on_text(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _on_close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _on_finish(self) -> Iterator[Json]: ...

    @abstractmethod
    def _on_error(self, error: APIError) -> Iterator[Json]: ...
