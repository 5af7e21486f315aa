"""Compiles the grammar on standard input, in a process that nobody will miss.

llguidance limits the work of each mask, but not all of a compile's: a long chain of `$ref` overflows its
stack, and a large `multipleOf` with a `maximum` never ends.
"""

import re
import resource
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 2
STACK_BYTES = 8 * 2**20


def _compile(grammar: str) -> None:
    """For a vocabulary of bytes, which loads at once. Its end token stands for the special ones."""
    tokens = LLTokenizer("byte")
    grammar = re.sub(r"<\[\d+\]>", f"<[{tokens.eos_token}]>", grammar)
    LLMatcher(tokens, grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()
