"""Every rank but the first, and the process that minds them on another machine."""

import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from eightfold.errors import EightfoldError, summarize
from eightfold.parallel.backends import CollectiveError
from eightfold.parallel.control_plane import ConnectedControlPlane
from eightfold.parallel.processes import RankProcesses
from eightfold.parallel.rendezvous import CLOSED, POLL_SECONDS, Rendezvous, get_stop_reason, set_stop_reason
from eightfold.process import exit_with_children

_ECHO_SECONDS = 2


def run_follower_rank(
    rendezvous: Rendezvous, rank: int, work: Callable[[ConnectedControlPlane], None]
) -> NoReturn:
    """Runs `work` in a process of its own, and reports how it failed."""
    with suppress(RuntimeError):  # the store's: rank 0 is gone, and there is nobody to tell
        store = rendezvous.connect()
        control = ConnectedControlPlane(rendezvous, store, rank, int(store.get("size")))
        threading.Thread(target=_beat, args=(rendezvous, control), daemon=True).start()
        try:
            work(control)
        except CollectiveError as error:
            time.sleep(_ECHO_SECONDS)  # another rank's failure, if that is what it was, should come first
            set_stop_reason(store, f"Rank {rank} cannot communicate: {error}")
        except EightfoldError as error:
            set_stop_reason(store, f"Rank {rank}: {error}")
        except Exception as error:
            if get_stop_reason(store) is None:
                traceback.print_exc()
            set_stop_reason(store, f"Rank {rank} failed: {summarize(error)}")
    exit_with_children()


def _beat(rendezvous: Rendezvous, control: ConnectedControlPlane) -> None:
    with suppress(RuntimeError):
        store = rendezvous.connect()
        for beat in count():
            store.set(f"beat/{control.group.rank}", f"{beat} {control.progress}")
            time.sleep(POLL_SECONDS)
    exit_with_children()


def supervise_machine(
    rendezvous: Rendezvous, machine: int, start: Callable[[Any, RankProcesses, str], None]
) -> None:
    """Calls `start(store, processes, this machine's address)`, and waits for the engine's end."""
    processes, address = RankProcesses(), rendezvous.own_address()
    try:
        store = rendezvous.connect()
        if store.add(f"machine/{machine}", 1) > 1:
            raise EightfoldError(
                f"The engine at {rendezvous} has a machine with node_rank {machine} already."
            )
        store.add("came", 1)
        try:
            start(store, processes, address)
            while (end := _look_quietly(store)) is None:
                if death := processes.death():
                    set_stop_reason(store, death)
                time.sleep(POLL_SECONDS)
        except (EightfoldError, KeyboardInterrupt) as error:
            why = str(error) or "It was interrupted."
            set_stop_reason(store, f"The machine with node_rank {machine} left. {why}")
            store.add("left", 1)
            raise
        store.add("left", 1)
    except RuntimeError as error:
        raise EightfoldError(f"Rank 0, at {rendezvous}, is gone.") from error
    finally:
        processes.kill()
    if end != CLOSED:
        raise EightfoldError(end)


def _look_quietly(store: Any) -> str | None:
    """If rank 0 is gone, the store prints a C++ stack trace before it raises."""
    errors = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        return get_stop_reason(store)
    finally:
        os.dup2(errors, 2)
        os.close(errors)
