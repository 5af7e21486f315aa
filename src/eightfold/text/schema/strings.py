"""Writes the strings of a shape, and sorts an object's keys by the patterns that they match."""

import math
from collections.abc import Collection, Iterable
from typing import Any

from eightfold.text.schema import charsets
from eightfold.text.schema.budget import Budget, UnenforceableError
from eightfold.text.schema.document import shorten
from eightfold.text.schema.languages import Kind, Language, Languages
from eightfold.text.schema.patterns import read_pattern
from eightfold.text.schema.shapes import Conditions, KeyRule, Pattern, Shape, both

ANY_KEY = r"^[\s\S]*$"
_MAX_KEY_PATTERN = 10_000  # characters


class Strings:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._languages = Languages(budget)
        self._read: dict[tuple[str, bool], Language] = {}
        self._written: dict[Language, str] = {}

    def is_allowed(self, shape: Shape, text: str) -> bool:
        """For a constant."""
        return shape.length.holds(len(text)) and all(
            self._languages.matches(self._allowed_by(pattern), text) for pattern in shape.patterns
        )

    def write(self, shape: Shape) -> list[dict[str, Any]]:
        language = self._language_of(shape)
        least, most = shape.length
        too_short_or_long = max(least, language.shortest) > min(most, language.longest)
        if too_short_or_long or self._languages.is_surely_empty(language):
            return []
        schema: dict[str, Any] = {"type": "string"}
        if least > language.shortest:
            schema["minLength"] = least
        if most < language.longest:
            schema["maxLength"] = most
        if language is self._languages.everything:
            return [schema]
        # llguidance intersects patterns lazily, which costs far less than flattening their product.
        parts = language.parts if language.kind is Kind.INTERSECTION else [language]
        try:
            plain_parts = [self._languages.flatten(part, may_narrow=not shape.patterns) for part in parts]
        except UnenforceableError as error:
            raise _refusal(shape.patterns[-1], error) from None
        if any(max(least, part.shortest) > min(most, part.longest) for part in plain_parts):
            return []
        schema["pattern"], *others = map(self._write, plain_parts)
        if others:
            schema["allOf"] = [{"pattern": pattern} for pattern in others]
        return [schema]

    def conditions_for_key(self, rules: Iterable[KeyRule], name: str) -> Conditions:
        conditions: Conditions = ()
        for rule in rules:
            self._budget.spend(2)
            if name not in rule.skipped_names and self._languages.matches(self._keys_of(rule), name):
                conditions = both(conditions, rule.conditions)
        return conditions

    def key_groups(self, rules: Iterable[KeyRule], names: list[Shape]) -> list[tuple[Language, Conditions]]:
        """Splits the keys that `names` allows into disjoint groups, each with its values' conditions."""
        languages = self._languages
        allowed = languages.union(
            languages.intersection(
                self._language_of(shape), languages.repeat(languages.any_character, *shape.length)
            )
            for shape in names
            if shape.length.least <= shape.length.most
        )
        groups: list[tuple[Language, Conditions]] = [(allowed, ())]
        for rule in rules:
            inside = self._keys_of(rule)
            outside = languages.complement(inside)
            if rule.pattern:  # keys on which validators disagree are left out
                inside = self._matched_by(rule.pattern, surely=True)
            split = []
            for keys, conditions in groups:
                split.append((languages.intersection(keys, inside), both(conditions, rule.conditions)))
                split.append((languages.intersection(keys, outside), conditions))
            groups = [group for group in split if not languages.is_surely_empty(group[0])]
        return groups

    def write_keys(
        self, groups: list[Language], declared: Collection[str], may_match_declared: bool
    ) -> str | None:
        """One pattern for the groups. None if all its keys are declared: a comma would be a dead end."""
        languages = self._languages
        keys = languages.flatten(languages.union(groups), may_narrow=True)
        if keys.size > _MAX_KEY_PATTERN:  # as when each of its states spells out Unicode's letters
            keys = languages.flatten(languages.union(map(self.in_ascii, groups)), may_narrow=True)
        if may_match_declared and keys.longest == math.inf:
            return self._write(keys)
        taken = languages.literals(name for name in declared if languages.matches(keys, name))
        undeclared = languages.flatten(
            languages.intersection(keys, languages.complement(taken)), may_narrow=True
        )
        if undeclared is languages.nothing:
            return None
        return self._write(keys if may_match_declared else undeclared)

    def in_ascii(self, keys: Language) -> Language:
        printable = self._languages.character(charsets.of(" -~"))
        return self._languages.intersection(keys, self._languages.repeat(printable, 0, math.inf))

    def _write(self, plain: Language) -> str:
        if plain not in self._written:
            self._written[plain] = self._languages.write(plain)
        return self._written[plain]

    def _keys_of(self, rule: KeyRule) -> Language:
        """All keys to which a validator might apply the rule, apart from its skipped names."""
        if rule.pattern:
            return self._matched_by(rule.pattern, surely=False)
        skipped = (self._matched_by(pattern, surely=True) for pattern in rule.skipped_patterns)
        return self._languages.complement(self._languages.union(skipped))

    def _language_of(self, shape: Shape) -> Language:
        """It leaves out the shape's length."""
        forbidden = self._languages.literals(
            value for _, value in shape.forbidden_values if isinstance(value, str)
        )
        allowed = map(self._allowed_by, shape.patterns)
        return self._languages.intersection(self._languages.complement(forbidden), *allowed)

    def _allowed_by(self, pattern: Pattern) -> Language:
        if pattern.is_forbidden:
            return self._languages.complement(self._matched_by(pattern, surely=False))
        return self._matched_by(pattern, surely=True)

    def _matched_by(self, pattern: Pattern, surely: bool) -> Language:
        self._budget.spend(1)
        key = (pattern.source, surely)
        if key not in self._read:
            try:
                self._read[key] = read_pattern(self._languages, pattern.source, surely)
            except UnenforceableError as error:
                raise _refusal(pattern, error) from None
        return self._read[key]


def _refusal(pattern: Pattern, reason: UnenforceableError) -> UnenforceableError:
    return pattern.place.refusal(f"{reason}: /{shorten(pattern.source)}/")
