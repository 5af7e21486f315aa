"""Which tokens a sequence may take next: by its grammar, `allowed_token_ids` and `bad_words`."""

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
        self._allowed = self._last = allowed
        self._bad_words, self._output = bad_words, list[int]()
        self._matcher = None if grammar is None else grammar.deep_copy()

    @property
    def complete(self) -> bool:
        """The grammar allows nothing more."""
        return self._matcher is not None and self._matcher.is_stopped()

    def next_mask(self) -> Mask:
        """Every token before must have been accepted."""
        self._last = mask = self._allowed.copy()
        if self._matcher is not None and not self.complete:
            mask &= np.frombuffer(self._matcher.compute_bitmask(), np.uint8, len(mask))
        for *start, token in self._bad_words:
            if not start or self._output[-len(start) :] == start:
                mask[token // 8] &= 0xFF ^ 1 << token % 8
        return mask

    def accept(self, token: int, never: frozenset[int]) -> None:
        """Where nothing is allowed the sampler still names a token, and this is what notices."""
        allowed = self._last[token // 8] >> token % 8 & 1 and token not in never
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
