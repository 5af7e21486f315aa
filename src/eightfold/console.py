"""Notices and progress bars. Both go to standard error, which leaves standard output to the results."""

import logging
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

COLUMNS = 100  # the width of a report

log = logging.getLogger("eightfold")
_active_bars: ContextVar["Progress | None"] = ContextVar("active_bars", default=None)
_muted: ContextVar[bool] = ContextVar("muted", default=False)


def notice(message: str) -> None:
    """Tells the user of a choice made for them. It is a warning, so it shows without any logging set-up."""
    if not _muted.get():
        log.warning("%s", message)


@contextmanager
def muted_notices() -> Iterator[None]:
    """For work that only tries something out, or that will be done again."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def status(message: str) -> None:
    """Says what a start-up is doing. It is not a warning, so only a server logs it. Others print it."""
    if any(isinstance(handler.formatter, TimestampFormatter) for handler in log.handlers):
        log.info("%s", message)
        return
    with suppress(OSError):  # nobody reads standard error any more
        print(message, file=sys.stderr, flush=True)


def show_notices() -> None:
    """Sets up logging for the commands. As a library, Eightfold leaves that to its caller."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    log.addHandler(handler)


class TimestampFormatter(logging.Formatter):
    """Such as `2026-01-31T09:30:00.123Z INFO Started in 8.0 s.`"""

    default_time_format = "%Y-%m-%dT%H:%M:%S"
    default_msec_format = "%s.%03dZ"

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self.converter = time.gmtime


def log_with_timestamps() -> None:
    """Sets up logging for a server's processes, in place of `show_notices`."""
    handler = logging.StreamHandler()
    handler.setFormatter(TimestampFormatter())
    log.handlers = [handler]
    log.setLevel(logging.INFO)


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def wrap(text: str, prefix: str = "", width: int = COLUMNS) -> str:
    """Breaks lines at spaces only, so that flags and paths can be copied. Later lines hang under `prefix`."""
    lines = textwrap.wrap(text, width - len(prefix), break_long_words=False, break_on_hyphens=False)
    return prefix + f"\n{' ' * len(prefix)}".join(lines)


@contextmanager
def progress(description: str, total: int, *, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. A nested bar shows below the outer one until it is done."""
    if outer := _active_bars.get():
        task = outer.add_task(description, total=total, visible=show)
        try:
            yield lambda amount: outer.advance(task, amount)
        finally:
            outer.remove_task(task)
        return

    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns()[:-1], TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not show, redirect_stdout=False) as bars:
        task = bars.add_task(description, total=total)
        token = _active_bars.set(bars if show else None)
        try:
            yield lambda amount: bars.advance(task, amount)
        finally:
            _active_bars.reset(token)
