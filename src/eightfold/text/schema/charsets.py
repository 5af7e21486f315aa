"""Sets of Unicode characters. A set is a sorted tuple of the code points at which membership flips."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import cache, lru_cache

Charset = tuple[int, ...]

_END = 0x110000
ALL: Charset = (0, 0xD800, 0xE000, _END)  # surrogates are not characters
_SPECIAL = frozenset("\\.^$|?*+()[]{}-&~")


def contains(charset: Charset, code: int) -> bool:
    return bisect_right(charset, code) % 2 == 1


def spans(charset: Charset) -> Iterable[tuple[int, int]]:
    """Each span's first code point, and the one after its last."""
    return zip(charset[::2], charset[1::2], strict=True)


def from_spans(unsorted: Iterable[tuple[int, int]]) -> Charset:
    flips: list[int] = []
    for start, end in sorted(unsorted):
        if flips and start <= flips[-1]:
            flips[-1] = max(flips[-1], end)
        else:
            flips += [start, end]
    return tuple(flips)


def of(*ranges: str) -> Charset:
    """Each argument is one character, or a range such as "a-z"."""
    return from_spans((ord(text[0]), ord(text[-1]) + 1) for text in ranges)


def union(charsets: Iterable[Charset]) -> Charset:
    return from_spans(span for charset in charsets for span in spans(charset))


def complement(charset: Charset) -> Charset:
    with_surrogates = union([charset, (0xD800, 0xE000)])
    return tuple(sorted(set(with_surrogates) ^ {0, _END}))


@lru_cache(maxsize=256)
def with_property(name: str) -> Charset:
    """The characters of \\p{name}. Raises ValueError if there is no such property."""
    import regex

    try:
        runs = regex.finditer(rf"\p{{{name}}}+", _every_character())
    except regex.error as error:
        raise ValueError(name) from error
    return from_spans(run.span() for run in runs)


@cache
def _every_character() -> str:
    return "".join(map(chr, range(_END)))


def write(charset: Charset, spelling: str = "") -> str:
    """A regular expression for one character of the set. `spelling` is a shorter class for it, if any."""
    has_escapes = contains(charset, ord('"')) and contains(charset, ord("\\"))
    if contains(charset, 0) and charset != (0, 1) and not has_escapes:
        # llguidance lets \" and \\ into any class that has all control characters, so one is left out.
        charset = complement(union([complement(charset), (0, 1)]))
        spelling = spelling and rf"[{spelling}--\x00]"
    if spelling:
        return spelling
    if charset == ALL:
        return r"[\s\S]"
    if len(charset) == 2 and charset[0] + 1 == charset[1]:
        return _escape(charset[0])
    if charset[-1] == _END:
        return f"[^{write_members(complement(charset))}]"
    return f"[{write_members(charset)}]"


def write_members(charset: Charset) -> str:
    """What goes between a class's brackets."""
    return "".join(
        _escape(start) if start + 1 == end else f"{_escape(start)}-{_escape(end - 1)}"
        for start, end in spans(charset)
    )


def _escape(code: int) -> str:
    if code < 0x20 or code == 0x7F:
        return f"\\x{code:02x}"
    return "\\" + chr(code) if chr(code) in _SPECIAL else chr(code)
