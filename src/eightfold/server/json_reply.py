"""Writing JSON replies. A large one is made and sent a slice at a time, between other clients' work."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from eightfold.server.errors import APIError

Json = dict[str, Any]

_SLICE_CHARACTERS = 64 * 2**10  # about 2 ms of work for logprobs
_ITEMS_AT_ONCE = 16


@dataclass
class LazyList:
    """A JSON list whose items are made only as they are written, `batch` at a time.

    Its items may contain further lazy lists only if `batch` is 1.
    """

    items: Iterable[Any]
    batch: int = _ITEMS_AT_ONCE


@dataclass
class EncodedJson:
    """A value that is JSON text already. As with a lazy list, only `json_pieces` can write it."""

    text: str


def lazy_if_long(items: Iterable[Any], length: int) -> LazyList | list[Any]:
    """Most replies hold only short lists, and are then encoded in one call."""
    return list(items) if length <= _ITEMS_AT_ONCE else LazyList(items)


class _NeedsPieces(Exception):
    """Stops the fast encoder, which cannot write a lazy list or encoded JSON."""


def _on_unknown_type(value: object) -> NoReturn:
    if isinstance(value, LazyList | EncodedJson):
        raise _NeedsPieces
    raise TypeError(f"{type(value)} is not JSON")


# In ASCII, since a client's text may hold lone surrogates, and some readers break lines at U+2028.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_on_unknown_type).encode


def json_pieces(value: Any) -> Iterator[str]:
    """`to_json` in pieces, for a value that may hold lazy lists."""
    try:
        yield to_json(value)
    except _NeedsPieces:
        if isinstance(value, dict):
            yield from _object_pieces(value)
        elif isinstance(value, LazyList):
            yield from _list_pieces(value)
        elif isinstance(value, EncodedJson):
            yield value.text
        else:  # a plain list with one of those inside
            yield from _list_pieces(LazyList(value, batch=1))


def _object_pieces(members: Json) -> Iterator[str]:
    for index, (name, value) in enumerate(members.items()):
        separator = "," if index else "{"
        yield f"{separator}{to_json(name)}:"
        yield from json_pieces(value)
    yield "}"


def _list_pieces(lazy: LazyList) -> Iterator[str]:
    items = iter(lazy.items)
    separator = ""
    yield "["
    while batch := list(islice(items, lazy.batch)):
        yield separator
        if lazy.batch == 1:
            yield from json_pieces(batch[0])
        else:
            yield to_json(batch)[1:-1]  # without the brackets
        separator = ","
    yield "]"


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def error_response(error: Exception, path: str) -> Response:
    api_error = APIError.of(error)
    return json_response(api_error.body(path), api_error.status, api_error.headers)


class Sender:
    """Sends bodies for the whole server, so that large ones take turns and leave the event loop free."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def send_json(self, content: Json, scope: Scope, receive: Receive, send: Send) -> None:
        """A reply of one slice has a Content-Length. A longer one is chunked."""
        slices = _slices(json_pieces(content))
        first = next(slices)
        if len(first) < _SLICE_CHARACTERS:
            return await Response(first, media_type="application/json")(scope, receive, send)
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_slice(first, send)
        return await self.send_text(slices, send, last=True)

    async def send_text(self, pieces: Iterable[str], send: Send, *, last: bool) -> None:
        """Sends more of a body whose response has started."""
        for text in _slices(pieces):
            is_full = len(text) == _SLICE_CHARACTERS
            await _send_slice(text, send, last=last and not is_full)  # waits while the client is behind
            if is_full:  # the lock lets only one large body go on in each pass of the event loop
                async with self._turn:
                    await asyncio.sleep(0)


async def _send_slice(text: str, send: Send, *, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})


def _slices(pieces: Iterable[str]) -> Iterator[str]:
    """The same text in full slices, and then a shorter one, which may be empty."""
    held: list[str] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= _SLICE_CHARACTERS:
            text = "".join(held)
            size %= _SLICE_CHARACTERS
            for start in range(0, len(text) - size, _SLICE_CHARACTERS):
                yield text[start : start + _SLICE_CHARACTERS]
            held = [text[len(text) - size :]]
    yield "".join(held)
