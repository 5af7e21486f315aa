"""Verdicts, and the cache on disk that lets each trial run only once."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from eightfold.dispatch.hardware.device import Device
from eightfold.dispatch.op import Problem
from eightfold.dispatch.store import Store

_COMPILER_SETTINGS = ("TRITON_OVERRIDE_ARCH", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None  # one line; None if the kernel passed
    whole_op: bool = False  # it crashed or hung, so it is set aside for every problem
    capturable: bool = True
    matrix_instructions: str = ""  # the tensor core instructions in its binaries, separated by spaces
    timeout: float | None = None  # if it hung, the time limit; with a longer limit it is tried again
    log: str | None = None
    lasting: bool = True  # False if the trial could not run, as when memory ran out; then it is not cached

    @property
    def broken_library(self) -> bool:
        """Its library does not import. No other fault covers every problem and yet is not cached."""
        return self.whole_op and not self.lasting


@dataclass(frozen=True)
class Timed(Verdict):
    """The result of a job that was timed without a fault. It is never cached."""

    microseconds: Sequence[float] = ()


def verdict_key(device: Device, op_name: str, kernel_name: str, source: str, problem: Problem | None) -> str:
    """If `problem` is None, the key of a verdict on the whole op. Identical GPUs share their verdicts."""
    card = replace(device, index=None if device.absent else 0)
    settings = [os.environ.get(name) for name in _COMPILER_SETTINGS]
    return hashlib.sha256(repr((card, settings, op_name, kernel_name, source, problem)).encode()).hexdigest()


class VerdictCache:
    """A failure to read or write only means that the trial runs again."""

    def __init__(self) -> None:
        self._store = Store("verdicts", "verdict")

    def read(self, key: str) -> Verdict | None:
        try:
            return Verdict(**self._store.read(key))
        except TypeError:  # there is no entry, or it has fields that this release lacks
            return None

    def write(self, key: str, verdict: Verdict) -> None:
        self._store.write(key, asdict(verdict))
