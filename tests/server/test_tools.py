"""Thoughts and calls through a real server, in a format whose markers are all special tokens."""

import json
import re

import openai
import pytest

from eightfold.errors import EightfoldError
from eightfold.server.model_formats import choose_formats
from eightfold.server.options import ServerOptions
from eightfold.text.parsers.formats import HARMONY_REASONING
from tests.support.reciter import write_reciter
from tests.support.server import Server
from tests.support.text import byte_facts

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tools")]

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning %}[THINK]{{ m.reasoning }}[/THINK]{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}<assistant>"
)
THOUGHT = ["[THINK]", "Two and two.", "\n\nSo four.", "[/THINK]"]
SCRIPTS = {
    "@answer": [*THOUGHT, "\n\nFo", "<unrelated>", "ur.\n", "\nMore."],
    "@call": [*THOUGHT, "Adding.", "[TOOL_CALLS]", "add", "[ARGS]", '{"a', '": "tw', 'o", "b": 2', "}"],
}
ADD = {
    "name": "add",
    "parameters": {"properties": {"a": {"enum": ["two"]}, "b": {"const": 3}}, "required": ["a"]},
}
TOOLS = [{"type": "function", "function": ADD}, {"type": "function", "function": {"name": "now"}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    special = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<unrelated>"]
    folder = write_reciter(tmp_path_factory.mktemp("reciter"), SCRIPTS, special=special, template=TEMPLATE)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "auto", "--reasoning-parser", "auto"]
    with Server(folder, *flags) as running:
        yield running


def test_auto_finds_the_format_and_a_call_streams(server):
    assert "auto chose mistral" in server.log
    choice = server.chat_both_ways("@call", tools=TOOLS)
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning, choice.message.content) == ("Two and two.\n\nSo four.", "Adding.")
    assert (call.function.arguments, choice.finish_reason) == ('{"a": "two", "b": 2}', "tool_calls")
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)


def test_a_call_that_is_cut_short_ends_with_length(server):
    choice = server.chat_both_ways("@call", tools=TOOLS, max_tokens=10)
    assert (choice.message.tool_calls[0].function.arguments, choice.finish_reason) == ('{"a": "tw', "length")


def test_only_the_markers_escape_skip_special_tokens(server):
    assert server.chat_both_ways("@answer", tools=TOOLS).message.content == "Four.\n\nMore."


@pytest.mark.parametrize(("included", "content"), [(False, "Four."), (True, "Four.\n\n")])
def test_a_stop_string_applies_only_to_the_answer(server, included, content):
    extra = {"include_stop_str_in_output": included}
    choice = server.chat_both_ways("@answer", extra, stop=["\n\n", "two", "THINK"])
    assert (choice.message.reasoning, choice.message.content) == ("Two and two.\n\nSo four.", content)
    assert choice.stop_reason == "\n\n"


def test_a_strict_call_is_held_to_its_schema(server):
    tools = [{"type": "function", "function": ADD | {"strict": True}}]
    tools[0]["function"]["parameters"] = ADD["parameters"] | {"additionalProperties": False}
    message = server.chat_both_ways("@call", tools=tools, max_tokens=60, parallel_tool_calls=False).message
    assert message.content == "Adding."
    assert json.loads(message.tool_calls[0].function.arguments) in ({"a": "two"}, {"a": "two", "b": 3})


def test_no_stop_cuts_a_strict_call_short(server):
    tools = [{"type": "function", "function": ADD | {"strict": True}}]
    whole = server.chat("@call", {"return_token_ids": True}, tools=tools, max_tokens=10).choices[0]
    extra = {"stop_token_ids": whole.token_ids[-1:]}  # this token is inside the arguments
    choice = server.chat_both_ways("@call", extra, tools=tools, stop=['"a'], max_tokens=11)
    assert choice.message.tool_calls[0].function.arguments.startswith('{"a": "two')
    assert choice.finish_reason == "length"


def test_a_strict_function_that_is_not_allowed_is_not_called(server):
    tools = [{"type": "function", "function": ADD | {"strict": True}}, TOOLS[1]]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    message = server.chat_both_ways("@call", tools=tools, tool_choice=choice, max_tokens=40).message
    assert message.content == "Adding."
    assert {call.function.name for call in message.tool_calls} == {"now"}


def test_allowed_tools(server):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    message = server.chat_both_ways(
        "@call", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
    ).message
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [("now", "{}")]
    with pytest.raises(openai.BadRequestError, match="'now', which is not in tools"):
        server.chat("@call", tools=TOOLS[:1], tool_choice=choice)


def test_without_the_flags_a_notice_names_the_parsers_that_fit(caplog):
    formats = choose_formats(ServerOptions(chat_template=TEMPLATE), byte_facts())
    assert (formats.tool_parser, formats.reasoning) == ("mistral", None)
    notices = caplog.text
    assert "--tool-call-parser mistral" in notices and "--reasoning-parser mistral" in notices


def test_either_of_harmonys_parsers_brings_the_other():
    assert (
        choose_formats(ServerOptions(tool_call_parser="openai"), byte_facts()).reasoning == HARMONY_REASONING
    )
    assert (
        choose_formats(ServerOptions(reasoning_parser="openai_gptoss"), byte_facts()).tool_parser == "openai"
    )
    with pytest.raises(EightfoldError, match="go together"):
        choose_formats(ServerOptions(tool_call_parser="openai", reasoning_parser="qwen3"), byte_facts())
