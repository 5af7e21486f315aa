"""How the KV cache's memory is divided among a model's cache groups.

Each group has a pool of its own. A pool first gets what one long sequence needs. The rest is divided as
sequences of a typical length would use it.
"""

from bisect import bisect_right
from collections.abc import Callable

from eightfold.engine.runner.limits import Limits
from eightfold.kernels.attention.kv_cache import PAGE_SIZE
from eightfold.kernels.common.fp8 import cdiv
from eightfold.layers.cache_kind import STATE
from eightfold.models.caches import CacheGroup

_TYPICAL_TOKENS = 8192
_SPARE_SEQUENCES = 16  # room for so many beyond those that may run is of use to the prefix cache


class CacheSizes:
    """A list of page counts has one for each of the groups."""

    def __init__(self, groups: list[CacheGroup], limits: Limits) -> None:
        self._groups = groups
        self._limits = limits

    def bytes_of(self, pages: list[int]) -> int:
        return sum(count * group.page_bytes for group, count in zip(self._groups, pages, strict=True))

    def one_sequence(self, tokens: int) -> list[int]:
        """The pages that a sequence of `tokens` needs."""
        return [group.kind.peak_pages(tokens, self._limits.tokens, PAGE_SIZE) for group in self._groups]

    def longest_sequence(self, pages: list[int]) -> int:
        """The tokens that these pages hold, up to the context."""

        def fits(tokens: int) -> bool:
            return all(need <= count for need, count in zip(self.one_sequence(tokens), pages, strict=True))

        return _largest(self._limits.context, fits)

    def useful(self) -> list[int]:
        """More pages than these could never be filled."""
        sequences = self._limits.sequences + _SPARE_SEQUENCES
        return [sequences * count for count in self.one_sequence(self._limits.context)]

    def with_pages(self, count: int) -> list[int]:
        """For a user who gives the size in pages. A page of state is far larger, so those are capped."""
        states = max(min(count, self._limits.sequences + _SPARE_SEQUENCES), 2)
        return [states if group.kind == STATE else count for group in self._groups]

    def within(self, room: int, context: int | None, ceilings: list[int] | None = None) -> list[int]:
        """The most pages that fit in `room` bytes. `context` is the length that the user asked for."""
        limits = self._limits
        # From this length on, a window or a chunk needs no more pages.
        plateau = max(group.kind.span for group in self._groups) + limits.tokens + PAGE_SIZE
        wanted = context or min(plateau, limits.context)
        assured = _largest(wanted, lambda tokens: self.bytes_of(self.one_sequence(tokens)) <= room)
        if assured == 0:
            return [0 for _ in self._groups]
        floors = self.one_sequence(assured)
        typical_tokens = min(_TYPICAL_TOKENS, limits.context)
        typical = [group.kind.peak_pages(typical_tokens, 1, PAGE_SIZE) for group in self._groups]

        def pages_at(level: int) -> list[int]:
            """A group that keeps every token gets `level` pages, and the others get theirs in proportion."""
            shares = [level * count // cdiv(typical_tokens, PAGE_SIZE) for count in typical]
            pages = list(map(max, shares, floors))
            return list(map(min, pages, ceilings)) if ceilings else pages

        return pages_at(_largest(2**40, lambda level: self.bytes_of(pages_at(level)) <= room))


def _largest(limit: int, holds: Callable[[int], bool]) -> int:
    """The largest number from 1 to `limit` for which it holds, or else 0. It must hold for all below too."""
    return bisect_right(range(1, limit + 1), False, key=lambda number: not holds(number))
