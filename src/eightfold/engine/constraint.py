"""Which tokens a sequence may take next, according to its grammar, `allowed_token_ids` and `bad_words`."""

import os
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from eightfold.errors import RequestError, one_line

Mask = NDArray[np.uint8]  # a bit for each token, lowest first


def mask_of(tokens: Iterable[int] | None, vocabulary: int) -> Mask:
    """None allows every token."""
    allowed = np.full(vocabulary, tokens is None)
    allowed[list(tokens or ())] = True
    return np.packbits(allowed, bitorder="little")


class Grammar(NamedTuple):
    matcher: LLMatcher
    vocabulary: int  # that its masks cover: the model's, or the tokenizer's if that is larger


class Constraint:
    def __init__(self, allowed: Mask, bad_words: list[list[int]], grammar: Grammar | None) -> None:
        self._allowed = allowed
        self._last_mask = allowed
        self._bad_words = bad_words
        self._output: list[int] = []
        self._matcher = None if grammar is None else grammar.matcher.deep_copy()
        self.mask_bytes = len(allowed) if grammar is None else -(-grammar.vocabulary // 8)

    @property
    def complete(self) -> bool:
        """Whether the grammar allows no more tokens."""
        return self._matcher is not None and self._matcher.is_stopped()

    @property
    def open_grammar(self) -> LLMatcher | None:
        """Its grammar, if it has one that is not complete."""
        return None if self.complete else self._matcher

    def next_mask(self, grammar_mask: Mask) -> Mask:
        """`grammar_mask` has the tokens that its grammar allows."""
        mask = self._allowed & grammar_mask[: len(self._allowed)]
        for *prefix, last_token in self._bad_words:
            if not prefix or self._output[-len(prefix) :] == prefix:
                byte, bit = divmod(last_token, 8)
                mask[byte] &= 0xFF ^ (1 << bit)
        self._last_mask = mask
        return mask

    def accept(self, token: int, banned: frozenset[int]) -> None:
        """Raises RequestError for a token that is not allowed. The sampler returns one if none is allowed."""
        byte, bit = divmod(token, 8)
        allowed = self._last_mask[byte] & (1 << bit) and token not in banned
        if self._matcher is not None:
            if allowed:
                self._matcher.consume_token(token)
            if self._matcher.is_error():
                reason = one_line(self._matcher.get_error())
                raise RequestError(f"The output's format could not be enforced: {reason}")
        if not allowed:
            raise RequestError(
                "The output's format, allowed_token_ids, bad_words and min_tokens leave no token to sample."
            )
        self._output.append(token)


def next_masks(constraints: Sequence[Constraint]) -> Mask:
    """A row for each. Every earlier token must have been passed to `accept`."""
    mask_bytes = max(each.mask_bytes for each in constraints)
    words = np.full((len(constraints), -(-mask_bytes // 4)), -1, dtype=np.int32)
    grammars = [(each.open_grammar, row) for row, each in enumerate(constraints) if each.open_grammar]
    if grammars:
        # A mask takes about a tenth of a millisecond, so on one thread a batch's would outlast the step.
        fill_next_token_bitmask_par(_threads(os.getpid()), grammars, words)
    grammar_masks = words.view(np.uint8)
    return np.stack([each.next_mask(mask) for each, mask in zip(constraints, grammar_masks, strict=True)])


@cache
def _threads(process_id: int) -> LLExecutor:
    """A forked process has none of its parent's threads, so each process has its own."""
    return LLExecutor()
