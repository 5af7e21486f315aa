"""Rewrites a JSON schema as one that llguidance enforces."""

import json
from typing import Any

from eightfold.config.rules import invalid
from eightfold.errors import RequestError

# If whitespace is free, a model can write it for ever. These options also replace a schema's own `lenient`.
_ONE_LINE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


def normalize_schema(schema: object, name: str = "The JSON schema") -> dict[str, Any]:
    """Returns a schema that accepts no more than `schema`. A RequestError's message starts with `name`."""
    if not isinstance(schema, dict):
        raise invalid(name, "an object", schema, RequestError)
    return schema


def json_rule(normalized: dict[str, Any]) -> str:
    """The Lark expression, on one line, for JSON that fits a result of `normalize_schema`."""
    return f"%json {json.dumps(normalized | _ONE_LINE)}"
