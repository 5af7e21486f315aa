"""Chooses a replica for each request: the one that has its prefix cached, unless that one is much busier.

The router never asks an engine. It remembers the pages of tokens that it has sent to each replica, as many as
that replica's KV cache holds. A wrong guess costs a prefill, and never changes a result.
"""

from array import array
from collections import OrderedDict
from itertools import count, takewhile

from eightfold.api.messages import Submission
from eightfold.engine.delta import Delta

# A replica is passed over if its sequences exceed this factor times the least busy one's, plus this margin.
_BUSY_FACTOR = 1.5
_BUSY_MARGIN = 4
# A cached prefix below this share of the prompt is ignored, or a template's header would attract everything.
_MIN_CACHED_SHARE = 0.1
_MAX_HASHED_TOKENS = 2**16  # hashing runs in the event loop


class _ReplicaView:
    """What the router knows of one replica."""

    def __init__(self, index: int, capacity: int, page_size: int) -> None:
        self.index = index
        self.sequences = 0  # running or waiting
        self.last_chosen = -1  # the number of the last request that it got; ties go round-robin
        self.page_size = page_size
        self._capacity = capacity
        self._pages: OrderedDict[int, None] = OrderedDict()  # hashes, the least recently used first

    def cached_pages(self, hashes: list[int]) -> int:
        """How many of these pages, from the first on, it has cached."""
        return len(list(takewhile(self._pages.__contains__, hashes)))

    def remember(self, hashes: list[int]) -> None:
        for page in reversed(hashes):  # so that a prefix is forgotten from its end, as in the engine
            self._pages[page] = None
            self._pages.move_to_end(page)
        while len(self._pages) > self._capacity:
            self._pages.popitem(last=False)


class Route:
    """A request's place on a replica. It adds to that replica's load until it finishes or is released."""

    def __init__(self, view: _ReplicaView, submission: Submission, prefix: "_Prefix") -> None:
        self.replica = view.index
        self.unfinished = submission.choices
        self._view = view
        self._prefix = prefix
        view.sequences += self.unfinished
        view.remember(prefix.hashes)

    def record(self, delta: Delta) -> None:
        if delta.error:
            self.release()
        if not self.unfinished:
            return
        if delta.choice == 0:  # a chat's next turn repeats this output, which is cached too
            self._prefix.extend(array("i", delta.token_ids))
            if delta.finish_reason:
                self._view.remember(self._prefix.hashes)
        if delta.finish_reason:
            self.unfinished -= 1
            self._view.sequences -= 1

    def release(self) -> None:
        self._view.sequences -= self.unfinished
        self.unfinished = 0


class _Prefix:
    """A hash for each full page of a sequence. Each covers earlier pages, the adapter and the salt."""

    def __init__(self, submission: Submission, page_size: int, max_tokens: int) -> None:
        self.hashes: list[int] = []
        self._last_hash = hash((submission.cache_salt, submission.lora and submission.lora.lora_path))
        self._page_size = page_size
        self._tokens_left = max_tokens
        self._unhashed = array("i")
        self.extend(submission.prompts[0])

    def extend(self, tokens: "array[int]") -> None:
        tokens = tokens[: self._tokens_left]
        self._tokens_left -= len(tokens)
        self._unhashed.extend(tokens)
        full = len(self._unhashed) // self._page_size * self._page_size
        for start in range(0, full, self._page_size):
            page = self._unhashed[start : start + self._page_size]
            self._last_hash = hash((self._last_hash, page.tobytes()))
            self.hashes.append(self._last_hash)
        del self._unhashed[:full]


class Router:
    """With `by_prefix` false, only the load counts, and nothing is hashed."""

    def __init__(self, by_prefix: bool) -> None:
        self._max_hashed_tokens = _MAX_HASHED_TOKENS if by_prefix else 0
        self._views: dict[int, _ReplicaView] = {}
        self._request_numbers = count()

    def add(self, replica: int, pages: int, page_size: int) -> None:
        """Starts routing to a replica, whose cache is empty."""
        self._views[replica] = _ReplicaView(replica, pages, page_size)

    def remove(self, replica: int) -> None:
        self._views.pop(replica, None)

    def route(self, submission: Submission) -> Route:
        """There must be a replica. A request with several prompts goes by its first."""
        views = list(self._views.values())
        prefix = _Prefix(submission, views[0].page_size, self._max_hashed_tokens)
        too_busy = _BUSY_FACTOR * min(view.sequences for view in views) + _BUSY_MARGIN

        def cost(view: _ReplicaView) -> tuple[int, int, int]:
            cached = view.cached_pages(prefix.hashes)
            if cached < _MIN_CACHED_SHARE * len(prefix.hashes):
                cached = 0
            return -cached, view.sequences, view.last_chosen

        chosen = min((view for view in views if view.sequences <= too_busy), key=cost)
        chosen.last_chosen = next(self._request_numbers)
        return Route(chosen, submission, prefix)
