"""Typed access to a config's values."""

from typing import Any

from eightfold.errors import EightfoldError


class Fields:
    """A null counts as absent, and a wrong value is an error that names its key."""

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, dict):
            raise EightfoldError(f"{where} should be an object, not {values!r}.")
        self.values, self.where = values, where

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        if least == 0 and self.get(key, default) == 0:
            return 0
        value = self.number(key, default)
        if value != int(value) or value >= 2**31:
            raise EightfoldError(f"{key} in {self.where} should be a whole number below 2^31, not {value!r}.")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if value is None:
            raise EightfoldError(f"{self.where} has no {key}.")
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e300:
            raise EightfoldError(f"{key} in {self.where} should be a positive number, not {value!r}.")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise EightfoldError(f"{key} in {self.where} should be true or false, not {value!r}.")
        return bool(value)

    def integers(self, key: str) -> list[int]:
        values = self.get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
            raise EightfoldError(f"{key} in {self.where} should be a list of integers, not {values!r}.")
        return values

    def entry(self, key: str, layer: int, default: Any) -> Any:
        """From a list with an entry for each layer. An empty list counts as absent."""
        values = self.get(key, [])
        if not isinstance(values, list) or 0 < len(values) <= layer:
            raise EightfoldError(
                f"{key} in {self.where} should have an entry for each layer, not {values!r}."
            )
        return values[layer] if values else default

    def require(self, key: str, supported: Any) -> None:
        if (value := self.get(key, supported)) != supported:
            raise EightfoldError(
                f"{key} {value!r} in {self.where} is not supported; Eightfold has {supported!r}."
            )
