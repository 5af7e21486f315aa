"""Sequence parallelism: which rank has which of a step's tokens, and GEMMs that overlap their transfer.

The tokens are padded, and cut into equal pieces. Each piece is shared evenly among the ranks, so gathering it
gives adjacent tokens in their order. A rank's `own` rows are its share of each piece, end to end.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Bucket
from eightfold.dispatch.trial.compare import map_tensors
from eightfold.kernels.common.fp8 import Quantized, cdiv
from eightfold.kernels.gemm.op import bucket_of
from eightfold.parallel import Group, Pending

Rows = Tensor | Quantized
Layer = Callable[[Any, Bucket, Tensor | None], Tensor]  # (x, bucket, adapters)

# Every piece reads the weights again, which for fewer tokens costs more than their transfer.
_TWO_FROM, _FOUR_FROM = 256, 2048
_ALIGNMENT = 16  # rows, so that a piece starts on 16 bytes in any tensor


class SequenceParallel:
    def __init__(self, group: Group, tokens: int, adapters: Tensor | None, overlap: bool) -> None:
        self._group, self._tokens = group, tokens
        self._count = 1 if not overlap or tokens < _TWO_FROM else 2 if tokens < _FOUR_FROM else 4
        unit = group.size if self._count == 1 else math.lcm(group.size, _ALIGNMENT)
        self._sent = cdiv(tokens, self._count * unit) * unit
        # Several pieces are multiplied with their padding, so that one kernel serves them all.
        self._multiplied = min(self._sent, tokens)
        self.bucket = bucket_of(self._multiplied)
        self._adapters = [None] * self._count if adapters is None else self._cut(adapters, filler=-1)

    def gather(self, own: Tensor) -> Tensor:
        """Every rank's own rows, as the step's tokens."""
        return self._joined(self._gathered(own))

    def scatter(self, part: Tensor) -> Tensor:
        """This rank's own rows of the sum of every rank's `part`."""
        return self._scattered(self._cut(part))

    def gather_into(self, layer: Layer, own: Rows) -> Tensor:
        """`layer` of `gather`. It works on one piece while the later ones travel."""
        return self._joined(self._through(layer, self._gathered(own)))

    def scatter_from(self, layer: Layer, x: Rows) -> Tensor:
        """`scatter` of `layer`. One piece's result travels while it works on the next."""
        return self._scattered(self._through(layer, self._cut(x)))

    def around(self, layer: Layer, own: Rows) -> Tensor:
        """Both at once, for a layer in which no token needs another."""
        return self._scattered(self._through(layer, self._gathered(own)))

    def _through(self, layer: Layer, pieces: Iterable[Rows]) -> Iterator[Tensor]:
        return (layer(x, self.bucket, slots) for x, slots in zip(pieces, self._adapters, strict=True))

    def _gathered(self, own: Any) -> Iterator[Any]:
        """Starts every transfer, and waits for each only when it is asked for."""
        share = self._sent // self._group.size
        pieces = [_rows(own, index * share, share) for index in range(self._count)]
        for started in [map_tensors(self._start_gather, piece) for piece in pieces]:
            yield _rows(_arrived(started), 0, self._multiplied)

    def _start_gather(self, x: Tensor) -> Any:
        group = self._group
        return group.start_all_gather(x) if self._count > 1 else group.all_gather(x)

    def _scattered(self, parts: Iterable[Tensor]) -> Tensor:
        if self._count == 1:  # with nothing to overlap, another stream would only add latency
            (part,) = parts
            return self._group.reduce_scatter(_padded(part, self._sent))
        started = [self._group.start_reduce_scatter(_padded(part, self._sent)) for part in parts]
        return torch.cat([pending.wait() for pending in started])

    def _cut(self, x: Any, filler: int = 0) -> list[Any]:
        size = self._multiplied
        pieces = (_rows(x, index * size, size) for index in range(self._count))
        return [map_tensors(lambda part: _padded(part, size, filler), piece) for piece in pieces]

    def _joined(self, pieces: Iterable[Tensor]) -> Tensor:
        parts = list(pieces)
        return parts[0] if len(parts) == 1 else torch.cat(parts)[: self._tokens]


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
