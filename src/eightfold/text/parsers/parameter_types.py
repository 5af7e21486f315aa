"""The JSON types that a tool's schema allows for each parameter. They say how to read a tagged value."""

from collections.abc import Iterator
from typing import Any

Types = frozenset[str]
# "number" stands for the numbers that are written with a fraction or an exponent.
ANY_TYPE: Types = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

_MAX_DEPTH = 50
_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


def json_type(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def resolve_reference(root: object, reference: object) -> object:
    """The part of `root` that a `$ref` names. None if there is none."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    part: Any = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            part = part[int(key) if isinstance(part, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return part


def parameter_types(parameters: dict[str, Any] | None) -> dict[str, Types]:
    """Takes a schema as the client sent it. A part that makes no sense allows any type."""
    finder = TypeFinder(parameters)
    types: dict[str, Types] = {}
    for schema in _object_schemas(parameters):
        properties = schema.get("properties")
        if isinstance(properties, dict):
            for name, property_schema in properties.items():
                types[name] = types.get(name, frozenset()) | finder.types(property_schema)
    return types


def _object_schemas(root: object) -> Iterator[dict[str, Any]]:
    """The root, and each schema that it is composed of."""
    pending = [root]
    seen = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        pending.append(resolve_reference(root, schema.get("$ref")))
        for keyword in ("allOf", "anyOf", "oneOf"):
            pending += _list(schema.get(keyword))


class TypeFinder:
    def __init__(self, root: object) -> None:
        self._root = root
        self._found: dict[int, Types] = {}  # by the schema's id, so that a shared one is visited once

    def types(self, schema: object, depth: int = 0) -> Types:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return ANY_TYPE
        if id(schema) not in self._found:
            self._found[id(schema)] = ANY_TYPE  # for a schema that refers to itself
            self._found[id(schema)] = self._narrow(schema, depth + 1) or ANY_TYPE
        return self._found[id(schema)]

    def _narrow(self, schema: dict[str, Any], depth: int) -> Types:
        types = declared_types(schema)
        values = [schema["const"]] if "const" in schema else _list(schema.get("enum"))
        if values:
            types &= set(map(json_type, values))
        for part in [resolve_reference(self._root, schema.get("$ref")), *_list(schema.get("allOf"))]:
            types &= self.types(part, depth)
        for keyword in ("anyOf", "oneOf"):
            branches = [self.types(branch, depth) for branch in _list(schema.get(keyword))]
            if branches:
                types &= frozenset().union(*branches)
        if schema.get("nullable") is True:  # OpenAPI's spelling
            types |= {"null"}
        return types


def declared_types(schema: dict[str, Any]) -> Types:
    declared = _list(schema.get("type")) or [schema.get("type")]
    types = frozenset(name for name in ANY_TYPE if name in declared)
    if "number" in types:
        types |= {"integer"}
    return types or ANY_TYPE


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else []
