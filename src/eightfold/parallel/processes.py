"""The processes of one machine's ranks."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path


class Processes:
    """Each is a fresh interpreter: a fork would inherit CUDA, and multiprocessing would rerun the script."""

    def __init__(self) -> None:
        self._by_rank: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, rank: int, module: str, given: bytes, threads: int) -> None:
        """Runs `module`, with `given` on its standard input."""
        paths = [*(str(Path(path).absolute()) for path in sys.path), str(Path(__file__).parents[2])]
        # PyTorch would print a stack trace for every connection that a failure elsewhere breaks.
        defaults = {"OMP_NUM_THREADS": str(threads), "TORCH_CPP_LOG_LEVEL": "ERROR"}
        fixed = {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        with tempfile.TemporaryFile() as file:
            file.write(given)
            file.seek(0)
            self._by_rank[rank] = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=file,
                stdout=2,  # standard output is for results
                env=defaults | dict(os.environ) | fixed,
                start_new_session=True,  # so that Ctrl-C is rank 0's to handle
            )

    def death(self) -> str | None:
        for rank, process in list(self._by_rank.items()):
            if (status := process.poll()) is not None:
                cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                hint = " The machine may have run out of memory." if status == -signal.SIGKILL else ""
                return f"Rank {rank} died ({cause}).{hint}"
        return None

    def kill(self) -> None:
        """Ranks hold nothing worth saving, and an orderly exit can hang in a collective."""
        processes = list(self._by_rank.values())
        for process in processes:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        for process in processes:
            with suppress(subprocess.TimeoutExpired):  # a wedged driver can hold one up
                process.wait(10)
        self._by_rank = {}
