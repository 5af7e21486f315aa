"""What a layer keeps of earlier tokens. The scheduler imports this, so it must not import torch."""

from typing import Literal, NamedTuple


class CacheKind(NamedTuple):
    """Layers of one kind form a cache group: they share a pool of pages, and each sequence's page table.

    A page of "state" holds a recurrent layer's state after some prefix. Any other page holds tokens.
    """

    name: Literal["full", "latent", "window", "chunk", "state"]
    span: int = 0  # the tokens in a chunk, or in a window. A window counts the query's own token

    def first_visible(self, position: int) -> int:
        """The earliest token that the query at `position` sees."""
        if self.name == "window":
            return max(position + 1 - self.span, 0)
        if self.name == "chunk":
            return position - position % self.span
        return 0

    def peak_pages(self, tokens: int, step_tokens: int, page_size: int) -> int:
        """The most pages that a sequence of `tokens` holds at once, if it runs `step_tokens` at a time."""
        if self.name == "state":
            return 2  # a step may read one state and write another
        if self.span:
            # The visible tokens may start at the very end of a page.
            tokens = min(tokens, (page_size - 1) + (self.span - 1) + step_tokens)
        return -(-tokens // page_size)

    def __str__(self) -> str:
        return f"{self.name} of {self.span}" if self.span else self.name


FULL = CacheKind("full")
LATENT = CacheKind("latent")
STATE = CacheKind("state")
