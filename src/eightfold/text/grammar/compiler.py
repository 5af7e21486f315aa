"""Compiles Lark grammars for the model's vocabulary, in threads beside the running engine."""

import re
import signal
import subprocess
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import cycle
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from eightfold.errors import RequestError
from eightfold.process import Child
from eightfold.text.grammar import trial as grammar_trial
from eightfold.text.model_facts import ModelFacts

CACHE_BYTES = 256 * 2**20
_STACK_BYTES = 8 * grammar_trial.STACK_BYTES  # ample for any grammar that passed the trial
_stack_size_lock = threading.Lock()
_MOST_MATCHERS = 8  # of one grammar
_MATCHERS_CPU_SECONDS = 0.05  # the time that one grammar may take to build further matchers


class _Rejection(NamedTuple):
    """Cached in place of an exception, whose traceback would grow each time that it is raised."""

    reason: str


class _Matchers:
    """Matchers of one grammar, which requests take in turn.

    Copies of a matcher share its lexer and a lock on it, so only one thread at a time computes their masks.
    """

    def __init__(self, matchers: list[LLMatcher]) -> None:
        self.count = len(matchers)
        self.turns = cycle(matchers)


_Outcome = _Matchers | _Rejection


class _Attempt(NamedTuple):
    cpu_seconds: float
    threads: ThreadPoolExecutor


class _Cache:
    """An LRU cache with a size in bytes. It is thread-safe."""

    def __init__(self, capacity_bytes: int) -> None:
        self._free_bytes = capacity_bytes
        self._entries: OrderedDict[str, _Outcome] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, lark: str) -> _Outcome | None:
        with self._lock:
            if lark in self._entries:
                self._entries.move_to_end(lark)
            return self._entries.get(lark)

    def put(self, lark: str, outcome: _Outcome) -> None:
        with self._lock:
            if lark not in self._entries:
                self._free_bytes -= _estimated_bytes(lark, outcome)
                self._entries[lark] = outcome
            while self._free_bytes < 0:
                self._free_bytes += _estimated_bytes(*self._entries.popitem(last=False))


def _estimated_bytes(lark: str, outcome: _Outcome) -> int:
    """llguidance reports no size. Schemas of 60 to 67,000 characters took up to 190 bytes a character."""
    matchers = outcome.count if isinstance(outcome, _Matchers) else 1
    return matchers * (64 * 2**10 + 200 * len(lark))


class GrammarCompiler:
    """A schema's size says little about its compile time.

    So each grammar first gets a quick attempt, which everyday schemas pass. Only if that times out does it
    get a slow attempt, for which it waits behind other slow schemas.
    """

    def __init__(self, facts: ModelFacts) -> None:
        self._facts = facts
        self._cache = _Cache(CACHE_BYTES)
        self._quick = _Attempt(cpu_seconds=0.05, threads=ThreadPoolExecutor(2))
        self._slow = _Attempt(cpu_seconds=2, threads=ThreadPoolExecutor(1))

    def warm_up(self) -> None:
        """Builds llguidance's tokenizer, which holds the GIL for up to a second and so would stall steps."""
        if self._facts.tokenizer is not None:
            with suppress(Exception):  # only a request with a grammar should fail, and it gets the error
                _ = self._tokenizer

    def compile(self, lark: str) -> Future[LLMatcher]:
        """The matcher is shared, so each sequence must copy it. The future may hold a RequestError."""
        result: Future[LLMatcher] = Future()
        cached = self._cache.get(lark)
        if cached is None:
            self._submit(self._quick, lark, result)
        else:
            _resolve(result, cached)
        return result

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return self._facts.load_grammar_tokenizer()

    def _submit(self, attempt: _Attempt, lark: str, result: Future[LLMatcher]) -> None:
        # A pool starts its threads inside `submit`. Their stack size is a setting of the whole process.
        with _stack_size_lock:
            previous = threading.stack_size(_STACK_BYTES)
            try:
                attempt.threads.submit(self._run, attempt, lark, result)
            finally:
                threading.stack_size(previous)

    def _run(self, attempt: _Attempt, lark: str, result: Future[LLMatcher]) -> None:
        if result.cancelled():
            return
        try:
            outcome = self._cache.get(lark) or self._build(lark, attempt.cpu_seconds)
        except TimeoutError:
            if attempt is self._quick:
                self._submit(self._slow, lark, result)
                return
            outcome = _Rejection(f"it takes over {attempt.cpu_seconds} s to compile.")
        except Exception as error:
            _resolve(result, error)
            return
        self._cache.put(lark, outcome)
        _resolve(result, outcome)

    def _build(self, lark: str, cpu_seconds: float) -> _Outcome:
        """Raises TimeoutError if the trial needs more than `cpu_seconds`."""
        trial = Child(grammar_trial.__name__, lark, cpu_seconds, output=subprocess.DEVNULL)
        error = ""
        with trial.connection, suppress(EOFError, OSError):
            error = trial.connection.recv()
        status = trial.wait()
        if status == -signal.SIGPROF:
            raise TimeoutError
        if status != 0:
            return _Rejection("it is nested too deeply, or needs too much memory to compile.")
        if error:  # the trial stopped there, so the rest of the grammar is untried
            return _Rejection(_explain(error))
        _ = self._tokenizer  # building it must not count against the deadline
        deadline = time.thread_time() + _MATCHERS_CPU_SECONDS
        matchers = [self._new_matcher(lark)]
        if matchers[0].is_error():
            return _Rejection(_explain(matchers[0].get_error()))
        while len(matchers) < _MOST_MATCHERS and time.thread_time() < deadline:
            matchers.append(self._new_matcher(lark))
        return _Matchers(matchers)

    def _new_matcher(self, lark: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask is the costly one, and may show a grammar to be too large
        return matcher


def _explain(error: str) -> str:
    """llguidance's error on one line. Its positions are in the whole grammar, which the user never saw."""
    source_line = re.search(r"(?m)^ *\d+ \| (.*)\n +\^$", error)
    reason = re.sub(r"(?m)^ *\d+ \| .*$|^ *\^+$|^(at )?\d+\(\d+\): |^<non-verbose/>$", "", error)
    reason = " ".join(_shorten(line) for line in reason.splitlines()[:12] if line.strip())
    if source_line and not source_line[1].startswith(("content:", "}")):
        return f"{reason}, in the line `{_shorten(source_line[1])}`"
    return reason


def _shorten(line: str) -> str:
    line = line.strip()
    return line if len(line) <= 300 else f"{line[:200]} ... {line[-95:]}"


def _resolve(result: Future[LLMatcher], outcome: _Outcome | Exception) -> None:
    if not result.set_running_or_notify_cancel():
        return
    if isinstance(outcome, _Rejection):
        result.set_exception(RequestError(f"The output's format cannot be enforced: {outcome.reason}"))
    elif isinstance(outcome, Exception):
        result.set_exception(outcome)
    else:
        result.set_result(next(outcome.turns))
