"""The token embedding and the LM head, which may share one table. Each rank has some of their rows."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.checkpoint.weight import in_fp8, unquantized
from eightfold.dispatch import Bucket, Plan
from eightfold.dispatch.chain import Call, Node, Stage
from eightfold.kernels.common.fp8 import GROUP, cdiv
from eightfold.kernels.fusions import bind_chain
from eightfold.kernels.gemm.op import bucket_of
from eightfold.kernels.rowwise.op import EMBED, SOFT_CAP, EmbedProblem, SoftCapProblem, TokenIds
from eightfold.layers.linear import Linear


class VocabularyShard(NamedTuple):
    rows: range
    repeated: int  # how many of its first rows a lower rank has too


def _vocabulary_shards(size: int, ranks: int) -> list[VocabularyShard]:
    """A gather needs equal shards. So where they do not come out even, the last ones overlap those before."""
    unit = 1 if size % GROUP else GROUP  # a scale block stays whole where it can
    count = cdiv(size, ranks * unit) * unit
    shards = []
    for rank in range(ranks):
        start = min(rank * count, size - count)
        shards.append(VocabularyShard(range(start, start + count), min(rank * count - start, count)))
    return shards


class Embedding:
    """Looks up "token ids", and multiplies their rows by `scale`. Other ranks' tokens get zeros."""

    def __init__(
        self, source: WeightSource, name: str, vocabulary: int, hidden: int, scale: float = 1
    ) -> None:
        self._scale = float(torch.tensor(scale, dtype=source.dtype))  # models are trained with it so rounded
        self.name = name
        self._is_sharded = source.group.communicates
        self._shard = _vocabulary_shards(vocabulary, source.group.size)[source.group.rank]
        self._read_table = source.tensor(
            f"{name}.weight", vocabulary, hidden, role="embedding", rows=self._shard.rows
        )
        self._problem = EmbedProblem(dtype=source.dtype, width=hidden)

    def load(self) -> None:
        self.table = self._read_table()

    def nodes(self, result: str = "hidden", zeros: str = "residual", scaled: bool = True) -> list[Node]:
        """Also makes `zeros` of the result's shape, with which the residual stream starts."""
        token_ids = "local ids" if self._is_sharded else "token ids"
        nodes: list[Node] = [
            Stage(EMBED, self._problem, (token_ids,), (result, zeros), lambda ids: (self.table, ids))
        ]
        if scaled and self._scale != 1:
            nodes.append(Call(lambda rows: rows.mul_(self._scale), (result,), (result,)))
        if not self._is_sharded:
            return nodes
        return [
            Call(self._to_local_ids, ("token ids",), ("local ids", "other ranks")),
            *nodes,
            Call(lambda rows, mask: rows.masked_fill_(mask, 0), (result, "other ranks"), (result,)),
        ]

    def _to_local_ids(self, token_ids: TokenIds) -> tuple[TokenIds, Tensor]:
        """Rows of this rank's table, and a mask of the tokens that other ranks look up."""
        ids = token_ids.pool.index_select(0, token_ids.places) - self._shard.rows.start
        other_ranks = (ids < self._shard.repeated) | (ids >= len(self._shard.rows))
        places = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
        return TokenIds(ids.masked_fill(other_ranks, 0), places), other_ranks[:, None]


class LMHead:
    """`tied_to` is the embedding, if the config ties the two. A `cap` makes logits cap * tanh(x / cap)."""

    def __init__(
        self,
        source: WeightSource,
        name: str,
        vocabulary: int,
        hidden: int,
        tied_to: Embedding | None,
        cap: float | None = None,
    ) -> None:
        self._group = source.group
        self._shards = _vocabulary_shards(vocabulary, source.group.size)
        self._tied_to = tied_to
        rows = self._shards[source.group.rank].rows
        # A tied checkpoint may store a head as well. As in Transformers, a stored one is used.
        if tied_to and (tied_to.name == name or not source.has_linear(name)):
            self.is_embedding = True
            weight = unquantized(len(rows), hidden, lambda: tied_to.table)
        else:
            self.is_embedding = False
            weight = source.lm_head(name, vocabulary, hidden, rows)
        self._weight = weight
        self._dtype = source.dtype
        self._linear = Linear([weight], source.dtype)
        self._capping: list[Node] = []
        if cap:
            problem = SoftCapProblem(dtype=source.dtype, width=len(rows))
            self._capping = [Stage(SOFT_CAP, problem, ("logits",), ("logits",), lambda logits: (logits, cap))]

    def for_draft(self, fp8: bool) -> tuple["LMHead", int]:
        """A head with these weights that is loaded after this one, and the bytes that it adds.

        With `fp8`, it has an FP8 copy of unquantized weights.
        """
        weight = self._weight._replace(read=lambda: self._linear.weights[0])
        size = 0
        if fp8 and weight.format.block is None:
            weight = in_fp8(weight)
            size = weight.size(self._dtype)
        head = copy(self)
        head._linear = Linear([weight], self._dtype)
        head._tied_to = None
        head._capping = []  # it keeps the logits' order
        return head, size

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        """It has chains of its own, since it runs only on the rows that sample."""
        self._chains = {}
        for bucket in buckets:
            nodes = self._linear.nodes(bucket, "normed", "logits") + self._capping
            self._chains[bucket] = bind_chain(plan, nodes, ("normed",), "logits")

    def load(self) -> None:
        """Call it after the embedding's `load`."""
        self._linear.load()
        weight = self._linear.weights[0]
        if self._tied_to and weight.scale is None and torch.equal(weight.values, self._tied_to.table):
            self._tied_to.table = weight.values  # a stored copy of the table is held only once

    def __call__(self, hidden: Tensor) -> Tensor:
        """The logits of the whole vocabulary."""
        local: Tensor = self._chains[bucket_of(len(hidden))](hidden)
        if not self._group.communicates:
            return local
        by_rank = self._group.all_gather(local).split(len(local))
        columns = [logits[:, shard.repeated :] for logits, shard in zip(by_rank, self._shards, strict=True)]
        return torch.cat(columns, dim=1)
