"""Rank 0's control plane. Its watchdog thread stops all ranks if one dies, fails or hangs."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NoReturn

from eightfold.errors import EightfoldError, summarize
from eightfold.parallel.backends import CollectiveError, ConnectedGroup
from eightfold.parallel.control_plane import ConnectedControlPlane
from eightfold.parallel.processes import RankProcesses
from eightfold.parallel.rendezvous import (
    CLOSED,
    JOIN_SECONDS,
    MACHINES_JOINED,
    MACHINES_LEFT,
    POLL_SECONDS,
    Rendezvous,
    Store,
    get_stop_reason,
    heartbeat_key,
    set_stop_reason,
)

_ROOT_CAUSE_SECONDS = 3  # how long to wait for a rank to report why a collective broke
_LEAVE_SECONDS = 3  # how long other machines get to read the stop reason


@dataclass(frozen=True, eq=False)
class _Deadline:
    """The time limit on one `watchdog` block. Every collective that rank 0 starts resets it."""

    seconds: float
    is_nccl_start: bool = False

    def describe_stall(self, late_ranks: list[int]) -> str:
        if self.is_nccl_start:
            return (
                f"NCCL has not started after {self.seconds:g} s. NCCL_DEBUG=INFO shows where it waits. "
                "The usual causes are faulty peer access (try NCCL_P2P_DISABLE=1) and a wrong "
                "NCCL_SOCKET_IFNAME. For a longer limit, raise distributed_timeout_seconds above this one."
            )
        who = f"Rank {late_ranks[0]} has" if late_ranks else "The ranks have"
        return f"{who} made no progress for {self.seconds:g} s (distributed_timeout_seconds)."


class _StallTimer:
    """Measures how long a value has stayed the same.

    It counts polls, not clock time, so an engine that was suspended does not wake to find its ranks late.
    """

    def __init__(self) -> None:
        self._value: object = None
        self._polls = 0

    def poll(self, value: object) -> float:
        """Returns the seconds since the value last changed. Call it every POLL_SECONDS."""
        self._polls = self._polls + 1 if value == self._value else 0
        self._value = value
        return self._polls * POLL_SECONDS


class Leader(ConnectedControlPlane):
    def __init__(self, rendezvous: Rendezvous, size: int) -> None:
        rendezvous, store = rendezvous.host()
        super().__init__(rendezvous, store, 0, size)
        self.processes = RankProcesses()
        self._pid = os.getpid()
        self._stop_reason: str | None = None
        self._stopped = threading.Event()
        self._stop_lock = threading.RLock()
        self._deadline: _Deadline | None = None  # of the `watchdog` block that is running
        self._abort_thread = threading.Thread(target=self._abort_collectives, daemon=True)
        store.set("size", str(size))
        for rank in range(1, size):
            store.set(heartbeat_key(rank), "")
        self._watchdog_thread = threading.Thread(
            target=self._run_watchdog, args=(rendezvous.connect(),), daemon=True
        )
        self._watchdog_thread.start()

    def watchdog(self) -> AbstractContextManager[None]:
        return self._enforcing(_Deadline(self.rendezvous.timeout))

    def startup_watchdog(self) -> AbstractContextManager[None]:
        assert isinstance(self.group, ConnectedGroup)
        if not self.group.start_seconds:
            return self.watchdog()
        seconds = max(self.group.start_seconds, self.rendezvous.timeout)
        return self._enforcing(_Deadline(seconds, is_nccl_start=True))

    @contextmanager
    def _enforcing(self, deadline: _Deadline) -> Iterator[None]:
        self.check()
        self._deadline = deadline
        try:
            yield
        except CollectiveError as error:
            self._stopped.wait(_ROOT_CAUSE_SECONDS)
            self._fail(f"The ranks cannot communicate: {error}")
        except Exception:
            self.check()  # an aborted collective can cause any error, so report the abort's reason instead
            raise
        finally:
            self._deadline = None
        self.check()  # an aborted collective can also return garbage without an error

    def check(self) -> None:
        if self._stop_reason is not None:
            self._fail(self._stop_reason)

    def abort(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            self._stop("Rank 0 was interrupted.")
        else:
            self._stop(f"Rank 0 failed: {error if isinstance(error, EightfoldError) else summarize(error)}")
        self.close()

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child that exits must not stop its parent's engine
            return
        self._stop(CLOSED)
        self.processes.kill()  # again, in case a second Ctrl-C interrupted the first attempt
        self.run_cleanups()  # NCCL's abort does not return while a CUDA graph holds its collectives
        for thread in (self._abort_thread, self._watchdog_thread):
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(10)
        self.disconnect()

    def _fail(self, reason: str) -> NoReturn:
        self._stop(reason)
        if self._stop_reason == CLOSED:
            raise EightfoldError("This engine is closed. Make a new one.")
        raise EightfoldError(f"{self._stop_reason} All ranks were stopped; start the engine again.") from None

    def _stop(self, reason: str) -> None:
        with self._stop_lock:
            if self._stop_reason is not None:
                return
            self._stop_reason = set_stop_reason(self.store, reason)
            self._stopped.set()
            self._abort_thread.start()
            self.processes.kill()
            self._wait_for_machines_to_leave()

    def _wait_for_machines_to_leave(self) -> None:
        """The store is in this process, and the other machines still have to read the stop reason."""
        end = time.monotonic() + _LEAVE_SECONDS
        while time.monotonic() < end:
            if self.store.add(MACHINES_LEFT, 0) >= self.store.add(MACHINES_JOINED, 0):
                return
            time.sleep(0.02)

    def _abort_collectives(self) -> None:
        if isinstance(self.group, ConnectedGroup):
            self.group.abort()

    def _run_watchdog(self, store: Store) -> None:
        followers = range(1, self.group.size)
        keys = [heartbeat_key(rank) for rank in followers]
        heartbeat_timers = {rank: _StallTimer() for rank in followers}
        progress_timer = _StallTimer()
        while not self._stopped.wait(POLL_SECONDS):
            failure = get_stop_reason(store) or self.processes.describe_death()
            heartbeats = dict(zip(followers, store.multi_get(keys) if keys else [], strict=True))
            for rank, heartbeat in heartbeats.items():
                silent_seconds = heartbeat_timers[rank].poll(heartbeat)
                failure = failure or self._describe_silence(rank, bool(heartbeat), silent_seconds)
            deadline = self._deadline
            stalled_seconds = progress_timer.poll((deadline, self.progress))
            if deadline and stalled_seconds >= deadline.seconds:
                failure = failure or deadline.describe_stall(self._late_ranks(heartbeats))
            if failure:
                self._stop(failure)

    def _describe_silence(self, rank: int, has_joined: bool, seconds: float) -> str | None:
        """None while the rank is within its time limit."""
        if has_joined and seconds >= self.rendezvous.timeout:
            return f"Rank {rank} has not answered for {self.rendezvous.timeout:g} s."
        if not has_joined and seconds >= JOIN_SECONDS:
            return f"Rank {rank} never connected to {self.rendezvous}."
        return None

    def _late_ranks(self, heartbeats: dict[int, bytes]) -> list[int]:
        """The ranks that have started fewer collectives than rank 0. A heartbeat ends with that count."""
        return [rank for rank, heartbeat in heartbeats.items() if int(heartbeat.split()[-1]) < self.progress]
