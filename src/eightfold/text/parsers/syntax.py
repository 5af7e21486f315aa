"""What a parser must know of a request. It can be pickled, because the engine's process needs it too."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from eightfold.text.parsers import harmony
from eightfold.text.parsers.formats import HARMONY_REASONING, TOOL_FORMATS
from eightfold.text.parsers.layout import ReasoningFormat, Thinking, ToolFormat
from eightfold.text.parsers.parameter_types import Types


@dataclass(frozen=True, kw_only=True)
class OutputSyntax:
    """By default, all of the output is content."""

    reasoning: ReasoningFormat | None = None
    thinking: Thinking = Thinking.OVER
    tools: ToolFormat = TOOL_FORMATS["hermes"]
    # The parameters' types of each function that may be called. If there is none, no text is a call.
    functions: Mapping[str, Mapping[str, Types]] = field(default_factory=dict)
    several_calls: bool = True  # if not, calls after the first are dropped
    earlier_calls: int = 0  # in the conversation
    # A grammar leaves the thought and the strings of a JSON answer free. A call there is unchecked.
    calls_in_thought: bool = True
    calls_after_content: bool = True
    marker_ids: frozenset[int] = frozenset()  # special tokens that the parser must see, so are never skipped


PLAIN_TEXT = OutputSyntax()


def markers_of(syntax: OutputSyntax) -> list[str]:
    """The fixed text that the parser looks for."""
    markers: list[str] = []
    if syntax.reasoning == HARMONY_REASONING:
        markers += harmony.MARKERS
    if syntax.reasoning:
        markers += [syntax.reasoning.start, syntax.reasoning.end]
    if syntax.functions:
        markers += [marker for layout in syntax.tools.layouts for marker in layout.markers]
    return markers
