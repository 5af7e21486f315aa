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
from eightfold.parallel.processes import Processes
from eightfold.parallel.rendezvous import CLOSED, TICK, Rendezvous, declare_end, declared_end
from eightfold.process import exit_with_children

_ECHO_SECONDS = 2


def serve_as(rendezvous: Rendezvous, rank: int, work: Callable[[ConnectedControlPlane], None]) -> NoReturn:
    """Runs `work` in a process of its own, and reports how it failed."""
    with suppress(RuntimeError):  # the store's: rank 0 is gone, and there is nobody to tell
        store = rendezvous.connect()
        control = ConnectedControlPlane(rendezvous, store, rank, int(store.get("size")))
        threading.Thread(target=_beat, args=(rendezvous, control), daemon=True).start()
        try:
            work(control)
        except CollectiveError as error:
            time.sleep(_ECHO_SECONDS)  # another rank's failure, if that is what it was, should come first
            declare_end(store, f"Rank {rank} cannot communicate: {error}")
        except EightfoldError as error:
            declare_end(store, f"Rank {rank}: {error}")
        except Exception as error:
            if declared_end(store) is None:
                traceback.print_exc()
            declare_end(store, f"Rank {rank} failed: {summarize(error)}")
    exit_with_children()


def _beat(rendezvous: Rendezvous, control: ConnectedControlPlane) -> None:
    with suppress(RuntimeError):
        store = rendezvous.connect()
        for beat in count():
            store.set(f"beat/{control.group.rank}", f"{beat} {control.progress}")
            time.sleep(TICK)
    exit_with_children()


def mind(rendezvous: Rendezvous, machine: int, start: Callable[[Any, Processes, str], None]) -> None:
    """Calls `start(store, processes, this machine's address)`, and waits for the engine's end."""
    processes, address = Processes(), rendezvous.own_address()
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
                    declare_end(store, death)
                time.sleep(TICK)
        except (EightfoldError, KeyboardInterrupt) as error:
            why = str(error) or "It was interrupted."
            declare_end(store, f"The machine with node_rank {machine} left. {why}")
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
        return declared_end(store)
    finally:
        os.dup2(errors, 2)
        os.close(errors)
