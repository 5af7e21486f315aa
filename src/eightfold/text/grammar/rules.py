"""The rules of a grammar that is being written.

llguidance's lexer is greedy and never backtracks. So free text and the marker that ends it must be one
terminal, and no terminal may run on into the start of another that could stand in its place.
"""

import json
from collections.abc import Iterable

from eightfold.config.sampling_params import MAX_GRAMMAR_CHARACTERS
from eightfold.errors import RequestError
from eightfold.text.model_facts import ModelFacts
from eightfold.text.schema import Budget

ANY_TEXT = "/(?s:.*)/"
EMPTY_TEXT = '""'
# Use this at the end of an excluded text. llguidance sees at once that its complement is empty. For ANY_TEXT
# it must search, and gives up on a string that also has a length limit.
ANY_BYTES = r"(~/[^\s\S]/)"
# Otherwise fixed text that spells an added token, such as <think>, is forced as that token and then rejected.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


def text(value: str) -> str:
    """The expression for exactly this text."""
    return json.dumps(value) if value else ""


def regex(pattern: str, ascii_digits: bool = False) -> str:
    from llguidance import regex_to_lark

    ascii_classes = "d" if ascii_digits else ""
    return f"/{regex_to_lark(pattern, ascii_classes)}/"


def any_of(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def without(terminal: str, markers: Iterable[str]) -> str:
    """The texts of a terminal that hold none of the markers."""
    return f"({terminal} & ~({ANY_TEXT} {any_of(map(text, markers))} {ANY_BYTES}))"


class Rules:
    def __init__(self, facts: ModelFacts) -> None:
        self.budget = Budget()  # for normalizing all of its schemas
        self._facts = facts
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._characters = 0

    def grammar(self, start: str) -> str:
        self.define("start", start)
        return _NO_FORCING + "".join(self._lines)

    def new_name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, expression: str) -> None:
        self._lines.append(f"{name}: {expression}\n")
        self._characters += len(self._lines[-1])
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(
                f"The schemas come to over {self._characters} characters of grammar, and the limit is "
                f"{MAX_GRAMMAR_CHARACTERS}."
            )

    def add(self, expression: str, prefix: str = "rule") -> str:
        """Returns the name of a rule for the expression."""
        if (prefix, expression) not in self._names:
            self._names[prefix, expression] = self.new_name(prefix)
            self.define(self._names[prefix, expression], expression)
        return self._names[prefix, expression]

    def terminal(self, expression: str) -> str:
        return self.add(expression, "TERMINAL")

    def marker(self, marker: str) -> str:
        """The expression for a format's fixed text, which may hold special tokens."""
        return " ".join(map(_piece, self._facts.split_special_tokens(marker)))

    def text_then(self, terminal: str, marker: str) -> str:
        """The expression for a text of `terminal`, followed by a marker."""
        pieces = self._facts.split_special_tokens(marker)
        if pieces and isinstance(pieces[0], str):
            terminal = f"({terminal}) {_piece(pieces.pop(0))}"
        return " ".join([self.terminal(terminal), *map(_piece, pieces)])


def _piece(piece: str | int) -> str:
    return text(piece) if isinstance(piece, str) else f"<[{piece}]>"
