"""Rewrites a literal of JSON, Python or Gemma as JSON, while it is being written. Nothing is evaluated."""

import json
import re
import sys
from typing import Protocol

from eightfold.text.parsers.layout import LiteralArguments
from eightfold.text.parsers.reader import MismatchError, Parsing, Reader

CONSTANTS = {"true": "true", "false": "false", "null": "null"}
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
BARE_KEY = r"[^\s:=,\"'<>(){}\[\]]"  # the characters of a key that has no quotes

_MAX_DEPTH = 100
_BARE_KEY = re.compile(f"{BARE_KEY}*")
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_NUMBER = re.compile(r"(?:\+|(-))?([0-9]*)\.?([0-9]*)")
_ESCAPES = {'"': '"', "'": "'", "/": "/", "\\": "\\", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_PYTHON_ESCAPES = _ESCAPES | {"a": "\a", "v": "\v", "\n": ""}
_HEX_DIGITS = {"u": 4}  # after each of these escapes
_PYTHON_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_OCTAL = re.compile("[0-7]{1,3}")
_SURROGATES = range(0xD800, 0xE000)


class Sink(Protocol):
    def write(self, text: str) -> None:
        """Takes the next piece of JSON."""

    def confirm(self) -> None:
        """A value has begun well, so this is hardly prose."""


class Buffer:
    """A sink for a value that is wanted whole."""

    def __init__(self) -> None:
        self.text = ""

    def write(self, text: str) -> None:
        self.text += text

    def confirm(self) -> None:
        pass


def escape(text: str) -> str:
    """The text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class LiteralReader:
    """Its methods raise MismatchError, and then leave the reader at the first text that was not written."""

    def __init__(self, reader: Reader, syntax: LiteralArguments, sink: Sink) -> None:
        self._reader = reader
        self._syntax = syntax
        self._sink = sink
        self._quotes: tuple[str, ...] = ('"""', "'''", '"', "'") if syntax.python else ('"',)
        if syntax.raw_quote:
            self._quotes += (syntax.raw_quote,)

    def arguments(self) -> Parsing[None]:
        syntax = self._syntax
        yield from self._reader.expect(syntax.opening)
        yield from self._items(syntax.closing, syntax.assign, depth=0)

    def value(self, depth: int = 0) -> Parsing[None]:
        reader = self._reader
        yield from reader.skip_space()
        if depth > _MAX_DEPTH:
            raise MismatchError
        if (yield from reader.peek(*self._quotes)):
            self._sink.confirm()
            yield from self._string(self._sink)
        elif (yield from reader.take("{")):
            yield from self._items("}", ":", depth)
        elif (yield from reader.take("[")):
            yield from self._items("]", None, depth)
        elif self._syntax.python and (yield from reader.take("(")):
            yield from self._items(")", None, depth)
        else:
            yield from self._scalar()

    def string(self) -> Parsing[str]:
        """Reads a whole string, and returns it as JSON."""
        yield from self._reader.skip_space()
        buffer = Buffer()
        yield from self._string(buffer)
        return buffer.text

    def _items(self, closing: str, assign: str | None, depth: int) -> Parsing[None]:
        """Reads an object's members, or without `assign` a list's items. A trailing comma is allowed."""
        reader = self._reader
        self._sink.write("{" if assign else "[")
        comma = ""
        while True:
            yield from reader.skip_space()
            if (yield from reader.take(closing)):
                break
            self._sink.write(comma)
            if assign:
                yield from self._key(assign)
            yield from self.value(depth + 1)
            yield from reader.skip_space()
            if not (yield from reader.peek(closing)):
                yield from reader.expect(",")
            comma = ", "
        self._sink.write("}" if assign else "]")

    def _key(self, assign: str) -> Parsing[None]:
        reader = self._reader
        if self._syntax.bare_keys and not (yield from reader.peek(*self._quotes)):
            key = yield from reader.run(_BARE_KEY)
            if not key:
                raise MismatchError
            self._sink.write(f'"{escape(key)}"')
        else:
            yield from self._string(self._sink)
        yield from reader.expect(assign)
        self._sink.write(": ")

    def _scalar(self) -> Parsing[None]:
        start = self._reader.position
        word = yield from self._reader.run(_WORD)
        if self._syntax.python:
            word = _as_json_number(word)
        word = PYTHON_CONSTANTS.get(word, word)
        if word not in CONSTANTS and not _NUMBER.fullmatch(word):
            self._reader.position = start
            raise MismatchError
        self._sink.write(word)
        self._sink.confirm()

    def _string(self, sink: Sink) -> Parsing[None]:
        reader = self._reader
        quote = yield from reader.take(*self._quotes)
        if not quote:
            raise MismatchError
        markers = [quote] if quote == self._syntax.raw_quote else [quote, "\\"]
        sink.write('"')
        while (yield from reader.read_until(markers, lambda text: sink.write(escape(text)))):
            if (yield from reader.take(quote)):
                sink.write('"')
                return
            yield from reader.take("\\")
            sink.write((yield from self._escape_sequence()))
        raise MismatchError

    def _escape_sequence(self) -> Parsing[str]:
        """Reads what follows a backslash. As in Python, an unknown sequence keeps its backslash."""
        reader = self._reader
        escapes = _PYTHON_ESCAPES if self._syntax.python else _ESCAPES
        hex_digits = _PYTHON_HEX_DIGITS if self._syntax.python else _HEX_DIGITS
        letter = yield from reader.character()
        if letter in escapes:
            return escape(escapes[letter])
        if self._syntax.python and _OCTAL.match(letter):
            octal = _OCTAL.match(letter + (yield from reader.look_ahead(2)))
            assert octal
            reader.position += len(octal[0]) - 1
            return escape(chr(int(octal[0], 8)))
        if letter in hex_digits:
            count = hex_digits[letter]
            digits = yield from reader.look_ahead(count)
            if re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits) and int(digits, 16) <= sys.maxunicode:
                reader.position += count
                code = int(digits, 16)
                # Half of a surrogate pair is not a character, so it stays an escape.
                return f"\\u{code:04x}" if code in _SURROGATES else escape(chr(code))
        return escape("\\" + letter)


def _as_json_number(word: str) -> str:
    """Respells `+1`, `.5`, `5.` and `1_000`. Any other word is returned as it is."""
    number = _PYTHON_NUMBER.fullmatch(word.replace("_", ""))
    if not number or not (number[2] or number[3]):
        return word
    fraction = f".{number[3] or 0}" if "." in word else ""
    return f"{number[1] or ''}{number[2] or 0}{fraction}"
