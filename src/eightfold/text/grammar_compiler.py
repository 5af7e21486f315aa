"""Grammars in llguidance's Lark dialect, compiled for the model's tokens beside the running engine."""

import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from eightfold.engine.checked_params import ModelFacts
from eightfold.errors import RequestError, one_line
from eightfold.server import limits
from eightfold.text import grammar_trial

# A schema's size says little about its compile time. So each gets a short try, which everyday schemas pass,
# and only then a long one, behind other slow schemas.
_QUICK_SECONDS = 0.05
_SLOW_SECONDS = 2

Compiled = LLMatcher | str  # or why there is none


class _Cache:
    """Keeps the grammars that were used last. Any thread may call it."""

    def __init__(self, capacity_bytes: int) -> None:
        self._free_bytes = capacity_bytes
        self._entries: OrderedDict[str, Compiled] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, lark: str) -> Compiled | None:
        with self._lock:
            if lark in self._entries:
                self._entries.move_to_end(lark)
            return self._entries.get(lark)

    def put(self, lark: str, compiled: Compiled) -> None:
        with self._lock:
            if lark not in self._entries:
                self._free_bytes -= _estimated_bytes(lark)
            self._entries[lark] = compiled
            while self._free_bytes < 0:
                oldest, _ = self._entries.popitem(last=False)
                self._free_bytes += _estimated_bytes(oldest)


def _estimated_bytes(lark: str) -> int:
    """llguidance does not say. Schemas of 60 to 67,000 characters took up to 190 bytes for each."""
    return 64 * limits.KIB + 200 * len(lark)


class Grammars:
    def __init__(self, model: ModelFacts) -> None:
        self._model = model
        self._cache = _Cache(limits.GRAMMAR_CACHE_BYTES)
        threading.stack_size(8 * grammar_trial.STACK_BYTES)  # room for whatever passed the trial
        self._threads = {_QUICK_SECONDS: ThreadPoolExecutor(2), _SLOW_SECONDS: ThreadPoolExecutor(1)}

    def compile(self, lark: str) -> Future[LLMatcher]:
        """The result is a pattern, which each sequence copies. The future may hold a RequestError."""
        result: Future[LLMatcher] = Future()
        if (cached := self._cache.get(lark)) is None:
            self._threads[_QUICK_SECONDS].submit(self._try, lark, _QUICK_SECONDS, result)
        else:
            _settle(result, cached)
        return result

    @cached_property
    def _tokens(self) -> LLTokenizer:
        assert self._model.tokenizer is not None
        return self._model.tokenizer.for_grammars(self._model.vocabulary, sorted(self._model.eos_ids))

    def _try(self, lark: str, seconds: float, result: Future[LLMatcher]) -> None:
        if result.cancelled():
            return
        try:
            compiled = self._cache.get(lark) or self._build(lark, seconds)
        except Exception as error:
            _settle(result, error)
            return
        if compiled is None:
            self._threads[_SLOW_SECONDS].submit(self._try, lark, _SLOW_SECONDS, result)
        else:
            self._cache.put(lark, compiled)
            _settle(result, compiled)

    def _build(self, lark: str, seconds: float) -> Compiled | None:
        """None if it needs the long try."""
        grammar = LLMatcher.grammar_from_lark(lark)
        command = [sys.executable, "-P", "-m", grammar_trial.__name__, str(seconds)]
        status = subprocess.run(command, input=grammar.encode(), capture_output=True).returncode
        if status == -signal.SIGPROF:
            return None if seconds < _SLOW_SECONDS else f"it takes over {seconds} s to compile."
        if status:
            return "it is nested too deeply, or needs too much memory to compile."
        matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # the first mask is the costly one, and may show a grammar to be too large
        return one_line(matcher.get_error()) if matcher.is_error() else matcher


def _settle(result: Future[LLMatcher], outcome: Compiled | Exception) -> None:
    if not result.set_running_or_notify_cancel():
        return
    if isinstance(outcome, str):
        result.set_exception(RequestError(f"The output's format cannot be enforced: {outcome}"))
    elif isinstance(outcome, Exception):
        result.set_exception(outcome)
    else:
        result.set_result(outcome)
