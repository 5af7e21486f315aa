"""The process in which the engine runs. It leaves when the HTTP process hangs up."""

import gc
import os
import queue
import signal
import socket
import sys
import threading
import time
from array import array
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from eightfold.api.messages import (
    CLOSING_SECONDS,
    Delta,
    Load,
    Ready,
    Report,
    Start,
    Submission,
    frame,
    read_frame,
)
from eightfold.console import log, show_notices
from eightfold.engine.checked_params import CheckedParams
from eightfold.engine.engine import Engine
from eightfold.engine.request import Request
from eightfold.errors import EightfoldError, RequestError, one_line
from eightfold.kernels.attention.kv_cache import PAGE_SIZE
from eightfold.log_streams import drain_output, never_block_on_output
from eightfold.text.grammar_compiler import Grammars

_IDLE_CHECK_SECONDS = 1.0
_ADMISSION_SECONDS = 0.02  # between two steps, so that a request of many prompts does not stop the others


def _exit(status: int) -> NoReturn:
    drain_output()
    os._exit(status)  # a broken GPU can hang the interpreter's own way out


class _Channel:
    """Threads do the reading and the writing, so a busy HTTP process never holds up a step."""

    def __init__(self, peer: socket.socket) -> None:
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.serving, self.hung_up = False, False
        self._peer, self._writer = peer, ThreadPoolExecutor(1)
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, message: Any) -> Future[None]:
        return self._writer.submit(self._peer.sendall, frame(message))

    def _read(self) -> NoReturn:
        try:
            with suppress(EOFError, OSError), self._peer.makefile("rb") as file:
                while True:
                    self.inbox.put(read_frame(file))
        except Exception:  # without this thread, nothing would ever end the process
            log.exception("The engine could not read a request.")
        self.hung_up = True
        if self.serving:  # the main thread gets a moment to tell the other machines
            self.inbox.put((-1, None))
            time.sleep(CLOSING_SECONDS)
        _exit(0)  # wherever the main thread is, which may be minutes into a load


@dataclass
class _Progress:
    """How much of each of a request's completions has been sent."""

    number: int
    first_choice: int
    tokens: list[int]
    characters: list[int]


class _Loop:
    """Takes (number, submission) to start one, and (number, None) to end it."""

    def __init__(self, engine: Engine, channel: _Channel) -> None:
        self._engine, self._channel = engine, channel
        self._grammars = Grammars(engine.facts)
        self._compiling: dict[int, tuple[Submission, Future[Any]]] = {}
        self._admitting: dict[int, Iterator[Request]] = {}
        self._requests: dict[int, list[Request]] = {}
        self._progress: dict[Request, _Progress] = {}
        self._updates: list[tuple[int, Delta | Exception]] = []
        self._load = Load()

    def run(self) -> None:
        inbox, self._channel.serving = self._channel.inbox, True
        while not self._channel.hung_up:
            if not (self._engine.busy or self._admitting):
                self._engine.check_health()
                with suppress(queue.Empty):
                    self._take(*inbox.get(timeout=_IDLE_CHECK_SECONDS))
            for _ in range(inbox.qsize()):
                self._take(*inbox.get())
            self._admit()
            if self._engine.busy:
                self._step()
            self._report()

    def _take(self, number: int, message: Submission | Future[Any] | None) -> None:
        if message is None:
            self._end(number)
        elif isinstance(message, Future):
            if number in self._compiling:
                self._admitting[number] = self._add(number, *self._compiling.pop(number))
        elif message.grammar is None:
            self._admitting[number] = self._add(number, message, None)
        else:  # a large schema takes longer than many steps
            compiled = self._grammars.compile(message.grammar)
            self._compiling[number] = message, compiled
            compiled.add_done_callback(lambda _: self._channel.inbox.put((number, compiled)))

    def _add(self, number: int, submission: Submission, compiled: Future[Any] | None) -> Iterator[Request]:
        """Gives the engine one more of the submission's prompts each time it is advanced."""
        prompts, params, lora, _, salt = submission
        grammar = compiled.result() if compiled else None
        checked = CheckedParams(params, self._engine.facts)
        for index, prompt in enumerate(prompts):
            request = self._engine.add(prompt.tolist(), checked, lora=lora, grammar=grammar, cache_salt=salt)
            self._requests.setdefault(number, []).append(request)
            self._progress[request] = _Progress(number, index * params.n, [0] * params.n, [0] * params.n)
            yield request

    def _admit(self) -> None:
        """Submissions take turns, a prompt at a time."""
        deadline = time.monotonic() + _ADMISSION_SECONDS
        while self._admitting and time.monotonic() < deadline:
            number = next(iter(self._admitting))
            prompts = self._admitting.pop(number)
            try:
                if next(prompts, None):
                    self._admitting[number] = prompts
            except RequestError as error:
                self._end(number, error)
            except Exception as error:
                log.exception("A request failed as it was added.")
                self._end(number, RuntimeError(one_line(error)))

    def _end(self, number: int, error: Exception | None = None) -> None:
        self._admitting.pop(number, None)
        if number in self._compiling:
            self._compiling.pop(number)[1].cancel()
        for request in self._requests.pop(number, ()):
            del self._progress[request]
            self._engine.abort(request)
        if error:
            self._updates.append((number, error))

    def _step(self) -> None:
        try:
            changed = self._engine.step()
        except torch.OutOfMemoryError:  # the engine has dropped what it ran, and can go on
            log.exception("A step ran out of memory. Try a lower --gpu-memory-utilization.")
            for number in list(self._requests):
                self._end(number, RuntimeError("The GPU ran out of memory."))
            return
        for request in changed:
            if (progress := self._progress.get(request)) is None:
                continue
            if request.output.error:
                self._end(progress.number, request.output.error)
                continue
            self._add_deltas(request, progress)
            if request.output.finished:
                del self._progress[request]
                self._requests[progress.number].remove(request)
                if not self._requests[progress.number]:
                    del self._requests[progress.number]

    def _add_deltas(self, request: Request, sent: _Progress) -> None:
        for index, completion in enumerate(request.completions):
            output, sequence, tokens = completion.output, completion.sequence, sent.tokens[index]
            if len(output.token_ids) == tokens:
                continue
            start = None
            if tokens == 0:
                prompt_scores = None if any(sent.tokens) else request.prompt_scores
                start = Start(sequence.admitted or 0.0, sequence.reused or 0, prompt_scores)
            delta = Delta(
                sent.first_choice + index,
                start,
                output.text[sent.characters[index] :],
                array("i", output.token_ids[tokens:]),
                completion.scores and completion.scores.since(tokens),
                output.finish_reason,
                output.stop_reason,
            )
            sent.tokens[index], sent.characters[index] = len(output.token_ids), len(output.text)
            self._updates.append((sent.number, delta))

    def _report(self) -> None:
        scheduler = self._engine.scheduler
        usage = 1 - scheduler.pool.free / scheduler.pool.count
        load = Load(len(scheduler.running), len(scheduler.waiting), usage, scheduler.preemptions)
        if self._updates or load != self._load:
            self._channel.send(Report(self._updates, load))
            self._updates, self._load = [], load


def _describe(engine: Engine) -> Ready:
    plan = {"device": str(engine.device), "plan": [row._asdict() for row in engine.plan.rows()]}
    return Ready(
        engine.facts.context,
        engine.facts.vocabulary,
        engine.scheduler.pool.count,
        PAGE_SIZE,
        engine.spec.sampling_defaults,
        engine.tokenizer.source if engine.tokenizer else None,
        plan,
    )


def main() -> None:
    # A supervisor may signal every process. It is for the HTTP process to say when requests are done.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    show_notices()
    never_block_on_output()
    peer = socket.socket(fileno=int(sys.argv[1]))
    peer.set_inheritable(False)
    channel = _Channel(peer)
    options, adapters = channel.inbox.get()
    try:
        engine = Engine(options)
        for adapter in adapters:
            engine.load_adapter(adapter)
        loop = _Loop(engine, channel)
        gc.freeze()  # or each full collection walks all of torch, in mid-step
        channel.send(_describe(engine))
        loop.run()
        engine.close()
        _exit(0)
    except EightfoldError as error:
        channel.send(error).result()
    except Exception:
        log.exception("The engine failed.")
    _exit(1)


if __name__ == "__main__":
    main()
