"""The messages between `EngineClient` and the engine's process, and the channel that carries them.

The process waits for `Start`, and sends `TrialsDone` and `EngineInfo`. It then takes `Command`s, and sends
`Report`s and `AdapterLoaded`. If it cannot start or go on, its last message is an EightfoldError.
"""

import os
import pickle
import socket
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from eightfold.checkpoint.files import ModelFiles
from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import SamplingParams
from eightfold.console import log
from eightfold.engine.delta import Delta
from eightfold.engine.scheduler import Scheduler
from eightfold.engine.speculative.counts import DraftCounts
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers.syntax import PLAIN_TEXT, OutputSyntax
from eightfold.text.tokenizer import Tokenizer

CLOSING_SECONDS = 5  # how long the engine's process may take to exit after the channel closes


class Start(NamedTuple):
    replica: int
    restarts: int  # how many processes of this replica came before
    delay_seconds: float


class TrialsDone:
    """The verdicts on the kernels are in the cache, for the other replicas to find."""


class EngineInfo(NamedTuple):
    vocabulary: int
    context: int
    eos_ids: frozenset[int]
    tokenizer_source: tuple[ModelFiles, str] | None  # the arguments of `Tokenizer`
    pages: int
    page_size: int
    sampling_defaults: dict[str, Any]
    plan: dict[str, Any]  # the body of GET /plan
    speculation: str | None = None  # a line that describes it, if it is on

    def load_facts(self) -> ModelFacts:
        """Loads the engine's tokenizer in this process."""
        tokenizer = Tokenizer(*self.tokenizer_source) if self.tokenizer_source else None
        return ModelFacts(self.vocabulary, self.context, self.eos_ids, tokenizer)


class Submission(NamedTuple):
    """One request. Each prompt gets `params.n` completions, which are numbered in order as its choices."""

    prompts: "list[array[int]]"
    params: SamplingParams
    lora: LoRARequest | None = None
    grammar: str | None = None
    cache_salt: str = ""
    syntax: OutputSyntax = PLAIN_TEXT
    priority: int = 0

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.n

    @property
    def prompt_tokens(self) -> int:
        """Summed over all its choices."""
        return sum(map(len, self.prompts)) * self.params.n

    def prompt_of(self, choice: int) -> "array[int]":
        return self.prompts[choice // self.params.n]


class AddRequest(NamedTuple):
    request_id: int
    submission: Submission


class AbortRequest(NamedTuple):
    request_id: int


class LoadAdapter(NamedTuple):
    lora: LoRARequest


class UnloadAdapter(NamedTuple):
    lora: LoRARequest


Command = AddRequest | AbortRequest | LoadAdapter | UnloadAdapter


class AdapterLoaded(NamedTuple):
    """The answer to `LoadAdapter`."""

    lora: LoRARequest
    error: Exception | None


class SchedulerStats(NamedTuple):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    preemptions: int = 0
    draft_counts: DraftCounts | None = None  # None without speculation

    @staticmethod
    def of(scheduler: Scheduler) -> "SchedulerStats":
        return SchedulerStats(
            len(scheduler.running),
            len(scheduler.waiting),
            scheduler.cache.usage,
            scheduler.preemptions,
            scheduler.draft_policy.counts.copy() if scheduler.draft_policy else None,
        )


class Report(NamedTuple):
    deltas: list[Delta]
    stats: SchedulerStats


class Channel:
    """One end of a connection. Threads read and write it, so a slow peer or a large message blocks nobody."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._writer = ThreadPoolExecutor(1)

    def send(self, message: object) -> Future[None]:
        """Returns at once. If the peer is gone, the message is lost, and the listener learns of it."""
        return self._writer.submit(self._connection.send_bytes, pickle.dumps(message))

    def listen(self, on_message: Callable[[Any], None], on_close: Callable[[], None]) -> threading.Thread:
        """Starts the thread that calls these. A torn or unreadable message also closes the channel."""

        def read() -> None:
            try:
                with suppress(EOFError, OSError):
                    while True:
                        on_message(self._connection.recv())
            except Exception:
                log.exception("A message between the engine's process and its parent could not be read.")
            on_close()

        thread = threading.Thread(target=read, daemon=True)
        thread.start()
        return thread

    def close(self) -> None:
        """Frees the descriptor and the writing thread, once the listener has ended."""
        self.shut_down()  # ends a write that is under way, which must not hit a reused descriptor
        self._writer.shutdown(cancel_futures=True)
        self._connection.close()

    def shut_down(self) -> None:
        """Ends the listeners on both sides. Closing the descriptor would not wake a thread that reads it."""
        with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as peer:
            peer.shutdown(socket.SHUT_RDWR)
