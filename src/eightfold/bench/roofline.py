"""The least time in which a device could do a workload."""

import time
from typing import NamedTuple

import torch

from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import cdiv
from eightfold.layers.mla import MLAConfig
from eightfold.layers.moe import MoE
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


class Roofline:
    def __init__(self, model: Decoder, peaks: Peaks, fp8: bool) -> None:
        """With several ranks, all work is one rank's share. Communication counts as free."""
        self._config, self._peaks, self._ranks = model.config, peaks, model.group.size
        self._linear_peak = peaks.fp8_flops if fp8 else peaks.flops
        self._kv_bytes = model.cache_bytes_per_token
        # A step reads a few rows of the embedding, and all of it only where it is the head too.
        table = model.config.vocabulary * model.config.hidden * model.dtype.itemsize // self._ranks
        self._weight_bytes = model.size - table * (not model.lm_head.is_embedding)
        self.mixtures = [block.ffn for block in model.blocks if isinstance(block.ffn, MoE)]

    def decode(self, steps: float, cached_tokens: float, experts: float | None = None) -> Work:
        """`cached_tokens` is the context that the steps read, summed over steps and sequences.

        `experts` is how many of them a step reads in a layer, if not all.
        """
        unread = (
            sum((mixture.experts - experts) * mixture.expert_bytes for mixture in self.mixtures)
            if experts
            else 0
        )
        return Work(bytes=steps * (self._weight_bytes - unread) + cached_tokens * self._kv_bytes)

    def prefill(self, lengths: list[int], token_budget: int) -> Work:
        config, tokens = self._config, sum(lengths)
        pairs = sum(length * (length + 1) / 2 for length in lengths)
        # The least for MLA is with keys and values expanded, which is not how we compute it.
        first = config.layers[0].attention
        width = config.head_size + (
            first.qk_nope_head_dim + first.v_head_dim if isinstance(first, MLAConfig) else config.head_size
        )
        return Work(
            bytes=cdiv(tokens, token_budget) * self._weight_bytes + tokens * self._kv_bytes,
            linear_flops=2 * config.block_parameters(active=True) * tokens / self._ranks,
            attention_flops=2 * len(config.layers) * config.heads * width * pairs / self._ranks,
        )

    def least_seconds(self, work: Work) -> float | None:
        """None if the work is mostly arithmetic, and this device's peak for that is not known."""
        moving = work.bytes / self._peaks.bytes_per_second
        if not work.linear_flops:
            return moving
        if self._peaks.flops is None or self._linear_peak is None:
            return None
        return max(moving, work.linear_flops / self._linear_peak + work.attention_flops / self._peaks.flops)
