"""Drives engines from asyncio. Each runs in its own process, so the caller's work never delays a step."""

import asyncio
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from queue import SimpleQueue
from typing import NamedTuple

from eightfold.api.messages import (
    AbortRequest,
    AdapterLoaded,
    AddRequest,
    EngineInfo,
    LoadAdapter,
    Report,
    SchedulerStats,
    Submission,
    TrialsDone,
    UnloadAdapter,
)
from eightfold.api.replica import Event, Exited, Replica
from eightfold.api.router import Route, Router
from eightfold.config.engine_options import EngineOptions
from eightfold.config.lora_request import LoRARequest
from eightfold.console import log, notice
from eightfold.engine.delta import Delta
from eightfold.engine.logprobs import LogprobTable
from eightfold.errors import EightfoldError, RequestError


class EngineStoppedError(EightfoldError):
    """The engine takes no more requests."""


EngineDeadError = EngineStoppedError  # vLLM's name


class ReplicaLostError(EightfoldError):
    """The replica that ran this request has died. Others still serve."""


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
        replica: int = 0,
    ) -> None:
        self.replica = replica  # the index of the one that runs the request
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


class _Request(NamedTuple):
    stream: DeltaStream
    route: Route


def _ignore(*_: object) -> None:
    """The default callback."""


class EngineClient:
    """Runs `data_parallel_size` replicas, each in a process that gets the registered kernels and `adapters`.

    Call `wait_until_ready`, then `attach` inside the event loop, and then `submit` from that loop.
    A replica that dies is started again as long as another serves. When none serves, the client has died.
    """

    def __init__(self, options: EngineOptions, adapters: Sequence[LoRARequest] = ()) -> None:
        # A restarted replica gets both lists again: the first as it starts, and the second once it serves.
        self._startup_adapters = list(adapters)
        self._runtime_adapters: list[LoRARequest] = []
        # For each replica's index and adapter, the outcome that `load_adapter` waits for: None, or an error.
        self._loads: dict[tuple[int, LoRARequest], asyncio.Future[Exception | None]] = {}
        self._router = Router(by_prefix=options.enable_prefix_caching and options.data_parallel_size > 1)
        self._events: SimpleQueue[tuple[Replica, Event]] = SimpleQueue()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._on_stats: Callable[[int, SchedulerStats], None] = _ignore
        self._on_death: Callable[[], None] = _ignore
        self._request_ids = count()
        self._requests: dict[int, _Request] = {}
        self._stop_message: str | None = None  # why requests are refused: a death, or a shutdown
        self._context = 0  # what every replica must hold, from `wait_until_ready` on
        self._closing = False
        self.cause_of_death: str | None = None
        self.replicas: list[Replica] = []
        kernels = _registered_kernels()
        try:
            for index in range(options.data_parallel_size):
                replica = Replica(index, options, kernels, self._post)
                replica.launch(self._startup_adapters)
                self.replicas.append(replica)
        except BaseException:
            self.close()
            raise
        self.replicas[0].start()  # the others wait for its trials, and find the verdicts in the cache

    def wait_until_ready(self) -> EngineInfo:
        """Blocks while the replicas load. If one cannot start, it raises that one's error.

        Returns the description of the replica with the shortest context, which is what all can serve.
        """
        while any(replica.state != "serving" for replica in self.replicas):
            replica, event = self._events.get()
            if isinstance(event, Exited):
                raise self._start_error(replica, event)
            if isinstance(event, TrialsDone) and replica.index == 0:
                for other in self.replicas[1:]:
                    other.start()
            elif isinstance(event, EngineInfo):
                self._start_serving(replica, event)
        shortest = min((replica.info for replica in self.replicas), key=lambda info: info.context)
        self._context = shortest.context
        return shortest

    def attach(
        self,
        on_stats: Callable[[int, SchedulerStats], None] = _ignore,
        on_death: Callable[[], None] = _ignore,
    ) -> None:
        """Starts delivering deltas to the running event loop, in which the callbacks also run.

        `on_stats` gets a replica's index and its stats. Once the loop has closed, another may be attached.
        """
        self._on_stats = on_stats
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._handle_events()  # those that came while no loop ran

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
        route = self._router.route(submission)
        replica = self.replicas[route.replica]
        stream = DeltaStream(submission, max_unread, on_delta, route.replica)
        self._requests[request_id] = _Request(stream, route)
        try:
            replica.send(AddRequest(request_id, submission))
            yield stream
        finally:
            del self._requests[request_id]
            if route.unfinished:
                replica.send(AbortRequest(request_id))
            route.release()

    async def load_adapter(self, lora: LoRARequest) -> None:
        """Every replica reads the adapter in a thread, and keeps it. If one cannot, none keeps it."""
        self.require_alive()
        loop = asyncio.get_running_loop()
        serving = [replica for replica in self.replicas if replica.state == "serving"]
        loads = {(replica.index, lora): loop.create_future() for replica in serving}
        self._loads |= loads
        self._runtime_adapters.append(lora)
        try:
            for replica in serving:
                replica.send(LoadAdapter(lora))
            for load in loads.values():
                if error := await load:
                    raise error
        except BaseException:
            self.unload_adapter(lora)
            raise
        finally:
            for key in loads:
                del self._loads[key]

    def unload_adapter(self, lora: LoRARequest) -> None:
        """Running requests keep the adapter until they finish."""
        for adapters in (self._startup_adapters, self._runtime_adapters):
            if lora in adapters:
                adapters.remove(lora)
        for replica in self.replicas:
            replica.send(UnloadAdapter(lora))

    def require_alive(self) -> None:
        if self._stop_message:
            raise EngineStoppedError(self._stop_message)

    def fail_all(self, message: str) -> None:
        """Fails the running requests, and all later ones, with an EngineStoppedError."""
        self._stop_message = message
        self._end_loads(list(self._loads), EngineStoppedError(message))
        for request_id, request in self._requests.items():
            request.stream.put(Delta.failure(request_id, EngineStoppedError(message)))

    def close(self) -> None:
        self._closing = True
        for replica in self.replicas:
            replica.ask_to_exit()
        for replica in self.replicas:
            replica.wait_for_exit()

    def _end_loads(self, keys: list[tuple[int, LoRARequest]], error: Exception | None) -> None:
        for key in keys:
            if key in self._loads and not self._loads[key].done():
                self._loads[key].set_result(error)

    def _start_error(self, replica: Replica, exited: Exited) -> EightfoldError:
        if replica.index > 0:  # replica 0 accepted the same options, so the cause lies with this replica
            return EightfoldError(f"Replica {replica.index} did not start. {exited.cause}")
        return exited.error or EightfoldError(f"The engine did not start. {exited.exit_description}")

    def _start_serving(self, replica: Replica, info: EngineInfo) -> None:
        replica.mark_serving(info)
        self._router.add(replica.index, info.pages, info.page_size)

    def _post(self, replica: Replica, event: Event) -> None:
        """Hands an event from a replica's listening thread to the event loop, or to `wait_until_ready`."""
        self._events.put((replica, event))
        if self._loop:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._handle_events)

    def _handle_events(self) -> None:
        while not self._events.empty() and not self.cause_of_death and not self._closing:
            replica, event = self._events.get()
            if isinstance(event, Report):
                self._deliver(replica, event)
            elif isinstance(event, AdapterLoaded):
                self._end_loads([(replica.index, event.lora)], event.error)
            elif isinstance(event, Exited):
                self._handle_exit(replica, event.cause)
            elif isinstance(event, EngineInfo):
                self._handle_restart(replica, event)

    def _deliver(self, replica: Replica, report: Report) -> None:
        self._on_stats(replica.index, replica.with_total_preemptions(report.stats))
        for delta in report.deltas:
            if request := self._requests.get(delta.request_id):
                request.route.record(delta)
                request.stream.put(delta)

    def _handle_exit(self, replica: Replica, cause: str) -> None:
        replica.mark_stopped()
        self._router.remove(replica.index)
        self._on_stats(replica.index, replica.with_total_preemptions(SchedulerStats()))
        if not any(other.state == "serving" for other in self.replicas):
            self._die(cause)
            return
        message = f"Replica {replica.index} has stopped. {cause}"
        self._fail_work_on(replica, message)
        restart_message = replica.restart(self._startup_adapters)
        log.error("%s %s", message, restart_message)

    def _die(self, cause: str) -> None:
        self.cause_of_death = cause
        self.fail_all(f"The engine has stopped. {cause}")
        for replica in self.replicas:  # one that is still starting would only take a GPU
            replica.ask_to_exit()
        self._on_death()

    def _fail_work_on(self, replica: Replica, message: str) -> None:
        """Fails the requests and the adapter loads that a dead replica had."""
        for request_id, (stream, route) in self._requests.items():
            if route.replica == replica.index and route.unfinished:
                route.release()
                error = ReplicaLostError(f"{message} Send the request again: another replica will serve it.")
                stream.put(Delta.failure(request_id, error))
        its_loads = [(index, lora) for index, lora in self._loads if index == replica.index]
        self._end_loads(its_loads, ReplicaLostError(message))

    def _handle_restart(self, replica: Replica, info: EngineInfo) -> None:
        if info.context < self._context:  # something else has taken its memory
            replica.reject(f"Its KV cache holds only {info.context} of {self._context} tokens of context.")
            return
        self._start_serving(replica, info)
        for lora in self._runtime_adapters:
            replica.send(LoadAdapter(lora))
        notice(f"Replica {replica.index} serves again.")


def _registered_kernels() -> bytes:
    # Until this module is imported, nothing can be registered. Importing it would load torch, and so delay
    # the engine's start by seconds. The engine's process finds entry points by itself.
    if "eightfold.dispatch.registry" not in sys.modules:
        return b""
    from eightfold.dispatch.trial.pickling import pack_registered_kernels

    return pack_registered_kernels()
