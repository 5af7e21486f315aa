"""Splits a growing output into reasoning, content and tool calls. There is a file for each format.

A parser's result depends only on the text, never on how it arrives in pieces. So a stream adds up to the
unstreamed response.
"""

from typing import NamedTuple

from eightfold.text.parsers.hermes import CALL_END, CALL_START, HermesParser, ToolCall
from eightfold.text.parsers.think import THINK_END, THINK_START, ReasoningParser

MARKERS = (THINK_START, THINK_END, CALL_START, CALL_END)


class Parsed(NamedTuple):
    """What one piece of text adds to a message."""

    reasoning: str
    content: str
    tool_calls: list[ToolCall]


class OutputParser:
    """Parses one completion: first for reasoning, and then the rest for tool calls."""

    def __init__(self, *, reasoning: bool, starts_in_reasoning: bool, tool_calls: bool) -> None:
        self._reasoning_parser = ReasoningParser(starts_in_reasoning) if reasoning else None
        self._tool_parser = HermesParser() if tool_calls else None

    def feed(self, text: str, last: bool) -> Parsed:
        reasoning = ""
        tool_calls: list[ToolCall] = []
        if self._reasoning_parser:
            reasoning, text = self._reasoning_parser.feed(text, last)
        if self._tool_parser:
            text, tool_calls = self._tool_parser.feed(text, last)
        return Parsed(reasoning, text, tool_calls)
