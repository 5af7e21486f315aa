"""A cursor over text that is still arriving.

A parser is written as if it had the whole text. Its functions are generators, called with `yield from`.
Each pauses when it needs more text, and `OutputParser.feed` resumes it.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]

_SPACE = re.compile(r"\s*")


class MismatchError(Exception):
    """The text is not what the format says."""


def start_of_partial(text: str, marker: str) -> int:
    """Where the longest suffix of `text` that is an incomplete `marker` starts. `len(text)` if none is."""
    index = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while index >= 0:
        if marker.startswith(text[index:]):
            return index
        index = text.find(marker[0], index + 1)
    return len(text)


@cache
def _pattern_of(*markers: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")  # with no markers, it matches nothing


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0  # a parser sets it back to try another reading
        self.finish_reason: str | None = None  # set once the text is whole

    @property
    def previous_character(self) -> str:
        return self.text[self.position - 1] if self.position else ""

    def look_ahead(self, size: int) -> Parsing[str]:
        """The next `size` characters, or as many as there are."""
        while len(self.text) - self.position < size and not self.finish_reason:
            yield
        return self.text[self.position : self.position + size]

    def at_end(self) -> Parsing[bool]:
        return not (yield from self.look_ahead(1))

    def at_cut(self) -> Parsing[bool]:
        """Whether the text ends here, before the model meant it to."""
        return (yield from self.at_end()) and self.finish_reason != "stop"

    def at_stop(self) -> Parsing[bool]:
        """Whether the text ends here, and was not cut short."""
        return (yield from self.at_end()) and self.finish_reason == "stop"

    def character(self) -> Parsing[str]:
        """Reads one character, or "" at the end."""
        character = yield from self.look_ahead(1)
        self.position += len(character)
        return character

    def peek(self, *markers: str) -> Parsing[str]:
        """The first of `markers` that comes next, or "" if none does."""
        for marker in markers:
            while self._may_become(marker):
                yield
            if self.text.startswith(marker, self.position):
                return marker
        return ""

    def take(self, *markers: str) -> Parsing[str]:
        """Like `peek`, but moves past the marker."""
        marker = yield from self.peek(*markers)
        self.position += len(marker)
        return marker

    def run(self, characters: re.Pattern[str]) -> Parsing[str]:
        """Reads the longest run that `characters`, a pattern of the form `[...]*`, matches."""
        start = self.position
        while True:
            match = characters.match(self.text, self.position)
            assert match
            self.position = match.end()
            if self.position < len(self.text) or self.finish_reason:
                return self.text[start : self.position]
            yield

    def skip_space(self) -> Parsing[str]:
        return self.run(_SPACE)

    def expect(self, markers: str) -> Parsing[None]:
        """Reads `markers`, whose whitespace need not match the text's. Raises MismatchError."""
        for marker in markers.split():
            yield from self.skip_space()
            if not (yield from self.take(marker)):
                raise MismatchError

    def skip(self, markers: str) -> Parsing[None]:
        """Like `expect`, but any of the markers may be missing, or cut short by the end of the text."""
        for marker in markers.split():
            yield from self.skip_space()
            yield from self.peek(marker)  # waits until the text agrees with the marker, differs, or ends
            found = self.text[self.position : self.position + len(marker)]
            if marker.startswith(found):
                self.position += len(found)

    def read_until(self, markers: Sequence[str], write: Callable[[str], object]) -> Parsing[bool]:
        """Passes text to `write` as it arrives, and stops before a marker. False if the text ends first."""
        any_marker = _pattern_of(*markers)
        while True:
            end = len(self.text) if self.finish_reason else self._start_of_partial(markers)
            match = any_marker.search(self.text, self.position)
            found = False
            if match and match.start() <= end:
                found = True
                end = match.start()
            if end > self.position:
                piece = self.text[self.position : end]
                self.position = end
                write(piece)
            if found or self.finish_reason:
                return found
            yield

    def _may_become(self, marker: str) -> bool:
        if self.finish_reason or len(self.text) - self.position >= len(marker):
            return False
        return marker.startswith(self.text[self.position :])

    def _start_of_partial(self, markers: Sequence[str]) -> int:
        longest = max(map(len, markers), default=0)
        start = max(self.position, len(self.text) - longest)
        tail = self.text[start:]
        return start + min((start_of_partial(tail, marker) for marker in markers), default=len(tail))
