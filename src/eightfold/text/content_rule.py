"""Writes the content that a request demands as one expression of llguidance's Lark dialect."""

import json

from eightfold.config.rules import invalid, parse_json
from eightfold.errors import RequestError
from eightfold.text.schema import json_rule, normalize_schema


def structured_output_rule(kind: str, value: object) -> str:
    """The rule for one entry of vLLM's `structured_outputs`."""
    if kind == "json_object":
        return json_rule({"type": "object"})
    if kind == "json":
        return json_rule(normalize_schema(parse_json("The JSON schema", value, RequestError)))
    if kind == "regex":
        return _regex_rule(value)
    if kind == "choice":
        return _choice_rule(value)
    raise RequestError(f"structured_outputs.{kind[:40]} is not supported. Use json, regex or choice.")


def _regex_rule(regex: object) -> str:
    from llguidance import regex_to_lark

    if not isinstance(regex, str) or not regex:
        raise invalid("regex", "a regular expression", regex, RequestError)
    try:
        regex.encode()
    except UnicodeError as error:
        raise RequestError("The regular expression is not valid Unicode.") from error
    return f"/{regex_to_lark(regex, 'd')}/"


def _choice_rule(choices: object) -> str:
    if not isinstance(choices, list) or not choices or not all(isinstance(c, str) and c for c in choices):
        raise invalid("choice", "a list of non-empty strings", choices, RequestError)
    return " | ".join(map(json.dumps, choices))
