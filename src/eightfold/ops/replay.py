"""CUDA graphs that can be pointed at other tensors. They serve eager decode, where launch overhead dominates.

A call writes its tensors' addresses into the kernels' arguments, and launches the graph. Nothing is copied,
and modules that differ only in their weights share a graph.

All graphs of a GPU share their scratch memory. That is safe because they only run on the default stream, one
call after another. That stream cannot be captured, so no other graph ever holds them.
"""

import ctypes
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from eightfold.dispatch.hardware.streams import capturing, current_stream
from eightfold.kernels.common.nvrtc import checked

_DEFAULT_STREAM = driver.CUstream(0)
_WORD_BYTES = 8  # the size and the alignment of an address


class Pointer(NamedTuple):
    """An address among a kernel's arguments. It may be part of one, such as a TMA descriptor."""

    word: int  # in `KernelNode.words`
    tensor: int  # its index among a call's tensors
    offset: int  # the bytes from that tensor's start


class KernelNode:
    """One launch in a graph, with a copy of its arguments that can be edited."""

    def __init__(self, handle: driver.CUgraphNode, tensors: Sequence[Tensor]) -> None:
        self.handle = handle
        self.params = checked(driver.cuGraphKernelNodeGetParams(handle))
        arguments = [value + bytes(-len(value) % _WORD_BYTES) for value in _read_arguments(self.params)]
        *starts, size = itertools.accumulate(map(len, arguments), initial=0)
        self.words = (ctypes.c_uint64 * (size // _WORD_BYTES)).from_buffer_copy(b"".join(arguments))
        first = ctypes.addressof(self.words)
        self._argument_list = (ctypes.c_void_p * len(starts))(*(first + start for start in starts))
        self.params.kernelParams = ctypes.addressof(self._argument_list)

        spans = [range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        self.pointers = [
            Pointer(word, tensor, value - span.start)
            for word, value in enumerate(self.words)
            for tensor, span in enumerate(spans)
            if value in span
        ]


def _read_arguments(params: driver.CUDA_KERNEL_NODE_PARAMS) -> Iterator[bytes]:
    """Yields nothing for a kernel that was given its arguments in one packed buffer."""
    if not params.kernelParams:
        return
    addresses = ctypes.cast(params.kernelParams, ctypes.POINTER(ctypes.c_void_p))
    for index in itertools.count():
        info = driver.cuFuncGetParamInfo(params.func, index)
        if info[0] == driver.CUresult.CUDA_ERROR_INVALID_VALUE:  # past the last argument
            return
        checked(info)
        _error, _offset, size = info
        yield ctypes.string_at(addresses[index], size)


class Replay:
    """One graph. A call's tensors are those that it was recorded with, and then the result."""

    def __init__(self, graph: int, nodes: list[KernelNode], gpu: int, lock: threading.Lock) -> None:
        self._graph = driver.CUgraphExec(graph)
        self._nodes = [node for node in nodes if node.pointers]
        self._gpu = gpu
        self._lock = lock
        self._context = int(checked(driver.cuCtxGetCurrent()))

    def can_point_at(self, tensor_count: int) -> bool:
        """Whether every tensor's address was found, and no address lies in two tensors."""
        found = {pointer.tensor for node in self._nodes for pointer in node.pointers}
        is_ambiguous = any(
            len({each.word for each in node.pointers}) < len(node.pointers) for node in self._nodes
        )
        return len(found) == tensor_count and not is_ambiguous

    def can_run(self) -> bool:
        """The context differs if another GPU is current, or if this thread has yet to use one."""
        return not current_stream(self._gpu) and int(driver.cuCtxGetCurrent()[1]) == self._context

    def run(self, *addresses: int) -> None:
        """Each tensor must have the recorded one's type and size, and be contiguous and aligned."""
        with self._lock:
            for node in self._nodes:
                for word, tensor, offset in node.pointers:
                    node.words[word] = addresses[tensor] + offset
                # Launches that are already queued keep their arguments.
                checked(driver.cuGraphExecKernelNodeSetParams(self._graph, node.handle, node.params))
            checked(driver.cuGraphLaunch(self._graph, _DEFAULT_STREAM))


class Recorder:
    """Captures and owns the graphs of one GPU, which must be the current one."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._pool = torch.cuda.graph_pool_handle()
        # Split-K counters go by stream, and PyTorch would hand one of its own streams to other callers too.
        self._handle = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self._stream = torch.cuda.ExternalStream(int(self._handle), gpu)
        self._capturing = threading.Lock()
        self._running = threading.Lock()
        self._graphs: list[tuple[weakref.ref[Replay], torch.cuda.CUDAGraph]] = []

    def record(self, run: Callable[[], Tensor], tensors: Sequence[Tensor]) -> Replay:
        """A graph of `run`, which has run before and reads these contiguous tensors."""
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        with self._capturing, torch.cuda.stream(self._stream):
            # Relaxed, because the garbage collector may free things in this thread.
            with capturing(graph, self._pool, "relaxed"):
                result = run()
                last_nodes = {int(node) for node in _pending_nodes(self._handle)}
            graph.instantiate()
            # Only the last kernels are searched for the result. Earlier ones may use its memory as scratch.
            nodes = [
                KernelNode(node, [*tensors, result] if int(node) in last_nodes else tensors)
                for node in _kernel_nodes(graph.raw_cuda_graph())
            ]
            replay = Replay(graph.raw_cuda_graph_exec(), nodes, self._gpu, self._running)
            # Unused graphs are destroyed only here. The garbage collector might do it during a capture.
            self._graphs.append((weakref.ref(replay), graph))
            self._graphs = [(user, kept) for user, kept in self._graphs if user()]
        return replay


def _pending_nodes(stream: driver.CUstream) -> list[driver.CUgraphNode]:
    """The nodes that the next launch in this capture would wait for."""
    info = driver.cuStreamGetCaptureInfo(stream)
    checked(info)
    _error, _status, _id, _graph, nodes, *_ = info
    return list(nodes)


def _kernel_nodes(graph: int) -> list[driver.CUgraphNode]:
    *_, count = driver.cuGraphGetNodes(graph)
    nodes = checked(driver.cuGraphGetNodes(graph, count))
    kernel = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
    return [node for node in nodes if checked(driver.cuGraphNodeGetType(node)) == kernel]


recorder_of = cache(Recorder)
