"""A shape is a flat set of constraints on one JSON value. A schema is a union of shapes.

A shape only refers to the schemas of its items and properties, so a recursive schema has finitely many.
"""

import math
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, TypeVar

from eightfold.text.schema.document import Place

T = TypeVar("T")

NUMBERS = frozenset({"integer", "non-integer"})
SCALARS = NUMBERS | {"null", "boolean", "string"}
ALL_TYPES = SCALARS | {"array", "object"}


@dataclass(frozen=True)
class Not:
    schema: Place


@dataclass(frozen=True)
class Equals:
    value: Place


Condition = Place | Not | Equals
Conditions = tuple[Condition, ...]  # a value must meet them all
NEVER: Conditions = (Place(False),)

Scalar = tuple[str, object]  # with its type, because in Python True equals 1


class Counts(NamedTuple):
    least: int = 0
    most: float = math.inf

    def __and__(self, other: "Counts") -> "Counts":
        return Counts(max(self.least, other.least), min(self.most, other.most))

    def holds(self, count: int) -> bool:
        return self.least <= count <= self.most


class Bound(NamedTuple):
    """A lower bound. An upper bound is kept as the lower bound of the negated number."""

    value: Fraction
    is_exclusive: bool

    def admits(self, number: Fraction) -> bool:
        return number > self.value if self.is_exclusive else number >= self.value

    def opposite(self) -> "Bound":
        """The bound, on the other side, of the numbers that this one does not admit."""
        return Bound(-self.value, not self.is_exclusive)


class Pattern(NamedTuple):
    source: str
    place: Place  # of its keyword
    is_forbidden: bool = False


class KeyRule(NamedTuple):
    """`patternProperties` has a pattern for the keys. `additionalProperties` has the keys that it skips."""

    conditions: Conditions
    pattern: Pattern | None = None
    skipped_names: frozenset[str] = frozenset()
    skipped_patterns: tuple[Pattern, ...] = ()


class Shape(NamedTuple):
    types: frozenset[str] = ALL_TYPES
    values: tuple[Scalar, ...] | None = None  # if given, the value is one of these
    forbidden_values: tuple[Scalar, ...] = ()
    excluded: tuple[Place, ...] = ()  # schemas that the value must not match

    minimum: Bound | None = None
    negated_maximum: Bound | None = None
    multiples_of: tuple[Place, ...] = ()

    length: Counts = Counts()
    patterns: tuple[Pattern, ...] = ()

    item_count: Counts = Counts()
    prefix_items: tuple[Conditions, ...] = ()
    items: Conditions = ()  # for those after the prefix
    unique_items: Place | None = None

    key_count: Counts = Counts()
    min_properties: Place | None = None
    properties: Mapping[str, Conditions] = {}
    required: tuple[str, ...] = ()
    key_rules: tuple[KeyRule, ...] = ()
    key_names: Conditions = ()
    evaluated: frozenset[str] = frozenset()  # the keys that `unevaluatedProperties` skips

    @property
    def size(self) -> int:
        """The steps that it takes to intersect this shape with another."""
        lists: list[Sized] = [self.values or (), self.forbidden_values, self.excluded, self.multiples_of]
        lists += [self.patterns, self.items, self.required, self.key_rules, self.key_names]
        nested = (*self.prefix_items, *self.properties.values())
        return 10 + sum(map(len, lists)) // 4 + len(nested) + sum(map(len, nested))

    def item(self, index: int) -> Conditions:
        return self.prefix_items[index] if index < len(self.prefix_items) else self.items

    def __and__(self, other: "Shape") -> "Shape":
        values = other.values if self.values is None else self.values
        if self.values is not None and other.values is not None:
            common = set(other.values)
            values = tuple(value for value in self.values if value in common)
        properties = dict(self.properties)
        for name, conditions in other.properties.items():
            properties[name] = both(properties.get(name, ()), conditions)
        prefix_length = max(len(self.prefix_items), len(other.prefix_items))
        needs_more_keys = self if self.key_count.least >= other.key_count.least else other
        return Shape(
            types=self.types & other.types,
            values=values,
            forbidden_values=both(self.forbidden_values, other.forbidden_values),
            excluded=both(self.excluded, other.excluded),
            minimum=tighter(self.minimum, other.minimum),
            negated_maximum=tighter(self.negated_maximum, other.negated_maximum),
            multiples_of=both(self.multiples_of, other.multiples_of),
            length=self.length & other.length,
            patterns=both(self.patterns, other.patterns),
            item_count=self.item_count & other.item_count,
            prefix_items=tuple(both(self.item(index), other.item(index)) for index in range(prefix_length)),
            items=both(self.items, other.items),
            unique_items=self.unique_items or other.unique_items,
            key_count=self.key_count & other.key_count,
            min_properties=needs_more_keys.min_properties,
            properties=properties,
            required=both(self.required, other.required),
            key_rules=both(self.key_rules, other.key_rules),
            key_names=both(self.key_names, other.key_names),
            evaluated=self.evaluated | other.evaluated,
        )


def both(first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    """Joins two ordered sets."""
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


def tighter(first: Bound | None, second: Bound | None) -> Bound | None:
    return max(first, second) if first and second else first or second


def type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "non-integer"
    names = {
        type(None): "null",
        bool: "boolean",
        int: "integer",
        str: "string",
        list: "array",
        dict: "object",
    }
    return names[type(value)]


def exact(number: object) -> Fraction:
    """The number as its decimal digits say it, so 0.1 is a tenth."""
    return Fraction(repr(number))
