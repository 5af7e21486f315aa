"""Timing kernels as a step runs them: back to back in a CUDA graph, on weights that are not in L2."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

_COLD_BYTES = 300 * 10**6  # far more than any card's caches hold
_MAX_COPIES = 256
_MIN_CALLS = 4
_SECONDS_PER_FREED_BYTE = 1e-11  # four times what an H100 needs


def cold_copies(bytes_read: int) -> int:
    """How many copies of a weight to cycle through, so that each has left the cache before its next use."""
    return min(_COLD_BYTES // bytes_read + 1, _MAX_COPIES)


def release_memory() -> None:
    """Frees PyTorch's cache, and waits until the GPU is back at full speed.

    For about 25 ms after 10 GB are freed, kernels that stream from an H100's memory take 18% longer.
    """
    before = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((before - torch.cuda.memory_reserved()) * _SECONDS_PER_FREED_BYTE)


class Replay:
    """A CUDA graph of some calls."""

    def __init__(self, calls: Sequence[Callable[[], object]]) -> None:
        repeats = math.ceil(_MIN_CALLS / len(calls))
        self._calls = list(calls) * repeats  # holding the calls keeps their tensors alive
        self._graph = torch.cuda.CUDAGraph()
        calls[0]()
        release_memory()  # otherwise the capture frees it, just before the first replay
        with torch.cuda.graph(self._graph):
            for call in self._calls:
                call()

    def microseconds(self) -> float:
        """A call's mean time in one replay."""
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        self._graph.replay()  # keeps the GPU busy while the host launches the timed replay
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return 1000 * float(start.elapsed_time(end)) / len(self._calls)


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The median of five replays."""
    replay = Replay(calls)
    return statistics.median(replay.microseconds() for _ in range(5))
