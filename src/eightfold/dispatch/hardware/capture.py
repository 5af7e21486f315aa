"""Capturing a CUDA graph without the synchronization and garbage collection of `torch.cuda.graph`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch


@contextmanager
def capturing(
    graph: torch.cuda.CUDAGraph, pool: Any, mode: Literal["thread_local", "relaxed"]
) -> Iterator[None]:
    """Captures the current stream. In both modes, other threads may go on using the GPU meanwhile."""
    graph.capture_begin(pool, capture_error_mode=mode)
    try:
        yield
    except BaseException:
        # Ending a failed capture raises too, and would hide the cause.
        with suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
