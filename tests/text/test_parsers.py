import json
import random

import pytest

from eightfold.text.parsers import MARKERS
from eightfold.text.parsers.hermes import HermesParser
from eightfold.text.parsers.think import ReasoningParser


def call(name="f", arguments=None):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments or {}})}\n</tool_call>"


def parse(parser, pieces):
    results = [parser.feed(piece, index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    first, second = zip(*results, strict=True)
    return "".join(first), "".join(second) if isinstance(second[0], str) else [c for cs in second for c in cs]


@pytest.mark.parametrize(
    ("begun", "text", "expected"),
    [
        (False, "<think>a<b</think>\n\n c", ("a<b", " c")),
        (False, "\n<think>cut short </thi", ("cut short </thi", "")),
        (False, " plain </think> text", ("", " plain </think> text")),
        (False, "<thin", ("", "<thin")),
        (True, "a</think>b</think>", ("a", "b</think>")),
        (True, "<think>a</think>", ("a", "")),
    ],
)
def test_reasoning(begun, text, expected):
    assert parse(ReasoningParser(begun), [text]) == parse(ReasoningParser(begun), list(text)) == expected


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("a < b \n", "a < b \n", []),
        (f"Look:\n\n{call()}\n{call('g', {'x': 'é'})}\n", "Look:", [("f", "{}"), ("g", '{"x": "é"}')]),
        (call(arguments={"x": "</tool_call>"}), "", [("f", '{"x": "</tool_call>"}')]),
        ('<tool_call>{"arguments": "{\\"a\\":1}", "name": "f"}', "", [("f", '{"a": 1}')]),
        ('<tool_call>{"name": "f", "arguments": {"a', '<tool_call>{"name": "f", "arguments": {"a', []),
        (f"<tool_call>[1]</tool_call>{call()}", "<tool_call>[1]</tool_call>", [("f", "{}")]),
        ('<tool_call>{"name": 1}</tool_call>', '<tool_call>{"name": 1}</tool_call>', []),
    ],
)
def test_tool_calls(text, content, calls):
    assert parse(HermesParser(), [text]) == parse(HermesParser(), list(text)) == (content, calls)


@pytest.mark.parametrize(
    "make", [HermesParser, lambda: ReasoningParser(True), lambda: ReasoningParser(False)]
)
def test_how_the_text_is_cut_changes_nothing(make):
    draw = random.Random(0)
    parts = [*MARKERS, call(), '{"name": "g"}', "<", "</t", " ", "\n", "a", '"']
    for _ in range(1000):
        text = "".join(draw.choices(parts, k=draw.randint(1, 8)))
        cuts = sorted(draw.choices(range(len(text) + 1), k=draw.randint(1, 12)))
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse(make(), pieces) == parse(make(), [text]), pieces
