"""CUDA graphs of the model's forward pass, one for each padded shape."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from eightfold.engine.runner.step_buffer import Shape
from eightfold.parallel.backends import drain_rocm_watchdogs


class Graphs:
    """The graphs share one memory pool, so a replay's result is only valid until the next replay."""

    def __init__(self) -> None:
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def __contains__(self, shape: Shape) -> bool:
        return shape in self._graphs

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self._graphs.clear()

    def capture(self, shapes: list[Shape], forward: Callable[[Shape], Tensor]) -> None:
        """Every kernel must have run before. Put the largest shape first, so the others reuse its memory."""
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            forward(shapes[0])  # libraries set up a workspace the first time that they see a stream
            stream.synchronize()
            drain_rocm_watchdogs()
            for shape in shapes:
                graph = torch.cuda.CUDAGraph()
                # Other threads of the user's program may go on using the GPU meanwhile.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    hidden = forward(shape)
                except BaseException:
                    with suppress(
                        RuntimeError
                    ):  # ending a failed capture raises too, and would hide the cause
                        graph.capture_end()
                    raise
                graph.capture_end()
                self._graphs[shape] = graph, hidden
        torch.cuda.synchronize()

    def replay(self, shape: Shape) -> Tensor:
        graph, hidden = self._graphs[shape]
        graph.replay()
        return hidden
