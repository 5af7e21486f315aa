"""A request's demands on the form of the output, as a grammar in llguidance's Lark dialect."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from eightfold.config.rules import invalid, parse_json
from eightfold.errors import RequestError
from eightfold.server.limits import MAX_GRAMMAR_CHARACTERS
from eightfold.server.openai.protocol import Function, Generation
from eightfold.text.parsers import CALL_END, CALL_START, THINK_END, THINK_START

# With free whitespace a model can write it for ever. This also replaces a schema's own `lenient`.
_ONE_LINE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
# Or fixed text that spells an added token, such as <think>, is forced as that token and then refused.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_HINTS = ("disable_any_whitespace", "whitespace_pattern")  # of which the answer is valid either way

Marker = Callable[[str], str | None]  # the rule for a marker that is a special token of the model's


def content_rule(body: Generation) -> str | None:
    """From `response_format`, `structured_outputs`, or the older `guided_*`."""
    asked = [(kind, getattr(body, f"guided_{kind}")) for kind in ("json", "regex", "choice")]
    asked += [item for item in body.structured_outputs.items() if item[0] not in _HINTS]
    if (form := body.response_format) and form.type != "text":
        if form.type == "json_schema" and form.json_schema is None:
            raise RequestError("A response_format of type json_schema needs json_schema.schema.")
        schema = form.json_schema.content if form.json_schema else {"type": "object"}
        asked.append(("json", schema))
    asked = [(kind, value) for kind, value in asked if value is not None and value is not False]
    if len(asked) > 1:
        raise RequestError("Give only one of response_format and the kinds of structured_outputs.")
    return _rule(*asked[0]) if asked else None


def _rule(kind: str, value: Any) -> str:
    if kind == "json_object":
        return _json_rule({"type": "object"})
    if kind == "json":
        return _json_rule(parse_json("The JSON schema", value, RequestError))
    if kind == "regex":
        if not isinstance(value, str) or not value:
            raise invalid("regex", "a regular expression", value, RequestError)
        return f"/{regex_to_lark(_text(value), 'd')}/"
    if kind == "choice":
        if not isinstance(value, list) or not value or not all(isinstance(v, str) and v for v in value):
            raise invalid("choice", "a list of non-empty strings", value, RequestError)
        return " | ".join(map(json.dumps, value))
    raise RequestError(f"structured_outputs.{kind[:40]} is not supported. Use json, regex or choice.")


def _text(value: str) -> str:
    try:
        return value.encode().decode()
    except UnicodeError as error:
        raise RequestError("The regular expression is not valid Unicode.") from error


def _json_rule(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise invalid("The JSON schema", "an object", schema, RequestError)
    return f"%json {json.dumps(schema | _ONE_LINE)}"


class Grammar:
    """`content` or `functions` is the answer. Given both, the model chooses."""

    def __init__(self, special: Marker) -> None:
        self._special, self._rules = special, dict[str, str]()
        self._answers: list[str] = []
        self._thought = ""

    def allow_content(self, rule: str) -> None:
        self._rules["content"] = rule
        self._answers.append("content")

    def allow_calls(self, functions: list[Function], several: bool) -> None:
        """In Hermes's form, whatever the model: Qwen knows it, and the others need only fill it in."""
        calls = []
        for index, function in enumerate(functions):
            schema = {"type": "object"} | (function.parameters or _NO_PARAMETERS)
            self._rules[f"arguments{index}"] = _json_rule(schema)
            head = f'\n{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
            calls.append(f"{json.dumps(head)} arguments{index}")
        start, end = self._marker(CALL_START), self._marker(CALL_END)
        self._rules["call"] = f'{start} ({" | ".join(calls)}) "}}\\n" {end}'
        self._answers.append('call ("\\n" call)*' if several else "call")

    def allow_thought(self, begun: bool) -> None:
        """Thinking is free, and the answer follows it."""
        if end := self._special(THINK_END):
            self._rules["thought"] = rf"/(?s:.*)/ {end}"
        else:
            self._rules["thought[lazy]"] = rf"/(?s:.*){regex_to_lark(THINK_END, '')}/"
        rest = r"thought /\n{1,2}/?"
        self._thought = rest if begun else f"({self._marker(THINK_START)} {rest})?"

    def text(self) -> str | None:
        """None if the answer may be anything."""
        if not self._answers:
            return None
        rules = {"start": f"{self._thought} ({' | '.join(self._answers)})", **self._rules}
        text = _NO_FORCING + "".join(f"{name}: {rule}\n" for name, rule in rules.items())
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(
                f"The schemas have {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}."
            )
        return text

    def _marker(self, marker: str) -> str:
        return self._special(marker) or json.dumps(marker)
