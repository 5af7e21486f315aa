"""Sequence parallelism: which rank has which of a step's tokens, and how they travel between ranks.

The tokens are padded, and cut into one, two or four equal pieces, so that one piece can be multiplied while
another travels. Each piece is shared evenly among the ranks, so gathering it gives adjacent tokens in their
order. A rank's `own` rows are its share of each piece, end to end.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch.trial.compare import map_tensors
from eightfold.kernels.common.fp8 import Quantized, cdiv
from eightfold.kernels.gemm.op import bucket_of
from eightfold.parallel import Group, Pending

Rows = Tensor | Quantized
Layer = Callable[[Any, Tensor | None], Tensor]  # (x, adapters)

# Every piece reads the weights again, which for fewer tokens costs more than their transfer.
_TOKENS_FOR_TWO_PIECES = 256
_TOKENS_FOR_FOUR_PIECES = 2048
_ALIGNMENT = 16  # rows, so that a piece starts on 16 bytes in any tensor


class SequenceParallel:
    """One step's layout. `adapters` is each token's LoRA slot, and without `overlap` there is one piece."""

    def __init__(self, group: Group, tokens: int, adapters: Tensor | None, overlap: bool) -> None:
        self._group = group
        self._tokens = tokens
        self._pieces = _count_pieces(tokens) if overlap else 1
        unit = group.size if self._pieces == 1 else math.lcm(group.size, _ALIGNMENT)
        self._piece_rows = cdiv(tokens, self._pieces * unit) * unit
        # Several pieces are multiplied with their padding, so that one kernel serves them all.
        self._gemm_rows = min(self._piece_rows, tokens)
        self.bucket = bucket_of(self._gemm_rows)
        self._adapters = [None] * self._pieces if adapters is None else self._cut(adapters, filler=-1)

    def all_gather(self, own: Tensor) -> Tensor:
        """All of the step's tokens, from each rank's own rows."""
        return self._join(self._gather_pieces(own))

    def reduce_scatter(self, part: Tensor) -> Tensor:
        """This rank's own rows of the sum of every rank's `part`."""
        return self._scatter_pieces(self._cut(part))

    def all_gather_matmul(self, layer: Layer, own: Rows) -> Tensor:
        """`layer(all_gather(own))`. The layer works on one piece while the later ones travel."""
        return self._join(self._run_on_pieces(layer, self._gather_pieces(own)))

    def matmul_reduce_scatter(self, layer: Layer, x: Rows) -> Tensor:
        """`reduce_scatter(layer(x))`. One piece's result travels while the layer works on the next."""
        return self._scatter_pieces(self._run_on_pieces(layer, self._cut(x)))

    def all_gather_matmul_reduce_scatter(self, layer: Layer, own: Rows) -> Tensor:
        """`reduce_scatter(layer(all_gather(own)))`, for a layer in which no token needs another."""
        return self._scatter_pieces(self._run_on_pieces(layer, self._gather_pieces(own)))

    def _run_on_pieces(self, layer: Layer, pieces: Iterable[Rows]) -> Iterator[Tensor]:
        return (layer(x, slots) for x, slots in zip(pieces, self._adapters, strict=True))

    def _gather_pieces(self, own: Any) -> Iterator[Any]:
        """Starts every transfer, and waits for each only when its piece is needed."""
        share = self._piece_rows // self._group.size
        pieces = [_rows(own, index * share, share) for index in range(self._pieces)]
        for started in [map_tensors(self._start_gather, piece) for piece in pieces]:
            yield _rows(_arrived(started), 0, self._gemm_rows)

    def _start_gather(self, x: Tensor) -> Any:
        group = self._group
        return group.start_all_gather(x) if self._pieces > 1 else group.all_gather(x)

    def _scatter_pieces(self, parts: Iterable[Tensor]) -> Tensor:
        if self._pieces == 1:  # with nothing to overlap, another stream would only add latency
            (part,) = parts
            return self._group.reduce_scatter(_padded(part, self._piece_rows))
        started = [self._group.start_reduce_scatter(_padded(part, self._piece_rows)) for part in parts]
        return torch.cat([pending.wait() for pending in started])

    def _cut(self, x: Any, filler: int = 0) -> list[Any]:
        size = self._gemm_rows
        pieces = (_rows(x, index * size, size) for index in range(self._pieces))
        return [map_tensors(lambda part: _padded(part, size, filler), piece) for piece in pieces]

    def _join(self, pieces: Iterable[Tensor]) -> Tensor:
        parts = list(pieces)
        return parts[0] if len(parts) == 1 else torch.cat(parts)[: self._tokens]


def _count_pieces(tokens: int) -> int:
    if tokens >= _TOKENS_FOR_FOUR_PIECES:
        return 4
    return 2 if tokens >= _TOKENS_FOR_TWO_PIECES else 1


def _rows(x: Any, first: int, count: int) -> Any:
    return map_tensors(lambda part: part[first : first + count], x)


def _arrived(x: Any) -> Any:
    if isinstance(x, Quantized):
        return Quantized(*map(_arrived, x))
    return x.wait() if isinstance(x, Pending) else x


def _padded(x: Tensor, rows: int, filler: int = 0) -> Tensor:
    if len(x) == rows:
        return x
    padded = x.new_full((rows, *x.shape[1:]), filler)
    padded[: len(x)] = x
    return padded
