"""The token embedding and the output head, which may share one table. Ranks share out their rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eightfold.checkpoint.source import HEAD, WeightSource
from eightfold.checkpoint.weight import LazyWeight, Weight
from eightfold.dispatch import Bucket, Plan
from eightfold.kernels.common.fp8 import GROUP, cdiv
from eightfold.kernels.gemm.op import bucket_of
from eightfold.kernels.rowwise.op import EMBED, EmbedProblem, TokenIds
from eightfold.layers.linear import QuantizingLinear


def _shares(size: int, ranks: int) -> list[tuple[range, int]]:
    """Each rank's rows, and how many of the first are a lower rank's as well.

    A gather needs equal shares. So where they do not come out even, the last reach back.
    """
    unit = 1 if size % GROUP else GROUP  # a scale block stays whole where it can
    count = cdiv(size, ranks * unit) * unit
    starts = [min(rank * count, size - count) for rank in range(ranks)]
    return [
        (range(start, start + count), min(rank * count - start, count)) for rank, start in enumerate(starts)
    ]


class Vocabulary:
    def __init__(self, source: WeightSource, prefix: str, size: int, hidden: int, tied: bool) -> None:
        self._group, self._shares = source.group, _shares(size, source.group.size)
        rows, _ = self._shares[source.group.rank]
        name, head_name = f"{prefix}model.embed_tokens", prefix + HEAD
        if tied and source.has(f"{head_name}.weight") and not source.has(f"{name}.weight"):
            name = head_name  # of two names for one tensor, a writer may keep either
        self._read_table = source.tensor(f"{name}.weight", size, hidden, rows=rows)
        self._tied = tied
        # A tied checkpoint may store a head as well. As in Transformers, a stored one is used.
        self.head_is_table = tied and (name == head_name or not source.has(f"{head_name}.weight"))
        if self.head_is_table:
            head = LazyWeight(len(rows), hidden, None, lambda: Weight(self._table, None))
        else:
            head = source.linear(head_name, size, hidden, rows=rows)
        self._head = QuantizingLinear([head], source.dtype)
        self._problem = EmbedProblem(dtype=source.dtype, width=hidden)

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        self._embed = plan.bind(EMBED, self._problem)
        self._head.bind(plan, buckets)

    def load(self) -> None:
        self._table = self._read_table()
        self._head.load()
        values, scale = self._head.weights[0]
        if self._tied and scale is None and torch.equal(values, self._table):
            self._table = values

    def embed(self, token_ids: TokenIds) -> tuple[Tensor, Tensor]:
        """Returns the first block's `x` and `residual`. `x` is zero for the tokens of other ranks."""
        if not self._group.communicates:
            x, residual = self._embed.run(self._table, token_ids)
            return x, residual
        rows, repeated = self._shares[self._group.rank]
        ids = token_ids.pool.index_select(0, token_ids.places) - rows.start
        others = (ids < repeated) | (ids >= len(rows))
        places = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
        x, residual = self._embed.run(self._table, TokenIds(ids.masked_fill(others, 0), places))
        return x.masked_fill_(others[:, None], 0), residual

    def logits(self, hidden: Tensor) -> Tensor:
        own = self._head(hidden, bucket_of(len(hidden)))
        if not self._group.communicates:
            return own
        parts = zip(self._group.all_gather(own).split(len(own)), self._shares, strict=True)
        return torch.cat([part[:, repeated:] for part, (_, repeated) in parts], dim=1)
