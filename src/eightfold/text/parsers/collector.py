"""Collects a parser's events, and holds back a call until it is sure to be one."""

import secrets

from eightfold.text.parsers.events import Arguments, CallEnd, CallStart, Content, Event, Reasoning
from eightfold.text.parsers.syntax import OutputSyntax


class EventCollector:
    def __init__(self, syntax: OutputSyntax) -> None:
        self.calls = 0
        self._syntax = syntax
        self._events: list[Event] = []
        # Trailing whitespace is held back. It is dropped if only calls follow it.
        self._space = ""
        self._has_content = False
        self._ends_with_call = False

    def take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        return events

    def add_reasoning(self, text: str) -> None:
        self._events.append(Reasoning(text))

    def add_content(self, text: str) -> None:
        visible = text.rstrip() if self._syntax.functions else text
        if visible:
            self._events.append(Content(self._space + visible))
            self._space = ""
            self._has_content = True
            self._ends_with_call = False
        self._space += text[len(visible) :]

    def finish(self) -> None:
        if self._space and not self._ends_with_call:
            self._events.append(Content(self._space))

    def start_call(self, name: str) -> None:
        syntax = self._syntax
        random_id = f"call_{secrets.token_hex(12)}"
        call_id = syntax.tool_format.call_id(random_id, name, syntax.earlier_calls + self.calls)
        self.calls += 1
        self._ends_with_call = True
        if not self._has_content:
            self._space = ""
        self.add_to_call(CallStart(call_id, name))

    def add_to_call(self, event: CallStart | Arguments | CallEnd) -> None:
        if self.calls == 1 or self._syntax.several_calls:
            self._events.append(event)


class Call:
    """One call while it is being read. A stream cannot take a call back, so it starts only at `confirm`."""

    def __init__(self, collector: EventCollector) -> None:
        self.name = ""
        self.started = False
        self._collector = collector
        self._held = ""

    def write(self, text: str) -> None:
        """Takes the next piece of the arguments."""
        if not self.started:
            self._held += text
        elif text:
            self._collector.add_to_call(Arguments(text))

    def confirm(self) -> None:
        """Starts the call, unless its name is still to come."""
        if self.name and not self.started:
            self.started = True
            self._collector.start_call(self.name)
            self.write(self._held)

    def end(self, complete: bool) -> None:
        self.confirm()
        self._collector.add_to_call(CallEnd(complete))
