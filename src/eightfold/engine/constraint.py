"""Which tokens a sequence may take next, according to its grammar, `allowed_token_ids` and `bad_words`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from eightfold.errors import RequestError, one_line

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.uint8]  # a bit for each token, lowest first


def mask_of(tokens: Iterable[int] | None, vocabulary: int) -> Mask:
    """None allows every token."""
    allowed = np.full(vocabulary, tokens is None)
    allowed[list(tokens or ())] = True
    return np.packbits(allowed, bitorder="little")


class Constraint:
    def __init__(self, allowed: Mask, bad_words: list[list[int]], grammar: "LLMatcher | None") -> None:
        self._allowed = allowed
        self._last_mask = allowed
        self._bad_words = bad_words
        self._output: list[int] = []
        self._matcher = None if grammar is None else grammar.deep_copy()

    @property
    def complete(self) -> bool:
        """Whether the grammar allows no more tokens."""
        return self._matcher is not None and self._matcher.is_stopped()

    def next_mask(self) -> Mask:
        """Every earlier token must have been passed to `accept`."""
        mask = self._allowed.copy()
        if self._matcher is not None and not self.complete:
            mask &= np.frombuffer(self._matcher.compute_bitmask(), np.uint8, len(mask))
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
