"""What keeps large requests from crowding out small ones before they reach the engine."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from eightfold.api.messages import Submission
from eightfold.server import limits
from eightfold.server.errors import APIError

Result = TypeVar("Result")

_LANE_EDGES = (4 * limits.KIB, 32 * limits.KIB, 256 * limits.KIB, 2 * limits.MIB)


class Lanes:
    """Threads that parse, template and tokenize. A request waits only behind those of about its own size."""

    def __init__(self) -> None:
        self._threads = [ThreadPoolExecutor(1) for _ in range(len(_LANE_EDGES) + 1)]

    async def run(self, work: Callable[[bytes], Result], body: bytes) -> Result:
        thread = self._threads[bisect_left(_LANE_EDGES, len(body))]
        return await asyncio.get_running_loop().run_in_executor(thread, work, body)


class Quota:
    """An amount that all requests share. One that is alone may take any amount, so that each has its turn."""

    def __init__(self, limit: int, unit: str) -> None:
        self._limit, self._unit = limit, unit
        self._held = 0

    def take(self, amount: int, already_held: int = 0) -> None:
        if amount and self._held > already_held and self._held + amount > self._limit:
            raise APIError(429, f"The queue of {self._limit} {self._unit} is full. Try again shortly.")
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


class Queue:
    """Counts what the server has taken on."""

    def __init__(self, max_completions: int) -> None:
        self.completions = Quota(max_completions, "completions")
        self.prompt_tokens = Quota(limits.MAX_QUEUED_PROMPT_TOKENS, "prompt tokens")

    @contextmanager
    def hold(self, submission: Submission) -> Iterator[None]:
        # The engine keeps a list of allowed tokens as it keeps a prompt.
        tokens = submission.prompt_tokens + len(submission.params.allowed_token_ids or ())
        with self.completions.hold(submission.choices), self.prompt_tokens.hold(tokens):
            yield
