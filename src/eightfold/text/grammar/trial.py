"""Compiles a grammar in a throwaway process, to find out whether that is safe in the engine's process.

llguidance limits the work for each mask, but not all the work of compiling: a long chain of `$ref` overflows
its stack, and a large `multipleOf` with a `maximum` never finishes.
"""

import re
import resource
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from eightfold.text.grammar.lark_syntax import LARK_SPECIAL_TOKEN, LARK_TEXT

_MEMORY_BYTES = 2 * 2**30
STACK_BYTES = 8 * 2**20


def _compile(grammar: str, errors: list[str]) -> None:
    """Uses a vocabulary of single bytes, which loads at once. Its end token replaces each special token."""
    tokenizer = LLTokenizer("byte")
    end_token = f"<[{tokenizer.eos_token}]>"
    grammar = re.sub(f"({LARK_TEXT})|{LARK_SPECIAL_TOKEN}", lambda found: found[1] or end_token, grammar)
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits)
    matcher.compute_bitmask()
    errors.append(matcher.get_error())


def main(parent: Connection, grammar: str, cpu_seconds: float) -> None:
    """Sends llguidance's error, which is empty for a good grammar. Dies of SIGPROF if the time runs out."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or this system has none
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    errors: list[str] = []
    compiler = threading.Thread(target=_compile, args=[grammar, errors])
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    compiler.start()
    compiler.join()
    signal.setitimer(signal.ITIMER_PROF, 0)
    parent.send(errors[0])
