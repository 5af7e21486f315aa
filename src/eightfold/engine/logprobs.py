"""Logprobs on the host, packed. As objects they take thirty times the memory, and as much longer to move."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple


class TokenScore(NamedTuple):
    """One row of the sampler's scores."""

    logprob: float
    rank: int
    top_logprobs: list[float]
    top_tokens: list[int]


class Score(NamedTuple):
    logprob: float
    rank: int  # 1 for the likeliest token


Position = dict[int, Score]  # by token id; the token that stands there comes first


class ScoreTable:
    """For each of a run of positions, the scores of its own token and of the `top` likeliest."""

    def __init__(self, top: int) -> None:
        self.width = top + 1
        self._tokens = array("i")
        self._logprobs = array("f")
        self._ranks = array("i")  # of each position's own token

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[Position]:
        for index, own_rank in enumerate(self._ranks):
            entries = slice(index * self.width, (index + 1) * self.width)
            ranks = own_rank, *range(1, self.width)
            yield dict(zip(self._tokens[entries], map(Score, self._logprobs[entries], ranks), strict=True))

    def append(self, token: int, score: TokenScore) -> None:
        self._tokens.fromlist([token, *score.top_tokens])
        self._logprobs.fromlist([score.logprob, *score.top_logprobs])
        self._ranks.append(score.rank)

    def extend(self, other: "ScoreTable") -> None:
        self._tokens += other._tokens
        self._logprobs += other._logprobs
        self._ranks += other._ranks

    def since(self, position: int) -> "ScoreTable":
        rest = ScoreTable(self.width - 1)
        rest._tokens = self._tokens[position * self.width :]
        rest._logprobs = self._logprobs[position * self.width :]
        rest._ranks = self._ranks[position:]
        return rest
