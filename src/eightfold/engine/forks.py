"""Keeps a forked child from using or freeing its parent's engines.

The child shares the parent's sockets and has a copy of its GPU handles, but has none of its threads.
"""

import ctypes
import os
import weakref

import torch

from eightfold.errors import EightfoldError

_SPAWN = "Start the child with multiprocessing's 'spawn' method, and make its LLM there."

_engines: weakref.WeakSet[object] = weakref.WeakSet()
_thread_pool_pid: int | None = None  # the process in which an engine ran on several CPU threads


def require_owner(owner_pid: int) -> None:
    if os.getpid() != owner_pid:
        raise EightfoldError(
            f"This LLM belongs to process {owner_pid}, and cannot be used in a forked child. {_SPAWN}"
        )


def register_engine(engine: object) -> None:
    """Protects a new engine from later forks. Raises if an earlier fork would make the engine hang."""
    global _thread_pool_pid
    if torch.get_num_threads() > 1:
        # OpenMP's threads are gone in the child, and its first parallel operation waits for them for ever.
        if _thread_pool_pid not in (None, os.getpid()):
            raise EightfoldError(
                "This process was forked from one that had made an LLM, and PyTorch's CPU threads do not "
                f"survive a fork. {_SPAWN}"
            )
        _thread_pool_pid = os.getpid()
    _engines.add(engine)


def _never_free_inherited_engines() -> None:
    """Their C++ destructors would join threads that are gone, and shut down the parent's sockets.

    A Python reference would not do, because the interpreter drops those as it exits.
    """
    for engine in _engines:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_never_free_inherited_engines)
