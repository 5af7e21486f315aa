"""Writes the format that a request demands of its output as a grammar, in llguidance's Lark dialect."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from eightfold.config.rules import invalid, parse_json
from eightfold.errors import RequestError
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers import hermes, think

# If whitespace is free, a model can write it for ever. These options also replace a schema's own `lenient`.
_ONE_LINE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
# Otherwise fixed text that spells an added token, such as <think>, is forced as that token and then rejected.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class Function(NamedTuple):
    name: str
    parameters: dict[str, Any] | None  # a JSON schema


@dataclass
class OutputFormat:
    """The output is content that matches a rule, or calls of functions. Given both, the model picks."""

    content_rule: str | None = None  # from `structured_output_rule`
    functions: Sequence[Function] = ()
    several_calls: bool = False


def build_grammar(facts: ModelFacts, output_format: OutputFormat, thinking: think.Thinking) -> str | None:
    """Returns None if the output may be anything. Reasoning is never constrained; what follows it is."""
    rules: dict[str, str] = {}
    alternatives = []
    if output_format.content_rule:
        rules["content"] = output_format.content_rule
        alternatives.append("content")
    if output_format.functions:
        calls = []
        for index, function in enumerate(output_format.functions):
            schema = {"type": "object"} | (function.parameters or _NO_PARAMETERS)
            rules[f"arguments{index}"] = _json_rule(schema)
            calls.append((function.name, f"arguments{index}"))
        # Every model gets the Hermes format: Qwen was trained on it, and others need only fill it in.
        rules["call"] = hermes.call_rule(facts, calls)
        alternatives.append('call ("\\n" call)*' if output_format.several_calls else "call")
    if not alternatives:
        return None
    if facts.tokenizer is None:
        raise RequestError("An output format needs a tokenizer, and none is loaded.")
    reasoning, reasoning_rules = think.reasoning_grammar(facts, thinking)
    rules = {"start": f"{reasoning} ({' | '.join(alternatives)})", **rules, **reasoning_rules}
    return _NO_FORCING + "".join(f"{name}: {rule}\n" for name, rule in rules.items())


def structured_output_rule(kind: str, value: object) -> str:
    """The rule for one entry of vLLM's `structured_outputs`."""
    if kind == "json_object":
        return _json_rule({"type": "object"})
    if kind == "json":
        return _json_rule(parse_json("The JSON schema", value, RequestError))
    if kind == "regex":
        return _regex_rule(value)
    if kind == "choice":
        return _choice_rule(value)
    raise RequestError(f"structured_outputs.{kind[:40]} is not supported. Use json, regex or choice.")


def _json_rule(schema: object) -> str:
    if not isinstance(schema, dict):
        raise invalid("The JSON schema", "an object", schema, RequestError)
    return f"%json {json.dumps(schema | _ONE_LINE)}"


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
