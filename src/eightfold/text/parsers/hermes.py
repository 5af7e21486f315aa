"""Tool calls in the Hermes format: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

import json
import re
from typing import NamedTuple

from eightfold.text.detokenizer import start_of_partial
from eightfold.text.model_facts import ModelFacts

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


def call_rule(facts: ModelFacts, functions: list[tuple[str, str]]) -> str:
    """The Lark rule for one call. `functions` has each one's name, and the name of its arguments' rule."""
    alternatives = []
    for name, arguments_rule in functions:
        opening = f'\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
        alternatives.append(f"{json.dumps(opening)} {arguments_rule}")
    start = facts.special_token_rule(CALL_START) or json.dumps(CALL_START)
    end = facts.special_token_rule(CALL_END) or json.dumps(CALL_END)
    return f'{start} ({" | ".join(alternatives)}) "}}\\n" {end}'


class HermesParser:
    """A call is returned whole, once it is known to be valid. Text that only looks like one stays content."""

    def __init__(self) -> None:
        self._held = ""  # text that may belong to a call
        self._after_call = False

    def feed(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        """Returns new content and new calls. The whitespace around a call is dropped."""
        text = self._held + text
        content = ""
        calls = []
        while True:
            if self._after_call:
                text = text.lstrip()
                self._after_call = not text
            before, start_tag, rest = text.partition(CALL_START)
            if not start_tag:
                cut = len(text) if last else len(text[: start_of_partial(text, CALL_START)].rstrip())
                break
            parsed = _parse_call(rest, last)
            if parsed:
                call, text = parsed
                content += before.rstrip()
                calls.append(call)
                self._after_call = True
            elif last:  # it was no call after all
                content += before + start_tag
                text = rest
            else:  # more text may complete it
                cut = len(before.rstrip())
                break
        self._held = text[cut:]
        return content + text[:cut], calls


def _parse_call(text: str, last: bool) -> tuple[ToolCall, str] | None:
    """Returns the call that `text` starts with and the text after it, or None.

    The JSON is parsed before the closing tag is looked for, because a string in it may hold that tag.
    """
    if not last and CALL_END not in text:
        return None
    text = text.lstrip()
    try:
        call, json_end = json.JSONDecoder(strict=False).raw_decode(text)
        arguments = call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        arguments_json = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (ValueError, AttributeError, RecursionError):
        return None
    if not isinstance(call.get("name"), str) or not isinstance(arguments, dict):
        return None
    # The closing tag may be missing at the very end of the output.
    closing = re.match(rf"\s*({CALL_END}|\Z)", text[json_end:])
    if not closing or not (closing[1] or last):
        return None
    return ToolCall(call["name"], arguments_json), text[json_end + closing.end() :]
