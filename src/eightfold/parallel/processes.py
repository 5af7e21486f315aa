"""The processes of one machine's ranks."""

import os
import signal

from eightfold.process import Child, describe_exit

_STDERR = 2


class RankProcesses:
    def __init__(self) -> None:
        self._by_rank: dict[int, Child] = {}

    def start(self, rank: int, module: str, arguments: object, threads: int) -> None:
        """Calls `main(connection, arguments)` in `module`."""
        # PyTorch would print a stack trace for every connection that a failure elsewhere breaks.
        defaults = {"OMP_NUM_THREADS": str(threads), "TORCH_CPP_LOG_LEVEL": "ERROR"}
        environment = defaults | dict(os.environ) | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        # Standard output is kept for results.
        self._by_rank[rank] = Child(module, arguments, output=_STDERR, environment=environment)

    def describe_death(self) -> str | None:
        """None while every rank is alive."""
        for rank, child in list(self._by_rank.items()):
            status = child.wait(0)
            if status is not None:
                hint = " The machine may have run out of memory." if status == -signal.SIGKILL else ""
                return f"Rank {rank} died ({describe_exit(status)}).{hint}"
        return None

    def kill(self) -> None:
        """Ranks hold nothing worth saving, and an orderly exit can hang in a collective."""
        children = list(self._by_rank.values())
        for child in children:
            child.kill()
        for child in children:
            child.stop(timeout=10)  # a hung driver can keep a killed process alive
        self._by_rank = {}
