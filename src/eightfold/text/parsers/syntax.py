"""What a parser must know of a request. It can be pickled, because the engine's process needs it too."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from eightfold.text.parsers import harmony
from eightfold.text.parsers.formats import DEFAULT_TOOL_PARSER, HARMONY_REASONING, TOOL_FORMATS
from eightfold.text.parsers.layout import ReasoningFormat, Thinking, ToolFormat
from eightfold.text.parsers.parameter_types import Types


@dataclass(frozen=True, kw_only=True)
class OutputSyntax:
    """By default, all of the output is content."""

    reasoning: ReasoningFormat | None = None
    thinking: Thinking = Thinking.OVER
    tool_format: ToolFormat = TOOL_FORMATS[DEFAULT_TOOL_PARSER]
    # The functions that may be called. If there is none, no text is a call.
    # In a format with tags, each maps its parameters to their types.
    functions: Mapping[str, Mapping[str, Types]] = field(default_factory=dict)
    several_calls: bool = True  # if not, calls after the first are dropped
    earlier_calls: int = 0  # in the conversation
    # Under a grammar, the parser must not find calls where the grammar does not check them.
    calls_in_thought: bool = True
    calls_in_content: bool = True  # if not, the answer is either calls or content, and its start tells which
    valid_calls: bool = False  # a grammar enforces each call, so any other spelling of one is content
    marker_ids: frozenset[int] = frozenset()  # special tokens that the parser must see, so are never skipped

    @property
    def call_starts(self) -> list[str]:
        """Under `valid_calls`, an answer begins with calls only if it begins with one of these."""
        return list(dict.fromkeys(map(self.tool_format.layouts[0].call_start, self.functions)))


PLAIN_TEXT = OutputSyntax()


def markers_of(syntax: OutputSyntax) -> list[str]:
    """The fixed text that the parser looks for."""
    markers: list[str] = []
    if syntax.reasoning == HARMONY_REASONING:
        markers += harmony.MARKERS
    if syntax.reasoning:
        markers += [syntax.reasoning.start, syntax.reasoning.end]
    if syntax.functions:
        markers += [marker for layout in syntax.tool_format.layouts for marker in layout.markers]
    return markers
