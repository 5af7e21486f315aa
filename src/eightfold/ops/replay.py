"""CUDA graphs that replace a linear layer's launches in eager decode, where launch overhead dominates.

A call copies its rows in, launches the graph, and copies the result out. It asks the driver directly, because
PyTorch's `copy_`, `replay` and `clone` would each add a dispatch.

All graphs of a GPU share their memory, inputs and results included. That is safe because they only run on the
default stream, one call after another. That stream cannot be captured, so no other graph ever holds them.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch
from cuda.bindings import driver
from torch import Tensor

from eightfold.kernels.common.nvrtc import checked, current_stream

_DEFAULT_STREAM = driver.CUstream(0)


class Replay:
    """One graph, which reads its rows at the address `source` and leaves the result's at `result`."""

    def __init__(self, graph: int, source: int, result: int, gpu: int, lock: threading.Lock) -> None:
        self._graph = driver.CUgraphExec(graph)
        self._source = driver.CUdeviceptr(source)
        self._result = driver.CUdeviceptr(result)
        self._gpu = gpu
        self._lock = lock
        self._context = int(checked(driver.cuCtxGetCurrent()))

    def can_run(self) -> bool:
        """The context differs if another GPU is current, or if this thread has yet to use one."""
        return not current_stream(self._gpu) and int(driver.cuCtxGetCurrent()[1]) == self._context

    def run(self, x: Tensor, out: Tensor) -> Tensor:
        """Both are contiguous. If they have fewer rows than the graph, its other rows compute garbage."""
        with self._lock:
            checked(driver.cuMemcpyDtoDAsync(self._source, x.data_ptr(), x.nbytes, _DEFAULT_STREAM))
            checked(driver.cuGraphLaunch(self._graph, _DEFAULT_STREAM))
            checked(driver.cuMemcpyDtoDAsync(out.data_ptr(), self._result, out.nbytes, _DEFAULT_STREAM))
        return out


class Recorder:
    """Captures and owns the graphs of one GPU, which must be the current one."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._pool = torch.cuda.graph_pool_handle()
        # Split-K counters go by stream, and PyTorch would hand one of its own streams to other callers too.
        stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self._stream = torch.cuda.ExternalStream(int(stream), gpu)
        self._capturing = threading.Lock()
        self._running = threading.Lock()
        self._graphs: list[tuple[weakref.ref[Replay], torch.cuda.CUDAGraph]] = []

    def record(self, run: Callable[[Tensor], Tensor], example: Tensor) -> Replay:
        """A graph of `run`, for inputs with at most the rows of `example`."""
        run(example)  # whatever a kernel sets up on its first call stays out of the graph
        graph = torch.cuda.CUDAGraph()
        with self._capturing, torch.cuda.stream(self._stream):
            # Other threads may use the GPU meanwhile, and the garbage collector may free things in this one.
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                source = torch.empty_like(example)
                result = run(source).contiguous()
            except BaseException:
                with suppress(RuntimeError):  # it would hide the cause
                    graph.capture_end()
                raise
            graph.capture_end()
            addresses = graph.raw_cuda_graph_exec(), source.data_ptr(), result.data_ptr()
            replay = Replay(*addresses, self._gpu, self._running)
            # Unused graphs are destroyed only here. The garbage collector might do it during a capture.
            self._graphs.append((weakref.ref(replay), graph))
            self._graphs = [(user, kept) for user, kept in self._graphs if user()]
        return replay


recorder_of = cache(Recorder)
