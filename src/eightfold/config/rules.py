"""The one validator for options, sampling parameters and a checkpoint's config. Pydantic does the checking.

A dataclass declares each field with `option(default, rule, help)` and calls `validate(self)`. The command
line builds its flags from the same declaration. Any other value is checked with `rule.check(name, value)`.
"""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictFloat,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationError,
)

from eightfold.errors import EightfoldError, did_you_mean, one_line


@dataclass(frozen=True)
class Rule:
    """The values that are allowed, and the conversions that apply to them."""

    wanted: str  # completes the error message "NAME must be ..."
    annotation: Any  # a type that pydantic understands
    flag_type: Any = str  # what the command line converts the flag's text to
    allows_none: bool = False
    reads_json: bool = False  # text is parsed as JSON first

    def check(self, name: str, value: Any, error: type[EightfoldError] = EightfoldError) -> Any:
        """Returns the converted value, or raises `error`."""
        if value is None and self.allows_none:
            return None
        value = parse_json(name, value, error) if self.reads_json else from_array(value)
        try:
            return self._adapter.validate_python(value)
        except ValidationError:
            raise invalid(name, self.wanted, value, error) from None

    def or_none(self) -> Self:
        return replace(self, allows_none=True)

    def before(self, convert: Callable[[Any], Any]) -> Self:
        """Applies `convert` to the raw value, to accept other ways of writing it."""
        return replace(self, annotation=Annotated[self.annotation, BeforeValidator(lambda v: convert(v))])

    def after(self, convert: Callable[[Any], Any]) -> Self:
        """Applies `convert` to a value that has passed."""
        return replace(self, annotation=Annotated[self.annotation, AfterValidator(lambda v: convert(v))])

    def where(self, wanted: str, is_valid: Callable[[Any], object]) -> Self:
        """Adds a condition. `wanted` describes the whole new rule."""

        def require(value: Any) -> Any:
            if not is_valid(value):
                raise ValueError(wanted)
            return value

        return replace(self.after(require), wanted=wanted)

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        """Built on first use, so that declaring a rule costs `--help` nothing."""
        return TypeAdapter(self.annotation)


def integer(low: int, high: int | None = None) -> Rule:
    limits = f"of at least {low}" if high is None else f"from {low} to {high}"
    return Rule(f"an integer {limits}", Annotated[StrictInt, Field(ge=low, le=high)], int)


def number(low: float, high: float) -> Rule:
    return Rule(f"a number from {low:g} to {high:g}", Annotated[StrictFloat, Field(ge=low, le=high)], float)


def positive_number(high: float) -> Rule:
    return Rule(f"a number above 0 and at most {high:g}", Annotated[StrictFloat, Field(gt=0, le=high)], float)


def choice(*allowed: str) -> Rule:
    return TEXT.where(f"one of {', '.join(allowed)}", lambda value: value in allowed)


def list_of(wanted: str, item: Rule) -> Rule:
    """Also takes a tuple or a set. None is the empty list."""
    # Plain items match the first type, so a list as long as the vocabulary needs no Python call for each.
    either = item.annotation | item.before(from_array).annotation
    entry: Any = Annotated[either, Field(union_mode="left_to_right")]
    rule = Rule(wanted, Annotated[list[entry], Field(fail_fast=True)], list[str])
    return rule.before(lambda value: [] if value is None else value)


def dict_of(wanted: str, key: Rule, value: Rule) -> Rule:
    key_type: Any = key.before(from_array).annotation
    value_type: Any = value.before(from_array).annotation
    return Rule(wanted, dict[key_type, value_type], list[str])


def option(default: Any, rule: Rule, help_text: str | None = None, short_flag: str | None = None) -> Any:
    """A dataclass field. It is also a command-line flag if it has a help text."""
    return field(default=default, metadata={"rule": rule, "help": help_text, "short_flag": short_flag})


def validate(options: Any, error: type[EightfoldError] = EightfoldError) -> None:
    """Checks and converts every field of a dataclass in place, even a frozen one."""
    values = vars(options)
    for declared in fields(options):
        values[declared.name] = declared.metadata["rule"].check(declared.name, values[declared.name], error)


def require_fields(
    kind: str, names: Iterable[str], options_class: Any, error: type[EightfoldError] = EightfoldError
) -> None:
    """Rejects any name that is not a field of the dataclass, and suggests the closest."""
    known = options_class.__dataclass_fields__
    for name in names:
        if name not in known:
            raise error(f"Unknown {kind} {name!r}.{did_you_mean(name, known)}")


def invalid(
    name: str, wanted: str, value: object, error: type[EightfoldError] = EightfoldError
) -> EightfoldError:
    return error(f"{name} must be {wanted}, not {repr(value)[:80]}.")


def parse_json(name: str, value: Any, error: type[EightfoldError] = EightfoldError) -> Any:
    """Parses a string. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as cause:
        raise error(f"{name} is not valid JSON: {one_line(cause)}") from cause


def from_array(value: Any) -> Any:
    """Converts a NumPy or PyTorch scalar or array to Python's types. Any other value is returned as it is.

    NumPy's scalars overflow in comparisons, and cannot be sent to other ranks as JSON.
    """
    is_array = isinstance(getattr(value, "ndim", None), int) and hasattr(value, "tolist")
    return value.tolist() if is_array else value


BOOLEAN = Rule("True or False", Literal[True, False, 0, 1], bool).after(bool)
TEXT = Rule("a string", StrictStr)
PATH = TEXT.before(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
TEXTS = list_of("a list of strings", TEXT)
JSON_OBJECT = Rule("a JSON object", dict | None, reads_json=True).after(lambda value: value or {})
JSON_LIST = Rule("a JSON list", list | None, reads_json=True).after(lambda value: value or [])


def expand_home(path: str | Path) -> Path:
    """Expands a leading `~`. Unlike `Path.expanduser`, it does not raise if the home folder is unknown."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
