"""Standard output and error for a server, which must keep running whether or not anything reads them."""

import atexit
import io
import logging
import os
import sys
import threading
from contextlib import suppress
from typing import TextIO

from eightfold.console import log

_MAX_WAITING_BYTES = 2**20
_DRAIN_SECONDS = 1


class _BackgroundStream(io.TextIOBase):
    """A thread does the writing. If it falls too far behind, text is dropped, and a line later says so."""

    encoding = "utf-8"

    def __init__(self, stream: TextIO) -> None:
        self._descriptor = stream.fileno()
        self._waiting = bytearray()  # includes what is being written
        self._dropped_lines = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_for_ever, daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        with self._changed:
            if len(self._waiting) > _MAX_WAITING_BYTES:
                self._dropped_lines += text.count("\n")
            else:
                self._waiting += text.encode(errors="backslashreplace")
                self._changed.notify_all()
        return len(text)

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, _DRAIN_SECONDS)

    def _write_for_ever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                data = bytes(self._waiting)
            done = len(data)
            with suppress(OSError):  # a closed pipe or a full disk loses the text, and nothing else
                done = os.write(self._descriptor, data)
            with self._changed:
                del self._waiting[:done]
                if self._dropped_lines:
                    report = (
                        f"note: {self._dropped_lines} lines were dropped while nothing read this stream.\n"
                    )
                    self._waiting += report.encode()
                    self._dropped_lines = 0
                self._changed.notify_all()


def never_block_on_output() -> None:
    """From now on, printing and logging in this process return at once."""
    sys.stdout = _BackgroundStream(sys.stdout)
    sys.stderr = _BackgroundStream(sys.stderr)
    for handler in log.handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(sys.stderr)
    atexit.register(drain_output)


def drain_output() -> None:
    """Gives the buffered text a moment to be written. Call it before `os._exit`."""
    for stream in (sys.stderr, sys.stdout):
        if isinstance(stream, _BackgroundStream):
            stream.drain()
