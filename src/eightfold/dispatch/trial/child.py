"""The child process in which trials run, so that a kernel that crashes or hangs cannot harm the engine.

`TrialProcess` is the engine's handle on it, and `main` is what it runs. The engine sends pickled jobs. The
child answers in JSON: "started" when it has a job, "running" around each run of the kernel, then the verdict.
"""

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
from eightfold.dispatch.libraries import BrokenLibrary
from eightfold.dispatch.store import cache_folder
from eightfold.dispatch.trial.run import Job, NotCapturable, compile_only, run_trial
from eightfold.dispatch.trial.verdicts import Timed, Verdict
from eightfold.errors import summarize
from eightfold.process import Child, describe_exit

IN_TRIAL = "EIGHTFOLD_IN_TRIAL"  # an environment variable that is set in the child
_IDLE_SECONDS = 30  # after this long without a job, the child exits to free its GPU memory
_SETUP_SECONDS = 600.0  # the time limit for all but the kernel's own run: imports, compilers, references
_OUT_OF_MEMORY = ("out of memory", "alloc_failed", "can't allocate memory")

Action = Literal["compile", "run"]


def new_log() -> Path:
    """An empty file for whatever trial processes print."""
    prefix = time.strftime("trials-%Y%m%d-%H%M%S-")
    folder = cache_folder() / "logs"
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
        self._device = device
        self._timeout = timeout
        self._child: Child | None = None
        self._cancelled = False

    def ask(self, action: Action, packed_job: bytes, log: Path) -> Verdict:
        # An idle child may be exiting at this very moment. If it does not take the job, start a new one.
        for _ in range(2):
            if self._cancelled:
                break
            if verdict := self._send_job(action, packed_job, log):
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
        """Makes `ask` return at once. Call it from another thread."""
        self._cancelled = True
        if child := self._child:
            child.kill()

    def _send_job(self, action: Action, packed_job: bytes, log: Path) -> Verdict | None:
        """Waits for the verdict. Returns None if the child exited without taking the job."""
        self._child = self._child or self._start(log)
        child = self._child
        started = False
        setup_limit = max(_SETUP_SECONDS, self._timeout)
        limit = setup_limit
        try:
            child.connection.send((action, packed_job))
            while child.connection.poll(limit):
                message = json.loads(child.connection.recv_bytes())
                started = True
                limit = self._timeout if message.get("running") else setup_limit
                if "verdict" in message:
                    if message["exiting"]:
                        self.stop()
                    verdict_class = Timed if "microseconds" in message["verdict"] else Verdict
                    return verdict_class(**message["verdict"])
        except (EOFError, OSError):
            child.wait(10)  # its own exit status says more than the one that our kill would give it
            status = self.stop()
            return _crash_verdict(status) if started else None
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
                __name__,
                self._timeout,
                output=output.fileno(),
                environment=environment,
            )


def _crash_verdict(status: int) -> Verdict:
    if status == -signal.SIGKILL:
        return Verdict(
            "its trial was killed, probably for lack of memory, and will be repeated", lasting=False
        )
    if -status in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        return Verdict("its trial was stopped from outside, and will be repeated", lasting=False)
    return Verdict(f"crashed its process ({describe_exit(status)})", whole_op=True)


class _JobLoop:
    """The child's side."""

    def __init__(self, parent: Connection, timeout: float) -> None:
        self._parent = parent
        self._timeout = timeout

    def serve(self) -> None:
        while self._parent.poll(_IDLE_SECONDS):
            try:
                action, packed = self._parent.recv()
            except EOFError:
                return
            self._send(started=True)
            verdict, tainted = self._judge(action, packed)
            sys.stdout.flush()
            self._send(verdict=asdict(verdict), exiting=tainted)
            if tainted:
                return

    def _send(self, **message: Any) -> None:
        self._parent.send_bytes(json.dumps(message).encode())

    def _judge(self, action: Action, packed: bytes) -> tuple[Verdict, bool]:
        """Returns the verdict, and whether this process may be corrupted and has to exit."""
        try:
            job: Job = pickle.loads(packed)
            if action == "run" and job.device.is_gpu:
                torch.cuda.set_device(job.device.torch)
                torch.cuda.empty_cache()
                torch.cuda.synchronize()
        except Exception as error:
            traceback.print_exc()
            return Verdict(f"its trial could not be set up: {summarize(error)}", lasting=False), False
        try:
            if action == "compile":
                return compile_only(job), False
            if job.stopwatch:
                with torch.inference_mode(), self._kernel_timeout(job):
                    return Timed(microseconds=job.stopwatch(job)), False
            with torch.inference_mode():
                verdict = run_trial(job, lambda: self._kernel_timeout(job))
            return verdict, "out of bounds" in (verdict.fault or "")
        except NotCapturable:
            return Verdict(capturable=False), True
        except BrokenLibrary as error:
            traceback.print_exc()
            return Verdict(str(error), whole_op=True, lasting=False), True
        except Exception as error:
            print(f"{job.op_name} kernel {job.kernel.label!r} on {job.problem}:", file=sys.stderr)
            traceback.print_exc()
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or _says_out_of_memory(error):
                return Verdict("memory ran out in its trial, which will be repeated", lasting=False), False
            lasting = not _is_environment_error(error)
            if action == "compile":
                return Verdict(f"does not compile: {summarize(error)}", lasting=lasting), False
            fatal = _gpu_error() if job.device.is_gpu else None
            if fatal:
                return Verdict(f"crashed: {summarize(fatal)}", whole_op=True), True
            return Verdict(f"raised {summarize(error)}", lasting=lasting), False

    @contextmanager
    def _kernel_timeout(self, job: Job) -> Iterator[None]:
        """A library may compile in any call. So only its work on the GPU has the kernel's time limit."""
        if job.device.is_gpu:
            torch.cuda.synchronize()
        if job.kernel.library:
            yield
            with self._timed_until_idle(job.device):
                pass
        else:
            with self._timed_until_idle(job.device):
                yield

    @contextmanager
    def _timed_until_idle(self, device: Device) -> Iterator[None]:
        self._send(running=True)
        # This timer ends the process even if the engine is gone and a hung kernel holds the GIL.
        faulthandler.dump_traceback_later(self._timeout + 5, exit=True)
        try:
            yield
            if device.is_gpu:
                torch.cuda.synchronize()
        finally:
            faulthandler.cancel_dump_traceback_later()
            self._send(running=False)


def _says_out_of_memory(error: Exception) -> bool:
    return any(words in str(error).lower() for words in _OUT_OF_MEMORY)


def _is_environment_error(error: BaseException | None) -> bool:
    """A missing file, package or C compiler. Fixing it leaves the verdict's key as it is, so do not cache."""
    if error is None:
        return False
    own = isinstance(error, OSError | ImportError | SubprocessError) or "C compiler" in str(error)
    return own or _is_environment_error(error.__cause__)


def _gpu_error() -> Exception | None:
    """An illegal access breaks the CUDA context for good, which an ordinary exception does not."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        return error
    return None


def main(parent: Connection, timeout: float) -> None:
    faulthandler.enable()
    warnings.filterwarnings("ignore", "Synchronization debug mode")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _JobLoop(parent, timeout).serve()
    os._exit(0)  # an orderly exit can hang in a broken CUDA context
