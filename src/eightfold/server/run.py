"""The server's life: take the port, start the engine, serve, and stop."""

import asyncio
import gc
import math
import signal
import socket
import ssl
import sys
from contextlib import closing

from eightfold.engine.options import EngineOptions
from eightfold.errors import EightfoldError, one_line
from eightfold.server.engine_client import EngineClient
from eightfold.server.metrics import Metrics
from eightfold.server.options import ServerOptions
from eightfold.server.wire import Ready

_BACKLOG = 4096
_LINGER_SECONDS = 2  # after the engine's death, in which /health can be seen red
_KEEP_ALIVE_SECONDS = 75  # longer than clients and balancers keep theirs, so that they hang up first


def run(engine_options: EngineOptions, options: ServerOptions) -> None:
    if engine_options.node_rank > 0:  # the first machine takes the requests
        from eightfold.engine.ranks import follow

        return follow(engine_options)
    if options.adapters and not engine_options.enable_lora:
        raise EightfoldError("--lora-modules needs --enable-lora.")
    if engine_options.max_cpu_loras is None:  # reading one again would hold up every request
        engine_options.max_cpu_loras = max(len(options.adapters), engine_options.max_loras)
    _check_certificate(options)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn passes it on once requests are done
    with _listen(options) as listener, closing(EngineClient(engine_options, options)) as engine:
        if not engine_options.skip_tokenizer_init:
            _check_template(options.chat_template)
        ready = engine.wait_until_ready()
        asyncio.run(_serve(engine_options.model, options, listener, engine, ready))
    if engine.death:
        print(f"error: The engine has stopped. {engine.death}", file=sys.stderr)
        sys.exit(1)
    return None


def _listen(options: ServerOptions) -> socket.socket:
    """Before the model loads. Until it has, clients wait in the backlog."""
    host, port = options.host.strip("[]"), options.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError, TypeError) as error:
        cause = one_line(error).partition(" (while")[0]
        raise EightfoldError(
            f"Cannot listen on port {port} of {host!r}: {cause}. Choose another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _check_certificate(options: ServerOptions) -> None:
    try:
        if options.ssl_certfile:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
    except OSError as error:
        raise EightfoldError(f"Cannot use --ssl-certfile and --ssl-keyfile: {one_line(error)}") from error


def _check_template(template: str | None) -> None:
    """Its imports are slow, and the tokenizer needs them too. Here they overlap the engine's start."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        if template:
            render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        raise EightfoldError(f"In line {error.lineno} of the chat template: {error.message}") from error


async def _serve(
    model: str, options: ServerOptions, listener: socket.socket, engine: EngineClient, ready: Ready
) -> None:
    import uvicorn

    from eightfold.server.app import make_app
    from eightfold.server.served import Served

    served = Served(model, options, ready)
    metrics = Metrics(served.names[0], ready)
    config = uvicorn.Config(
        make_app(served, engine, metrics),
        lifespan="off",
        ws="none",
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        log_level=options.uvicorn_log_level,
        access_log=not options.disable_uvicorn_access_log,
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
    )

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # Requests end with an error of ours. Uvicorn then cancels only those whose clients do not read.
            if (seconds := options.shutdown_timeout) is not None and not engine.death:
                config.timeout_graceful_shutdown = math.ceil(seconds) + _LINGER_SECONDS
                asyncio.get_running_loop().call_later(
                    seconds, engine.refuse_all, "The server is shutting down."
                )
            await super().shutdown(sockets)

    server = Server(config)

    def stop_soon() -> None:
        config.timeout_graceful_shutdown = _LINGER_SECONDS
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, setattr, server, "should_exit", True)

    await engine.attach(metrics, stop_soon)
    gc.freeze()
    host, port = listener.getsockname()[:2]
    address = f"{'https' if options.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    print(f"Serving {served.names[0]} at {address}", file=sys.stderr, flush=True)
    await server.serve([listener])
