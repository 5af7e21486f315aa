"""The terms in which a format is described. The parser and the grammar both work from a description.

Markers are given exactly as the model was trained to write them, and a grammar enforces that. The parser
is lenient about the whitespace in and around them.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

CALL_ID = "{id}"  # stands in a marker where the model writes a call's id


@dataclass(frozen=True)
class LiteralArguments:
    """Arguments as one literal, such as `{"k": "v"}` or `(k="v")`."""

    opening: str = "{"
    assign: str = ": "
    comma: str = ", "
    closing: str = "}"
    bare_keys: bool = False
    sorted_keys: bool = False
    raw_quote: str = ""  # surrounds a string that has no escapes
    python: bool = False  # values are Python's literals


JSON = LiteralArguments()


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments as `opening KEY key_end VALUE value_end`, repeated.

    A string is written as it is, and other values as JSON. The tool's schema tells which a value is.
    """

    opening: str
    key_end: str
    value_end: str
    string_key_end: str = ""  # replaces `key_end` before a string, in a format that marks its strings
    value_end_is_optional: bool = False  # the model sometimes goes on to the next line without it
    python_constants: bool = False  # the model writes True, False and None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A run of calls: `opening CALL separator CALL ... closing`.

    A CALL is `start NAME name_end ARGUMENTS end`. With an `arguments_key`, it is `start OBJECT end`, where
    OBJECT is JSON that holds the name and the arguments.
    """

    opening: str = ""
    start: str = ""
    name_end: str = ""
    arguments: LiteralArguments | TaggedArguments = JSON
    arguments_key: str = ""
    end: str = ""
    separator: str | None = ""  # None if a turn has only one call
    closing: str = ""
    # Ordinary text can begin like these calls. So the first must name one of the request's tools.
    ambiguous: bool = False
    leading: bool = False  # the calls count only at the start of the answer

    @property
    def trigger(self) -> str:
        """The first marker of a run of calls."""
        return (self.opening or self.start or "{").split()[0]

    def call_start(self, name: str) -> str:
        """The text at the start of an answer that shows it to be a call, as a grammar spells it."""
        if not self.ambiguous:
            return self.trigger
        if self.arguments_key:
            return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
        return self.opening + self.start + name + self.name_end + self.arguments.opening

    @property
    def value_ends(self) -> list[str]:
        """The markers at which a tagged value may end."""
        tags = self.arguments
        assert isinstance(tags, TaggedArguments)
        ends = [tags.value_end.rstrip(), tags.value_end.strip()]  # with the newline before it, and without
        if tags.value_end_is_optional:
            ends += ["\n" + tags.opening, "\n" + self.end]
        return ends

    @property
    def markers(self) -> list[str]:
        """All the fixed text."""
        fields = [*vars(self).values(), *vars(self.arguments).values()]
        return [field for field in fields if isinstance(field, str)]


def _any_call_id(call_id: str, name: str, index: int) -> str:
    return call_id


@dataclass(frozen=True)
class ToolFormat:
    """The parser accepts each layout. A grammar enforces the first."""

    layouts: tuple[Layout, ...]
    # Puts an id into the form that the model knows. It also takes the function's name, and the call's index
    # in the conversation.
    call_id: Callable[[str, str, int], str] = _any_call_id

    @property
    def is_tagged(self) -> bool:
        """Whether the parser needs the schema to tell a value's type."""
        return any(isinstance(layout.arguments, TaggedArguments) for layout in self.layouts)


@dataclass(frozen=True)
class ReasoningFormat:
    """`start THOUGHT end`, followed by calls or by `answer_start ANSWER`."""

    start: str
    end: str
    answer_start: str = ""
    start_is_optional: bool = False  # the model may begin its thought without the marker


class Thinking(Enum):
    """Where a prompt leaves the model."""

    MAY_OPEN = auto()  # the output may begin with a thought's start marker
    UNMARKED = auto()  # likewise, but a thought may also begin without its marker
    OPEN = auto()  # the output begins inside a thought
    OVER = auto()  # the output begins in the answer
