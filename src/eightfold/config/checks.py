"""Checks on the values that users pass."""

import json
import math
import numbers
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from eightfold.errors import EightfoldError, did_you_mean, one_line


def plain(value: Any) -> Any:
    """A NumPy or PyTorch scalar or array as Python's own types. Any other value is returned as it is."""
    is_array = isinstance(getattr(value, "ndim", None), int) and hasattr(value, "tolist")
    return value.tolist() if is_array else value


def make_fields_plain(record: Any) -> None:
    """For a dataclass. NumPy's scalars overflow in comparisons, and cannot go to other ranks as JSON."""
    for field in fields(record):
        setattr(record, field.name, plain(getattr(record, field.name)))


class Checks:
    """Each method returns the value as a plain Python type, or raises an error that names it."""

    def __init__(self, error: type[EightfoldError]) -> None:
        self._error = error

    def refuse(self, name: str, wanted: str, value: Any) -> EightfoldError:
        return self._error(f"{name} must be {wanted}, not {repr(value)[:80]}.")

    def integer(self, name: str, value: Any, low: int, high: float = math.inf) -> int:
        value = plain(value)
        if (
            isinstance(value, bool)
            or not isinstance(value, numbers.Integral)
            or not low <= int(value) <= high
        ):
            limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise self.refuse(name, f"an integer {limits}", value)
        return int(value)

    def number(self, name: str, value: Any, low: float, high: float, *, above_low: bool = False) -> float:
        value = plain(value)
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not real or not low <= value <= high or (above_low and value == low):
            limits = f"above {low:g} and at most {high:g}" if above_low else f"from {low:g} to {high:g}"
            raise self.refuse(name, f"a number {limits}", value)
        return float(min(max(value, -1e300), 1e300))  # an integer may be too large for a float

    def flag(self, name: str, value: Any) -> bool:
        value = plain(value)
        if value not in (True, False):
            raise self.refuse(name, "True or False", value)
        return bool(value)

    def choice(self, name: str, value: Any, options: Collection[str]) -> str:
        if not isinstance(value, str) or value not in options:
            raise self.refuse(name, f"one of {', '.join(options)}", value)
        return value

    def parsed(self, name: str, value: Any) -> Any:
        """Text is parsed as JSON; any other value is returned as it is."""
        try:
            return json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise self._error(f"{name} is not valid JSON: {one_line(error)}") from error

    def keywords(self, kind: str, given: Collection[str], record: Any) -> None:
        """Refuses names that are not fields of the dataclass `record`."""
        known = [field.name for field in fields(record)]
        for name in given:
            if name not in known:
                raise self._error(f"Unknown {kind} {name!r}.{did_you_mean(name, known)}")
