"""The HTTP process's end of the engine's."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from eightfold.api.messages import CLOSING_SECONDS, HEADER, Delta, Ready, Submission, frame, read_frame
from eightfold.config.engine_options import EngineOptions
from eightfold.engine.logprobs import ScoreTable
from eightfold.errors import EightfoldError
from eightfold.server import limits
from eightfold.server.errors import APIError
from eightfold.server.metrics import Metrics, RequestStats
from eightfold.server.options import ServerOptions


class Updates:
    """One submission's deltas, from when they come until they are taken. Each choice's are joined."""

    def __init__(
        self, request_stats: RequestStats, submission: Submission, on_end: Callable[[], None]
    ) -> None:
        self._on_end = on_end
        self.unfinished = submission.choices  # choices whose last delta has not been taken
        self._generating = submission.choices  # choices whose last delta has not come
        self._stats, self._n = request_stats, submission.params.n
        self._deltas: dict[int, Delta] = {}
        self._unsent_entries = 0
        self._prompt_logprobs: dict[int, ScoreTable] = {}
        self._error: Exception | None = None
        self._changed, self._ended = asyncio.Event(), asyncio.Event()

    def put(self, update: Delta | Exception) -> None:
        if self._error:
            return
        if isinstance(update, Exception):
            self._error = update
            self._stats.close("error")
        else:
            self._stats.add(update)
            self._add(update)
        self._changed.set()
        if self._error or not self._generating:
            self._ended.set()
            self._on_end()

    async def take(self) -> list[Delta]:
        """All that has come, so a reader who falls behind catches up at once."""
        await self._changed.wait()
        if not self._deltas and self._error:
            raise self._error
        if not self._error:
            self._changed.clear()
        deltas = list(self._deltas.values())
        self._deltas, self._unsent_entries = {}, 0
        self.unfinished = self._generating
        return deltas

    async def take_all(self) -> list[Delta]:
        """One delta for each choice, once all have finished."""
        await self._ended.wait()
        if self._error and self._generating:
            raise self._error
        return await self.take()

    def _add(self, delta: Delta) -> None:
        if delta.start:
            prompt = delta.choice // self._n
            if delta.start.prompt_logprobs is not None:
                self._prompt_logprobs[prompt] = delta.start.prompt_logprobs
            delta = delta._replace(
                start=delta.start._replace(prompt_logprobs=self._prompt_logprobs.get(prompt))
            )
        self._generating -= delta.finish_reason is not None
        self._unsent_entries += len(delta.token_ids) * (delta.logprobs.width if delta.logprobs else 1)
        earlier = self._deltas.get(delta.choice)
        self._deltas[delta.choice] = _joined(earlier, delta) if earlier else delta
        if self._unsent_entries > limits.MAX_UNSENT_ENTRIES:
            message = f"Over {limits.MAX_UNSENT_ENTRIES} tokens and logprobs are waiting to be sent."
            self.put(APIError(400, f"{message} Ask for fewer, or read them as a stream."))


def _joined(earlier: Delta, later: Delta) -> Delta:
    earlier.token_ids.extend(later.token_ids)
    if earlier.logprobs and later.logprobs:
        earlier.logprobs.extend(later.logprobs)
    return earlier._replace(
        text=earlier.text + later.text, finish_reason=later.finish_reason, stop_reason=later.stop_reason
    )


class EngineClient:
    """Making one starts the engine's process. Then come `wait_until_ready`, and `attach` in the loop."""

    def __init__(self, engine: EngineOptions, server: ServerOptions) -> None:
        self._socket, theirs = socket.socketpair()
        # The process must find this very package, however this one found it.
        paths = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parents[2])]))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "eightfold.api.engine_process", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": paths},
                start_new_session=True,
            )
        self._socket.sendall(frame((engine, list(server.adapters.values()))))
        self._numbers, self._updates = count(), dict[int, Updates]()
        self.death: str | None = None  # why the engine is gone
        self._listener: asyncio.Task[None] | None = None
        self._refusal: str | None = None

    def wait_until_ready(self) -> Ready:
        try:
            with self._socket.makefile("rb") as file:
                message: Ready | EightfoldError = read_frame(file)
        except (EOFError, OSError):
            raise EightfoldError(f"The engine did not start. {self._describe_exit()}") from None
        if isinstance(message, EightfoldError):
            raise message
        return message

    async def attach(self, metrics: Metrics, on_death: Callable[[], None]) -> None:
        self._metrics = metrics
        reader, self._writer = await asyncio.open_connection(sock=self._socket.dup())
        self._listener = asyncio.create_task(self._listen(reader, on_death))

    def close(self) -> None:
        with suppress(OSError, subprocess.TimeoutExpired), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
            self._process.wait(CLOSING_SECONDS if self._listener else 0)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # it has nothing to save
        self._process.wait()

    def require_alive(self) -> None:
        if self._refusal:
            raise APIError(503, self._refusal)

    def refuse_all(self, reason: str) -> None:
        """Ends the requests under way, and any that come."""
        self._refusal = reason
        for updates in self._updates.values():
            updates.put(APIError(503, reason))

    @contextmanager
    def submit(self, submission: Submission, arrived: float, on_end: Callable[[], None]) -> Iterator[Updates]:
        """Whatever has not finished when the block ends is stopped, and its pages are freed."""
        self.require_alive()
        number, request_stats = next(self._numbers), self._metrics.request_stats(submission, arrived)
        self._writer.write(frame((number, submission)))
        updates = self._updates[number] = Updates(request_stats, submission, on_end)
        try:
            yield updates
        finally:
            del self._updates[number]
            request_stats.close("abort")
            if updates.unfinished and not self.death:
                self._writer.write(frame((number, None)))

    async def _listen(self, reader: asyncio.StreamReader, on_death: Callable[[], None]) -> None:
        message: Any = None
        with suppress(EOFError, OSError):
            while True:
                size = int.from_bytes(await reader.readexactly(HEADER))
                if isinstance(message := pickle.loads(await reader.readexactly(size)), EightfoldError):
                    break
                self._metrics.set_load(message.load)
                for number, update in message.updates:
                    if number in self._updates:
                        self._updates[number].put(update)
        self.death = str(message) if isinstance(message, EightfoldError) else self._describe_exit()
        self.refuse_all(f"The engine has stopped. {self.death}")
        on_death()

    def _describe_exit(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        status = self._process.returncode
        if status is not None and status < 0:
            hint = ", perhaps for want of memory" if -status == signal.SIGKILL else ""
            return f"Its process ended by signal {-status} ({signal.strsignal(-status)}){hint}."
        return "The server's log has the cause."
