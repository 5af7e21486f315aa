"""The process in which `EngineClient` runs its engine. It exits when the channel to its parent closes."""

import gc
import logging
import os
import queue
import signal
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

import torch
from llguidance import LLMatcher

from eightfold.api.messages import (
    CLOSING_SECONDS,
    AbortRequest,
    AdapterLoaded,
    AddRequest,
    Channel,
    Command,
    EngineInfo,
    LoadAdapter,
    Report,
    SchedulerStats,
    Start,
    Submission,
    TrialsDone,
    UnloadAdapter,
)
from eightfold.checkpoint.adapter import Adapter
from eightfold.config.engine_options import EngineOptions
from eightfold.config.lora_request import LoRARequest
from eightfold.console import log, log_with_timestamps
from eightfold.dispatch.trial.pickling import register_packed_kernels
from eightfold.engine.checked_params import CheckedParams
from eightfold.engine.delta import Delta
from eightfold.engine.distributed.launch import replica_options
from eightfold.engine.engine import Engine
from eightfold.errors import EightfoldError, RequestError, one_line
from eightfold.kernels.attention.kv_cache import PAGE_SIZE
from eightfold.log_streams import drain_output, never_block_on_output
from eightfold.text.grammar.compiler import GrammarCompiler

_IDLE_CHECK_SECONDS = 1.0
# The time for adding prompts between two steps, so that a request with many prompts does not stall the rest.
_ADMISSION_SECONDS = 0.02


class _GrammarReady(NamedTuple):
    request_id: int
    submission: Submission


class _AdapterRead(NamedTuple):
    lora: LoRARequest
    result: Adapter | Exception


_Item = Command | _GrammarReady | _AdapterRead


class _Inbox:
    """What other threads hand to the main thread: the parent's commands, grammars and adapters."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[_Item | None] = queue.SimpleQueue()
        self.put = self._queue.put
        self.serving = False
        self.closed = False

    def take(self, wait_seconds: float) -> list[_Item]:
        """Returns all that has arrived. If that is nothing, it first waits up to `wait_seconds`."""
        items = []
        if wait_seconds:
            with suppress(queue.Empty):
                items.append(self._queue.get(timeout=wait_seconds))
        items += [self._queue.get() for _ in range(self._queue.qsize())]
        return [item for item in items if item is not None]

    def close_and_exit(self) -> NoReturn:
        """Runs in the channel's thread, because the main thread may be minutes into loading, or stuck."""
        self.closed = True
        if self.serving:  # the main thread gets time to tell the other machines, and to exit by itself
            self._queue.put(None)  # wakes it
            time.sleep(CLOSING_SECONDS)
        _exit(0)


class _EngineLoop:
    """A request compiles its grammar if it has one, has its prompts added to the engine, and then runs."""

    def __init__(self, engine: Engine, channel: Channel, inbox: _Inbox) -> None:
        self._engine = engine
        self._channel = channel
        self._inbox = inbox
        self._grammar_compiler = GrammarCompiler(engine.facts)
        # By request id: the grammars that are being compiled, and the prompts that are still to be added.
        self._compiling: dict[int, Future[LLMatcher]] = {}
        self._admitting: dict[int, Iterator[bool]] = {}
        self._adapter_reader = ThreadPoolExecutor(1)
        self._loading: set[LoRARequest] = set()
        self._deltas: list[Delta] = []  # not yet reported
        self._reported_stats = SchedulerStats()

    def run(self) -> None:
        self._inbox.serving = True
        self._grammar_compiler.warm_up()  # meanwhile, the parent loads its own tokenizer
        while not self._inbox.closed:
            idle = not self._engine.busy and not self._admitting
            if idle:
                self._engine.check_health()
            for item in self._inbox.take(wait_seconds=_IDLE_CHECK_SECONDS if idle else 0):
                self._handle(item)
            self._admit()
            if self._engine.busy:
                self._step()
            self._report()

    def _handle(self, item: _Item) -> None:
        match item:
            case AddRequest(request_id, submission):
                self._add_request(request_id, submission)
            case _GrammarReady(request_id, submission):
                if request_id in self._compiling:  # otherwise it was aborted meanwhile
                    grammar = self._compiling.pop(request_id)
                    self._admitting[request_id] = self._add_prompts(request_id, submission, grammar)
            case AbortRequest(request_id):
                self._abort(request_id)
            case LoadAdapter(lora):
                self._loading.add(lora)
                self._adapter_reader.submit(self._read_adapter, lora)
            case _AdapterRead(lora, result):
                if lora in self._loading:  # otherwise it was unloaded meanwhile
                    self._finish_load(lora, result)
            case UnloadAdapter(lora):
                self._loading.discard(lora)
                self._engine.adapters.drop(lora)

    def _read_adapter(self, lora: LoRARequest) -> None:
        """Runs in its own thread, because reading and downloading take longer than many steps."""
        if lora not in self._loading:  # it was unloaded while it waited for this thread
            return
        result: Adapter | Exception
        try:
            with self._engine.on_device():
                result = self._engine.adapters.read(lora)
        except RequestError as error:
            result = error
        except Exception as error:
            log.exception("An adapter could not be read.")
            result = RuntimeError(one_line(error))
        self._inbox.put(_AdapterRead(lora, result))

    def _finish_load(self, lora: LoRARequest, result: Adapter | Exception) -> None:
        self._loading.remove(lora)
        if isinstance(result, Exception):
            self._channel.send(AdapterLoaded(lora, error=result))
        else:
            self._engine.adapters.keep(lora, result)
            self._channel.send(AdapterLoaded(lora, error=None))

    def _add_request(self, request_id: int, submission: Submission) -> None:
        if submission.grammar is None:
            self._admitting[request_id] = self._add_prompts(request_id, submission, None)
            return
        # In the background, because a large schema takes longer than many steps.
        grammar = self._grammar_compiler.compile(submission.grammar)
        self._compiling[request_id] = grammar
        grammar.add_done_callback(lambda _: self._inbox.put(_GrammarReady(request_id, submission)))

    def _add_prompts(
        self, request_id: int, submission: Submission, grammar: Future[LLMatcher] | None
    ) -> Iterator[bool]:
        """Adds one more prompt to the engine each time that it is advanced."""
        matcher = grammar.result() if grammar else None
        params = CheckedParams(submission.params, self._engine.facts, submission.syntax)
        for index, prompt in enumerate(submission.prompts):
            self._engine.add(
                request_id,
                prompt.tolist(),
                params,
                lora=submission.lora,
                grammar=matcher,
                cache_salt=submission.cache_salt,
                first_choice=index * submission.params.n,
                priority=submission.priority,
            )
            yield True

    def _admit(self) -> None:
        """Requests take turns, one prompt at a time."""
        deadline = time.monotonic() + _ADMISSION_SECONDS
        while self._admitting and time.monotonic() < deadline:
            request_id = next(iter(self._admitting))
            prompts = self._admitting.pop(request_id)
            try:
                if next(prompts, False):
                    self._admitting[request_id] = prompts
            except RequestError as error:
                self._fail(request_id, error)
            except Exception as error:
                log.exception("A request failed as it was added.")
                self._fail(request_id, RuntimeError(one_line(error)))

    def _step(self) -> None:
        request_ids = self._engine.unfinished_requests()
        try:
            deltas = self._engine.step()
        except torch.OutOfMemoryError:  # the engine has dropped its requests, and can take new ones
            log.exception("A step ran out of memory. Try a lower --gpu-memory-utilization.")
            for request_id in request_ids:
                self._fail(request_id, RuntimeError("The GPU ran out of memory."))
            return
        self._deltas += deltas
        for delta in deltas:
            if delta.error:
                self._admitting.pop(delta.request_id, None)

    def _abort(self, request_id: int) -> None:
        if request_id in self._compiling:
            self._compiling.pop(request_id).cancel()
        self._admitting.pop(request_id, None)
        self._engine.abort(request_id)

    def _fail(self, request_id: int, error: Exception) -> None:
        self._abort(request_id)
        self._deltas.append(Delta.failure(request_id, error))

    def _report(self) -> None:
        stats = SchedulerStats.of(self._engine.scheduler)
        if self._deltas or stats != self._reported_stats:
            self._channel.send(Report(self._deltas, stats))
            self._deltas = []
            self._reported_stats = stats


def _start_engine(options: EngineOptions, start: Start, channel: Channel) -> Engine:
    def name_replica(record: logging.LogRecord) -> bool:
        record.msg = f"Replica {start.replica}: {record.msg}"
        return True

    if options.data_parallel_size > 1:
        log.addFilter(name_replica)
    time.sleep(start.delay_seconds)
    torch.set_num_threads(max(torch.get_num_threads() // options.data_parallel_size, 1))
    own_options = replica_options(options, start.replica)
    # Each process gets its own, so that neither another replica nor a restart repeats its samples.
    random_stream = start.restarts * options.data_parallel_size + start.replica
    return Engine(own_options, random_stream, on_trials_done=lambda: channel.send(TrialsDone()))


def _load_adapters(engine: Engine, adapters: list[LoRARequest], required: bool) -> None:
    """By the time of a restart an adapter's files may be gone, which must not cost the whole replica."""
    for adapter in adapters:
        try:
            engine.load_adapter(adapter)
        except RequestError as error:
            if required:
                raise
            log.warning("Starting without the adapter %r: %s", adapter.lora_name, error)


def _describe(engine: Engine) -> EngineInfo:
    facts = engine.facts
    return EngineInfo(
        vocabulary=facts.vocabulary,
        context=facts.context,
        eos_ids=facts.eos_ids,
        tokenizer_source=facts.tokenizer.source if facts.tokenizer else None,
        pages=engine.scheduler.cache.pools[0].count,
        page_size=PAGE_SIZE,
        sampling_defaults=engine.spec.sampling_defaults,
        plan={"device": str(engine.device), "plan": [row._asdict() for row in engine.plan.rows()]},
        speculation=engine.spec.describe_speculation(),
    )


def _exit(status: int) -> NoReturn:
    drain_output()
    os._exit(status)  # the interpreter's normal shutdown can hang on a broken GPU


def main(
    connection: Connection, options: EngineOptions, adapters: list[LoRARequest], kernels: bytes
) -> NoReturn:
    # A supervisor may signal every process. Only the parent decides when the requests are done.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    log_with_timestamps()
    never_block_on_output()
    try:
        start: Start = connection.recv()
    except (EOFError, OSError):
        _exit(0)
    channel = Channel(connection)
    inbox = _Inbox()
    channel.listen(on_message=inbox.put, on_close=inbox.close_and_exit)
    try:
        register_packed_kernels(kernels)
        engine = _start_engine(options, start, channel)
        _load_adapters(engine, adapters, required=not start.restarts)
        loop = _EngineLoop(engine, channel, inbox)
        gc.freeze()  # otherwise each full collection walks all of torch's objects, in mid-step
        # The grammar compiler's warm-up holds the GIL, and would delay the thread that sends this.
        wait([channel.send(_describe(engine))])
        loop.run()
        engine.close()
        _exit(0)
    except EightfoldError as error:
        channel.send(error).result()
    except Exception:
        log.exception("The engine failed.")
    _exit(1)
