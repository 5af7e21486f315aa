"""Whether a model fits, and how many KV pages fit beside it."""

import gc
import re
from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Self

import psutil
import torch

from eightfold.config.engine_options import EngineOptions
from eightfold.console import gib, notice
from eightfold.dispatch import Device
from eightfold.engine.runner import sampler
from eightfold.engine.runner.limits import MAX_HALVINGS, Limits, halve_defaults
from eightfold.engine.runner.shapes import Shapes
from eightfold.engine.startup.cache_sizes import CacheSizes
from eightfold.errors import EightfoldError
from eightfold.kernels.attention.kv_cache import PAGE_SIZE
from eightfold.models.decoder import Decoder

USEFUL_CONTEXT = 8192  # tokens, for which it is worth giving up large steps
HIGHEST_ADVISED_UTILIZATION = 0.97  # above it there is almost nothing left to gain
SAFE_SHARE_OF_ESTIMATE = 0.9  # the measured KV cache may be smaller

_NUMA_NODES = Path("/sys/devices/system/node")
_CPU_CACHE = 2 * 2**30  # the default size of the KV cache on a CPU
_WORKSPACES = 256 * 2**20  # of libraries, and of the head's small graphs
_GRAPH_BYTES_PER_LAYER = 128 * 2**10  # that the driver takes for each graph
# Steps stop shrinking once they leave this share of the context that the smallest step would.
_ENOUGH_OF_LONGEST_CONTEXT = 0.75
_FRAGMENTATION = 1.5  # the allocator's need over the bytes in use, as steps of many sizes come and go


class MemoryBudget:
    """Until `count_free` is called, all of a GPU's memory counts as free. Ranks on one device divide it."""

    def __init__(self, options: EngineOptions, device: Device, ranks_on_device: int = 1) -> None:
        self._options = options
        self._device = device
        self._ranks_on_device = ranks_on_device
        self._free = self._total = device.memory if device.is_gpu else psutil.virtual_memory().available
        if device.is_gpu:
            self.release_unused()

    @property
    def allowed(self) -> int:
        """The bytes that this rank may use."""
        share = self._options.gpu_memory_utilization if self._device.is_gpu else 1
        return min(self._free, int(self._total * share)) // self._ranks_on_device

    def with_options(self, options: EngineOptions) -> Self:
        """The same memory under other options."""
        budget = copy(self)
        budget._options = options
        return budget

    def count_free(self) -> None:
        """Call it after the trials, since it opens the GPU, and a GPU in exclusive mode takes one process."""
        if self._device.is_gpu and not self._device.absent:
            self._free, self._total = free_and_total(self._device)
            self._in_use_before = torch.cuda.memory_allocated(self._device.torch)

    @staticmethod
    def release_unused() -> None:
        gc.collect()  # an engine that was dropped may still hold its cache
        torch.cuda.empty_cache()

    def could_hold(self, model: Decoder, limits: Limits) -> bool:
        """From its declared tensors alone. A step needs more."""
        return self._least_bytes(model, limits) <= self.allowed

    def could_run(self, model: Decoder, limits: Limits) -> bool:
        """Whether a sequence would fit if a step's activations took no memory. If not, a start must fail."""
        pages = self._pages_in(self.allowed - model.size, model, limits, step_bytes=0)
        held = CacheSizes(model.cache_groups, limits).longest_sequence(pages)
        return self.could_hold(model, limits) and held >= (self._options.max_model_len or 1)

    def shrink_steps(self, model: Decoder, limits: Limits) -> Limits:
        return halve_defaults(limits, self._options, self.count_halvings(model, limits))

    def count_halvings(self, model: Decoder, limits: Limits) -> int:
        """How often the default step must be halved to leave the KV cache a useful context, by estimate."""
        if not self._device.is_gpu or self._size_is_chosen:
            return 0
        choices = [halve_defaults(limits, self._options, times) for times in range(MAX_HALVINGS + 1)]
        if not self.could_hold(model, choices[-1]):  # the steps are not to blame
            return 0

        # A context that the user asked for must still fit when the cache is measured.
        share = SAFE_SHARE_OF_ESTIMATE if self._options.max_model_len else 1

        def held(choice: Limits) -> int:
            pages = [int(share * count) for count in self.estimate_pages(model, choice)]
            return CacheSizes(model.cache_groups, choice).longest_sequence(pages)

        wanted = self._options.max_model_len or min(limits.context, USEFUL_CONTEXT)
        if not self._options.max_model_len and held(choices[0]) < wanted:
            wanted = min(wanted, max(int(_ENOUGH_OF_LONGEST_CONTEXT * held(choices[-1])), 1))
        return next((times for times, choice in enumerate(choices) if held(choice) >= wanted), MAX_HALVINGS)

    def _least_bytes(self, model: Decoder, limits: Limits) -> int:
        sizes = CacheSizes(model.cache_groups, limits)
        one_sequence = sizes.one_sequence(self._options.max_model_len or 1)
        return model.size + max(sizes.bytes_of(one_sequence), sizes.bytes_of(self._requested_pages(sizes)))

    def require_fit(self, model: Decoder, limits: Limits, can_quantize: bool) -> None:
        if self.could_hold(model, limits):
            return
        needed = self._least_bytes(model, limits)
        who = "Each rank" if self._options.tensor_parallel_size > 1 else "The model"
        raise EightfoldError(
            f"{who} needs {gib(needed)} ({gib(model.size)} of weights, and a KV cache), but only "
            f"{gib(self.allowed)} is available on {self._device.name}. "
            f"Try {', or '.join(self._remedies(model, needed, can_quantize))}."
        )

    def _remedies(self, model: Decoder, needed: int, can_quantize: bool) -> list[str]:
        remedies = []
        ranks = self._options.tensor_parallel_size
        if model.size < self.allowed:
            chosen = self._size_is_chosen
            remedies.append("a smaller --kv-cache-memory-bytes" if chosen else "a lower --max-model-len")
            if not chosen and not model.fp8_cache:
                remedies.append("--kv-cache-dtype fp8")
        if model.adapters:
            remedies.append(f"a lower --max-loras or --max-lora-rank (now {gib(model.adapters.size)})")
        if model.dtype == torch.float32:
            remedies.append("--dtype bfloat16")
        if self._device.is_gpu:
            if can_quantize:
                saved = model.config.block_parameters(active=False) * (model.dtype.itemsize - 1) // ranks
                remedies.append(f"--quantization fp8 (weights of {gib(model.size - saved)})")
            if needed * self._ranks_on_device < self._free:
                remedies.append("a higher --gpu-memory-utilization")
            elif needed * self._ranks_on_device < self._total:
                remedies.append(f"freeing the {gib(self._total - self._free)} that is in use on this GPU")
            remedies.append("more GPUs (--tensor-parallel-size)")
        else:
            remedies.append("a GPU (--device cuda), where FP8 weights stay one byte each")
        return [*remedies, "a smaller model"]

    def largest_possible_context(self, model: Decoder, limits: Limits) -> int:
        """Rope's table is sized by the context before the KV cache exists, so this cuts it early."""
        if self._options.max_model_len:
            return limits.context
        pages = self._pages_in(self.allowed - model.size, model, limits, step_bytes=0)
        held = CacheSizes(model.cache_groups, limits).longest_sequence(pages)
        # One page too many, so that `fit_context` makes the final cut and gives the notice.
        return min(limits.context, held + PAGE_SIZE)

    def measure(self, largest_step: Callable[[], None]) -> int:
        """The bytes of GPU memory that a step takes while it runs."""
        torch.cuda.reset_peak_memory_stats()
        largest_step()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    def count_pages(self, model: Decoder, limits: Limits, step_bytes: int) -> list[int]:
        """The size of each cache group's pool. Call it with the weights loaded and a step measured."""
        left = self.allowed - model.size
        if self._device.is_gpu:
            taken = torch.cuda.memory_allocated() - self._in_use_before
            free, _ = free_and_total(self._device)
            left = min(self.allowed - taken, free // self._ranks_on_device)
        return self._pages_in(left, model, limits, step_bytes)

    def estimate_pages(self, model: Decoder, limits: Limits) -> list[int]:
        """`count_pages` from the config alone."""
        step_bytes = limits.tokens * model.config.widest_step * model.dtype.itemsize
        left = self.allowed - model.size
        if self._device.is_gpu:
            left -= sampler.state_bytes(limits, model.config.vocabulary)
            left -= limits.tokens * model.config.hidden * model.dtype.itemsize  # the runner's hidden states
            left -= model.rollback_size(limits.verify_tokens)
            left -= limits.tokens * model.proposer.bytes_per_token if model.proposer else 0
        return self._pages_in(left, model, limits, step_bytes)

    def _pages_in(self, left: int, model: Decoder, limits: Limits, step_bytes: int) -> list[int]:
        """The pages that fit in `left` bytes beside a step, but no more than sequences could ever fill."""
        sizes = CacheSizes(model.cache_groups, limits)
        if self._size_is_chosen:
            return self._requested_pages(sizes)
        if self._device.is_gpu:
            sampling = sampler.working_bytes(limits, model.config.vocabulary)
            graphs = len(Shapes(limits).all) * len(model.blocks) * _GRAPH_BYTES_PER_LAYER
            room = left - int(_FRAGMENTATION * step_bytes) - sampling - graphs - _WORKSPACES
        else:
            asked = sizes.bytes_of(sizes.one_sequence(self._options.max_model_len or 1))
            room = max(min(_CPU_CACHE, left), asked)
        return sizes.within(room, self._options.max_model_len, ceilings=sizes.useful())

    def fit_context(self, model: Decoder, limits: Limits, pages: list[int]) -> int:
        """The longest sequence that the pages hold. A length that the user asked for is never cut."""
        sizes = CacheSizes(model.cache_groups, limits)
        held = sizes.longest_sequence(pages)
        if held >= limits.context:
            return limits.context
        remedy = "a larger --kv-cache-memory-bytes"
        if not self._size_is_chosen and self._device.is_gpu:
            remedy = "a lower --max-num-batched-tokens or --max-num-seqs"
            if self._options.gpu_memory_utilization < HIGHEST_ADVISED_UTILIZATION:
                remedy = f"a higher --gpu-memory-utilization, or {remedy}"
        wanted = self._options.max_model_len or model.config.longest_context
        size = gib(sizes.bytes_of(sizes.one_sequence(wanted)))
        shortfall = f"The KV cache holds {held} tokens, and a context of {wanted} needs {size}."
        if held == 0 or self._options.max_model_len:
            lower = f"--max-model-len {held}, or " if held else ""
            raise EightfoldError(f"{shortfall} Try {lower}{remedy}.")
        if len(pages) > 1 and not self._options.num_gpu_blocks_override:
            remedy = f"--max-model-len, which trades concurrent sequences for length, or {remedy}"
        notice(f"{shortfall} Sequences are limited to {held} tokens; for more, try {remedy}.")
        return held

    @property
    def _size_is_chosen(self) -> bool:
        return bool(self._options.num_gpu_blocks_override or self._options.kv_cache_memory_bytes)

    def _requested_pages(self, sizes: CacheSizes) -> list[int]:
        """Zeros unless the user chose a size."""
        if self._options.num_gpu_blocks_override:
            return sizes.with_pages(self._options.num_gpu_blocks_override)
        return sizes.within(self._options.kv_cache_memory_bytes or 0, self._options.max_model_len)


def free_and_total(device: Device) -> tuple[int, int]:
    """In bytes. The driver counts page cache as used, although Linux gives it up on demand."""
    free, total = torch.cuda.mem_get_info(device.torch)
    node = _numa_node(device)
    if node is not None:
        # GH200, GB200: the GPU's memory is one NUMA node, and free memory on the others is of no use.
        free += _page_cache_on(node)
    elif torch.cuda.get_device_properties(device.torch).is_integrated:
        # DGX Spark, Jetson: the GPU and the host have one pool.
        free = max(free, psutil.virtual_memory().available)
    return min(free, total), total


def _numa_node(device: Device) -> int | None:
    """The NUMA node that consists of the GPU's memory. A card on PCIe has none."""
    if device.vendor != "nvidia":
        return None
    from cuda.bindings import driver

    attribute = driver.CUdevice_attribute
    error, config = driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_NUMA_CONFIG, device.index)
    if error or config != driver.CUdeviceNumaConfig.CU_DEVICE_NUMA_CONFIG_NUMA_NODE:
        return None
    error, node = driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_NUMA_ID, device.index)
    return None if error else int(node)


def _page_cache_on(node: int) -> int:
    try:
        meminfo = (_NUMA_NODES / f"node{node}" / "meminfo").read_text()
    except OSError:  # a container may hide it
        return 0
    kibibytes = re.findall(r"(?:Active|Inactive)\(file\):\s+(\d+) kB", meminfo)
    return 1024 * sum(map(int, kibibytes))
