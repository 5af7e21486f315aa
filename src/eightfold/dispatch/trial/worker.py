"""The engine's end of a trial process: starts it, gives it jobs, and notices when it dies or hangs."""

import json
import os
import signal
import tempfile
import time
from pathlib import Path
from typing import Literal

from eightfold.dispatch.hardware.device import Device
from eightfold.dispatch.store import cache_folder
from eightfold.dispatch.trial.verdicts import Timed, Verdict
from eightfold.process import Child, describe_exit

_PATIENCE = 600.0  # seconds for all that is not the kernel's own run: imports, compilers, references
IN_TRIAL = "EIGHTFOLD_IN_TRIAL"


def new_log() -> Path:
    """An empty file for whatever trial processes print."""
    prefix, folder = time.strftime("trials-%Y%m%d-%H%M%S-"), cache_folder() / "logs"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(".log", prefix, folder)
    except OSError:
        descriptor, name = tempfile.mkstemp(".log", f"eightfold-{prefix}")
    os.close(descriptor)
    return Path(name)


class Worker:
    """One long-lived child, started when it is first needed and again only after a fault."""

    def __init__(self, device: Device, timeout: float) -> None:
        self._device, self._timeout = device, timeout
        self._child: Child | None = None
        self._cancelled = False

    def ask(self, verb: Literal["compile", "run"], packed_job: bytes, log: Path) -> Verdict:
        # A child that was idle may be leaving just now, so one that never takes the job is given a successor.
        for _ in range(2):
            if self._cancelled:
                break
            if verdict := self._converse(verb, packed_job, log):
                return verdict
        return Verdict("the trial process would not start", lasting=False)

    def stop(self) -> int:
        """Returns the child's exit status."""
        if self._child is None:
            return 0
        child = self._child
        self._child = None
        return child.stop() or 0

    def cancel(self) -> None:
        """From another thread: makes `ask` return at once."""
        self._cancelled = True
        if child := self._child:
            child.kill()

    def _converse(self, verb: str, packed_job: bytes, log: Path) -> Verdict | None:
        """None if the child went away without taking the job."""
        self._child = self._child or self._start(log)
        child = self._child
        connection = child.connection
        started = running = False
        try:
            connection.send((verb, packed_job))
            while connection.poll(limit := self._timeout if running else max(_PATIENCE, self._timeout)):
                message = json.loads(connection.recv_bytes())
                started, running = True, message.get("running", False)
                if "verdict" in message:
                    if message["leaving"]:
                        self.stop()
                    return (Timed if "microseconds" in message["verdict"] else Verdict)(**message["verdict"])
        except (EOFError, OSError):
            child.wait(10)  # its own status says more than that of our kill
            status = self.stop()
            return _crash(status) if started else None
        except BaseException:
            self.stop()
            raise
        self.stop()
        return Verdict(f"hung for more than {limit:g} s", whole_op=True, timeout=limit) if started else None

    def _start(self, log: Path) -> Child:
        environment = os.environ | {IN_TRIAL: "1"}
        if self._device.is_gpu:
            environment.pop("TRITON_INTERPRET", None)
        log.parent.mkdir(parents=True, exist_ok=True)  # the cache may be deleted at any moment
        with log.open("ab") as output:
            return Child(
                "eightfold.dispatch.trial.child",
                self._timeout,
                output=output.fileno(),
                environment=environment,
            )


def _crash(status: int) -> Verdict:
    if status == -signal.SIGKILL:
        return Verdict(
            "its trial was killed, probably for want of memory, and will be held again", lasting=False
        )
    if -status in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        return Verdict("its trial was stopped from outside, and will be held again", lasting=False)
    return Verdict(f"crashed its process ({describe_exit(status)})", whole_op=True)
