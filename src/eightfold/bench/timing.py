"""Timing kernels as a step runs them: back to back in a CUDA graph, on weights that are not in L2."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

_COLD_BYTES = 300 * 10**6  # far more than any card's caches hold
_MOST_COPIES = 256
_FEWEST_CALLS = 4
_SECONDS_PER_FREED_BYTE = 1e-11  # four times what an H100 needs


def cold_copies(bytes_read: int) -> int:
    """How many copies of a weight must take turns, so that each is out of the cache by its next turn."""
    return min(_COLD_BYTES // bytes_read + 1, _MOST_COPIES)


def release_memory() -> None:
    """Frees PyTorch's cache, and waits out the aftermath.

    For about 25 ms after 10 GB are freed, kernels that stream from an H100's memory take 18% longer.
    """
    before = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((before - torch.cuda.memory_reserved()) * _SECONDS_PER_FREED_BYTE)


class Replay:
    """A CUDA graph of some calls."""

    def __init__(self, calls: Sequence[Callable[[], object]]) -> None:
        self._calls = list(calls) * -(-_FEWEST_CALLS // len(calls))  # they keep their tensors alive
        self._graph = torch.cuda.CUDAGraph()
        calls[0]()
        release_memory()  # or the capture would, just before the first replay
        with torch.cuda.graph(self._graph):
            for call in self._calls:
                call()

    def microseconds(self) -> float:
        """A call's mean time in one replay."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # the GPU is busy with this one while the host launches the next
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return 1000 * float(start.elapsed_time(end)) / len(self._calls)


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The median of five replays."""
    replay = Replay(calls)
    return statistics.median(replay.microseconds() for _ in range(5))
