"""Thinking and tool calls, set apart from an answer's text as it grows.

What a parser gives depends on the text alone, never on how it was cut. So a stream adds up to the whole.
"""

import json
import re
from typing import NamedTuple

from eightfold.text.detokenizer import start_of_partial

THINK_START, THINK_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
MARKERS = (THINK_START, THINK_END, CALL_START, CALL_END)


class ReasoningParser:
    """`<think>reasoning</think>content`. Once the prompt has `begun` it, the first tag is optional."""

    def __init__(self, begun: bool) -> None:
        self._begun, self._state, self._held = begun, "start", ""

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """Returns new reasoning and new content."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "start":
            opening = text.lstrip()
            if opening.startswith(THINK_START):
                self._state, text = "thought", opening.removeprefix(THINK_START)
            elif THINK_START.startswith(opening) and not last:
                self._held = text
                return "", ""
            else:
                self._state = "thought" if self._begun else "content"
        if self._state == "thought":
            reasoning, closed, text = text.partition(THINK_END)
            if closed:
                self._state = "gap"
            elif not last:
                cut = start_of_partial(reasoning, THINK_END)
                reasoning, self._held = reasoning[:cut], reasoning[cut:]
        if self._state == "gap" and (text := text.lstrip("\n")):  # templates put these back
            self._state = "content"
        return reasoning, text


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


class HermesParser:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, any number of times.

    A call is given whole, once it is known to be one. What only looks like a call stays content.
    """

    def __init__(self) -> None:
        self._held, self._after_call = "", False

    def feed(self, text: str, last: bool) -> tuple[str, list[Call]]:
        """Returns new content and new calls. The whitespace around a call is neither."""
        text, content, calls = self._held + text, "", []
        while True:
            if self._after_call and (text := text.lstrip()):
                self._after_call = False
            before, opened, rest = text.partition(CALL_START)
            if not opened:
                cut = len(text) if last else len(text[: start_of_partial(text, CALL_START)].rstrip())
                break
            if found := _first_call(rest, last):
                content += before.rstrip()
                calls.append(found[0])
                text, self._after_call = found[1], True
            elif last:
                content, text = content + before + opened, rest
            else:
                cut = len(before.rstrip())
                break
        self._held = text[cut:]
        return content + text[:cut], calls


def _first_call(text: str, last: bool) -> tuple[Call, str] | None:
    """The call that `text` starts with, and what follows. A string in it may hold the closing tag."""
    if not last and CALL_END not in text:
        return None
    text = text.lstrip()
    try:
        call, end = json.JSONDecoder(strict=False).raw_decode(text)
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (ValueError, AttributeError, RecursionError):
        return None
    closing = re.match(rf"\s*({CALL_END}|\Z)", text[end:])
    if not (closing and (closing[1] or last) and isinstance(call.get("name"), str)):
        return None
    return (Call(call["name"], written), text[end + closing.end() :]) if isinstance(arguments, dict) else None
