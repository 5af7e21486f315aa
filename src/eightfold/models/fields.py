"""Typed access to the values of a model's config."""

from typing import Any

from eightfold.config.rules import BOOLEAN, Rule, integer, invalid, list_of, number, positive_number
from eightfold.errors import EightfoldError


def _whole_float_as_int(value: Any) -> Any:
    """Some configs write 4096 as 4096.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


_COUNT_FROM = {least: integer(least, 2**31 - 1).before(_whole_float_as_int) for least in (0, 1)}
_POSITIVE_NUMBER = positive_number(1e300)
_NUMBER_FROM_ZERO = number(0, 1e300)
_INTEGERS = list_of("a list of integers", Rule("an integer", int))


class Fields:
    """A null counts as absent, and a wrong value raises an error that names its key."""

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, dict):
            raise invalid(where, "an object", values)
        self.values = values
        self.where = where

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        """`least` is 0 or 1."""
        return int(self._checked(key, default, _COUNT_FROM[least]))

    def number(self, key: str, default: float | None = None, *, may_be_zero: bool = False) -> float:
        return float(self._checked(key, default, _NUMBER_FROM_ZERO if may_be_zero else _POSITIVE_NUMBER))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._checked(key, default, BOOLEAN))

    def integers(self, key: str) -> list[int]:
        return list(self._checked(key, [], _INTEGERS))

    def entry(self, key: str, layer: int, default: Any) -> Any:
        """Reads from a list that has an entry for each layer. An empty list counts as absent."""
        values = self.get(key, [])
        if values == []:
            return default
        if not isinstance(values, list) or layer >= len(values):
            raise invalid(f"{key} in {self.where}", "a list with an entry for each layer", values)
        return values[layer]

    def require(self, key: str, supported: Any) -> None:
        """With `supported` None, the key must be absent."""
        value = self.get(key, supported)
        if value != supported:
            alternative = " for this architecture" if supported is None else f"; Eightfold has {supported!r}"
            raise EightfoldError(f"{key} {value!r} in {self.where} is not supported{alternative}.")

    def require_entries(self, key: str, supported: tuple[Any, ...]) -> None:
        """Checks every entry of a list that has one for each layer."""
        entries = self.get(key, [])
        if not isinstance(entries, list):
            raise invalid(f"{key} in {self.where}", "a list with an entry for each layer", entries)
        for entry in entries:
            if entry not in supported:
                choices = " and ".join(map(repr, supported))
                raise EightfoldError(f"{key} has {entry!r}; for this architecture, Eightfold has {choices}.")

    def _checked(self, key: str, default: Any, rule: Rule) -> Any:
        value = self.get(key, default)
        if value is None:
            raise EightfoldError(f"{self.where} has no {key}.")
        return rule.check(f"{key} in {self.where}", value)
