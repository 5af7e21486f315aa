"""The token embedding and the output head, which may share one table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eightfold.checkpoint.source import HEAD, WeightSource
from eightfold.checkpoint.weight import LazyWeight, Weight
from eightfold.dispatch import Bucket, Plan
from eightfold.kernels.embed import EMBED, EmbedProblem, TokenIds
from eightfold.kernels.linear import bucket_of
from eightfold.layers.linear import QuantizingLinear


class Vocabulary:
    def __init__(self, source: WeightSource, prefix: str, size: int, hidden: int, tied: bool) -> None:
        name, head_name = f"{prefix}model.embed_tokens", prefix + HEAD
        if tied and source.has(f"{head_name}.weight") and not source.has(f"{name}.weight"):
            name = head_name  # of two names for one tensor, a writer may keep either
        self._read_table = source.tensor(f"{name}.weight", size, hidden)
        self._tied = tied
        # A tied checkpoint may store a head as well. As in Transformers, a stored one is used.
        self.head_is_table = tied and (name == head_name or not source.has(f"{head_name}.weight"))
        if self.head_is_table:
            head = LazyWeight(size, hidden, None, lambda: Weight(self._table, None))
        else:
            head = source.linear(head_name, size, hidden)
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
        """Returns the first block's `x` and `residual`."""
        x, residual = self._embed.run(self._table, token_ids)
        return x, residual

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden, bucket_of(len(hidden)))
