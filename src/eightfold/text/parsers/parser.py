"""The parser of one completion: an optional thought, and then content and tool calls."""

import re
from collections.abc import Callable, Sequence

from eightfold.text.parsers import harmony
from eightfold.text.parsers.calls import CallReader, try_call
from eightfold.text.parsers.collector import Call, EventCollector
from eightfold.text.parsers.events import Event
from eightfold.text.parsers.formats import HARMONY_REASONING
from eightfold.text.parsers.layout import JSON, Layout, ReasoningFormat, Thinking
from eightfold.text.parsers.literals import LiteralReader
from eightfold.text.parsers.reader import Parsing, Reader
from eightfold.text.parsers.syntax import OutputSyntax

_NEWLINES = re.compile(r"\n*")


class OutputParser:
    def __init__(self, syntax: OutputSyntax) -> None:
        self.thought_length = 0  # how many of the output's characters are known to precede the answer
        self.in_valid_calls = False  # calls that a grammar enforces have begun. They last to the end
        self._past_thought = False
        self._syntax = syntax
        self._layouts = syntax.tool_format.layouts if syntax.functions else ()
        self._reader = Reader()
        self._collector = EventCollector(syntax)
        self._parsing = self._output()

    @property
    def answering(self) -> bool:
        """Whether the answer has begun, at `thought_length`."""
        return self._past_thought or self._collector.calls > 0

    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        """Takes the output's next piece, which comes with a `finish_reason` if it is the last."""
        self._reader.text += text
        self._reader.finish_reason = finish_reason
        next(self._parsing, None)
        return self._collector.take_events()

    def _output(self) -> Parsing[None]:
        reasoning = self._syntax.reasoning
        if reasoning == HARMONY_REASONING:
            yield from self._harmony_messages()
        else:
            if reasoning and (yield from self._thought_opens(reasoning)):
                yield from self._thought(reasoning)
            self._start_answer()
            yield from self._answer()
        self._collector.finish()

    def _thought_opens(self, reasoning: ReasoningFormat) -> Parsing[bool]:
        reader = self._reader
        yield from reader.skip_space()
        if (yield from reader.take(reasoning.start, reasoning.start.rstrip())):
            return True
        reader.position = 0
        if self._syntax.thinking is not Thinking.UNMARKED:
            return self._syntax.thinking is Thinking.OPEN
        # Only its end marker tells such a thought from an answer, so nothing streams until then.
        yield from reader.read_until([reasoning.end, *_triggers(self._layouts)], _discard)
        is_thought = bool((yield from reader.peek(reasoning.end))) or (yield from reader.at_cut())
        reader.position = 0
        return is_thought

    def _thought(self, reasoning: ReasoningFormat) -> Parsing[None]:
        """A call ends a thought that the model forgot to close.

        If the thought is closed and an answer follows, a call in it was only a draft, and stays reasoning.
        """
        reader = self._reader
        layouts = [layout for layout in self._layouts if not layout.ambiguous]
        if not self._syntax.calls_in_thought:
            layouts = []
        yield from reader.read_until([reasoning.end, *_triggers(layouts)], self._add_reasoning)
        if layouts and (yield from self._answer_follows(reasoning)):
            layouts = []
        while (yield from reader.read_until([reasoning.end, *_triggers(layouts)], self._add_reasoning)):
            if (yield from reader.peek(reasoning.end)) or (yield from self._try_calls(layouts)):
                break
            self._add_reasoning((yield from reader.character()))
        yield from reader.take(reasoning.end)
        yield from reader.run(_NEWLINES)  # chat templates put these back

    def _answer_follows(self, reasoning: ReasoningFormat) -> Parsing[bool]:
        """Looks ahead for the thought's end and for text after it. A thought that is cut short counts too."""
        reader = self._reader
        start = reader.position
        yield from reader.read_until([reasoning.end], _discard)
        yield from reader.take(reasoning.end)
        yield from reader.skip_space()
        follows = not (yield from reader.at_stop())
        reader.position = start
        return follows

    def _answer(self) -> Parsing[None]:
        reader = self._reader
        add_content = self._collector.add_content
        if self._layouts:
            add_content((yield from reader.skip_space()))
            if not self._syntax.valid_calls or (yield from reader.peek(*self._syntax.call_starts)):
                yield from self._try_calls(self._layouts)
        layouts = [layout for layout in self._layouts if not layout.leading]
        if not self._syntax.calls_in_content:
            layouts = []
        while (yield from reader.read_until(_triggers(layouts), add_content)):
            if not (yield from self._try_calls(layouts)):
                add_content((yield from reader.character()))

    def _try_calls(self, layouts: Sequence[Layout]) -> Parsing[bool]:
        self.in_valid_calls = self._syntax.valid_calls
        for layout in layouts:
            call_reader = CallReader(self._reader, self._collector, layout, self._syntax.functions)
            if (yield from call_reader.try_calls()):
                return True
        return False

    def _add_reasoning(self, text: str) -> None:
        self._collector.add_reasoning(text)
        if not self.answering:
            self.thought_length = self._reader.position

    def _start_answer(self) -> None:
        if not self.answering:
            self.thought_length = self._reader.position
        self._past_thought = True

    def _harmony_messages(self) -> Parsing[None]:
        reader = self._reader
        thinking = self._syntax.thinking
        header = harmony.Header(is_thought=thinking is Thinking.OPEN)
        if thinking is Thinking.MAY_OPEN:
            header = yield from harmony.read_header(reader)
        used_writers: list[Callable[[str], None]] = []
        while not (yield from reader.at_end()):
            if not (yield from self._try_harmony_call(header.recipient)):
                write = self._add_reasoning if header.is_thought else self._collector.add_content
                if not header.is_thought:
                    self._start_answer()
                if write in used_writers:
                    write("\n")  # between two messages of one kind
                used_writers.append(write)
                # A JSON answer is one message, whatever its strings hold.
                is_free = header.is_thought or self._syntax.calls_in_content
                yield from reader.read_until(harmony.BODY_ENDS if is_free else (), write)
            header = yield from harmony.read_header(reader)

    def _try_harmony_call(self, recipient: str) -> Parsing[bool]:
        reader = self._reader
        if not recipient or not self._syntax.functions:
            return False
        self.in_valid_calls = self._syntax.valid_calls
        call = Call(self._collector)
        call.name = recipient
        arguments = LiteralReader(reader, JSON, call).arguments()
        if not (yield from try_call(reader, call, arguments, harmony.BODY_ENDS)):
            return False
        yield from reader.skip_space()
        return True


def _discard(text: str) -> None:
    pass


def _triggers(layouts: Sequence[Layout]) -> list[str]:
    return [layout.trigger for layout in layouts]
