"""One rank's dealings with the others, beyond a model's collectives: agreeing, and taking orders."""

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
from eightfold.parallel.rendezvous import POLL_SECONDS, Rendezvous

Result = TypeVar("Result")

_ORDER_LENGTH = 8
_SPARE_SECONDS = 5  # before gloo gives up, so that rank 0's watch, which knows more, speaks first


class ControlPlane:
    """A rank that is alone."""

    group: Group = ALONE
    ranks_on_device = 1  # ranks that draw on this one's memory

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, by way of JSON. It waits for as long as they all live."""
        return [value]

    def watchdog(self) -> AbstractContextManager[None]:
        """Inside, ranks that stop getting on are a failure."""
        return nullcontext()

    def startup_watchdog(self) -> AbstractContextManager[None]:
        """As `watched`, with the longer limit that NCCL needs to start and to run its first collectives."""
        return nullcontext()

    def check(self) -> None:
        """Raises if a rank is lost."""

    def abort(self, error: BaseException) -> None:
        """Called when this rank leaves a step half done."""

    def close(self) -> None:
        pass


class ConnectedControlPlane(ControlPlane):
    """`connect` gives it its group."""

    def __init__(self, rendezvous: Rendezvous, store: Any, rank: int, size: int) -> None:
        self.group, self.rendezvous, self.store = Group(rank, size), rendezvous, store
        self._rounds = count()
        self._orders: Any = None
        self.cleanups: list[Callable[[], None]] = []  # of whatever must go before the group can

    @property
    def progress(self) -> int:
        return self.group.started if isinstance(self.group, ConnectedGroup) else 0

    def exchange(self, value: Any) -> list[Any]:
        turn, pause = next(self._rounds), 0.001
        keys = [f"exchange/{turn}/{rank}" for rank in range(self.group.size)]
        self.store.set(keys[self.group.rank], json.dumps(value))
        while not self.store.check(keys):  # the store's own wait would be deaf to Ctrl-C
            self.check()
            time.sleep(pause := min(1.3 * pause, POLL_SECONDS))
        return [json.loads(text) for text in self.store.multi_get(keys)]

    def connect(self, device: torch.device, memory: str, address: str, one_machine: bool) -> None:
        """`memory` names this rank's card or machine, and `address` is where the others can reach it."""
        memories, place = self.exchange(memory), (self.group.rank, self.group.size)
        self.ranks_on_device, timeout = memories.count(memory), self.rendezvous.timeout + _SPARE_SECONDS

        def gloo_group(name: str) -> GlooGroup:
            return GlooGroup(PrefixStore(name, self.store), *place, timeout, address)

        def nccl_group(name: str) -> NcclGroup:
            # Ranks wait at the store while NCCL starts on rank 0, so this connection has NCCL's limit.
            limit = max(NcclGroup.start_seconds, self.rendezvous.timeout) + _SPARE_SECONDS
            store = self.rendezvous._replace(timeout=limit).connect()
            return NcclGroup(PrefixStore(name, store), *place, device, one_machine)

        uses_nccl = device.type == "cuda" and len(set(memories)) == len(memories)
        tensor_group = nccl_group if uses_nccl else gloo_group
        with self.watchdog():
            self._orders = self._unless_lost(lambda: gloo_group("orders"))
        with self.watchdog():
            self.group = self._unless_lost(lambda: tensor_group("tensors"))

    def open(self) -> None:
        assert isinstance(self.group, ConnectedGroup)
        with self.startup_watchdog():
            self._unless_lost(self.group.open)
            self.exchange("opened")

    def _unless_lost(self, connect: Callable[[], Result]) -> Result:
        """A backend cannot be aborted while it connects, so that gets a thread which can be left behind."""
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
        """Gives the ports back."""
        if isinstance(self.group, ConnectedGroup):
            self.group.disconnect()
        self.store = self._orders = None

    def broadcast(self, numbers: list[int]) -> list[int]:
        """Rank 0's numbers. The others give as many of any value, and wait without limit."""
        message = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        if self.group.rank == 0:
            self._orders.send_to_all(message)
            return numbers
        return list(self._orders.receive(message).tolist())

    def send_command(self, *numbers: int) -> None:
        self.broadcast([*numbers, *[0] * (_ORDER_LENGTH - len(numbers))])

    def receive_command(self) -> list[int]:
        """Padded with zeros."""
        return self.broadcast([0] * _ORDER_LENGTH)
