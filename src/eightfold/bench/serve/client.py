"""Sends one request and times its stream.

It uses asyncio's sockets, because with hundreds of streams httpx's own work would show in the latencies.
"""

import asyncio
import json
import ssl
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult

import httptools

from eightfold.errors import EightfoldError, one_line

_TIMEOUT_SECONDS = 6 * 3600  # as in vLLM: a request may wait behind the whole run
_LISTING_SECONDS = 60
_READ_BYTES = 2**16
_NETWORK_ERRORS = (OSError, UnicodeError, httptools.HttpParserError, httptools.HttpParserUpgrade)
_FORMAT_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass
class Outcome:
    """What became of one request. Times are by `time.perf_counter`."""

    start: float
    chunk_times: list[float] = field(default_factory=list)
    text: str = ""
    prompt_tokens: int = 0  # these two stay 0 if the server reports no usage
    output_tokens: int = 0
    error: str = ""


class _Reply:
    """Collects a response. The `on_*` methods are the parser's callbacks."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.parts: list[tuple[float, bytes]] = []  # of the body, each with its time of arrival
        self.complete = False
        self.ends_at_close = True  # with no length and no chunks, the body ends with the connection

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self.ends_at_close = False

    def on_body(self, body: bytes) -> None:
        self.parts.append((time.perf_counter(), body))

    def on_message_complete(self) -> None:
        self.complete = True

    @property
    def body(self) -> bytes:
        return b"".join(part for _, part in self.parts)


class Client:
    """Each request has its own connection."""

    def __init__(self, url: SplitResult, headers: dict[str, str], verify: bool) -> None:
        self._url = url
        self._headers = {"host": url.netloc, "content-type": "application/json", **headers}
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        if self._tls and not verify:
            self._tls.check_hostname = False
            self._tls.verify_mode = ssl.CERT_NONE

    async def first_model(self) -> tuple[str, str]:
        """Its name in the API, and its folder or hub name."""
        try:
            reply = await self._fetch("GET", "/v1/models", b"", {}, _LISTING_SECONDS)
            card = json.loads(reply.body)["data"][0]
            return str(card["id"]), str(card.get("root") or card["id"])
        except (EightfoldError, *_FORMAT_ERRORS) as error:
            raise EightfoldError(
                f"Cannot list the models of {self._url.geturl()}: {one_line(error)}"
            ) from None

    async def generate(self, route: str, body: bytes, request_id: str) -> Outcome:
        outcome = Outcome(time.perf_counter())
        try:
            reply = await self._fetch("POST", route, body, {"x-request-id": request_id}, _TIMEOUT_SECONDS)
            _read_events(reply.parts, outcome)
        except EightfoldError as error:
            outcome.error = str(error)
        except _FORMAT_ERRORS as error:
            outcome.error = f"An event is not in OpenAI's format: {one_line(error)}"
        return outcome

    async def _fetch(
        self, method: str, route: str, body: bytes, headers: dict[str, str], seconds: int
    ) -> _Reply:
        all_headers = self._headers | headers | {"content-length": str(len(body)), "connection": "close"}
        path = self._url.path + route
        lines = [f"{method} {path} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in all_headers.items()]
        port = self._url.port or (443 if self._tls else 80)
        reply = _Reply()
        try:
            async with asyncio.timeout(seconds):
                reader, writer = await asyncio.open_connection(self._url.hostname, port, ssl=self._tls)
                with closing(writer):
                    writer.write("\r\n".join([*lines, "", ""]).encode() + body)
                    while not reply.complete and (data := await reader.read(_READ_BYTES)):
                        reply.parser.feed_data(data)
        except _NETWORK_ERRORS as error:
            raise EightfoldError(one_line(error)) from None
        status = reply.parser.get_status_code()
        if not status or not (reply.complete or reply.ends_at_close):
            raise EightfoldError("The server closed the connection before the response's end.")
        if status != 200:  # the path shows a --base-url that wrongly ends in /v1
            text = reply.body[:300].decode(errors="replace")
            raise EightfoldError(f"Status {status} from {path}: {text!r}")
        return reply


def _read_events(parts: list[tuple[float, bytes]], outcome: Outcome) -> None:
    """An event's time is that of the part which completes its line."""
    unfinished = b""
    for arrived, part in parts:
        *lines, unfinished = (unfinished + part).split(b"\n")
        for line in lines:
            data = line.removeprefix(b"data:").strip()
            if line.startswith(b"data:") and data not in (b"", b"[DONE]"):
                _add_event(json.loads(data), arrived, outcome)
    if not outcome.chunk_times:
        raise EightfoldError("The response streamed no token.")


def _add_event(event: dict[str, Any], arrived: float, outcome: Outcome) -> None:
    if event.get("error"):
        raise EightfoldError(f"The stream failed: {json.dumps(event['error'])[:300]}")
    if usage := event.get("usage"):
        outcome.prompt_tokens = int(usage.get("prompt_tokens") or 0)
        outcome.output_tokens = int(usage.get("completion_tokens") or 0)
    if not event.get("choices"):
        return
    choice = event["choices"][0]
    delta = choice.get("delta") or {}
    filled_fields = [name for name, value in delta.items() if value]
    if filled_fields != ["role"]:  # some servers send the role before any token exists
        outcome.chunk_times.append(arrived)
    thought = delta.get("reasoning") or delta.get("reasoning_content")
    outcome.text += (thought or "") + (choice.get("text") or delta.get("content") or "")
