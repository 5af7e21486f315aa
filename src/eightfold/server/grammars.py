"""Grammars in llguidance's Lark dialect, compiled for the model's tokens beside the running engine."""

import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from eightfold.engine.checked_params import ModelFacts
from eightfold.errors import RequestError, one_line
from eightfold.server import grammar_trial


class Grammars:
    def __init__(self, model: ModelFacts) -> None:
        self._model, self._compiler = model, ThreadPoolExecutor(1)
        self._cached = lru_cache(32)(self._build)  # clients send one schema over and over
        usual = threading.stack_size(8 * grammar_trial.STACK_BYTES)
        self._compiler.submit(int)  # starts its thread, with room for whatever passed the trial
        threading.stack_size(usual)

    def compile(self, lark: str) -> Future[LLMatcher]:
        """The result is a pattern, which each sequence copies. The future may hold a RequestError."""
        return self._compiler.submit(self._matcher, LLMatcher.grammar_from_lark(lark))

    @cached_property
    def _tokens(self) -> LLTokenizer:
        assert self._model.tokenizer is not None
        return self._model.tokenizer.for_grammars(self._model.vocabulary, sorted(self._model.eos_ids))

    def _matcher(self, grammar: str) -> LLMatcher:
        if isinstance(result := self._cached(grammar), str):
            raise RequestError(f"The output's format cannot be enforced: {result}")
        return result

    def _build(self, grammar: str) -> LLMatcher | str:
        command = [sys.executable, "-P", "-m", grammar_trial.__name__]
        if subprocess.run(command, input=grammar.encode(), capture_output=True).returncode:
            return f"it is nested too deeply, or takes over {grammar_trial.CPU_SECONDS} s to compile."
        matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # the first mask is the costly one, and may show a grammar to be too large
        return one_line(matcher.get_error()) if matcher.is_error() else matcher
