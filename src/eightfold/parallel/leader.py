"""Rank 0, which keeps watch over the others and ends them all if one fails."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, NoReturn

from eightfold.errors import EightfoldError, summarize
from eightfold.parallel.backends import CollectiveError, ConnectedGroup
from eightfold.parallel.control_plane import ConnectedControlPlane
from eightfold.parallel.processes import RankProcesses
from eightfold.parallel.rendezvous import (
    CLOSED,
    JOIN_SECONDS,
    POLL_SECONDS,
    Rendezvous,
    get_stop_reason,
    set_stop_reason,
)

_ECHO_SECONDS = 3  # for the cause of a broken collective to become known


@dataclass(frozen=True, eq=False)
class _Section:
    """A stretch of work in which the ranks must make progress."""

    limit: float  # seconds
    is_nccl_start: bool = False

    def describe_stall(self, late_ranks: list[int]) -> str:
        if self.is_nccl_start:
            return (
                f"NCCL has not started after {self.limit:g} s. NCCL_DEBUG=INFO shows where it waits. "
                "The usual causes are faulty peer access (try NCCL_P2P_DISABLE=1) and a wrong "
                "NCCL_SOCKET_IFNAME. For a longer limit, raise distributed_timeout_seconds above this one."
            )
        who = f"Rank {late_ranks[0]} has" if late_ranks else "The ranks have"
        return f"{who} made no progress for {self.limit:g} s (distributed_timeout_seconds)."


class Leader(ConnectedControlPlane):
    def __init__(self, rendezvous: Rendezvous, size: int) -> None:
        super().__init__(*rendezvous.host(), 0, size)
        self.processes, self._pid = RankProcesses(), os.getpid()
        self._end: str | None = None
        self._ended, self._ending = threading.Event(), threading.RLock()
        self._section: _Section | None = None  # the one that is under way
        self._aborting = threading.Thread(target=self._abort, daemon=True)
        self.store.multi_set(["size", *self._beats()], [str(size), *[""] * (size - 1)])
        self._watch = threading.Thread(
            target=self._keep_watch, args=(self.rendezvous.connect(),), daemon=True
        )
        self._watch.start()

    def watchdog(self) -> AbstractContextManager[None]:
        return self._watching(_Section(self.rendezvous.timeout))

    def startup_watchdog(self) -> AbstractContextManager[None]:
        assert isinstance(self.group, ConnectedGroup)
        if not self.group.start_seconds:
            return self.watchdog()
        limit = max(self.group.start_seconds, self.rendezvous.timeout)
        return self._watching(_Section(limit, is_nccl_start=True))

    @contextmanager
    def _watching(self, section: _Section) -> Iterator[None]:
        self.check()
        self._section = section
        try:
            yield
        except CollectiveError as error:
            self._ended.wait(_ECHO_SECONDS)
            self._fail(f"The ranks cannot communicate: {error}")
        except Exception:
            self.check()  # after an abort, anything may be raised
            raise
        finally:
            self._section = None
        self.check()  # an aborted collective leaves garbage

    def check(self) -> None:
        if self._end is not None:
            self._fail(self._end)

    def abort(self, error: BaseException) -> None:
        """The ranks are then out of step for good."""
        if isinstance(error, KeyboardInterrupt | SystemExit):
            self._stop("Rank 0 was interrupted.")
        else:
            self._stop(f"Rank 0 failed: {error if isinstance(error, EightfoldError) else summarize(error)}")
        self.close()

    def close(self) -> None:
        if os.getpid() != self._pid:  # a fork's exit must not end its parent's engine
            return
        self._stop(CLOSED)
        self.processes.kill()  # again, in case a second Ctrl-C cut that short
        self.run_cleanups()  # NCCL's abort does not return while a graph holds its collectives
        for thread in (self._aborting, self._watch):
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(10)
        self.disconnect()

    def _fail(self, reason: str) -> NoReturn:
        self._stop(reason)
        if self._end == CLOSED:
            raise EightfoldError("This engine is closed. Make a new one.")
        raise EightfoldError(f"{self._end} All ranks were stopped; start the engine again.") from None

    def _stop(self, reason: str) -> None:
        with self._ending:
            if self._end is not None:
                return
            self._end = set_stop_reason(self.store, reason)
            self._ended.set()
            self._aborting.start()
            self.processes.kill()
            deadline = time.monotonic() + _ECHO_SECONDS  # the store must outlive the others' reading of it
            while self.store.add("left", 0) < self.store.add("came", 0) and time.monotonic() < deadline:
                time.sleep(0.02)

    def _abort(self) -> None:
        if isinstance(self.group, ConnectedGroup):
            self.group.abort()

    def _beats(self) -> list[str]:
        return [f"beat/{rank}" for rank in range(1, self.group.size)]

    def _keep_watch(self, store: Any) -> None:
        """Time is counted in looks, so that a suspended engine does not find the others late on waking."""
        timeout = self.rendezvous.timeout
        last_changed: dict[int, tuple[object, int]] = {}

        def seconds_since_change(rank: int, value: object, look: int) -> float:
            if rank not in last_changed or last_changed[rank][0] != value:
                last_changed[rank] = value, look
            return (look - last_changed[rank][1]) * POLL_SECONDS

        for look in count():
            if self._ended.wait(POLL_SECONDS):
                return
            failure = get_stop_reason(store) or self.processes.death()
            beats = dict(enumerate(store.multi_get(self._beats()) if self._beats() else (), 1))
            for rank, beat in beats.items():
                if seconds_since_change(rank, beat, look) >= (timeout if beat else JOIN_SECONDS):
                    silent = (
                        f"has not answered for {timeout:g} s" if beat else f"never came to {self.rendezvous}"
                    )
                    failure = failure or f"Rank {rank} {silent}."
            section = self._section
            stalled_seconds = seconds_since_change(0, (section, self.progress), look)
            if section and stalled_seconds >= section.limit:
                late = [rank for rank, beat in beats.items() if int(beat.split()[-1]) < self.progress]
                failure = failure or section.describe_stall(late)
            if failure:
                self._stop(failure)
