"""Compiles the grammar on standard input, in a throwaway process. The argument is its CPU time in seconds.

llguidance limits the work of each mask, but not all of a compile's: a long chain of `$ref` overflows its
stack, and a large `multipleOf` with a `maximum` never ends.
"""

import re
import resource
import signal
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

_MEMORY_BYTES = 2 * 2**30
STACK_BYTES = 8 * 2**20


def _compile(grammar: str) -> None:
    """For a vocabulary of bytes, which loads at once. Its end token stands for the special ones."""
    tokens = LLTokenizer("byte")
    grammar = re.sub(r"<\[\d+\]>", f"<[{tokens.eos_token}]>", grammar)
    LLMatcher(tokens, grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or this system has none
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    compiler = threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()])
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))  # its signal ends the process
    compiler.start()
    compiler.join()
    signal.setitimer(signal.ITIMER_PROF, 0)
