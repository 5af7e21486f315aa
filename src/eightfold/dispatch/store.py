"""The cache folder, and entries in it that processes can share without locks."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from eightfold.config.rules import expand_home

FORMAT = 1


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "eightfold")
    return expand_home(os.environ.get("EIGHTFOLD_CACHE_DIR") or default)


class Store:
    """An entry is one JSON file, renamed into place. An entry that cannot be read counts as missing."""

    def __init__(self, name: str, field: str = "value") -> None:
        self._folder = cache_folder() / name
        self._field = field

    def read(self, key: str) -> Any:
        with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            entry = json.loads((self._folder / f"{key}.json").read_bytes())
            if entry["format"] == FORMAT and entry["checksum"] == _checksum(key, entry[self._field]):
                return entry[self._field]
        return None

    def write(self, key: str, value: Any) -> bool:
        """Returns whether the entry was written."""
        entry = {"format": FORMAT, self._field: value, "checksum": _checksum(key, value)}
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as private:
                draft = Path(private, "draft")
                draft.write_text(json.dumps(entry))
                draft.replace(self._folder / f"{key}.json")
            return True
        return False

    def clear(self) -> int:
        """Returns how many entries there were. Unlike `read` and `write`, it may raise `OSError`."""
        entries = list(self._folder.glob("*.json"))
        for entry in entries:
            entry.unlink(missing_ok=True)
        return len(entries)


def _checksum(key: str, value: object) -> str:
    """It covers the key too, so a file that was edited or copied from another key is ignored."""
    return hashlib.sha256(json.dumps([key, value], sort_keys=True).encode()).hexdigest()
