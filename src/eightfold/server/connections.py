"""Limits on connections: how many there are, what their headers may hold, and how long they may stall."""

import asyncio
import math
import resource
import socket
import time
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NoReturn

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from eightfold.console import notice
from eightfold.errors import EightfoldError, one_line
from eightfold.server import limits
from eightfold.server.errors import APIError
from eightfold.server.json_reply import to_json
from eightfold.server.options import ServerOptions

BACKLOG = 4096
_SPARE_FILES = 32  # for imports, /metrics, and the connection that is being refused
_NOTICE_SECONDS = 600  # between notices that connections are being refused
# By default the OS buffers megabytes for a client, and takes more only once a third of them is sent. With
# a smaller buffer, a slow reader can be told from a client that has stopped reading.
_UNSENT_BYTES = 128 * limits.KIB
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # Linux's number; conda's Python lacks the name
_WRITE_BUFFER_BYTES = 64 * limits.KIB  # asyncio's own buffer, which by default is 512 KiB with TLS


def listen(options: ServerOptions) -> socket.socket:
    """Call it before the model loads. Until that is done, clients wait in the backlog."""
    host = options.host.strip("[]")
    port = options.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        plain = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError, TypeError) as error:
        cause = one_line(error).partition(" (while")[0]
        raise EightfoldError(
            f"Cannot listen on port {port} of {host!r}: {cause}. Choose another --port or --host."
        ) from error
    # Connections inherit these.
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):  # some sandboxes lack it
        plain.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    wanted = max(limits.MAX_CONNECTIONS, 2 * options.max_num_queued_reqs)
    max_connections = allow_open_files(wanted + _SPARE_FILES) - _SPARE_FILES
    return _Listener(plain, max_connections, speaks_tls=bool(options.ssl_certfile))


def allow_open_files(wanted: int) -> int:
    """Raises the soft limit, which is often 1,024. Returns how many of the `wanted` files may be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed


class _Listener(socket.socket):
    """Refuses a connection while there is still a file descriptor to refuse it with."""

    def __init__(self, plain: socket.socket, max_connections: int, speaks_tls: bool) -> None:
        super().__init__(fileno=plain.detach())
        self._max_connections = max_connections
        self._speaks_tls = speaks_tls
        self._last_notice = -math.inf

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        # A new descriptor is the lowest free one, so its number counts those in use.
        if connection.fileno() < self._max_connections:
            return connection, address
        self._refuse(connection)
        raise ConnectionAbortedError  # asyncio treats this as a client that has left

    def _refuse(self, connection: socket.socket) -> None:
        cause = f"The server's limit of {self._max_connections} open connections is reached."
        if time.monotonic() - self._last_notice > _NOTICE_SECONDS:
            self._last_notice = time.monotonic()
            notice(f"{cause} New ones get 429. The hard limit on open files (ulimit -Hn) may be the cause.")
        with connection, suppress(OSError):
            connection.setblocking(False)
            if not self._speaks_tls:
                connection.send(_raw_response(APIError(429, f"{cause} Try again shortly.")))
            connection.recv(limits.MAX_HEADER_BYTES)  # closing over unread bytes would discard the response


class Connection(HttpToolsProtocol):
    """Uvicorn's connection, which by itself takes headers of any size and waits for a client for ever."""

    def __init__(self, *, timeout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.url = b""  # uvicorn sets it only when a request begins
        self._timeout = timeout
        self._header_bytes = 0  # received since the parser last reached a body
        self._error: APIError | None = None  # why parsing was stopped
        self._open_cycles: list[RequestResponseCycle] = []  # requests whose response is not complete
        self._request_deadline = self.loop.time() + timeout  # for the next request's headers
        self._last_write = self.loop.time()  # when the client last had room for more of a reply

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=_WRITE_BUFFER_BYTES)
        self._socket = transport.get_extra_info("socket")
        self._check_progress()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        for cycle in self._open_cycles:  # with pipelining, uvicorn tells only the last
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        # The parser buffers an unfinished header without a callback, so its size can be checked only here.
        if self._header_bytes > limits.MAX_HEADER_BYTES and not self.transport.is_closing():
            self._error = _headers_too_large()
            self.send_400_response("")

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= limits.MAX_HEADERS:
            self._stop_parsing(_headers_too_large())
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if size > limits.MAX_HEADER_BYTES:
            self._stop_parsing(_headers_too_large())
        if len(self.pipeline) >= limits.MAX_PIPELINED_REQUESTS:
            message = f"A connection may have {limits.MAX_PIPELINED_REQUESTS} requests waiting at most."
            self._stop_parsing(APIError(429, message))
        super().on_headers_complete()
        self._open_cycles.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._request_deadline = self.loop.time() + limits.KEEP_ALIVE_SECONDS + self._timeout
        self._open_cycles = [cycle for cycle in self._open_cycles if not cycle.response_complete]
        super().on_response_complete()
        self._finish_closing_tls()

    def resume_writing(self) -> None:
        self._last_write = self.loop.time()
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        """Uvicorn calls it when the parser fails, or is stopped."""
        path = self.url.partition(b"?")[0].decode("latin-1")
        self.transport.write(_raw_response(self._error or APIError(400, msg), path))
        self.transport.close()

    def shutdown(self) -> None:
        """Uvicorn calls it when the server begins to stop."""
        super().shutdown()
        self._finish_closing_tls()

    def abort(self) -> None:
        """Closes at once, and discards what is not yet sent."""
        with suppress(OSError):  # a TLS transport that was closed twice ignores `abort`
            self._socket.shutdown(socket.SHUT_RDWR)
        self.transport.abort()

    def _finish_closing_tls(self) -> None:
        """asyncio waits for the client to close TLS too, which an idle client never does.

        This makes asyncio read an end of file. It then sends what is left, and closes the socket.
        """
        if self.scheme == "https" and self.transport.is_closing():
            with suppress(OSError):  # the client has left
                self._socket.shutdown(socket.SHUT_RD)

    def _stop_parsing(self, error: APIError) -> NoReturn:
        self._error = error
        raise error

    def _check_progress(self) -> None:
        """Drops a client that sends no request, or reads no reply. `RequestGuard` times uploads."""
        now = self.loop.time()
        # A closing connection waits for its last bytes to be read.
        blocked = self.flow.write_paused or self.transport.is_closing()
        if not blocked:
            self._last_write = now
        between_requests = not self._open_cycles
        if now - self._last_write > self._timeout:
            self.abort()
        elif between_requests and now > self._request_deadline and not self.transport.is_closing():
            self.transport.close()
        self._finish_closing_tls()
        self._timer = self.loop.call_later(self._timeout / 10, self._check_progress)


def _headers_too_large() -> APIError:
    sizes = f"{limits.MAX_HEADER_BYTES} bytes or {limits.MAX_HEADERS} lines"
    return APIError(400, f"The URL and the headers are over this server's limit of {sizes}.")


def _raw_response(error: APIError, path: str = "") -> bytes:
    """For an error that comes before there is a request to answer."""
    body = to_json(error.body(path))
    headers = {"Content-Type": "application/json", "Content-Length": len(body), "Connection": "close"}
    lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"]
    lines += [f"{name}: {value}" for name, value in (headers | (error.headers or {})).items()]
    return "\r\n".join([*lines, "", body]).encode()
