"""The one way to start a child interpreter: for trials, ranks, the server's engine and grammar checks.

A child is a fresh interpreter. A fork would inherit an initialized CUDA, and multiprocessing's spawn would
run the user's script again. Every child imports this module first, so it must stay cheap to import.
"""

import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn

_PARENT_POLL_SECONDS = 0.2


class Child:
    """A process that calls `main(connection, *arguments)` in `module`.

    It imports from the same paths as this process, and exits if this process dies. It has its own session,
    so Ctrl-C does not reach it, and the programs that it starts are killed with it.

    `output` is a file descriptor for its standard output and error, which it otherwise inherits.
    `environment` replaces `os.environ`. `grace_seconds` is how long it may outlive this process.
    """

    def __init__(
        self,
        module: str,
        *arguments: object,
        output: int | None = None,
        environment: Mapping[str, str] | None = None,
        grace_seconds: float = 0,
    ) -> None:
        pickled_arguments = pickle.dumps(arguments)
        variables = dict(os.environ if environment is None else environment)
        variables["PYTHONPATH"] = _import_paths()
        self.connection, child_end = Pipe()
        with child_end:
            self._process = _launch(module, child_end, output, variables, grace_seconds)
        self.pid = self._process.pid
        with suppress(OSError):  # it has died already, which the caller learns from `wait` or the connection
            self.connection.send_bytes(pickled_arguments)

    def wait(self, timeout: float | None = None) -> int | None:
        """Returns the exit status, negative for a signal, or None if it still runs after `timeout`."""
        try:
            return self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None

    def kill(self) -> None:
        """Kills the child and its own children, without waiting. Any thread may call this."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def stop(self, timeout: float | None = None) -> int | None:
        """Kills the child, closes the connection, and returns what `wait` does."""
        self.kill()
        self.connection.close()
        return self.wait(timeout)


def describe_exit(status: int) -> str:
    """Such as "exit status 1" or "Segmentation fault"."""
    if status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    return f"exit status {status}"


def exit_with_children() -> NoReturn:
    """For use in a child. It skips the interpreter's shutdown, which can hang on a broken GPU."""
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _import_paths() -> str:
    paths = [str(Path(path).absolute()) for path in sys.path]
    paths.append(str(Path(__file__).parents[1]))  # an import hook may have found this package
    return os.pathsep.join(paths)


def _launch(
    module: str, connection: Connection, output: int | None, environment: dict[str, str], grace_seconds: float
) -> subprocess.Popen[bytes]:
    descriptor = connection.fileno()
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, module, str(descriptor), str(os.getpid()), str(grace_seconds)],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=[descriptor],
        env=environment,
        start_new_session=True,
    )


def _run_child(module: str, connection: Connection, parent_pid: int, grace_seconds: float) -> None:
    threading.Thread(target=_exit_after_parent, args=(parent_pid, grace_seconds), daemon=True).start()
    os.set_inheritable(connection.fileno(), False)
    arguments = connection.recv()  # before the slow import, so that the parent's send does not block
    importlib.import_module(module).main(connection, *arguments)


def _exit_after_parent(parent_pid: int, grace_seconds: float) -> NoReturn:
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    time.sleep(grace_seconds)
    exit_with_children()


if __name__ == "__main__":
    _run_child(sys.argv[1], Connection(int(sys.argv[2])), int(sys.argv[3]), float(sys.argv[4]))
