"""Takes a result of `normalize_schema` apart, for the formats whose arguments are not JSON.

In such a result, a schema is True, False, a `$ref`, an `anyOf`, or a branch: one `type` with its keywords.
"""

from typing import Any

from eightfold.text.grammar.rules import ANY_TEXT, EMPTY_TEXT, any_of, regex, text
from eightfold.text.parsers.parameter_types import resolve_reference
from eightfold.text.schema import json_rule

Branch = dict[str, Any]

_ANY_VALUE = [{"type": name} for name in ("string", "number", "boolean", "null", "array", "object")]
_SCHEMA_MAPS = ("properties", "patternProperties")
_LEFT_BEHIND = ("$defs", "definitions")


class NormalForm:
    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root

    def branches(self, schema: object) -> list[Branch]:
        """The alternatives that a schema allows."""
        branches = []
        pending = [schema]
        seen = set()
        while pending:
            current = pending.pop()
            if id(current) in seen:
                continue
            seen.add(id(current))
            if not isinstance(current, dict):
                branches += _ANY_VALUE if current else []
            elif "$ref" in current:
                pending.append(resolve_reference(self.root, current["$ref"]))
            elif "anyOf" in current:
                pending += reversed(current["anyOf"])
            else:
                branches.append(current)
        return branches

    def json_rule(self, branch: Branch) -> str:
        """The expression for a branch's values as JSON. It carries only the definitions that it needs."""
        names: dict[str, str] = {}  # by reference
        pending: list[str] = []

        def copy(schema: Any) -> Any:
            if isinstance(schema, list):
                return [copy(item) for item in schema]
            if not isinstance(schema, dict):
                return schema
            if "$ref" in schema:
                if schema["$ref"] not in names:
                    names[schema["$ref"]] = str(len(names))
                    pending.append(schema["$ref"])
                return {"$ref": f"#/$defs/{names[schema['$ref']]}"}
            copied = {}
            for key, value in schema.items():
                if key in _SCHEMA_MAPS:
                    copied[key] = {name: copy(member) for name, member in value.items()}
                elif key not in _LEFT_BEHIND:
                    copied[key] = value if key == "enum" else copy(value)
            return copied

        document = copy(branch)
        while pending:
            reference = pending.pop()
            definition = copy(resolve_reference(self.root, reference))
            document.setdefault("$defs", {})[names[reference]] = definition
        return json_rule(document)


def constants_of(branch: Branch) -> list[bool | None]:
    """Which of true, false and null a branch allows."""
    if branch["type"] == "boolean":
        return list(branch.get("enum", [True, False]))
    return [None] if branch["type"] == "null" else []


def string_terminal(branch: Branch) -> str:
    """The terminal for a branch's strings, without quotes or escapes."""
    if "enum" in branch:
        return any_of(text(value) or EMPTY_TEXT for value in branch["enum"])
    conditions = [
        pattern_terminal(part["pattern"]) for part in (branch, *branch.get("allOf", ())) if "pattern" in part
    ]
    if "minLength" in branch or "maxLength" in branch:
        conditions.append(f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/")
    return f"({' & '.join(conditions)})" if conditions else ANY_TEXT


def pattern_terminal(pattern: str) -> str:
    """The normal form's patterns are anchored at both ends, as a terminal is by itself."""
    return regex(pattern.removeprefix("^").removesuffix("$") or "(?:)")
