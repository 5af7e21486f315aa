"""CUDA graphs of one function, with a graph for each padded shape."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch

from eightfold.dispatch.hardware.streams import capturing
from eightfold.parallel.backends import drain_rocm_watchdogs

Key = TypeVar("Key")
Result = TypeVar("Result")


class Graphs(Generic[Key, Result]):
    """The graphs share one memory pool, so a replay's result is only valid until the next replay.

    Every graph keeps its result for good, so a large one should be a view of a buffer that they share.
    """

    def __init__(self) -> None:
        self._graphs: dict[Key, tuple[torch.cuda.CUDAGraph, Result]] = {}

    def __contains__(self, shape: Key) -> bool:
        return shape in self._graphs

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self._graphs.clear()

    def capture(self, shapes: Sequence[Key], run: Callable[[Key], Result]) -> None:
        """Every kernel must have run before. Put the largest shape first, so the others reuse its memory."""
        if not shapes:
            return
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            run(shapes[0])  # libraries set up a workspace the first time that they see a stream
            stream.synchronize()
            torch.cuda.empty_cache()  # the pool cannot use what that run left in PyTorch's cache
            drain_rocm_watchdogs()
            for shape in shapes:
                graph = torch.cuda.CUDAGraph()
                with capturing(graph, pool, "thread_local"):
                    result = run(shape)
                self._graphs[shape] = graph, result
        torch.cuda.synchronize()

    def run(self, shape: Key, eagerly: Callable[[Key], Result]) -> Result:
        return self.replay(shape) if shape in self else eagerly(shape)

    def replay(self, shape: Key) -> Result:
        graph, result = self._graphs[shape]
        graph.replay()
        return result
