"""Gives every request an id, which goes into its reply, its X-Request-Id header and its log lines."""

import string
import uuid
from contextvars import ContextVar
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eightfold.server import limits

_HEADER = b"x-request-id"


class RequestId:
    """As in vLLM, the header wins over the body's `request_id`. Without either, the id is random."""

    def __init__(self, header: str) -> None:
        self._from_header = bool(header)
        self.text = header[: limits.MAX_REQUEST_ID_CHARACTERS] or uuid.uuid4().hex

    def offer(self, from_body: str) -> None:
        """Takes the body's `request_id`, unless the header gave one."""
        if from_body and not self._from_header:
            self.text = from_body

    @property
    def escaped(self) -> str:
        """One word of visible ASCII, so that a client can forge neither a header nor a log line."""
        return quote(self.text, safe=string.punctuation, errors="surrogatepass")


current_request_id: ContextVar[RequestId | None] = ContextVar("current_request_id", default=None)


class WithRequestIds:
    """It goes around the whole app, so that errors have their id too."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        header = next((value for name, value in scope["headers"] if name == _HEADER), b"")
        request_id = RequestId(header.decode(errors="replace"))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {
                    **message,
                    "headers": [*message["headers"], (_HEADER, request_id.escaped.encode())],
                }
            await send(message)

        token = current_request_id.set(request_id)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            current_request_id.reset(token)
