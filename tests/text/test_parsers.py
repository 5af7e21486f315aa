import json
import random
import re

import pytest

from eightfold.text.parsers.events import Arguments
from eightfold.text.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from eightfold.text.parsers.layout import Thinking
from eightfold.text.parsers.parameter_types import parameter_types
from eightfold.text.parsers.parser import OutputParser
from eightfold.text.parsers.syntax import OutputSyntax, markers_of
from tests.support.text import Parsed, parse, random_split

SAVE = {"properties": {"text": {"type": "string"}, "line": {"type": "integer"}}}
TEXT = ' a <b> & "c"\n'
QUOTED = json.dumps(TEXT)
ARGUMENTS = json.dumps({"text": TEXT, "line": 7})
# In each format: save-file(text=TEXT, line=7), and then now().
OUTPUTS = {
    "hermes": f'<tool_call>\n{{"name": "save-file", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "qwen3_coder": f"<tool_call>\n<function=save-file>\n<parameter=text>\n{TEXT}\n</parameter>\n"
    "<parameter=line>\n7\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "glm45": f"<tool_call>save-file\n<arg_key>text</arg_key>\n<arg_value>{TEXT}</arg_value>\n"
    "<arg_key>line</arg_key>\n<arg_value>7</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    "glm47": f"<tool_call>save-file<arg_key>text</arg_key><arg_value>{TEXT}</arg_value>"
    "<arg_key>line</arg_key><arg_value>7</arg_value></tool_call><tool_call>now</tool_call>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="save-file">\n'
    f'<parameter name="text">{TEXT}</parameter>\n'
    '<parameter name="line">7</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.save-file:0"
    f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|> <|tool_call_begin|> functions.now:1 "
    "<|tool_call_argument_begin|> {} <|tool_call_end|> <|tool_calls_section_end|>",
    "gemma4": f'<|tool_call>call:save-file{{text:<|"|>{TEXT}<|"|>,line:7}}<tool_call|>'
    "call:now{}<tool_call|>",
    "mistral": f"[TOOL_CALLS]save-file[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{{}}",
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>save-file\n```json\n"
    f"{ARGUMENTS}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{{}}\n```"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>save-file<｜tool▁sep｜>{ARGUMENTS}"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v32": '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="save-file">\n'
    f'<｜DSML｜parameter name="text" string="true">{TEXT}</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="line" string="false">7</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    "llama3_json": f'{{"name": "save-file", "parameters": {ARGUMENTS}}}; '
    '{"name": "now", "parameters": {}}',
    "pythonic": f"[save-file(text={QUOTED}, line=7), now()]",
    "openai": f"<|channel|>commentary to=functions.save-file <|constrain|>json<|message|>{ARGUMENTS}<|end|>"
    "<|start|>assistant to=functions.now<|channel|>analysis<|message|>{}",
}


def syntax_of(tools=None, reasoning=None, thinking=Thinking.MAY_OPEN, parameters=SAVE, **fields):
    if tools == "openai":
        reasoning = "openai_gptoss"
    if tools:
        fields |= {"functions": {"save-file": parameter_types(parameters), "now": {}}}
        fields |= {"tool_format": TOOL_FORMATS[tools]}
    return OutputSyntax(reasoning=REASONING_FORMATS.get(reasoning), thinking=thinking, **fields)


def parse_both_ways(syntax, text, finish_reason="stop"):
    whole = parse(syntax, [text], finish_reason)
    assert parse(syntax, [*text, ""], finish_reason) == whole
    return whole


def call(name="f", arguments=None):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments or {}})}\n</tool_call>"


def test_every_format_has_an_example():
    assert {TOOL_FORMATS[name] for name in OUTPUTS} == set(TOOL_FORMATS.values())


@pytest.mark.parametrize("name", OUTPUTS)
def test_two_calls(name):
    parsed = parse_both_ways(syntax_of(name), OUTPUTS[name])
    assert parsed == Parsed(calls=[["save-file", ARGUMENTS], ["now", "{}"]])
    assert len(set(parsed.ids)) == 2
    only_one = parse_both_ways(syntax_of(name, several_calls=False), OUTPUTS[name])
    assert only_one == Parsed(calls=parsed.calls[:1])


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_string_streams_before_it_is_closed(name):
    events = OutputParser(syntax_of(name)).feed(OUTPUTS[name].partition("&")[0])
    assert "".join(event.text for event in events if isinstance(event, Arguments)) == '{"text": " a <b> '


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_call_that_is_cut_short_is_never_passed_off_as_whole(name):
    whole = [["save-file", ARGUMENTS], ["now", "{}"]]
    for end in range(len(OUTPUTS[name])):
        parsed = parse(syntax_of(name), [OUTPUTS[name][:end]], "length")
        complete = len(parsed.calls) - parsed.broken
        assert parsed.calls[:complete] == whole[:complete], end
        for _, arguments in parsed.calls[complete:]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("mistral", "[A-Za-z0-9]{9}"), ("kimi_k2", r"functions\.now:4"), ("glm47", r"call_\w+")],
)
def test_ids_have_the_models_form(name, pattern):
    assert re.fullmatch(pattern, parse(syntax_of(name, earlier_calls=3), [OUTPUTS[name]]).ids[1])


@pytest.mark.parametrize(
    ("name", "thinking", "text", "expected"),
    [
        ("qwen3", Thinking.MAY_OPEN, "<think>a<b</think>\n\n c", ("a<b", " c")),
        ("qwen3", Thinking.MAY_OPEN, "\n<think>cut short </thi", ("cut short </thi", "")),
        ("qwen3", Thinking.MAY_OPEN, " plain </think> text", ("", " plain </think> text")),
        ("qwen3", Thinking.MAY_OPEN, "<thin", ("", "<thin")),
        ("qwen3", Thinking.OPEN, "a</think>b</think>", ("a", "b</think>")),
        ("qwen3", Thinking.OPEN, "<think>a</think>", ("a", "")),
        ("deepseek_r1", Thinking.UNMARKED, "a</think>b", ("a", "b")),
        ("deepseek_r1", Thinking.UNMARKED, "No thought.", ("", "No thought.")),
        ("mistral", Thinking.MAY_OPEN, "[THINK]a[/THINK]b", ("a", "b")),
        ("gemma4", Thinking.MAY_OPEN, "<|channel>thought\na<channel|>b", ("a", "b")),
        (
            "openai_gptoss",
            Thinking.OPEN,
            "a<|end|><|start|>assistant<|channel|>final<|message|>b",
            ("a", "b"),
        ),
        ("openai_gptoss", Thinking.OVER, "b", ("", "b")),
        ("openai_gptoss", Thinking.MAY_OPEN, "No header.", ("", "No header.")),
        ("openai_gptoss", Thinking.MAY_OPEN, "<|channel|>final No marker.", ("", "No marker.")),
        (
            "openai_gptoss",
            Thinking.MAY_OPEN,
            "<|channel|>analysis<|message|>a<|channel|>x<|message|>b",
            ("a", "b"),
        ),
    ],
)
def test_reasoning(name, thinking, text, expected):
    assert parse_both_ways(syntax_of(reasoning=name, thinking=thinking), text) == Parsed(*expected)


def test_an_unmarked_thought_that_is_cut_short_is_no_answer():
    syntax = syntax_of(reasoning="deepseek_r1", thinking=Thinking.UNMARKED)
    assert parse_both_ways(syntax, "So far", "length") == Parsed(reasoning="So far")


def test_a_call_ends_a_thought_but_a_mention_of_its_marker_does_not():
    syntax = syntax_of("hermes", "qwen3", Thinking.OPEN)
    assert parse_both_ways(syntax, f"Use <tool_call>.{call()}") == Parsed(
        "Use <tool_call>.", "", [["f", "{}"]]
    )
    assert parse_both_ways(syntax, f"a{call()}b") == Parsed("a", "b", [["f", "{}"]])
    assert parse_both_ways(syntax, f"a{call()}\n</think>\n") == Parsed("a", "", [["f", "{}"]])


def test_a_call_in_a_thought_that_has_an_answer_is_a_draft():
    syntax = syntax_of("hermes", "qwen3", Thinking.OPEN)
    thought = f"Maybe {call()}, or not."
    assert parse_both_ways(syntax, f"{thought}</think>\nHi") == Parsed(thought, "Hi")
    assert parse_both_ways(syntax, f"{thought}</think>{call('g')}") == Parsed(thought, "", [["g", "{}"]])
    assert parse_both_ways(syntax, thought, "length") == Parsed(thought)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("a < b \n", "a < b \n", []),
        (f"\n{call()}\nOne\n{call()} two", "One\ntwo", [["f", "{}"], ["f", "{}"]]),
        (f"Look:\n\n{call()}\n{call('g', {'x': 'é'})}\n", "Look:", [["f", "{}"], ["g", '{"x": "é"}']]),
        (call(arguments={"x": "</tool_call>"}), "", [["f", '{"x": "</tool_call>"}']]),
        ('<tool_call>{"arguments": "{\\"a\\":1}", "name": "f"}', "", [["f", '{"a": 1}']]),
        ('<tool_call>{"name": "f", "arguments": {"a', '<tool_call>{"name": "f", "arguments": {"a', []),
        (f"<tool_call>[1]</tool_call>{call()}", "<tool_call>[1]</tool_call>", [["f", "{}"]]),
        ('<tool_call>{"name": 1}</tool_call>', '<tool_call>{"name": 1}</tool_call>', []),
        ('<tool_call>{"name": "f"}</tool_call>', "", [["f", "{}"]]),
        (
            '<tool_call>{"name": "f", "parameters": {"a": "\n\\d",}\n</tool_call>',
            "",
            [["f", r'{"a": "\n\\d"}']],
        ),
    ],
)
def test_hermes(text, content, calls):
    assert parse_both_ways(syntax_of("hermes"), text) == Parsed("", content, calls)


def test_arguments_that_go_wrong_reach_the_client_as_they_were_written():
    text = '<tool_call>{"name": "f", "arguments": {"a": 1, "b": oops}}</tool_call>Done.'
    assert parse_both_ways(syntax_of("hermes"), text) == Parsed(
        "", "Done.", [["f", '{"a": 1, "b": oops}}']], 1
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_json", '{"name": "Ada", "parameters": {"age": 36}}'),
        ("llama3_json", '{"name": "now", "description": "The time.", "parameters": {}}'),
        ("llama3_json", '{"name": "now"}'),
        ("llama3_json", 'Send {"name": "now", "parameters": {}}.'),
        ("pythonic", "[1] See the chart."),
        ("pythonic", "[print(end='')]"),
        ("pythonic", "[now(when=__import__('os').getpid())]"),
        ("pythonic", "[now(when=1+1)]"),
        ("pythonic", "[now('positional')]"),
        ("gemma4", "The call:to{arms} came."),
        ("gemma4", "To recall:now{} is hard."),
        ("qwen3_coder", "Write <function=other>\n</function> there."),
        ("glm47", "A <tool_call> tag opens a call."),
        ("glm47", "Calls go in <tool_call>...</tool_call> tags."),
        ("hermes", '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>'),
        ("mistral", "[TOOL_CALLS] is a token."),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 200),
    ],
)
def test_text_that_only_looks_like_a_call_is_content(name, text):
    assert parse_both_ways(syntax_of(name), text) == Parsed(content=text)


@pytest.mark.parametrize(
    ("name", "literal", "value"),
    [
        (
            "pythonic",
            "(1, -.5, +2, 1_000, 3., True, None, false,)",
            [1, -0.5, 2, 1000, 3.0, True, None, False],
        ),
        (
            "pythonic",
            r"""{'a': 'it\'s "so"', 1: '\x41\u00e9\d\0123'}""",
            {"a": 'it\'s "so"', "1": "Aé\\d\n3"},
        ),
        ("pythonic", '["""a\n"b" c""", "", "\\ud83d\\ude00"]', ['a\n"b" c', "", "😀"]),
        (
            "gemma4",
            '{<|"|>a b<|"|>:[<|"|>\\n<|"|>,"\\n",{}],c-d:1e3}',
            {"a b": ["\\n", "\n", {}], "c-d": 1e3},
        ),
    ],
)
def test_literals(name, literal, value):
    text = f"[now(x={literal})]" if name == "pythonic" else f"call:now{{x:{literal}}}"
    ((_, arguments),) = parse_both_ways(syntax_of(name), text).calls
    assert json.dumps(json.loads(arguments)) == json.dumps({"x": value})


NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, '"&lt;"\n', '"&lt;"\n'),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
        ({"type": "string"}, "a\n<parameter=y>\n</function>", "a\n<parameter=y>\n</function>"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": ["integer", "string"]}, "3 ", "3 "),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": ["integer", "string"]}, "3", 3),
        ({"type": ["integer", "string"]}, "3.10", "3.10"),
        (NULLABLE, "null", None),
        (NULLABLE, "null or not", "null or not"),
        (NULLABLE, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/loop"}, {"type": "array"}]}, '["</parameter>"]', ["</parameter>"]),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, '{"a": ', '{"a": '),
        ({}, '{"a": 1}', {"a": 1}),
        ({"type": 5, "anyOf": 5, "$ref": 5}, "text", "text"),
    ],
)
def test_the_schema_gives_a_tagged_value_its_type(schema, raw, value):
    definitions = {"code": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    syntax = syntax_of("qwen3_coder", parameters={"properties": {"x": schema}, "$defs": definitions})
    text = f"<tool_call>\n<function=save-file>\n<parameter=x>\n{raw}\n</parameter>\n</function>\n</tool_call>"
    assert parse_both_ways(syntax, text).calls == [["save-file", json.dumps({"x": value})]]


def test_qwen_may_leave_a_value_unclosed():
    text = OUTPUTS["qwen3_coder"].replace("</parameter>\n", "")
    assert parse_both_ways(syntax_of("qwen3_coder"), text).calls == [["save-file", ARGUMENTS], ["now", "{}"]]


def test_none_is_a_string_where_the_model_writes_json():
    syntax = syntax_of("glm47", parameters={"properties": {"x": NULLABLE}})
    text = "<tool_call>save-file<arg_key>x</arg_key><arg_value>None</arg_value></tool_call>"
    assert parse_both_ways(syntax, text).calls == [["save-file", '{"x": "None"}']]


@pytest.mark.parametrize("name", OUTPUTS)
def test_how_the_text_is_cut_changes_nothing(name):
    """Outputs are damaged at random. A call that is reported as complete must still be JSON."""
    draw = random.Random(0)
    for _ in range(300):
        syntax = syntax_of(name, draw.choice(["qwen3", "deepseek_r1", None]), draw.choice(list(Thinking)))
        parts = [*markers_of(syntax), "<", "</t", " ", "\n", "a", '"', "\\", "\\u00", "[", "{", ",", "null"]
        text = OUTPUTS[name]
        for _ in range(draw.randint(0, 3)):
            start = draw.choice([0, draw.randint(0, len(text))])
            text = text[:start] + draw.choice(parts) + text[start + draw.choice([0, 0, 1, 5, 40]) :]
        finish_reason = draw.choice(["stop", "length"])
        whole = parse(syntax, [text], finish_reason)
        assert parse(syntax, random_split(text, draw), finish_reason) == whole, text
        if not whole.broken:
            assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole.calls), text
