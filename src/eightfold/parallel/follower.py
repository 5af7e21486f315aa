"""The followers: every rank but rank 0, and the process that supervises them on another machine."""

import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NoReturn

from eightfold.errors import EightfoldError, summarize
from eightfold.parallel.backends import CollectiveError
from eightfold.parallel.control_plane import ConnectedControlPlane
from eightfold.parallel.processes import RankProcesses
from eightfold.parallel.rendezvous import (
    CLOSED,
    MACHINES_JOINED,
    MACHINES_LEFT,
    POLL_SECONDS,
    Rendezvous,
    Store,
    get_stop_reason,
    heartbeat_key,
    set_stop_reason,
)
from eightfold.process import exit_with_children

_ROOT_CAUSE_SECONDS = 2  # how long to wait for another rank to report why a collective broke


def run_follower_rank(
    rendezvous: Rendezvous, rank: int, work: Callable[[ConnectedControlPlane], None]
) -> NoReturn:
    """Runs `work`, tells rank 0 if it fails, and ends this process."""
    with suppress(RuntimeError):  # the store raises this when rank 0 is gone, so there is nobody to tell
        store = rendezvous.connect()
        control = ConnectedControlPlane(rendezvous, store, rank, int(store.get("size")))
        threading.Thread(target=_send_heartbeats, args=(rendezvous, control), daemon=True).start()
        try:
            work(control)
        except CollectiveError as error:
            time.sleep(_ROOT_CAUSE_SECONDS)
            set_stop_reason(store, f"Rank {rank} cannot communicate: {error}")
        except EightfoldError as error:
            set_stop_reason(store, f"Rank {rank}: {error}")
        except Exception as error:
            if get_stop_reason(store) is None:
                traceback.print_exc()
            set_stop_reason(store, f"Rank {rank} failed: {summarize(error)}")
    exit_with_children()


def _send_heartbeats(rendezvous: Rendezvous, control: ConnectedControlPlane) -> None:
    """Ends this process when rank 0 is gone."""
    with suppress(RuntimeError):
        store = rendezvous.connect()
        for beat in count():
            store.set(heartbeat_key(control.group.rank), f"{beat} {control.progress}")
            time.sleep(POLL_SECONDS)
    exit_with_children()


def supervise_machine(
    rendezvous: Rendezvous, node_rank: int, start_ranks: Callable[[Store, RankProcesses, str], None]
) -> None:
    """Calls `start_ranks(store, processes, this machine's address)`, and waits until the engine stops."""
    processes = RankProcesses()
    address = rendezvous.own_address()
    try:
        store = rendezvous.connect()
        if store.add(f"machine/{node_rank}", 1) > 1:
            raise EightfoldError(
                f"The engine at {rendezvous} has a machine with node_rank {node_rank} already."
            )
        store.add(MACHINES_JOINED, 1)
        try:
            start_ranks(store, processes, address)
            stop_reason = _wait_for_stop(store, processes)
        except (EightfoldError, KeyboardInterrupt) as error:
            why = str(error) or "It was interrupted."
            set_stop_reason(store, f"The machine with node_rank {node_rank} left. {why}")
            store.add(MACHINES_LEFT, 1)
            raise
        store.add(MACHINES_LEFT, 1)
    except RuntimeError as error:
        raise EightfoldError(f"Rank 0, at {rendezvous}, is gone.") from error
    finally:
        processes.kill()
    if stop_reason != CLOSED:
        raise EightfoldError(stop_reason)


def _wait_for_stop(store: Store, processes: RankProcesses) -> str:
    """Returns the stop reason. If one of this machine's ranks dies, that becomes the reason."""
    while True:
        reason = _get_stop_reason_quietly(store)
        if reason is not None:
            return reason
        if death := processes.describe_death():
            set_stop_reason(store, death)
        time.sleep(POLL_SECONDS)


def _get_stop_reason_quietly(store: Store) -> str | None:
    """If rank 0 is gone, the store prints a C++ stack trace before it raises. This hides the trace."""
    saved_stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as devnull:
            os.dup2(devnull.fileno(), 2)
        return get_stop_reason(store)
    finally:
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)
