"""Groups that really communicate, through gloo or NCCL (RCCL on AMD's GPUs).

Each group has its own backend, which leaves PyTorch's default group to the user's program.
"""

import os
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eightfold.errors import one_line
from eightfold.parallel.group import Collective, Group, Pending

LOOPBACK = "127.0.0.1"
FOREVER = 365 * 86_400  # seconds
# PyTorch's watchdog is turned off: it would kill the user's process, and it cannot see inside a CUDA graph.
# Rank 0 has its own.
_TORCH_WATCHDOG_VARIABLES = (
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_ENABLE_MONITORING",
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_NCCL_BLOCKING_WAIT",
)
_INTERFACE = "NCCL_SOCKET_IFNAME"
_NCCL_CONFIG_FILES = ("~/.nccl.conf", "/etc/nccl.conf", "~/.rccl.conf", "/etc/rccl.conf")

_nccl_groups: "weakref.WeakSet[NcclGroup]" = weakref.WeakSet()

_c10d: Any = torch._C._distributed_c10d
_OPTIONS = {
    "all_reduce": _c10d.AllreduceOptions,
    "broadcast": _c10d.BroadcastOptions,
    "all_gather": _c10d.AllgatherOptions,
    "reduce_scatter": _c10d.ReduceScatterOptions,
}


class CollectiveError(Exception):
    """A collective failed, usually because another rank did."""


@contextmanager
def _as_collective_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CollectiveError(one_line(error)) from error


class ConnectedGroup(Group):
    start_seconds = 0.0  # the time limit for `open` and the first collectives, if they need a longer one

    def __init__(self, backend: Any) -> None:
        super().__init__(backend.rank(), backend.size())
        self._backend = backend
        self.communicates = True
        self.started = 0  # collectives started so far; it shows which rank the others are waiting for

    def open(self) -> None:
        """Call it before the first collective, but after the trials: some GPUs admit only one process."""

    def abort(self) -> None:
        """Unblocks every call that waits for another rank. Any thread may call this."""
        self._backend.abort()

    def disconnect(self) -> None:
        self._backend = None

    def _start(self, collective: Collective, x: Tensor, overlap: bool) -> Pending:
        self.started += 1
        sent = x.contiguous()
        options = _OPTIONS[collective]()
        options.asyncOp = overlap
        with _as_collective_error():
            if collective == "all_gather":
                out = x.new_empty((self.size * len(x), *x.shape[1:]))
                # Sent as bytes, because gloo has no FP8 type.
                work = self._backend._allgather_base(_bytes(out), _bytes(sent), options)
            elif collective == "reduce_scatter":
                out = x.new_empty((len(x) // self.size, *x.shape[1:]))
                work = self._backend._reduce_scatter_base(out, sent, options)
            else:
                out = sent
                work = getattr(self._backend, collective.replace("_", ""))([out], options)

        def wait() -> Tensor:
            if work is not None:  # NCCL returns None for a collective on the current stream
                with _as_collective_error():
                    work.wait()
            return out

        return Pending(wait)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class GlooGroup(ConnectedGroup):
    """GPU tensors go through host memory. So ranks can share one GPU, which NCCL does not allow."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float, address: str = LOOPBACK) -> None:
        options = _c10d.ProcessGroupGloo._Options()
        options._timeout = timedelta(seconds=timeout)
        with _as_collective_error():
            options._devices = [_c10d.ProcessGroupGloo.create_device(hostname=address)]
            super().__init__(_c10d.ProcessGroupGloo(store, rank, size, options))

    def send_to_all(self, x: Tensor) -> None:
        with _as_collective_error():
            for work in [self._backend.send([x], rank, 0) for rank in range(1, self.size)]:
                work.wait()

    def receive(self, into: Tensor) -> Tensor:
        """Receives from rank 0. Unlike a collective, it waits without limit."""
        with _as_collective_error():
            self._backend.recv([into], 0, 0).wait(timedelta(seconds=FOREVER))
        return into

    def _start(self, collective: Collective, x: Tensor, overlap: bool) -> Pending:
        if x.is_cpu:
            return super()._start(collective, x, overlap)
        on_host = super()._start(collective, x.cpu(), overlap)
        if collective in ("all_reduce", "broadcast"):
            return Pending(lambda: x.copy_(on_host.wait()))
        return Pending(lambda: on_host.wait().to(x.device))


class NcclGroup(ConnectedGroup):
    """It runs its collectives even if it has only one rank."""

    capturable = True
    start_seconds = 300.0  # eight B200s can take a minute

    def __init__(
        self, store: Any, rank: int, size: int, device: torch.device, one_machine: bool = True
    ) -> None:
        self._device = device
        self._one_machine = one_machine
        # Transfers get SMs ahead of the GEMMs that they overlap.
        options = _c10d.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout = timedelta(seconds=FOREVER)
        with _environment(dict.fromkeys(_TORCH_WATCHDOG_VARIABLES, "0")), _as_collective_error():
            super().__init__(_c10d.ProcessGroupNCCL(store, rank, size, options))
        _nccl_groups.add(self)

    def open(self) -> None:
        # NCCL reads the interface once, so this also holds for every later group in the process.
        interface = {_INTERFACE: "lo"} if self._one_machine and not _user_chose_interface() else {}
        with _environment(interface), torch.cuda.device(self._device), _as_collective_error():
            self._backend.eager_connect_single_device(self._device)

    def drain_watchdog(self) -> None:
        """Returns when PyTorch's watchdog thread has seen every collective finish, and polls no more."""
        if self._backend is None:
            return
        # Python has this call only on a ProcessGroup, which passes it to its default backend.
        wrapper = _c10d.ProcessGroup(self.rank, self.size)
        backend_type = _c10d.ProcessGroup.BackendType.NCCL
        wrapper._register_backend(self._device, backend_type, self._backend)
        wrapper._set_default_backend(backend_type)
        wrapper._wait_for_pending_works()


def drain_rocm_watchdogs() -> None:
    """Call it before a graph capture, once the GPU is idle.

    The watchdog polls the events of past collectives. Before ROCm 7.2.1, a poll during a capture aborts the
    process, even though it comes from another thread.
    """
    if torch.version.hip:
        for group in list(_nccl_groups):
            group.drain_watchdog()


def _user_chose_interface() -> bool:
    """Looks in the environment and in NCCL's config files, since our variable would override those."""
    if os.environ.get(_INTERFACE):
        return True
    for name in (os.environ.get("NCCL_CONF_FILE", ""), *_NCCL_CONFIG_FILES):
        with suppress(OSError, RuntimeError):  # no such file, or no home folder
            settings = Path(name).expanduser().read_text(errors="replace")
            if re.search(rf"^{_INTERFACE}=", settings, re.MULTILINE):
                return True
    return False


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
