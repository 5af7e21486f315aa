"""Logprobs on the host."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Logprob:
    logprob: float  # of the model itself: before penalties, bias and temperature
    rank: int  # 1 for the likeliest token
    decoded_token: str | None = None


TokenLogprobs = dict[int, Logprob]  # at one position, by token id. The position's own token comes first


@dataclass
class LogprobTable:
    """A row for each position: its own token, and then the likeliest tokens in order.

    The rows are packed in arrays. `Logprob` objects take thirty times the memory, and the time to pickle.
    """

    width: int  # entries in a row
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    ranks: "array[int]" = field(default_factory=lambda: array("i"))  # of each row's own token

    def __len__(self) -> int:
        return len(self.ranks)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for index, own_rank in enumerate(self.ranks):
            entries = self._entries(index)
            ranks = [own_rank, *range(1, self.width)]
            logprobs = map(Logprob, self.logprobs[entries], ranks)
            yield dict(zip(self.token_ids[entries], logprobs, strict=True))

    @property
    def own_logprobs(self) -> "array[float]":
        """The logprob of each row's own token."""
        return self.logprobs[:: self.width]

    def row(self, index: int) -> "LogprobTable":
        entries = self._entries(index)
        rank = self.ranks[index : index + 1]
        return LogprobTable(self.width, self.token_ids[entries], self.logprobs[entries], rank)

    def extend(self, other: "LogprobTable") -> None:
        self.token_ids += other.token_ids
        self.logprobs += other.logprobs
        self.ranks += other.ranks

    def _entries(self, index: int) -> slice:
        return slice(index * self.width, (index + 1) * self.width)
