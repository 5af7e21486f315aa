"""A model's cache groups, and their tensors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from eightfold.kernels.attention.kv_cache import PAGE_SIZE, AttentionShape, KVCache
from eightfold.kernels.delta_net.state import DeltaShape
from eightfold.kernels.indexer.cache import IndexedCache, IndexedShape
from eightfold.layers.cache_kind import FULL, STATE, CacheKind
from eightfold.layers.step import LayerCache
from eightfold.models.block import Mixer


class CacheGroup(NamedTuple):
    """The layers of one kind of cache. Their pages may differ in shape."""

    kind: CacheKind
    layers: int  # without those that read another layer's cache
    page_bytes: int  # of one page in all of them


def cache_groups(*models: Sequence[Mixer]) -> list[CacheGroup]:
    """Of a model and its draft. A group that keeps every token comes first, and recurrent states last."""
    page_bytes: dict[CacheKind, list[int]] = defaultdict(list)
    for mixers in models:
        for (kind, shape), layers in _owners(mixers).items():
            page_bytes[kind] += [shape.page_bytes] * len(layers)
    if list(page_bytes) == [STATE]:  # page tables also count a sequence's tokens, so every model has some
        page_bytes[FULL] = []
    groups = [CacheGroup(kind, len(sizes), sum(sizes)) for kind, sizes in page_bytes.items()]
    return sorted(groups, key=lambda group: (group.kind == STATE, group.kind.span))


def new_caches(
    mixers: Sequence[Mixer], pages: Mapping[CacheKind, int], device: torch.device
) -> list[LayerCache]:
    """One for each layer. They are uninitialized, but for the null page of a window or of chunks."""
    caches: dict[int, LayerCache] = {}
    for (kind, shape), layers in _owners(mixers).items():
        if isinstance(shape, DeltaShape):
            caches |= {layer: shape.new_state(pages[kind], device) for layer in layers}
            continue
        null_pages = 1 if kind.span else 0
        outer_sizes = len(layers), pages[kind] + null_pages, PAGE_SIZE, shape.kv_heads
        keys = torch.empty((*outer_sizes, shape.head_size), dtype=shape.cache_dtype, device=device)
        values = torch.empty((*outer_sizes, shape.value_size), dtype=shape.cache_dtype, device=device)
        if null_pages:  # a kernel may load it and mask its scores, and 0 x NaN is NaN
            keys.view(torch.uint8)[:, -1].zero_()
            values.view(torch.uint8)[:, -1].zero_()
        for index, layer in enumerate(layers):
            scales = None
            if shape.fp8_cache:
                stored = mixers[layer].cache_scales
                scales = (torch.ones(2, shape.kv_heads) if stored is None else stored).to(device)
            cache = KVCache(keys[index], values[index], scales)
            caches[layer] = _with_index_keys(cache, shape) if isinstance(shape, IndexedShape) else cache
    return [caches[mixer.cache.owner] for mixer in mixers]


def _with_index_keys(cache: KVCache, shape: IndexedShape) -> IndexedCache:
    index_keys = cache.keys.new_empty((len(cache.keys), PAGE_SIZE, shape.index_size), dtype=shape.dtype)
    return IndexedCache(*cache, index_keys)


def _owners(mixers: Sequence[Mixer]) -> dict[tuple[CacheKind, AttentionShape | DeltaShape], list[int]]:
    """The layers that have a cache of their own, by its kind and shape."""
    owners = defaultdict(list)
    for layer, mixer in enumerate(mixers):
        if mixer.cache.owner == layer:
            owners[mixer.cache.kind, mixer.cache.shape].append(layer)
    return owners
