"""Writes the format that a request demands of its output as a grammar, in llguidance's Lark dialect."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from eightfold.errors import RequestError
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers import hermes, think
from eightfold.text.schema import json_rule, normalize_schema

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
            rules[f"arguments{index}"] = json_rule(normalize_schema(schema))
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
