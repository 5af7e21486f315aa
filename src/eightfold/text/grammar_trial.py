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

from llguidance import LLMatcher, LLTokenizer

_MEMORY_BYTES = 2 * 2**30
STACK_BYTES = 8 * 2**20


def _compile(grammar: str) -> None:
    """Uses a vocabulary of single bytes, which loads at once. Its end token replaces each special token."""
    tokenizer = LLTokenizer("byte")
    grammar = re.sub(r"<\[\d+\]>", f"<[{tokenizer.eos_token}]>", grammar)
    LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask()


def main(_parent: Connection, grammar: str, cpu_seconds: float) -> None:
    """The exit status is the result: 0 for success, and SIGPROF if the time ran out."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or this system has none
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    compiler = threading.Thread(target=_compile, args=[grammar])
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    compiler.start()
    compiler.join()
    signal.setitimer(signal.ITIMER_PROF, 0)
