"""Reads a run of tool calls in any `Layout`."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from eightfold.text.parsers.collector import Call, EventCollector
from eightfold.text.parsers.layout import CALL_ID, JSON, Layout, LiteralArguments, TaggedArguments
from eightfold.text.parsers.literals import PYTHON_CONSTANTS, Buffer, LiteralReader, escape
from eightfold.text.parsers.parameter_types import ANY_TYPE, Types, json_type
from eightfold.text.parsers.reader import MismatchError, Parsing, Reader

TAGGED_KEY = r"[^\n\"<>]"  # the characters of a key in tags
FIRST_CHARACTERS = {  # of a value of each type
    "integer": "-0123456789",
    "number": "-0123456789",
    "boolean": "tfTF",
    "null": "nN",
    "array": "[",
    "object": "{",
}

_TAGGED_KEY = re.compile(f"{TAGGED_KEY}*")
_CALL_ID = re.compile(r"\w*")
_TAG_BORDER = re.compile(r"(?<=[>\]])|(?=<)")
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("id", "type")  # that models write beside a call's name


def name_pattern(layout: Layout) -> re.Pattern[str]:
    """What a function's name may be, unless it stands in JSON."""
    return re.compile(r"[\w./@$-]*" if layout.name_end.startswith(":") else r"[\w./@$:-]*")


@cache
def _spaced(markers: str) -> str:
    """Lets whitespace stand between any two tags."""
    return _TAG_BORDER.sub(" ", markers)


def try_call(
    reader: Reader, call: Call, body: Parsing[None], recovery_markers: Sequence[str]
) -> Parsing[bool]:
    """Runs `body`, which reads the call. If it was no call, returns False and leaves the reader in place.

    If a call that has started goes wrong, the client gets the rest of it as the model wrote it, up to one of
    the `recovery_markers`. The client can then tell the model what is wrong.
    """
    start = reader.position
    try:
        yield from body
    except MismatchError:
        if not call.started:
            reader.position = start
            return False
        yield from reader.read_until(recovery_markers, call.write)
        call.end(complete=False)
    else:
        call.end(complete=True)
    return True


class CallReader:
    def __init__(
        self,
        reader: Reader,
        collector: EventCollector,
        layout: Layout,
        functions: Mapping[str, Mapping[str, Types]],
    ) -> None:
        self._reader = reader
        self._collector = collector
        self._layout = layout
        self._functions = functions
        self._in_doubt = layout.ambiguous  # until the first call has been read

    def try_calls(self) -> Parsing[bool]:
        """Reads the calls that come next. If there is none, returns False and leaves the reader in place."""
        layout = self._layout
        previous = self._reader.previous_character
        if previous.isalpha() and layout.trigger[0].isalpha():  # the marker is the end of a word
            return False
        if not (yield from self._try_call(self._reader.expect(_spaced(layout.opening)))):
            return False
        self._in_doubt = False
        while (yield from self._try_call(self._reader.skip(layout.separator or ""))):
            pass
        yield from self._reader.skip(_spaced(layout.closing))
        yield from self._reader.skip_space()
        return True

    def _try_call(self, before: Parsing[None]) -> Parsing[bool]:
        """`before` reads what precedes the call."""
        call = Call(self._collector)
        end_markers = _spaced(self._layout.end)
        # A broken call ends at its end marker or at the next call. With neither, it takes the rest.
        recovery_markers = end_markers.split()[-1:] or self._layout.start.split()
        if not (yield from try_call(self._reader, call, self._call(call, before), recovery_markers)):
            return False
        yield from self._reader.skip(end_markers)
        return True

    def _call(self, call: Call, before: Parsing[None]) -> Parsing[None]:
        yield from before
        yield from self._reader.expect(_spaced(self._layout.start))
        if self._layout.arguments_key:
            yield from self._json_call(call)
        else:
            yield from self._named_call(call)

    def _set_name(self, call: Call, name: str) -> None:
        if not name or (self._in_doubt and name not in self._functions):
            raise MismatchError
        call.name = name

    def _named_call(self, call: Call) -> Parsing[None]:
        reader = self._reader
        layout = self._layout
        yield from reader.skip_space()
        name = yield from reader.run(name_pattern(layout))
        if not name.strip("."):  # prose often has a format's tags around an ellipsis
            raise MismatchError
        self._set_name(call, name)
        before_id, has_id, after_id = layout.name_end.partition(CALL_ID)
        yield from reader.expect(_spaced(before_id))
        if has_id:
            yield from reader.run(_CALL_ID)
            yield from reader.expect(_spaced(after_id))
        if isinstance(layout.arguments, TaggedArguments):
            yield from self._tagged_arguments(call, layout.arguments)
        else:
            yield from self._literal_arguments(call, layout.arguments)

    def _literal_arguments(self, call: Call, syntax: LiteralArguments) -> Parsing[None]:
        if (yield from self._at_call_end()):
            call.write("{}")
        else:
            yield from LiteralReader(self._reader, syntax, call).arguments()

    def _at_call_end(self) -> Parsing[bool]:
        yield from self._reader.skip_space()
        return bool((yield from self._reader.peek(*_spaced(self._layout.end).split())))

    def _json_call(self, call: Call) -> Parsing[None]:
        """Reads an object with the name and the arguments, in either order."""
        reader = self._reader
        has_arguments = False
        has_unknown_key = False
        yield from reader.expect("{")
        while True:
            key = yield from self._json_key()
            if key == "name" and not call.name:
                self._set_name(call, (yield from self._json_string()))
            elif key in _ARGUMENT_KEYS and not has_arguments:
                yield from self._json_arguments(call)
                has_arguments = True
            elif self._in_doubt and key not in _OTHER_KEYS:
                raise MismatchError
            else:
                has_unknown_key |= key not in _OTHER_KEYS
                yield from LiteralReader(reader, JSON, Buffer()).value()
            if call.name and has_arguments:
                yield from self._skip_rest_of_object()
                return
            yield from reader.skip_space()
            if not (yield from reader.take(",")):
                break
        if not call.name or self._in_doubt or has_unknown_key:  # an unknown key may hold the arguments
            raise MismatchError
        yield from reader.expect("}")
        call.write("{}")

    def _skip_rest_of_object(self) -> Parsing[None]:
        """The call is whole, so a fault here does not matter. Models often write one brace too few."""
        reader = self._reader
        with suppress(MismatchError):
            yield from reader.skip_space()
            while (yield from reader.take(",")):
                yield from self._json_key()
                yield from LiteralReader(reader, JSON, Buffer()).value()
                yield from reader.skip_space()
            yield from reader.take("}")

    def _json_key(self) -> Parsing[str]:
        key = yield from self._json_string()
        yield from self._reader.expect(":")
        return key

    def _json_string(self) -> Parsing[str]:
        literal = yield from LiteralReader(self._reader, JSON, Buffer()).string()
        text: str = json.loads(literal)
        return text.encode(errors="replace").decode()  # an escape can spell half a character

    def _json_arguments(self, call: Call) -> Parsing[None]:
        """Some models write null for no arguments, or put the arguments' JSON in a string."""
        reader = self._reader
        yield from reader.skip_space()
        if (yield from reader.take("null", '""')):
            call.write("{}")
        elif (yield from reader.peek('"')):
            inner = Reader()
            inner.text = yield from self._json_string()
            inner.finish_reason = "stop"
            arguments = Buffer()
            yield from LiteralReader(inner, JSON, arguments).arguments()
            call.write(arguments.text)
        else:
            yield from LiteralReader(reader, JSON, call).arguments()

    def _tagged_arguments(self, call: Call, tags: TaggedArguments) -> Parsing[None]:
        reader = self._reader
        types = self._functions.get(call.name, {})
        call.write("{")
        comma = ""
        while not (yield from self._at_call_end()):
            if call.started and (yield from reader.at_stop()):
                break
            yield from reader.expect(tags.opening)
            key = (yield from reader.run(_TAGGED_KEY)).strip()
            call.write(f'{comma}"{escape(key)}": ')
            allowed = yield from self._key_end(tags, types.get(key, ANY_TYPE))
            call.confirm()
            if not (yield from self._try_json_value(call, tags, allowed)):
                yield from self._raw_string(call, tags)
            comma = ", "
        call.write("}")

    def _key_end(self, tags: TaggedArguments, declared: Types) -> Parsing[Types]:
        """Moves to the start of the value, and returns the types that it may have."""
        reader = self._reader
        if tags.string_key_end and (yield from reader.take(tags.string_key_end)):
            return frozenset({"string"})
        yield from reader.expect(_spaced(tags.key_end))
        if tags.key_end.endswith("\n"):
            yield from reader.take("\n")
        return ANY_TYPE - {"string"} if tags.string_key_end else declared

    def _try_json_value(self, call: Call, tags: TaggedArguments, allowed: Types) -> Parsing[bool]:
        """A value that is not a string is written only once it is whole: it may yet prove to be text."""
        reader = self._reader
        if allowed == {"string"}:
            return False
        may_be_string = "string" in allowed
        if may_be_string and not _may_start((yield from reader.look_ahead(1)), allowed):
            return False
        literals = replace(JSON, python=tags.python_constants and not may_be_string)
        start = reader.position
        buffer = Buffer()
        try:
            yield from LiteralReader(reader, literals, buffer).value()
            raw = reader.text[start : reader.position]
            if may_be_string:  # then it must stand alone, with no space after it
                stands_alone = yield from reader.peek(*self._layout.value_ends)
                if not stands_alone or not _has_other_type(raw, buffer.text, tags, allowed):
                    raise MismatchError
            if not (yield from self._take_value_end(call, tags)):
                raise MismatchError
        except MismatchError:
            reader.position = start
            return False
        call.write(buffer.text)
        return True

    def _raw_string(self, call: Call, tags: TaggedArguments) -> Parsing[None]:
        reader = self._reader
        call.write('"')
        while (yield from reader.read_until(self._layout.value_ends, lambda text: call.write(escape(text)))):
            if (yield from self._take_value_end(call, tags)):
                call.write('"')
                return
            call.write(escape((yield from reader.character())))
        raise MismatchError

    def _take_value_end(self, call: Call, tags: TaggedArguments) -> Parsing[bool]:
        """A string may hold tags. One ends the value only if the call goes on as it should."""
        reader = self._reader
        start = reader.position
        yield from reader.skip_space()
        if (yield from reader.take(tags.value_end.strip())):
            goes_on = (yield from self._at_call_end()) or (yield from reader.at_end())
            if goes_on or (yield from reader.peek(tags.opening)):
                return True
        elif tags.value_end_is_optional and (yield from self._at_declared_key_or_end(call, tags)):
            return True
        reader.position = start
        return False

    def _at_declared_key_or_end(self, call: Call, tags: TaggedArguments) -> Parsing[bool]:
        reader = self._reader
        start = reader.position
        if not (yield from reader.take(tags.opening)):
            return bool((yield from reader.peek(self._layout.end)))
        key = yield from reader.run(_TAGGED_KEY)
        reader.position = start
        return key in self._functions.get(call.name, {})


def _may_start(character: str, allowed: Types) -> bool:
    return any(character in FIRST_CHARACTERS.get(name, "") for name in allowed)


def _has_other_type(raw: str, as_json: str, tags: TaggedArguments, allowed: Types) -> bool:
    """Whether text that could be a string is to be taken for another of the allowed types."""
    if raw in PYTHON_CONSTANTS and not tags.python_constants:
        return False
    try:
        return json_type(json.loads(as_json)) in allowed
    except ValueError:  # an integer of thousands of digits
        return False
