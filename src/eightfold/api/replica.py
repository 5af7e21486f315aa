"""One replica as its parent sees it: an engine's process, which is started again if it dies."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from eightfold.api.messages import (
    CLOSING_SECONDS,
    AdapterLoaded,
    Channel,
    Command,
    EngineInfo,
    Report,
    SchedulerStats,
    Start,
    TrialsDone,
)
from eightfold.config.engine_options import EngineOptions
from eightfold.config.lora_request import LoRARequest
from eightfold.errors import EightfoldError
from eightfold.process import Child

# The wait before each restart in a row. After the last, the replica is given up.
_RESTART_DELAYS = (1, 2, 4, 8, 16)
_STABLE_SECONDS = 600  # once a process has served for this long, earlier crashes no longer count


class Exited(NamedTuple):
    """The last event of a process."""

    error: EightfoldError | None  # the process's own account, if it sent one
    exit_description: str  # a sentence about its exit status

    @property
    def cause(self) -> str:
        return str(self.error or self.exit_description)


Event = TrialsDone | EngineInfo | Report | AdapterLoaded | Exited


class Replica:
    """`on_event` runs in the thread that listens to the process. Call all methods from one other thread."""

    def __init__(
        self, index: int, options: EngineOptions, kernels: bytes, on_event: Callable[["Replica", Event], None]
    ) -> None:
        self.index = index
        self.state: Literal["starting", "serving", "stopped"] = "starting"
        self.restarts = 0
        self._preemptions = 0
        self._earlier_preemptions = 0  # in its dead processes
        self._options = options
        self._kernels = kernels
        self._on_event = on_event
        self._restarts_in_a_row = 0
        self._serving_since = 0.0
        self._closing = False

    def launch(self, adapters: Sequence[LoRARequest]) -> None:
        """Starts a process, which imports its libraries and then waits for `start`."""
        self.state = "starting"
        # Progress bars from several processes would overwrite each other on a terminal.
        environment = os.environ | {"TERM": "dumb"} if self.index else None
        process = Child(
            "eightfold.api.engine_process",
            self._options,
            list(adapters),
            self._kernels,
            environment=environment,
            grace_seconds=CLOSING_SECONDS,
        )
        self.process = process
        self._channel = Channel(process.connection)
        self._last_error: EightfoldError | None = None

        def on_message(message: TrialsDone | EngineInfo | Report | AdapterLoaded | EightfoldError) -> None:
            if isinstance(message, EightfoldError):
                self._last_error = message
            else:
                self._on_event(self, message)

        def on_close() -> None:
            if self._closing:
                return
            description = _describe_exit(process.wait(0.5))
            process.kill()
            self._on_event(self, Exited(self._last_error, description))
            process.wait()

        self._listener = self._channel.listen(on_message, on_close)

    def start(self, delay_seconds: float = 0) -> None:
        self._channel.send(Start(self.index, self.restarts, delay_seconds))

    def send(self, command: Command) -> None:
        """Drops the command unless the replica serves."""
        if self.state == "serving":
            self._channel.send(command)

    def with_total_preemptions(self, stats: SchedulerStats) -> SchedulerStats:
        """Adds the preemptions of this replica's dead processes, because a counter must never fall."""
        self._preemptions = self._earlier_preemptions + stats.preemptions
        return stats._replace(preemptions=self._preemptions)

    def reject(self, reason: str) -> None:
        """Kills a process that has started but is unfit to serve. An `Exited` follows."""
        self._last_error = EightfoldError(reason)
        self.process.kill()

    def mark_serving(self, info: EngineInfo) -> None:
        self.info = info
        self.state = "serving"
        self._serving_since = time.monotonic()

    def mark_stopped(self) -> None:
        """Call it on `Exited`."""
        if self.state == "serving" and time.monotonic() - self._serving_since >= _STABLE_SECONDS:
            self._restarts_in_a_row = 0
        self.state = "stopped"
        self._earlier_preemptions = self._preemptions
        self._channel.close()

    def restart(self, adapters: Sequence[LoRARequest]) -> str:
        """Starts a stopped replica again, unless it keeps crashing. Returns a sentence that says which."""
        if self._restarts_in_a_row == len(_RESTART_DELAYS):
            return f"After {self._restarts_in_a_row} restarts in a row, it is not started again."
        delay = _RESTART_DELAYS[self._restarts_in_a_row]
        self._restarts_in_a_row += 1
        self.restarts += 1
        try:
            self.launch(adapters)
        except OSError as error:  # such as too many processes or open files
            self.state = "stopped"
            return f"It cannot be started again: {error}."
        self.start(delay)
        return f"Starting it again (attempt {self._restarts_in_a_row} of {len(_RESTART_DELAYS)})."

    def ask_to_exit(self) -> None:
        self._closing = True
        self._channel.shut_down()

    def wait_for_exit(self) -> None:
        """Call it after `ask_to_exit`."""
        if self.state == "serving":  # it gets time to tell the other machines
            self.process.wait(CLOSING_SECONDS)
        self.process.kill()
        self._listener.join()
        self.process.stop()
        self.state = "stopped"


def _describe_exit(status: int | None) -> str:
    if status is not None and status < 0:
        hint = ", perhaps because memory ran out" if -status == signal.SIGKILL else ""
        return f"Its process ended by signal {-status} ({signal.strsignal(-status)}){hint}."
    return "The log has the cause."
