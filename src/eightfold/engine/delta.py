"""What `Engine.step` returns. Deltas can be pickled, and go unchanged to the server's process."""

from collections.abc import MutableSequence
from typing import NamedTuple

from eightfold.engine.logprobs import LogprobTable


class Prefill(NamedTuple):
    """What became of a completion's prompt."""

    admitted: float  # when it was first scheduled, by the monotonic clock that a machine's processes share
    cached_tokens: int
    # From the second token on. Of a prompt's `n` completions, only the first to get a delta has them.
    prompt_logprobs: LogprobTable | None


class Delta(NamedTuple):
    """What one completion has gained since its last delta."""

    request_id: int
    choice: int  # the completion's index in its request
    text: str  # never includes what could still turn out to be the start of a stop string
    token_ids: MutableSequence[int]
    logprobs: LogprobTable | None = None  # a row for each of `token_ids`
    prefill: Prefill | None = None  # in the completion's first delta
    finish_reason: str | None = None  # in its last delta: "stop", "length" or "error"
    stop_reason: int | str | None = None
    error: Exception | None = None  # the whole request has failed

    @staticmethod
    def failure(request_id: int, error: Exception) -> "Delta":
        """For a request that fails outside a step."""
        return Delta(request_id, 0, "", [], finish_reason="error", error=error)
