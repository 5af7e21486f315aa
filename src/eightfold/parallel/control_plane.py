"""The control plane: all that ranks say to each other apart from the model's collectives.

They exchange values through the rendezvous store at start-up, and rank 0 sends a command for each step.
"""

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any, TypeVar

import torch
from torch._C._distributed_c10d import PrefixStore

from eightfold.parallel.backends import ConnectedGroup, GlooGroup, NcclGroup
from eightfold.parallel.group import ALONE, Group
from eightfold.parallel.rendezvous import POLL_SECONDS, Rendezvous, Store

Result = TypeVar("Result")

_COMMAND_LENGTH = 8
# Added to gloo's timeout, so that rank 0's watchdog fires first: its error says more.
_SPARE_SECONDS = 5


class ControlPlane:
    """The control plane of an engine with a single rank, where there is nothing to do."""

    group: Group = ALONE
    ranks_on_device = 1  # how many ranks share this rank's GPU, or its machine's memory on a CPU

    def exchange(self, value: Any) -> list[Any]:
        """Returns every rank's value, sent as JSON. It waits for as long as all ranks are alive."""
        return [value]

    def watchdog(self) -> AbstractContextManager[None]:
        """Inside this block, the engine fails if the ranks stop making progress."""
        return nullcontext()

    def startup_watchdog(self) -> AbstractContextManager[None]:
        """Like `watchdog`, with the longer limit that NCCL needs to start and run its first collectives."""
        return nullcontext()

    def check(self) -> None:
        """Raises if a rank has failed."""

    def abort(self, error: BaseException) -> None:
        """Stops all ranks. Call it when this rank leaves a step half done: they cannot get back in step."""

    def close(self) -> None:
        pass


class ConnectedControlPlane(ControlPlane):
    """The control plane of one rank among several. Its group can run collectives only after `connect`."""

    def __init__(self, rendezvous: Rendezvous, store: Store, rank: int, size: int) -> None:
        self.group = Group(rank, size)
        self.rendezvous = rendezvous
        self.store = store
        self._exchange_ids = count()
        self._commands: GlooGroup | None = None
        self.cleanups: list[Callable[[], None]] = []  # each frees something that holds on to the group

    @property
    def progress(self) -> int:
        """How many collectives this rank has started."""
        return self.group.started if isinstance(self.group, ConnectedGroup) else 0

    def exchange(self, value: Any) -> list[Any]:
        exchange_id = next(self._exchange_ids)
        keys = [f"exchange/{exchange_id}/{rank}" for rank in range(self.group.size)]
        self.store.set(keys[self.group.rank], json.dumps(value))
        pause = 0.001
        while not self.store.check(keys):  # the store's own wait would ignore Ctrl-C
            self.check()
            time.sleep(pause)
            pause = min(1.3 * pause, POLL_SECONDS)
        return [json.loads(text) for text in self.store.multi_get(keys)]

    def connect(self, device: torch.device, device_id: str, address: str, one_machine: bool) -> None:
        """`device_id` identifies this rank's GPU, or its machine on a CPU. Others reach it at `address`."""
        device_ids = self.exchange(device_id)
        self.ranks_on_device = device_ids.count(device_id)
        rank = self.group.rank
        size = self.group.size
        timeout = self.rendezvous.timeout + _SPARE_SECONDS

        def gloo_group(name: str) -> GlooGroup:
            return GlooGroup(PrefixStore(name, self.store), rank, size, timeout, address)

        def nccl_group(name: str) -> NcclGroup:
            # Ranks wait at the store while NCCL starts on rank 0, so this connection has NCCL's limit.
            limit = max(NcclGroup.start_seconds, self.rendezvous.timeout) + _SPARE_SECONDS
            store = self.rendezvous._replace(timeout=limit).connect()
            return NcclGroup(PrefixStore(name, store), rank, size, device, one_machine)

        uses_nccl = device.type == "cuda" and len(set(device_ids)) == size
        tensor_group = nccl_group if uses_nccl else gloo_group
        with self.watchdog():
            self._commands = self._run_interruptibly(lambda: gloo_group("commands"))
        with self.watchdog():
            self.group = self._run_interruptibly(lambda: tensor_group("tensors"))

    def open(self) -> None:
        assert isinstance(self.group, ConnectedGroup)
        with self.startup_watchdog():
            self._run_interruptibly(self.group.open)
            self.exchange("opened")

    def _run_interruptibly(self, connect: Callable[[], Result]) -> Result:
        """A backend cannot be aborted while it connects, so it connects in a thread that can be abandoned."""
        outcome: Future[Result] = Future()

        def run() -> None:
            try:
                outcome.set_result(connect())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not wait([outcome], POLL_SECONDS).done:
            self.check()
        return outcome.result()

    def run_cleanups(self) -> None:
        while self.cleanups:
            self.cleanups.pop()()

    def disconnect(self) -> None:
        """Frees the ports."""
        if isinstance(self.group, ConnectedGroup):
            self.group.disconnect()
        self.store = None
        self._commands = None

    def broadcast(self, numbers: list[int]) -> list[int]:
        """Returns rank 0's numbers. Other ranks pass a list of the same length, and wait without limit."""
        assert self._commands is not None
        message = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        if self.group.rank == 0:
            self._commands.send_to_all(message)
            return numbers
        return list(self._commands.receive(message).tolist())

    def send_command(self, *numbers: int) -> None:
        padding = [0] * (_COMMAND_LENGTH - len(numbers))
        self.broadcast([*numbers, *padding])

    def receive_command(self) -> list[int]:
        """The numbers that rank 0 passed to `send_command`, padded with zeros."""
        return self.broadcast([0] * _COMMAND_LENGTH)
