"""The cache of an MLA layer that has an indexer."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from eightfold.kernels.attention.kv_cache import AttentionShape, KVCache


class IndexedCache(NamedTuple):
    """The fields of a `KVCache`, and the indexer's keys. A token has the same slot in all of them."""

    keys: Tensor
    values: Tensor
    scales: Tensor | None
    index_keys: Tensor  # contiguous [pages, PAGE_SIZE, index size], in the model's dtype even beside FP8

    @property
    def mla(self) -> KVCache:
        return KVCache(self.keys, self.values, self.scales)


@dataclass(frozen=True, kw_only=True)
class IndexedShape(AttentionShape):
    index_size: int

    @property
    def bytes_per_token(self) -> int:
        return super().bytes_per_token + self.index_size * self.dtype.itemsize
