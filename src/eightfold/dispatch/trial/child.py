"""The process in which trials run. It takes jobs from `worker.TrialProcess` and answers in JSON."""

import faulthandler
import json
import os
import pickle
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import SubprocessError
from typing import Any, Literal

import torch

from eightfold.dispatch.hardware.device import Device
from eightfold.dispatch.store import cache_folder
from eightfold.dispatch.trial.run import Job, NotCapturable, compile_only, run_trial
from eightfold.dispatch.trial.verdicts import Timed, Verdict
from eightfold.errors import summarize
from eightfold.process import Child, describe_exit

_IDLE_SECONDS = 30  # then it leaves, and gives its GPU memory back
_OUT_OF_MEMORY = ("out of memory", "alloc_failed", "can't allocate memory")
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


class TrialProcess:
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


class _Child:
    def __init__(self, parent: Connection, timeout: float) -> None:
        self._parent, self._timeout = parent, timeout

    def serve(self) -> None:
        while self._parent.poll(_IDLE_SECONDS):
            try:
                verb, packed = self._parent.recv()
            except EOFError:
                return
            self._say(started=True)
            verdict, tainted = self._judge(verb, packed)
            sys.stdout.flush()
            self._say(verdict=asdict(verdict), leaving=tainted)
            if tainted:
                return

    def _say(self, **message: Any) -> None:
        self._parent.send_bytes(json.dumps(message).encode())

    def _judge(self, verb: str, packed: bytes) -> tuple[Verdict, bool]:
        """The verdict, and whether this process can no longer be trusted."""
        try:
            job: Job = pickle.loads(packed)
            if verb == "run" and job.device.is_gpu:
                torch.cuda.set_device(job.device.torch)
                torch.cuda.empty_cache()
                torch.cuda.synchronize()
        except Exception as error:
            traceback.print_exc()
            return Verdict(f"its trial could not be set up: {summarize(error)}", lasting=False), False
        try:
            if verb == "compile":
                return compile_only(job), False
            if job.stopwatch:
                with torch.inference_mode(), self._on_the_clock(job.device):
                    return Timed(microseconds=job.stopwatch(job)), False
            with torch.inference_mode():
                verdict = run_trial(job, lambda: self._on_the_clock(job.device))
            return verdict, "out of bounds" in (verdict.fault or "")
        except NotCapturable:
            return Verdict(capturable=False), True
        except Exception as error:
            print(f"{job.op.name} kernel {job.kernel.label!r} on {job.problem}:", file=sys.stderr)
            traceback.print_exc()
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or _says_out_of_memory(error):
                return Verdict("memory ran out in its trial, which will be held again", lasting=False), False
            lasting = not _blames_the_machine(error)
            if verb == "compile":
                return Verdict(f"does not compile: {summarize(error)}", lasting=lasting), False
            if job.device.is_gpu and (fatal := _gpu_error()):
                return Verdict(f"crashed: {summarize(fatal)}", whole_op=True), True
            return Verdict(f"raised {summarize(error)}", lasting=lasting), False

    @contextmanager
    def _on_the_clock(self, device: Device) -> Iterator[None]:
        if device.is_gpu:
            torch.cuda.synchronize()
        self._say(running=True)
        # In case the engine is gone and a hung kernel holds the GIL: this timer needs neither.
        faulthandler.dump_traceback_later(self._timeout + 5, exit=True)
        try:
            yield
            if device.is_gpu:
                torch.cuda.synchronize()
        finally:
            faulthandler.cancel_dump_traceback_later()
            self._say(running=False)


def _says_out_of_memory(error: Exception) -> bool:
    return any(words in str(error).lower() for words in _OUT_OF_MEMORY)


def _blames_the_machine(error: BaseException | None) -> bool:
    """A missing file, package or C compiler can be put right without any change that a verdict's key sees."""
    if error is None:
        return False
    own = isinstance(error, OSError | ImportError | SubprocessError) or "C compiler" in str(error)
    return own or _blames_the_machine(error.__cause__)


def _gpu_error() -> Exception | None:
    """An illegal access spoils the CUDA context for good; a mere exception does not."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        return error
    return None


def main(parent: Connection, timeout: float) -> None:
    faulthandler.enable()
    warnings.filterwarnings("ignore", "Synchronization debug mode")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _Child(parent, timeout).serve()
    os._exit(0)  # an orderly exit can hang in a spoilt CUDA context
