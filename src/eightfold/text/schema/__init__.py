"""Rewrites a JSON schema as one that llguidance enforces. The result may admit fewer values, but never more.

`reader` turns the schema's keywords into `shapes`, and `writer` writes those with the few keywords that
llguidance gets exactly right. `patterns` and `languages` do the same for regular expressions.
"""

import json
from typing import Any

from eightfold.config.rules import invalid
from eightfold.config.sampling_params import MAX_GRAMMAR_CHARACTERS
from eightfold.errors import RequestError, one_line
from eightfold.text.schema.budget import Budget, OverBudgetError, UnenforceableError
from eightfold.text.schema.document import Document
from eightfold.text.schema.writer import Writer

__all__ = ["Budget", "json_rule", "normalize_schema"]

# If whitespace is free, a model can write it for ever.
_ONE_LINE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_MAX_DIGITS = 310  # as many as a float can have. Arithmetic on far longer numbers is slow


def normalize_schema(
    schema: object,
    name: str = "The JSON schema",
    *,
    closed_objects: bool = False,
    budget: Budget | None = None,
) -> dict[str, Any]:
    """Raises a RequestError that starts with `name`, and gives the keyword at fault and its place.

    With `closed_objects`, an object that declares keys gets no others unless its schema asks for them.
    The schemas of one request should share a `budget`.
    """
    if not isinstance(schema, dict):
        raise invalid(name, "an object", schema, RequestError)
    budget = budget or Budget()
    writer = None
    try:
        document = Document(_as_plain_json(schema, name, budget), budget)
        writer = Writer(document, budget, closed_objects)
        return writer.write()
    except UnenforceableError as error:
        reason = str(error)
    except RecursionError:
        reason = "it is nested too deeply"
    except OverBudgetError:
        place = writer.place if writer else "#"
        reason = f"the request's schemas are too large or complex, and the limit was reached at {place}"
    raise RequestError(f"{name} cannot be enforced: {reason}.")


def json_rule(normalized: dict[str, Any]) -> str:
    """The Lark expression, on one line, for JSON that fits a result of `normalize_schema`."""
    return f"%json {json.dumps(normalized | _ONE_LINE)}"


def _as_plain_json(schema: dict[str, Any], name: str, budget: Budget) -> dict[str, Any]:
    """A schema from Python may hold tuples, enums, or values that JSON lacks."""
    try:
        text = json.dumps(schema)
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name} is not valid JSON: {one_line(error)}") from error
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"{name} has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}.")
    budget.spend(100 + len(text) // 16)
    plain: dict[str, Any] = json.loads(text, parse_int=_integer)
    return plain


def _integer(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise UnenforceableError(f"it has a number of over {_MAX_DIGITS} digits")
    return int(digits)
