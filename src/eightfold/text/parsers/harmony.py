"""Harmony, gpt-oss's format: messages of the form `<|start|>HEADER<|message|>BODY<|end|>`.

The header names a channel, and for a call a recipient. Models often misplace its parts, so it is searched
and not parsed. The output begins in the middle of a header.
"""

import re
from typing import NamedTuple

from eightfold.text.parsers.literals import Buffer
from eightfold.text.parsers.reader import Parsing, Reader

BODY_ENDS = ("<|end|>", "<|call|>", "<|start|>", "<|channel|>")
MARKERS = (*BODY_ENDS, "<|constrain|>", "<|message|>")

_BODY_START = "<|message|>"
_MAX_HEADER_TAGS = 4  # two are right, but models repeat them
_HEADER_STARTS = ("<|start|>", "<|channel|>", "<|constrain|>", _BODY_START, "to=")
_UP_TO_CHANNEL = re.compile(r"(<\|start\|>(assistant)?)?(<\|channel\|>\s*(analysis|commentary|final)?\s*)?")


class Header(NamedTuple):
    is_thought: bool = False
    recipient: str = ""


def read_header(reader: Reader) -> Parsing[Header]:
    """Moves to the start of the next body. Text without a header is taken for the answer."""
    yield from reader.take("<|end|>", "<|call|>")
    start = reader.position
    yield from reader.skip_space()
    if not (yield from reader.peek(*_HEADER_STARTS)):
        reader.position = start
        return Header()

    start = reader.position
    header = Buffer()
    for _ in range(_MAX_HEADER_TAGS):
        header.write((yield from reader.take("<|start|>", "<|channel|>")))
        yield from reader.read_until([_BODY_START, *BODY_ENDS], header.write)
    if not (yield from reader.take(_BODY_START)) and not (yield from reader.at_cut()):
        # The model left the marker out. The body is whatever follows the channel's name.
        channel = _UP_TO_CHANNEL.match(header.text)
        header.text = channel[0] if channel else ""
        reader.position = start + len(header.text)
    recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", header.text)
    is_thought = bool(re.search(r"<\|channel\|>\s*analysis", header.text))
    return Header(is_thought, recipient[1] if recipient and recipient[1] != "assistant" else "")
