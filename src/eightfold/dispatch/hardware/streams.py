"""Finds and captures the current CUDA stream, with less overhead than `torch.cuda`'s own functions."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch


def current_stream(gpu: int) -> int:
    """The stream's handle, which is 0 for the default stream. Building a `torch.cuda.Stream` is slow."""
    return torch._C._cuda_getCurrentRawStream(gpu)


@contextmanager
def capturing(
    graph: torch.cuda.CUDAGraph, pool: Any, mode: Literal["thread_local", "relaxed"]
) -> Iterator[None]:
    """Captures the current stream. Unlike `torch.cuda.graph`, it neither synchronizes nor collects garbage.

    In both modes, other threads may go on using the GPU meanwhile.
    """
    graph.capture_begin(pool, capture_error_mode=mode)
    try:
        yield
    except BaseException:
        # Ending a failed capture raises too, and would hide the cause.
        with suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
