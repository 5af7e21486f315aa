"""Runs the server: takes the port, starts the engine, serves, and stops."""

import asyncio
import gc
import importlib
import signal
import socket
import sys
import time
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, cast

import uvicorn

from eightfold.api.engine_client import EngineClient
from eightfold.api.messages import EngineInfo
from eightfold.config.engine_options import EngineOptions
from eightfold.console import log_with_timestamps
from eightfold.errors import Blockers
from eightfold.log_streams import never_block_on_output
from eightfold.server.connections import BACKLOG, Connection, listen
from eightfold.server.limits import KEEP_ALIVE_SECONDS
from eightfold.server.logs import LoadLog, format_request_logs, log_ready
from eightfold.server.metrics import ServerMetrics
from eightfold.server.options import ServerOptions
from eightfold.server.preflight import check_model, check_settings
from eightfold.server.request_id import WithRequestIds

if TYPE_CHECKING:
    from fastapi import FastAPI

_LINGER_SECONDS = 2  # for clients and health checks to see the 503, once the engine stops taking requests
# While another thread runs Python, the event loop waits this long after each of its system calls.
_SWITCH_SECONDS = 0.0005


def run(engine_options: EngineOptions, options: ServerOptions) -> None:
    started = time.monotonic()
    log_with_timestamps()
    never_block_on_output()
    options.configure_hub()
    if engine_options.node_rank > 0:  # the first machine takes the requests
        from eightfold.engine.distributed.launch import follow

        follow(engine_options)
        return
    listener = _check_and_listen(engine_options, options)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once requests are done
    with listener, closing(start_engine(engine_options, options)) as llm:
        if not engine_options.skip_tokenizer_init:
            _import_template_engine()
        engine_info = llm.wait_until_ready()
        asyncio.run(_serve(engine_options, options, listener, llm, engine_info, started))
    if llm.cause_of_death:
        print(f"error: The engine has stopped. {llm.cause_of_death}", file=sys.stderr)
        sys.exit(1)


def _check_and_listen(engine_options: EngineOptions, options: ServerOptions) -> socket.socket:
    """Takes the port, or raises one error that lists every blocker."""
    blockers = Blockers()
    check_settings(engine_options, options, blockers)
    listener = blockers.attempt("port", listen, options)
    if blockers:
        if listener:
            listener.close()
        check_model(engine_options, options, blockers)  # otherwise the engine's process does this
        blockers.raise_if_any()
    assert listener is not None
    return listener


def _import_template_engine() -> None:
    """The tokenizer needs this slow import. Done here, it overlaps the engine's start."""
    importlib.import_module("transformers.utils.chat_template_utils")


def start_engine(engine_options: EngineOptions, options: ServerOptions) -> EngineClient:
    """Returns while the model and the adapters still load."""
    if engine_options.max_cpu_loras is None:  # reading an adapter again would hold up every request
        engine_options.max_cpu_loras = max(len(options.adapters), engine_options.max_loras)
    return EngineClient(engine_options, list(options.adapters.values()))


def build_app(
    model_path: str, options: ServerOptions, llm: EngineClient, engine_info: EngineInfo
) -> tuple["FastAPI", ServerMetrics]:
    """For an engine that is ready. These imports are slow, so they wait until its process has started."""
    from eightfold.server.app import make_app
    from eightfold.server.served_model import ServedModel

    model = ServedModel(model_path, options, engine_info)
    metrics = ServerMetrics(model.names[0], [replica.info for replica in llm.replicas])
    return make_app(model, llm, metrics), metrics


async def _serve(
    engine_options: EngineOptions,
    options: ServerOptions,
    listener: socket.socket,
    llm: EngineClient,
    engine_info: EngineInfo,
    started: float,
) -> None:
    app, metrics = build_app(engine_options.model, options, llm, engine_info)
    format_request_logs()
    config = uvicorn.Config(
        WithRequestIds(app),
        log_config=None,
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        log_level=options.uvicorn_log_level,
        access_log=not options.disable_uvicorn_access_log,
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
    )
    server = _Server(config, options, listener, llm)
    llm.attach(on_stats=metrics.set_stats, on_death=server.stop_soon)
    gc.freeze()  # so that full collections skip all that start-up has made
    sys.setswitchinterval(_SWITCH_SECONDS)
    log_ready(engine_info, time.monotonic() - started)
    name = options.names_of(engine_options.model)[0]
    # Scripts wait for a line that starts with this word, so it has no timestamp.
    print(f"Serving {name} at {_url(listener, options)}", file=sys.stderr, flush=True)
    load_log = LoadLog(metrics.registry)
    if not engine_options.disable_log_stats:
        load_log.start()
    await server.serve()


def _url(listener: socket.socket, options: ServerOptions) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "https" if options.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


class _Server(uvicorn.Server):
    """Uvicorn's server, with a timeout for TLS handshakes, and a forced stop that prints no tracebacks."""

    def __init__(
        self, config: uvicorn.Config, options: ServerOptions, listener: socket.socket, llm: EngineClient
    ) -> None:
        super().__init__(config)
        self._options = options
        self._listener = listener
        self._llm = llm

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])  # uvicorn would accept connections with asyncio's TLS timeouts
        timeout = self._options.client_timeout
        tls_timeout = timeout if self.config.ssl else None
        self._acceptor = await asyncio.get_running_loop().create_server(
            partial(
                Connection, timeout=timeout, config=self.config, server_state=self.server_state, app_state={}
            ),
            sock=self._listener,
            backlog=BACKLOG,
            ssl=self.config.ssl,
            ssl_handshake_timeout=tls_timeout,
            ssl_shutdown_timeout=tls_timeout,
        )

    def stop_soon(self) -> None:
        """For when the engine has died."""
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, setattr, self, "should_exit", True)
        self._force_exit_after(2 * _LINGER_SECONDS)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.close()
        seconds = self._options.shutdown_timeout
        if seconds is not None and not self._llm.cause_of_death:
            asyncio.get_running_loop().call_later(seconds, self._llm.fail_all, "The server is shutting down.")
            self._force_exit_after(seconds + _LINGER_SECONDS)
        await super().shutdown()  # waits for the requests, or until `force_exit` is set
        # A request ends quietly when its connection is lost. If its task is cancelled, it logs a traceback.
        for connection in list(self.server_state.connections):
            cast(Connection, connection).abort()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_LINGER_SECONDS)

    def _force_exit_after(self, seconds: float) -> None:
        """Has the effect of a second Ctrl-C."""
        asyncio.get_running_loop().call_later(seconds, setattr, self, "force_exit", True)
