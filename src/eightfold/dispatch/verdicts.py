"""What trials found, kept on disk so that each runs once.

A verdict is one JSON file, renamed into place, so processes can share the cache without locks.
"""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from eightfold.dispatch.device import Device
from eightfold.dispatch.op import Op, Problem

FORMAT = 1
_COMPILER_SETTINGS = ("TRITON_OVERRIDE_ARCH", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None  # one line; None if the kernel passed
    whole_op: bool = False  # it crashed or hung, so it is set aside for every problem
    capturable: bool = True
    matrix_instructions: str = ""  # those in its binaries, with spaces between
    timeout: float | None = None  # the limit that a hang ran into; a longer one earns a new trial
    log: str | None = None
    lasting: bool = True  # False if the trial could not be held, as when memory ran out


def cache_folder() -> Path:
    beside_pytorchs = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "eightfold")
    chosen = os.environ.get("EIGHTFOLD_CACHE_DIR") or beside_pytorchs
    return Path(os.path.expanduser(chosen))  # noqa: PTH111 (unlike pathlib's, it never raises)


def verdict_key(device: Device, op: Op, kernel_name: str, source: str, problem: Problem | None) -> str:
    """With no problem, the key of a verdict on the whole op. Like cards in one machine share verdicts."""
    card = replace(device, index=None if device.absent else 0)
    settings = [os.environ.get(name) for name in _COMPILER_SETTINGS]
    return hashlib.sha256(repr((card, settings, op.name, kernel_name, source, problem)).encode()).hexdigest()


class VerdictCache:
    """Whatever goes wrong here costs a new trial, and nothing else."""

    def __init__(self) -> None:
        self._folder = cache_folder() / "verdicts"

    def read(self, key: str) -> Verdict | None:
        try:
            entry = json.loads((self._folder / f"{key}.json").read_bytes())
            if entry["format"] == FORMAT and entry["checksum"] == _checksum(key, entry["verdict"]):
                return Verdict(**entry["verdict"])
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            pass
        return None

    def write(self, key: str, verdict: Verdict) -> None:
        entry = {"format": FORMAT, "verdict": asdict(verdict), "checksum": _checksum(key, asdict(verdict))}
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as private:
                draft = Path(private, "verdict")
                draft.write_text(json.dumps(entry))
                draft.replace(self._folder / f"{key}.json")


def _checksum(key: str, verdict: object) -> str:
    """It covers the key too, so a file that was edited, or copied from another key, is not believed."""
    return hashlib.sha256(json.dumps([key, verdict], sort_keys=True).encode()).hexdigest()
