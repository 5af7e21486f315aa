"""Reads a JSON schema's regular expression as the language of the strings in which it finds a match.

Validators read a pattern by the rules of JavaScript, Python or Rust, which differ on `\\d`, `\\w`, `\\s`, `.`
and `$`. So a pattern has two languages: what it *surely* matches, under all of these rules, and what it
*possibly* matches, under any. Where a match is forbidden, the second one is to be avoided.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from eightfold.text.schema import charsets
from eightfold.text.schema.budget import UnenforceableError
from eightfold.text.schema.charsets import Charset
from eightfold.text.schema.languages import Language, Languages

_MAX_NESTING = 50
_MAX_COUNT = 10**9
_PROPERTY_STEPS = 30_000  # to find the characters that have one Unicode property
_LONG_CHARSET = 60  # one with more flips is written as it was given

_SPACES = charsets.of("\t-\r", " ", *"\xa0\u1680\u2028\u2029\u202f\u205f\u3000", "\u2000-\u200a")
_SURE_SHORTHANDS = {"d": charsets.of("0-9"), "w": charsets.of("0-9", "A-Z", "a-z", "_"), "s": _SPACES}
# What a shorthand may match besides: characters, and Unicode properties.
_POSSIBLE_SHORTHANDS = {
    "d": ((), ["Nd"]),
    "w": (charsets.of("\u200c-\u200d"), ["Alphabetic", "N", "M", "Pc"]),
    "s": (charsets.of("\x1c-\x1f", "\x85", "\ufeff"), []),
}
_POSIX_CLASSES = {
    "alnum": "0-9,A-Z,a-z",
    "alpha": "A-Z,a-z",
    "ascii": "\0-\x7f",
    "blank": "\t, ",
    "cntrl": "\0-\x1f,\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": "!-/,:-@,[-`,{-~",
    "space": "\t-\r, ",
    "upper": "A-Z",
    "word": "0-9,A-Z,a-z,_",
    "xdigit": "0-9,A-F,a-f",
}
_HEX = "[0-9a-fA-F]"
_SURROGATE_PAIR = rf"\\u([dD][89abAB]{_HEX}{{2}})\\u([dD][c-fC-F]{_HEX}{{2}})"
_CODE_POINT = rf"\\([xu]\{{{_HEX}{{1,6}}\}}|x{_HEX}{{2}}|u{_HEX}{{4}}|U{_HEX}{{8}})"
_CONTROL_ESCAPES = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}


@dataclass
class _Piece:
    """A part of a pattern with an anchor or a look-ahead, whose meaning depends on what follows it."""

    # Takes the language of the rest of the string, and whether the piece is at the string's start (None if
    # that varies). Returns the language of the piece and the rest together.
    followed_by: Callable[[Language, bool | None], Language]
    shortest: float = 0
    longest: float = 0


_Part = _Piece | Language


class _Members(NamedTuple):
    charset: Charset
    text: str  # as it is written inside a class


def read_pattern(languages: Languages, pattern: str, surely: bool) -> Language:
    """Raises UnenforceableError with a reason that can follow the pattern in a sentence."""
    languages.budget.spend(8 * len(pattern))
    part = _Parser(languages, pattern, surely).parse()
    if isinstance(part, Language):
        return languages.concat(languages.everything, part, languages.everything)
    at_start = part.followed_by(languages.everything, True)
    later = part.followed_by(languages.everything, False)
    if later is at_start:
        return languages.concat(languages.everything, later)
    return languages.union([at_start, languages.concat(languages.any_character, languages.everything, later)])


class _Parser:
    def __init__(self, languages: Languages, pattern: str, surely: bool) -> None:
        self._languages = languages
        self._pattern = pattern
        self._position = 0
        self._surely = surely
        self._flags: set[str] = set()
        self._nesting = 0

    def parse(self) -> _Part:
        part = self._alternatives()
        if self._position < len(self._pattern):
            raise UnenforceableError("has a ) without a (")
        return part

    def _take(self, expression: str) -> re.Match[str] | None:
        found = re.compile(expression, re.DOTALL).match(self._pattern, self._position)
        if found:
            self._position = found.end()
        return found

    def _next_is(self, characters: str) -> bool:
        """The end of the pattern counts as any character."""
        return self._pattern[self._position : self._position + 1] in characters

    def _join(self, part: _Part, rest: Language, at_start: bool | None) -> Language:
        self._languages.budget.spend(2)
        if isinstance(part, Language):
            return self._languages.concat(part, rest)
        return part.followed_by(rest, at_start)

    def _alternatives(self) -> _Part:
        options = [self._sequence()]
        while self._take(r"\|"):
            options.append(self._sequence())
        plain = [option for option in options if isinstance(option, Language)]
        if len(plain) == len(options):
            return self._languages.union(plain)

        def followed_by(rest: Language, at_start: bool | None) -> Language:
            return self._languages.union(self._join(option, rest, at_start) for option in options)

        return _Piece(followed_by, min(o.shortest for o in options), max(o.longest for o in options))

    def _sequence(self) -> _Part:
        parts = []
        self._skip_comments()
        while not self._next_is("|)"):
            parts.append(self._quantified(self._atom()))
            self._skip_comments()
        plain = [part for part in parts if isinstance(part, Language)]
        if len(plain) == len(parts):
            return self._languages.concat(*plain)

        def followed_by(rest: Language, at_start: bool | None) -> Language:
            starts = []
            for part in parts:
                starts.append(at_start)
                at_start = _still_at_start(at_start, part)
            for part, is_at_start in zip(reversed(parts), reversed(starts), strict=True):
                rest = self._join(part, rest, is_at_start)
            return rest

        return _Piece(followed_by, sum(p.shortest for p in parts), sum(p.longest for p in parts))

    def _skip_comments(self) -> None:
        if "x" in self._flags:
            self._take(r"(\s|#[^\n]*)*+")

    def _quantified(self, part: _Part) -> _Part:
        self._skip_comments()
        if not self._next_is("*+?{") or not (found := self._take(r"[*+?]|\{(\d+)(,?)(\d*)\}")):
            return part
        least, most = _counts(found)
        if self._take(r"\+"):
            raise UnenforceableError("has a possessive quantifier")
        self._take(r"\?")  # a lazy quantifier finds a match in the same strings
        if isinstance(part, Language):
            return self._languages.repeat(part, least, most)
        if most > 1 and part.shortest == 0:
            raise UnenforceableError("repeats an anchor or a look-ahead with no character")

        def followed_by(rest: Language, at_start: bool | None) -> Language:
            def once_more(after: Language, is_optional: bool, is_at_start: bool | None) -> Language:
                longer = self._join(part, after, is_at_start)
                return self._languages.union([longer, rest]) if is_optional else longer

            # From the last repeat back to the first, which alone may be at the start.
            if most == math.inf:
                after = self._languages.loop(lambda again: self._join(part, again, False), rest)
            else:
                after = rest
            for index in reversed(range(max(least, 1) if most == math.inf else int(most))):
                after = once_more(after, index >= least, at_start if index == 0 else False)
            return after

        return _Piece(followed_by, part.shortest * least if least else 0, math.inf if part.longest else 0)

    def _atom(self) -> _Part:
        if self._next_is("("):
            return self._group()
        if self._next_is("["):
            return self._class()
        if self._next_is("*+?"):
            raise UnenforceableError("has a quantifier with nothing to repeat")
        if self._next_is("^$.\\{"):
            if self._take(r"\^|\\A"):
                return _Piece(self._start_anchor)
            if self._take(r"\$|\\[zZ]"):
                return self._end_anchor()
            if self._take(r"\."):
                line_ends = "" if "s" in self._flags else "\n\r\u2028\u2029" if self._surely else "\n"
                return self._languages.character(charsets.complement(charsets.of(*line_ends)))
            if self._take(r"\\[bB]"):
                raise UnenforceableError("has a word boundary")
            if self._take(r"\\[1-9k]"):
                raise UnenforceableError("has a backreference")
            if self._take(r"\{,\d+\}"):
                raise UnenforceableError("has a count with no minimum, which validators read differently")
        members = self._named_members()
        if members is None:
            code = self._character()
            members = self._range(code, code)
        return self._languages.character(members.charset, _class_text(members.charset, members.text))

    def _start_anchor(self, rest: Language, at_start: bool | None) -> Language:
        if at_start is None:
            raise UnenforceableError("has a ^ after something optional")
        return rest if at_start else self._languages.nothing

    def _end_anchor(self) -> _Piece:
        # In Python, $ also matches before a last line break.
        ends = self._languages.literals([""] if self._surely else ["", "\n"])

        def followed_by(rest: Language, _: bool | None) -> Language:
            return self._languages.intersection(ends, rest)

        return _Piece(followed_by)

    def _group(self) -> _Part:
        outer_flags = self._flags
        if found := self._take(r"\(\?([isux]*)(?:-([isx]+))?([:)])"):
            self._flags = (self._flags | set(found[1])) - set(found[2] or "")
            if found[3] == ")":  # the flags hold to the end of the group around them
                return self._languages.empty_string
            opening = "("
        elif self._take(r"\(\?<[=!]"):
            raise UnenforceableError("has a look-behind")
        elif found := self._take(r"\(\?[=!]|\(\?P?<\w+>|\((?!\?)"):
            opening = found[0]
        else:
            raise UnenforceableError("has a kind of group or a flag that is not supported")
        self._nesting += 1
        if self._nesting > _MAX_NESTING:
            raise UnenforceableError(f"has over {_MAX_NESTING} levels of groups")
        is_negative = opening == "(?!"
        self._surely ^= is_negative
        inner = self._alternatives()
        self._surely ^= is_negative
        self._nesting -= 1
        self._flags = outer_flags
        if not self._take(r"\)"):
            raise UnenforceableError("has a ( without a )")
        if opening not in ("(?=", "(?!"):
            return inner

        def followed_by(rest: Language, at_start: bool | None) -> Language:
            ahead = self._join(inner, self._languages.everything, at_start)
            return self._languages.intersection(
                self._languages.complement(ahead) if is_negative else ahead, rest
            )

        return _Piece(followed_by)

    def _class(self) -> Language:
        is_negated = bool(self._take(r"\[\^"))
        if not is_negated:
            self._take(r"\[")
        start = self._position
        self._surely ^= is_negated
        members = []
        while not self._take(r"\]"):
            members += self._class_members()
        self._surely ^= is_negated
        source = self._pattern[start : self._position - 1]
        if not source and not is_negated:
            raise UnenforceableError("has an empty class, which validators read differently")
        charset = charsets.union(each.charset for each in members)
        if source.lower() in (r"\s\s", r"\w\w", r"\d\d") and source[1] != source[3]:
            charset = charsets.ALL
        if is_negated:
            charset = charsets.complement(charset)
        text = "^" * is_negated + "".join(each.text for each in members)
        return self._languages.character(charset, _class_text(charset, text))

    def _class_members(self) -> list[_Members]:
        if self._position == len(self._pattern):
            raise UnenforceableError("has a [ without a ]")
        if self._take(r"(?<!\[)&&\["):
            raise UnenforceableError("has an intersection of classes")
        if found := self._take(rf"\[:({'|'.join(_POSIX_CLASSES)}):\]"):
            return [self._range(ord(text[0]), ord(text[-1])) for text in _POSIX_CLASSES[found[1]].split(",")]
        if named := self._named_members():
            return [named]
        first = self._character()
        last = self._character() if self._take(r"-(?!\]|\\[dDwWsSpP]|\Z)") else first
        return [self._range(first, last)]

    def _range(self, first: int, last: int) -> _Members:
        if first > last:
            raise UnenforceableError("has a range that runs backwards")
        spans = [(first, last + 1)]
        if "i" in self._flags:
            self._languages.budget.spend(last - first)
            others = (chr(code).swapcase() for code in range(first, last + 1))
            spans += [(ord(other), ord(other) + 1) for other in others if len(other) == 1]
        charset = charsets.from_spans(spans)
        if last >= 0xD800:  # leaves out the surrogates
            charset = charsets.complement(charsets.complement(charset))
        return _Members(charset, charsets.write_members(charset))

    def _named_members(self) -> _Members | None:
        """A shorthand such as \\d, or a Unicode property."""
        if not self._next_is("\\") or not (found := self._take(r"\\([dDwWsS]|[pP](?:\{([\w =]+)\}|(\w)))")):
            return None
        letter = found[1][0]
        is_negated = letter.isupper()
        charset = _SURE_SHORTHANDS.get(letter.lower(), ())
        properties = []
        if letter in "pP":
            properties = [found[2] or found[3]]
        elif self._surely == is_negated:
            extra, properties = _POSSIBLE_SHORTHANDS[letter.lower()]
            charset = charsets.union([charset, extra])
        text = charsets.write_members(charset) + "".join(rf"\p{{{name}}}" for name in properties)
        charset = charsets.union([charset, *map(self._property, properties)])
        self._languages.budget.spend(len(charset))
        return _Members(charsets.complement(charset), f"[^{text}]") if is_negated else _Members(charset, text)

    def _property(self, name: str) -> Charset:
        self._languages.budget.spend_once(name, _PROPERTY_STEPS)
        try:
            return charsets.with_property(name)
        except ValueError:
            raise UnenforceableError(f"has the unknown Unicode property {name[:40]}") from None

    def _character(self) -> int:
        if not self._next_is("\\"):
            self._position += 1
            return ord(self._pattern[self._position - 1])
        if found := self._take(_SURROGATE_PAIR):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self._take(_CODE_POINT):
            code = int(found[1][1:].strip("{}"), 16)
            if code < charsets.ALL[-1]:
                return code
        elif found := self._take(r"\\c([A-Za-z])"):
            return ord(found[1]) % 32
        elif found := self._take(r"\\([tnrfvb]|0(?!\d)|[^0-9A-Za-z])"):
            return ord(_CONTROL_ESCAPES.get(found[1], found[1]))
        raise UnenforceableError("has an escape that is not valid")


def _counts(quantifier: re.Match[str]) -> tuple[int, float]:
    if quantifier[0] in "*+?":
        return {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}[quantifier[0]]
    first, comma, last = quantifier.groups()
    if max(float(first), float(last or 0)) > _MAX_COUNT or float(first) > float(last or first):
        raise UnenforceableError("has a count that is out of range")
    least = int(float(first))
    if not comma:
        return least, least
    return least, int(float(last)) if last else math.inf


def _still_at_start(at_start: bool | None, part: _Part) -> bool | None:
    if at_start is False or part.shortest > 0:
        return False
    return at_start if part.longest == 0 else None


def _class_text(charset: Charset, members: str) -> str:
    return f"[{members}]" if len(charset) > _LONG_CHARSET else ""
