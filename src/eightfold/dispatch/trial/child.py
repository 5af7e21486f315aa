"""The process in which trials run. It takes jobs from `worker.Worker` and answers in JSON."""

import faulthandler
import json
import os
import pickle
import resource
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from multiprocessing.connection import Connection
from subprocess import SubprocessError
from typing import Any

import torch

from eightfold.dispatch.hardware.device import Device
from eightfold.dispatch.trial.run import Job, NotCapturable, compile_only, run_trial
from eightfold.dispatch.trial.verdicts import Timed, Verdict
from eightfold.errors import summarize

_IDLE_SECONDS = 30  # then it leaves, and gives its GPU memory back
_OUT_OF_MEMORY = ("out of memory", "alloc_failed", "can't allocate memory")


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
