"""Drives the engine from asyncio. It runs in a second process, so the caller's work never delays a step."""

import asyncio
import signal
import sys
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count

from eightfold.api.messages import (
    CLOSING_SECONDS,
    Channel,
    Command,
    EngineInfo,
    Report,
    SchedulerStats,
    Submission,
)
from eightfold.config.engine_options import EngineOptions
from eightfold.config.lora_request import LoRARequest
from eightfold.engine.delta import Delta
from eightfold.engine.logprobs import LogprobTable
from eightfold.errors import EightfoldError, RequestError
from eightfold.process import Child


class EngineStoppedError(EightfoldError):
    """The engine takes no more requests."""


EngineDeadError = EngineStoppedError  # vLLM's name


class DeltaStream:
    """Holds one request's deltas until they are taken. Deltas of the same choice are merged meanwhile.

    The request fails if more than `max_unread` tokens and logprobs are waiting. `on_delta` sees each delta
    when it arrives, however late it is taken.
    """

    def __init__(
        self,
        submission: Submission,
        max_unread: int = sys.maxsize,
        on_delta: Callable[[Delta], None] | None = None,
    ) -> None:
        self.generating = submission.choices  # choices whose last delta has not arrived
        self._n = submission.params.n
        self._max_unread = max_unread
        self._on_delta = on_delta
        self._unread: dict[int, Delta] = {}  # by choice
        self._unread_entries = 0
        self._prompt_logprobs: dict[int, LogprobTable] = {}  # by prompt
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()

    @property
    def exhausted(self) -> bool:
        """Whether every choice's last delta has been taken."""
        return not self.generating and not self._unread

    def put(self, delta: Delta) -> None:
        if self._error:
            return
        if self._on_delta:
            self._on_delta(delta)
        if delta.error:
            self._error = delta.error
        else:
            self._merge(delta)
        self._changed.set()
        if self._error or not self.generating:
            self._ended.set()
        if self._unread_entries > self._max_unread:
            error = RequestError(
                f"Over {self._max_unread} tokens and logprobs are waiting to be sent. "
                "Ask for fewer, or read them as a stream."
            )
            self.put(Delta.failure(delta.request_id, error))

    async def take(self) -> list[Delta]:
        """Returns all that has arrived, so a slow reader catches up at once. After that, raises any error."""
        await self._changed.wait()
        if self._error and not self._unread:
            raise self._error
        if not self._error:
            self._changed.clear()
        deltas = list(self._unread.values())
        self._unread = {}
        self._unread_entries = 0
        return deltas

    async def take_all(self) -> list[Delta]:
        """Waits until all choices have finished, and returns one delta for each."""
        await self._ended.wait()
        if self._error and self.generating:
            raise self._error
        return await self.take()

    def _merge(self, delta: Delta) -> None:
        if delta.prefill:
            # The engine sends a prompt's logprobs once. Here each of its choices gets them.
            prompt = delta.choice // self._n
            if delta.prefill.prompt_logprobs is not None:
                self._prompt_logprobs[prompt] = delta.prefill.prompt_logprobs
            prefill = delta.prefill._replace(prompt_logprobs=self._prompt_logprobs.get(prompt))
            delta = delta._replace(prefill=prefill)
        if delta.finish_reason:
            self.generating -= 1
        self._unread_entries += len(delta.logprobs.token_ids if delta.logprobs else delta.token_ids)

        earlier = self._unread.get(delta.choice)
        if earlier is None:
            self._unread[delta.choice] = delta._replace(token_ids=array("i", delta.token_ids))  # compact
            return
        earlier.token_ids.extend(delta.token_ids)
        if earlier.logprobs and delta.logprobs:
            earlier.logprobs.extend(delta.logprobs)
        self._unread[delta.choice] = earlier._replace(
            text=earlier.text + delta.text, finish_reason=delta.finish_reason, stop_reason=delta.stop_reason
        )


class EngineClient:
    """The constructor starts the engine's process, which gets the registered kernels and loads `adapters`.

    Call `wait_until_ready`, then `attach` inside the event loop, and then `submit` from that loop.
    """

    def __init__(self, options: EngineOptions, adapters: Sequence[LoRARequest] = ()) -> None:
        self._process = Child(
            "eightfold.api.engine_process",
            options,
            list(adapters),
            _registered_kernels(),
            grace_seconds=CLOSING_SECONDS,
        )
        self._channel = Channel(self._process.connection)
        self._listener: threading.Thread | None = None
        self._request_ids = count()
        self._streams: dict[int, DeltaStream] = {}
        self._stop_message: str | None = None
        self._fatal_error: EightfoldError | None = None
        self._closing = False
        self.cause_of_death: str | None = None

    def wait_until_ready(self) -> EngineInfo:
        """Blocks while the model loads. Raises the engine's error if it cannot start."""
        try:
            message: EngineInfo | EightfoldError = self._process.connection.recv()
        except (EOFError, OSError):
            raise EightfoldError(f"The engine did not start. {self._describe_exit()}") from None
        if isinstance(message, EightfoldError):
            raise message
        return message

    def attach(self, on_stats: Callable[[SchedulerStats], None], on_death: Callable[[], None]) -> None:
        """Starts delivering deltas to the running event loop, in which the callbacks also run.

        Once that loop has closed, another may be attached.
        """
        self._loop = asyncio.get_running_loop()
        self._on_stats = on_stats
        self._on_death = on_death
        if self._listener is None:
            self._listener = self._channel.listen(self._pass_to_loop, self._on_channel_close)
        elif self._fatal_error:  # the engine died while no loop ran
            self._handle(self._fatal_error)

    @contextmanager
    def submit(
        self,
        submission: Submission,
        max_unread: int = sys.maxsize,
        on_delta: Callable[[Delta], None] | None = None,
    ) -> Iterator[DeltaStream]:
        """Starts a request. If it is still running when the block ends, it is aborted."""
        self.require_alive()
        request_id = next(self._request_ids)
        self._channel.send(Command(request_id, submission))
        stream = DeltaStream(submission, max_unread, on_delta)
        self._streams[request_id] = stream
        try:
            yield stream
        finally:
            del self._streams[request_id]
            if stream.generating:
                self._channel.send(Command(request_id, None))

    def require_alive(self) -> None:
        if self._stop_message:
            raise EngineStoppedError(self._stop_message)

    def fail_all(self, message: str) -> None:
        """Fails the running requests, and all later ones, with an EngineStoppedError."""
        self._stop_message = message
        for request_id, stream in self._streams.items():
            stream.put(Delta.failure(request_id, EngineStoppedError(message)))

    def close(self) -> None:
        self._closing = True
        self._channel.shut_down()
        if self._listener:  # an engine that has started gets time to tell the other machines
            self._listener.join()
            self._process.wait(CLOSING_SECONDS)
        self._process.stop()

    def _pass_to_loop(self, message: Report | EightfoldError) -> None:
        """Runs in the channel's thread."""
        if isinstance(message, EightfoldError):
            self._fatal_error = self._fatal_error or message
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._handle, message)

    def _on_channel_close(self) -> None:
        if not self._closing:
            self._pass_to_loop(EightfoldError(self._describe_exit()))

    def _handle(self, message: Report | EightfoldError) -> None:
        if self.cause_of_death or self._closing:
            return
        if isinstance(message, EightfoldError):
            self.cause_of_death = str(message)
            self.fail_all(f"The engine has stopped. {self.cause_of_death}")
            self._on_death()
            return
        self._on_stats(message.stats)
        for delta in message.deltas:
            if delta.request_id in self._streams:
                self._streams[delta.request_id].put(delta)

    def _describe_exit(self) -> str:
        status = self._process.wait(0.5)
        if status is not None and status < 0:
            hint = ", perhaps because memory ran out" if -status == signal.SIGKILL else ""
            return f"Its process ended by signal {-status} ({signal.strsignal(-status)}){hint}."
        return "The log has the cause."


def _registered_kernels() -> bytes:
    # Until this module is imported, nothing can be registered. Importing it would load torch, and so delay
    # the engine's start by seconds. The engine's process finds entry points by itself.
    if "eightfold.dispatch.registry" not in sys.modules:
        return b""
    from eightfold.dispatch.trial.pickling import pack_registered_kernels

    return pack_registered_kernels()
