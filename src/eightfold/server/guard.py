"""What every request passes first: the key, the limit on its size, and a watch on its client."""

import asyncio
import hashlib
import hmac
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eightfold.server.answer import error_response
from eightfold.server.options import ServerOptions
from eightfold.server.refusals import Refusal


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()  # of one length, so a comparison's time says nothing of the key's


class Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._largest = app, options.max_request_bytes
        self._keys = [_digest(key.encode(errors="surrogateescape")) for key in options.api_key or ()]
        self._open_paths = ("/health", f"{options.root_path}/health")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = Headers(scope=scope)
            if self._keys and scope["path"] not in self._open_paths:
                self._require_key(headers.get("authorization", ""))
            body = await self._read(receive, int(headers.get("content-length", 0)))
        except Refusal as refusal:
            return await error_response(refusal)(scope, receive, send)
        if body is None:
            return None

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        # With the body read, all that can come is word that the client has gone or the answer is sent.
        work, gone = asyncio.ensure_future(self._app(scope, replay, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            gone.cancel()
        with suppress(asyncio.CancelledError):
            await work
        return None

    def _require_key(self, header: str) -> None:
        scheme, _, key = header.partition(" ")
        given = _digest(key.strip().encode("latin-1"))
        if not sum(hmac.compare_digest(given, known) for known in self._keys) or scheme.lower() != "bearer":
            raise Refusal(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")

    async def _read(self, receive: Receive, announced: int) -> bytes | None:
        """None if the client hangs up first."""
        body, more = bytearray(), True
        while max(announced, len(body)) <= self._largest:
            if not more:
                return bytes(body)
            if (message := await receive())["type"] == "http.disconnect":
                return None
            body += message["body"]
            more = message.get("more_body", False)
        raise Refusal(413, f"The body is larger than this server's limit of {self._largest} bytes.")
