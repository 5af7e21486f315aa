"""Keeps large requests from crowding out small ones before they reach the engine."""

import asyncio
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from typing import TypeVar

from eightfold.api.messages import Submission
from eightfold.server import limits
from eightfold.server.errors import APIError

Result = TypeVar("Result")


class Quota:
    """An amount that all requests share. A lone request may exceed it, or it could never be served."""

    def __init__(self, limit: int, description: str) -> None:
        self._limit = limit
        self._description = description
        self._held = 0

    def take(self, amount: int, already_held: int = 0) -> None:
        others_hold_some = self._held > already_held
        if amount and others_hold_some and self._held + amount > self._limit:
            raise APIError(429, f"The queue of {self._description} is full. Try again shortly.")
        self._held += amount

    def give_back(self, amount: int) -> None:
        self._held -= amount

    @contextmanager
    def hold(self, amount: int) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)


class EngineQuotas:
    """Limits the completions and prompt tokens that are running or waiting in the engine."""

    def __init__(self, max_completions: int) -> None:
        max_tokens = limits.MAX_QUEUED_PROMPT_TOKENS
        self.completions = Quota(max_completions, f"{max_completions} completions")
        self.prompt_tokens = Quota(max_tokens, f"{max_tokens} prompt tokens")

    @contextmanager
    def hold(self, submission: Submission) -> Iterator[None]:
        # A list of allowed tokens takes the engine as much memory as a prompt of that length.
        tokens = submission.prompt_tokens + len(submission.params.allowed_token_ids or ())
        with self.completions.hold(submission.choices), self.prompt_tokens.hold(tokens):
            yield


def body_quotas() -> dict[range, Quota]:
    """A quota for each range of byte offsets, so that huge bodies cannot crowd out ordinary ones."""
    borders = [border for border in limits.BODY_SIZE_BORDERS if border >= limits.SMALL_BODY_BYTES]
    description = f"{limits.MAX_QUEUED_BODY_BYTES // limits.MIB} MiB for request bodies of this size"
    return {
        range(start, stop): Quota(limits.MAX_QUEUED_BODY_BYTES, description)
        for start, stop in pairwise([*borders, sys.maxsize])
    }


class Upload:
    """A request's body. It counts against `body_quotas` until it is closed. It is in the ASGI scope."""

    def __init__(self, quotas: dict[range, Quota]) -> None:
        self.size = 0
        self._quotas = quotas
        self._parts: list[bytes] = []
        self._held: Counter[Quota] = Counter()

    def add(self, part: bytes) -> None:
        self.size += len(part)
        for offsets, quota in self._quotas.items():
            in_range = len(range(offsets.start, min(self.size, offsets.stop)))
            quota.take(in_range - self._held[quota], already_held=self._held[quota])
            self._held[quota] = in_range
        self._parts.append(part)

    def content(self) -> bytes:
        return b"".join(self._parts)

    def close(self) -> None:
        for quota, amount in self._held.items():
            quota.give_back(amount)
        self._held.clear()
        self._parts = []


class TokenizerThreads:
    """Threads that parse, template and tokenize. A request waits only behind those of about its own size."""

    def __init__(self) -> None:
        self._threads = [ThreadPoolExecutor(1) for _ in range(len(limits.BODY_SIZE_BORDERS) + 1)]

    async def run(self, work: Callable[[bytes], Result], upload: Upload) -> Result:
        thread = self._threads[bisect_left(limits.BODY_SIZE_BORDERS, upload.size)]
        # The queue holds the upload and not its bytes, so that a client who hangs up frees them at once.
        return await asyncio.get_running_loop().run_in_executor(thread, lambda: work(upload.content()))
