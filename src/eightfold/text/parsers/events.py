"""What a parser finds in an output, in the order in which the model wrote it.

A call is a `CallStart`, any number of `Arguments`, and a `CallEnd`, with no other event between them.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    text: str  # the next piece of a JSON object


@dataclass(frozen=True)
class CallEnd:
    complete: bool  # if not, the arguments were cut short or malformed, and may not be JSON


Event = Reasoning | Content | CallStart | Arguments | CallEnd
