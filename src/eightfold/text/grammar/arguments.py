"""The grammar of a call's arguments, in each syntax that a `Layout` may have."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from eightfold.errors import RequestError
from eightfold.text.grammar.normal_form import (
    Branch,
    NormalForm,
    constants_of,
    pattern_terminal,
    string_terminal,
)
from eightfold.text.grammar.rules import ANY_BYTES, ANY_TEXT, EMPTY_TEXT, Rules, any_of, text, without
from eightfold.text.parsers.calls import FIRST_CHARACTERS, TAGGED_KEY
from eightfold.text.parsers.layout import JSON, Layout, LiteralArguments, TaggedArguments
from eightfold.text.parsers.literals import BARE_KEY, escape
from eightfold.text.parsers.parameter_types import ANY_TYPE, Types
from eightfold.text.schema import json_rule, normalize_schema

_UNDECLARED_KEY = "/[A-Za-z0-9_][A-Za-z0-9_.-]*/"  # every format can hold these
# An array or object that breaks off inside a string. The parser would read on past the value's end marker.
_OPEN_JSON = r'/[\[{]([\s\x1c-\x1f0-9A-Za-z.+,:\[\]{}-]|"([^"\\]|\\(?s:.))*")*"([^"\\]|\\(?s:.))*\\?/'
_CONSTANT_TYPES = ("boolean", "null")


class _NeedsJsonError(Exception):
    """Only a grammar for JSON can enforce this. The message names it."""


def arguments_rule(
    rules: Rules,
    layout: Layout,
    function: str,
    parameters: dict[str, Any],
    types: Mapping[str, Types],
) -> str:
    """Returns a rule's name. `types` is what the parser takes each parameter to be."""
    name = f"The schema of the function {function[:80]!r}"
    normalized = normalize_schema({"type": "object"} | parameters, name, budget=rules.budget)
    syntax = layout.arguments
    if syntax == JSON:
        return rules.add(json_rule(normalized))
    schema = NormalForm(normalized)
    try:
        if isinstance(syntax, TaggedArguments):
            return rules.add(_TaggedWriter(rules, schema, syntax, layout.value_ends, types).arguments())
        return rules.add(_LiteralWriter(rules, schema, syntax).arguments())
    except _NeedsJsonError as error:
        message = f"{name} cannot be enforced: this model's format of calls cannot hold {error}."
        raise RequestError(message, "tools") from None
    except RecursionError:
        raise RequestError(f"{name} cannot be enforced: it is nested too deeply.", "tools") from None


class _Writer(ABC):
    def __init__(self, rules: Rules, schema: NormalForm) -> None:
        self._rules = rules
        self._schema = schema

    @abstractmethod
    def _key(self, name: str) -> str:
        """The expression for a declared key, or "" if the format cannot hold it."""

    @abstractmethod
    def _member(self, key: str, schema: object, name: str) -> str:
        """The expression for a key and its value. `name` is "" for an undeclared key."""

    def _objects(self) -> list[Branch]:
        objects = [
            branch for branch in self._schema.branches(self._schema.root) if branch["type"] == "object"
        ]
        if not objects:
            raise _NeedsJsonError("a `type` other than object at #")
        return objects

    def _members(self, branch: Branch, comma: str, sort: bool = False) -> str:
        """The expression for an object's members. One that declares keys gets no others."""
        for keyword in ("enum", "minProperties", "maxProperties"):
            if keyword in branch:
                raise _NeedsJsonError(f"`{keyword}` at #")
        properties = branch.get("properties", {})
        if not properties:
            return self._undeclared_members(branch, comma)
        required = set(branch.get("required", ()))
        # Going backwards, `rest` is the members that may follow one, and `first` those that may come first.
        rest = ""
        first = ""
        for name in reversed(sorted(properties, key=str.lower) if sort else properties):
            key = self._key(name)
            if not key and name in required:
                raise _NeedsJsonError(f"the key {name[:80]!r} at #/properties")
            if not key or not self._schema.branches(properties[name]):
                continue
            member = self._rules.add(self._member(key, properties[name], name))
            if name in required:
                first = self._rules.add(f"{member} {rest}")
                rest = self._rules.add(f"{comma} {member} {rest}")
            else:
                first = self._rules.add(f"{member} {rest} | {first or EMPTY_TEXT}")
                rest = self._rules.add(f"({comma} {member})? {rest}")
        return first

    def _undeclared_members(self, branch: Branch, comma: str) -> str:
        schemas = {
            self._rules.terminal(f"{pattern_terminal(pattern)} & {_UNDECLARED_KEY}"): schema
            for pattern, schema in branch.get("patternProperties", {}).items()
        }
        if branch.get("additionalProperties", True) is not False:
            schemas[_UNDECLARED_KEY] = branch.get("additionalProperties", True)
        if not schemas:
            return ""
        member = self._rules.add(any_of(self._member(key, schema, "") for key, schema in schemas.items()))
        return f"({member} ({comma} {member})*)?"


def _spell(constants: list[bool | None], python: bool) -> list[str]:
    spellings = [*map(json.dumps, constants), *map(str, constants if python else ())]
    return [text(spelling) for spelling in spellings]


class _TaggedWriter(_Writer):
    def __init__(
        self,
        rules: Rules,
        schema: NormalForm,
        syntax: TaggedArguments,
        value_ends: list[str],
        types: Mapping[str, Types],
    ) -> None:
        super().__init__(rules, schema)
        self._syntax = syntax
        self._types = types
        self._any_string = without(ANY_TEXT, value_ends)

    def arguments(self) -> str:
        return any_of(self._members(branch, comma="") or EMPTY_TEXT for branch in self._objects())

    def _key(self, name: str) -> str:
        return text(name) if re.fullmatch(f"{TAGGED_KEY}+", name) and name == name.strip() else ""

    def _member(self, key: str, schema: object, name: str) -> str:
        rules = self._rules
        syntax = self._syntax
        key_end = rules.marker(syntax.key_end)
        if schema is True and not syntax.string_key_end:  # whatever the parser makes of the text is valid
            value = f"{self._any_string} & ~({_OPEN_JSON})"
            endings = [f"{key_end} {rules.text_then(value, syntax.value_end)}"]
        else:
            endings = self._endings(self._schema.branches(schema), self._types.get(name, ANY_TYPE))
        return f"{rules.marker(syntax.opening)} {key} {any_of(endings)}"

    def _endings(self, branches: list[Branch], parsed_as: Types) -> list[str]:
        """The alternatives for all that follows a key."""
        rules = self._rules
        syntax = self._syntax
        key_end = rules.marker(syntax.key_end)
        endings = []
        words = []  # these must share a terminal with the strings, which would otherwise swallow them
        for branch in branches:
            if branch["type"] in _CONSTANT_TYPES:
                words += _spell(constants_of(branch), syntax.python_constants)
            elif branch["type"] != "string":
                as_json = rules.add(self._schema.json_rule(branch))
                endings.append(f"{key_end} {as_json} {rules.marker(syntax.value_end)}")
            elif syntax.string_key_end:
                string = rules.text_then(f"{string_terminal(branch)} & {self._any_string}", syntax.value_end)
                endings.append(f"{rules.marker(syntax.string_key_end)} {string}")
            else:
                conditions = [string_terminal(branch), self._any_string, *self._not_taken_for(parsed_as)]
                words.append(f"({' & '.join(conditions)})")
        if words:
            endings.append(f"{key_end} {rules.text_then(any_of(words), syntax.value_end)}")
        return endings

    def _not_taken_for(self, types: Types) -> list[str]:
        """Terminals that leave out each string which the parser could take for a value of these types."""
        texts = []
        for name in sorted(types - {"string"}):
            if name in _CONSTANT_TYPES:
                texts += _spell(constants_of({"type": name}), self._syntax.python_constants)
            else:
                texts.append(f"/[{re.escape(FIRST_CHARACTERS[name])}]/ {ANY_BYTES}")
        return [f"~({each})" for each in dict.fromkeys(texts)]


class _LiteralWriter(_Writer):
    """The parser also takes JSON in these formats. It serves wherever their own spelling cannot."""

    def __init__(self, rules: Rules, schema: NormalForm, syntax: LiteralArguments) -> None:
        super().__init__(rules, schema)
        self._syntax = syntax
        self._values: dict[int, str] = {}  # rule names, by the schema's id

    def arguments(self) -> str:
        if self._syntax.opening == JSON.opening:
            return any_of(map(self._branch, self._objects()))
        return any_of(map(self._object, self._objects()))

    def _key(self, name: str) -> str:
        return text(name if re.fullmatch(f"{BARE_KEY}+", name) else f'"{escape(name)}"')

    def _member(self, key: str, schema: object, name: str) -> str:
        return f"{key} {text(self._syntax.assign)} {self._value(schema)}"

    def _value(self, schema: object) -> str:
        if id(schema) not in self._values:
            name = self._values[id(schema)] = self._rules.new_name()  # first, as a schema may contain itself
            self._rules.define(name, any_of(map(self._branch, self._schema.branches(schema))))
        return self._values[id(schema)]

    def _branch(self, branch: Branch) -> str:
        if branch["type"] in _CONSTANT_TYPES:
            return any_of(_spell(constants_of(branch), self._syntax.python))
        writers = {"string": self._string, "array": self._array, "object": self._object}
        # Without a quote of its own, a format's values are close enough to JSON.
        if self._syntax.raw_quote and branch["type"] in writers:
            with suppress(_NeedsJsonError):
                return writers[branch["type"]](branch)
        return self._rules.add(self._schema.json_rule(branch))

    def _object(self, branch: Branch) -> str:
        syntax = self._syntax
        members = self._members(branch, text(syntax.comma), syntax.sorted_keys)
        return f"{text(syntax.opening)} {members} {text(syntax.closing)}"

    def _string(self, branch: Branch) -> str:
        quote = self._syntax.raw_quote
        string = without(string_terminal(branch), [quote])
        return f"{self._rules.marker(quote)} {self._rules.text_then(string, quote)}"

    def _array(self, branch: Branch) -> str:
        if "enum" in branch or "prefixItems" in branch or branch.get("maxItems", 2) < 2:
            raise _NeedsJsonError
        item = self._value(branch.get("items", True))
        fewest = branch.get("minItems", 0)
        most_commas = branch["maxItems"] - 1 if "maxItems" in branch else ""
        items = f"{item} ({text(self._syntax.comma)} {item}){{{max(fewest - 1, 0)},{most_commas}}}"
        return f'"[" {items} "]"' if fewest else f'"[" ({items})? "]"'
