"""The roofline: a lower bound on a workload's time, from the device's peak bandwidth and FLOP/s."""

import time
from typing import NamedTuple

import torch

from eightfold.dispatch import Device
from eightfold.kernels.attention.kv_cache import PAGE_SIZE
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.indexer.cache import IndexedShape
from eightfold.layers.cache_kind import FULL, LATENT, STATE
from eightfold.layers.mla import MLAConfig
from eightfold.layers.moe import MoEConfig
from eightfold.models.decoder import Decoder


class Peaks(NamedTuple):
    bytes_per_second: float
    flops: float | None = None  # 16-bit
    fp8_flops: float | None = None
    measured_now: bool = False


# The best rates that any kernel has been seen to reach, which are below the data sheet's.
_KNOWN = {"NVIDIA H100 80GB HBM3": Peaks(3.22e12, 790e12, 1470e12)}


def find_peaks(device: Device) -> Peaks:
    if device.name in _KNOWN:
        return _KNOWN[device.name]
    data = torch.ones(2**27, device=device.torch)  # 512 MiB, far more than a cache holds
    times = []
    for _ in range(5):
        start = time.perf_counter()
        torch.stack([data.sum() for _ in range(8)]).tolist()
        times.append((time.perf_counter() - start) / 8)
    return Peaks(data.nbytes / min(times), measured_now=True)


class Work(NamedTuple):
    bytes: float = 0
    linear_flops: float = 0
    attention_flops: float = 0


def _attended_pairs(length: int, most_keys: int) -> float:
    """The (query, key) pairs of a prompt in which no query attends to more than `most_keys`."""
    dense = min(length, most_keys)
    return dense * (dense + 1) / 2 + (length - dense) * most_keys


class Roofline:
    def __init__(self, model: Decoder, peaks: Peaks, fp8: bool) -> None:
        """With several ranks, all work is one rank's share. Communication counts as free."""
        self._config = model.config
        self._peaks = peaks
        self._ranks = model.group.size
        self._linear_peak = peaks.fp8_flops if fp8 else peaks.flops
        # In prefill, only layers that keep every token count, so that the time stays a lower bound.
        whole = [group for group in model.cache_groups if group.kind in (FULL, LATENT)]
        self._kv_bytes = sum(group.page_bytes for group in whole) // PAGE_SIZE
        self._whole_layers = sum(group.layers for group in whole)
        self._decode_kv_bytes = self._kv_bytes
        self._local_groups = [group for group in model.cache_groups if group.kind.span]
        self._state_bytes = sum(group.page_bytes for group in model.cache_groups if group.kind == STATE)
        attention = model.config.layers[0].mixer
        self._top_k = (
            attention.indexer.top_k if isinstance(attention, MLAConfig) and attention.indexer else None
        )
        if self._top_k:  # of what sparse attention reads, only the indexers' keys grow with the context
            shapes = [block.mixer.cache.shape for block in model.blocks]
            index_sizes = [shape.index_size for shape in shapes if isinstance(shape, IndexedShape)]
            self._decode_kv_bytes = sum(index_sizes) * model.dtype.itemsize
        self._weight_bytes = model.size
        # A step reads only a few rows of the embedding, unless the embedding is also the LM head.
        if not model.lm_head.is_embedding:
            embedding_bytes = model.config.vocabulary * model.config.hidden * model.dtype.itemsize
            self._weight_bytes -= embedding_bytes // self._ranks
        if model.per_layer_embedding:
            self._weight_bytes -= model.per_layer_embedding.embedding.table.nbytes
        self.moe_layers = [block.moe for block in model.blocks if block.moe]

    def decode(self, steps: float, positions: list[range], experts: float | None = None) -> Work:
        """`positions` has a range for each sequence: the positions of the tokens that it decodes.

        `experts` is how many experts a step reads in each MoE layer. By default it reads all of them.
        """
        cache_bytes = sum(self._cache_bytes(position) for own in positions for position in own)
        return Work(bytes=steps * self._step_bytes(experts) + cache_bytes)

    def _cache_bytes(self, position: int) -> int:
        """The keys and values that one token reads, and its recurrent state, which it reads and writes."""
        total = (position + 1) * self._decode_kv_bytes + 2 * self._state_bytes
        for group in self._local_groups:
            visible = position + 1 - group.kind.first_visible(position)
            total += visible * group.page_bytes // PAGE_SIZE
        return total

    def _step_bytes(self, experts: float | None) -> float:
        """The weights that a step reads, with so many of each layer's experts, or else with all."""
        if not experts:
            return self._weight_bytes
        unread = sum((layer.experts - experts) * layer.expert_bytes for layer in self.moe_layers)
        return self._weight_bytes - unread

    def prefill(self, lengths: list[int], token_budget: int) -> Work:
        config = self._config
        tokens = sum(lengths)
        pairs = sum(_attended_pairs(length, self._top_k or length) for length in lengths)
        attention = config.layers[0].mixer
        if isinstance(attention, MLAConfig):
            # MLA needs the fewest FLOPs with keys and values expanded, though our kernels do not expand them.
            width = config.head_size + attention.qk_nope_head_dim + attention.v_head_dim
        else:
            width = 2 * config.head_size
        # A short prompt's tokens may all choose the same experts.
        routings = [layer.ffn.routing for layer in config.layers if isinstance(layer.ffn, MoEConfig)]
        step_bytes = self._step_bytes(min((routing.top_k for routing in routings), default=None))
        return Work(
            bytes=cdiv(tokens, token_budget) * step_bytes + tokens * self._kv_bytes,
            linear_flops=2 * config.block_parameters(active=True) * tokens / self._ranks,
            attention_flops=2 * self._whole_layers * config.heads * width * pairs / self._ranks,
        )

    def least_seconds(self, work: Work) -> float | None:
        """None if the work is mostly arithmetic, and this device's peak FLOP/s is not known."""
        memory_seconds = work.bytes / self._peaks.bytes_per_second
        if not work.linear_flops:
            return memory_seconds
        if self._peaks.flops is None or self._linear_peak is None:
            return None
        linear_seconds = work.linear_flops / self._linear_peak
        attention_seconds = work.attention_flops / self._peaks.flops
        return max(memory_seconds, linear_seconds + attention_seconds)
