"""The first stop of every request: checks the API key, limits the body, and watches for a disconnect."""

import asyncio
import hashlib
import hmac
from contextlib import closing, suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from eightfold.server import limits
from eightfold.server.admission import Upload, body_quotas
from eightfold.server.errors import APIError
from eightfold.server.json_reply import error_response
from eightfold.server.options import ServerOptions


def _digest(key: bytes) -> bytes:
    """Digests all have one length, so the time that a comparison takes does not reveal a key's length."""
    return hashlib.sha256(key).digest()


class RequestGuard:
    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._options = options
        self._keys = [_digest(key.encode(errors="surrogateescape")) for key in options.api_key or ()]
        open_routes = ["/health", "/metrics"] if options.public_metrics else ["/health"]
        self._open_paths = {prefix + route for prefix in ("", options.root_path) for route in open_routes}
        self._body_quotas = body_quotas()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_open = scope["path"] in self._open_paths
        try:
            if self._keys and not is_open:
                self._require_key(headers)
            if is_open or scope["method"] != "POST":  # these take no body, so uvicorn discards it
                return await self._app(scope, receive, send)
            with closing(Upload(self._body_quotas)) as upload:
                if await self._read(receive, upload, int(headers.get("content-length", 0))):
                    await self._serve_while_connected({**scope, "upload": upload}, receive, send)
        except APIError as error:
            await error_response(error, scope["path"])(scope, receive, send)
        return None

    def _require_key(self, headers: Headers) -> None:
        """OpenAI's clients send a bearer token. Anthropic's send that, `x-api-key`, or both."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        given = [_digest(key.strip().encode("latin-1")) for key in keys]
        # A list, so that all are compared, in equal time.
        matches = [hmac.compare_digest(digest, known) for digest in given for known in self._keys]
        if not any(matches):
            ways = "`Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise APIError(401, f"The API key is missing or wrong. Send it as {ways}.")

    async def _read(self, receive: Receive, upload: Upload, announced: int) -> bool:
        """Reads the body into `upload`. Returns False if the client hangs up first."""
        max_bytes = self._options.max_request_bytes
        timeout = self._options.client_timeout
        now = asyncio.get_running_loop().time
        deadline = now() + timeout
        more = True
        while max(announced, upload.size) <= max_bytes:
            if not more:
                return True
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise APIError(408, f"The body came too slowly, or stopped for {timeout:g} s.") from None
            if message["type"] == "http.disconnect":
                return False
            upload.add(message["body"])
            more = message.get("more_body", False)
            # Each byte extends the deadline, but never to more than one timeout from now.
            earned = len(message["body"]) / limits.MIN_UPLOAD_BYTES_PER_SECOND
            deadline = min(deadline + earned, now() + timeout)
        raise APIError(413, f"The body is larger than this server's limit of {max_bytes} bytes.")

    async def _serve_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so `receive` returns only when the client has gone or the response is sent.
        work = asyncio.ensure_future(self._app(scope, receive, send))
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            gone.cancel()
        with suppress(asyncio.CancelledError):
            await work
