"""Splits a growing output into reasoning, content and tool calls. There is a file for each format.

A parser's result depends only on the text, never on how it arrives in pieces. So a stream adds up to the
unstreamed response.
"""

import uuid

from eightfold.text.parsers.events import Arguments, CallEnd, CallStart, Content, Event, Reasoning
from eightfold.text.parsers.hermes import CALL_END, CALL_START, HermesParser, ToolCall
from eightfold.text.parsers.think import THINK_END, THINK_START, ReasoningParser

MARKERS = (THINK_START, THINK_END, CALL_START, CALL_END)


class OutputParser:
    """Parses one completion: first for reasoning, and then the rest for tool calls."""

    def __init__(self, *, reasoning: bool, starts_in_reasoning: bool, max_calls: int) -> None:
        self._reasoning_parser = ReasoningParser(starts_in_reasoning) if reasoning else None
        self._tool_parser = HermesParser() if max_calls else None
        self._calls_left = max_calls

    def feed(self, text: str, finish_reason: str | None) -> list[Event]:
        last = finish_reason is not None
        reasoning = ""
        calls: list[ToolCall] = []
        if self._reasoning_parser:
            reasoning, text = self._reasoning_parser.feed(text, last)
        if self._tool_parser:
            text, calls = self._tool_parser.feed(text, last)
        events: list[Event] = [Reasoning(reasoning)] if reasoning else []
        events += [Content(text)] if text else []
        for call in calls[: self._calls_left]:
            self._calls_left -= 1
            call_id = f"call_{uuid.uuid4().hex[:24]}"
            events += [CallStart(call_id, call.name), Arguments(call.arguments), CallEnd(complete=True)]
        return events
