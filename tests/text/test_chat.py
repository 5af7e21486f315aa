"""A conversation is rearranged only where its template needs that. Each template here has one habit."""

import json

import pytest

from eightfold.errors import RequestError
from eightfold.text import chat_template
from eightfold.text.chat import Conversation, render_chat
from eightfold.text.grammar.output import Function, OutputFormat
from eightfold.text.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from eightfold.text.parsers.layout import Thinking
from eightfold.text.prepare import prepare
from tests.support.text import byte_facts, parse

CALLS = (
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)
TOOL = {"type": "function", "function": {"name": "f"}}


def template(each="", calls=CALLS, before=""):
    return (
        before + "{% for m in messages %}" + each + "<{{ m.role }}>{{ m.content }}" + calls + "{% endfor %}"
    )


def refuse_if(condition):
    return "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}"


def render(messages, source=template(), **kwargs):  # noqa: B008
    return render_chat(byte_facts(), Conversation(messages, source, kwargs)).text


def say(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


def calling(*arguments, **fields):
    calls = [{"id": f"id{n}", "function": {"name": "f", "arguments": a}} for n, a in enumerate(arguments)]
    return say("assistant", tool_calls=calls, **fields)


def result(index, content):
    return say("tool", content, tool_call_id=f"id{index}")


@pytest.mark.parametrize("arguments", ['{"a":"é"}', {"a": "é"}], ids=["as text", "as a mapping"])
@pytest.mark.parametrize(
    "printed", ["| tojson", "+ ''", ""], ids=["takes a mapping", "joins text", "prints text"]
)
def test_arguments_come_out_as_json_once(arguments, printed):
    messages = [calling(arguments)]
    assert render(messages, template(calls=CALLS.replace("| tojson", printed))) == '<assistant>f{"a": "é"}'
    assert messages == [calling(arguments)]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("", {}),
        (None, {}),
        ("null", {}),
        ('{"a', {"invalid_arguments": '{"a'}),
        ("[1]", {"invalid_arguments": "[1]"}),
    ],
)
def test_broken_arguments_are_served(arguments, shown):
    assert render([calling(arguments)]) == f"<assistant>f{json.dumps(shown)}"


def test_empty_fields_and_refusals_are_served():
    messages = [say("assistant", refusal="No"), say("assistant", [{"type": "refusal", "refusal": "Never"}])]
    assert render([*messages, result(0, None)]) == "<assistant>No<assistant>Never<tool>"


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (say("user", [{"type": "image_url", "image_url": {"url": "x"}}]), "takes no image_url parts"),
        (say("user"), "content must be text"),
        (say("assistant", tool_calls="f"), "must be a list of calls"),
        (say("assistant", tool_calls=[{"function": 1}]), "must be a call of a function"),
    ],
)
def test_a_bad_message_names_its_fault(message, reason):
    with pytest.raises(RequestError, match=reason):
        render([message])


def test_a_template_that_takes_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_RENDER_SECONDS", -1)
    with pytest.raises(RequestError, match="Shorten the conversation"):
        render([say("user", "a")])


def test_results_follow_the_order_of_their_calls():
    assert render([calling({}, {}), result(1, "b"), result(0, "a")]).endswith("<tool>a<tool>b")
    assert render([calling({}, {}), result(8, "b"), result(7, "a")]).endswith("<tool>b<tool>a")
    results = [result(1, "b"), result(0, "a"), say("tool", "c")]
    assert render([calling({}, {}, {}), *results]).endswith("<tool>a<tool>b<tool>c")


@pytest.mark.parametrize(
    "source",
    [
        template(refuse_if("m.tool_calls | length > 1")),
        template(calls=CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
    ],
)
def test_calls_are_split_for_a_template_that_takes_one(source):
    rendered = render([calling({"n": 0}, {"n": 1}), result(0, "a"), result(1, "b")], source)
    assert rendered == '<assistant>f{"n": 0}<tool>a<assistant>f{"n": 1}<tool>b'


def test_a_result_joins_its_call_across_other_messages():
    messages = [calling({}), say("system", "Approved."), result(0, "a")]
    assert render(messages) == "<assistant>f{}<tool>a<system>Approved."


def test_the_system_message_lasts_through_a_tool_loop():
    source = template().replace(
        "in messages", "in messages if m.role != 'system' or messages[-1].role == 'user'"
    )
    messages = [say("system", "a"), say("user", "b"), calling({}), result(0, "c")]
    assert render(messages, source) == "<user>a\n\nb<assistant>f{}<tool>c"


def test_a_late_system_message_moves_only_if_it_must():
    messages = [say("system", "a"), say("user", "b"), say("developer", "c")]
    assert render(messages) == "<system>a<user>b<system>c"
    assert render(messages, template(before="{# developer #}")) == "<system>a<user>b<developer>c"
    assert (
        render(messages, template(refuse_if("m.role == 'system' and not loop.first")))
        == "<system>a\n\nc<user>b"
    )


def test_roles_alternate_for_a_template_that_demands_it():
    messages = [say("user", "a"), say("user", "b"), calling({}), result(0, "c"), say("user", "d")]
    assert render(messages) == "<user>a<user>b<assistant>f{}<tool>c<user>d"
    source = template(refuse_if("m.role == 'user' and not loop.first and loop.previtem.role != 'assistant'"))
    assert render(messages, source) == "<user>a\n\nb<assistant>f{}<tool>c<assistant> <user>d"
    assert render([say("assistant", "Hi"), say("user", "a")], source) == "<user> <assistant>Hi<user>a"


@pytest.mark.parametrize(
    ("each", "rendered"),
    [
        ("{{ m.reasoning_content }}", "why<assistant>text"),
        ("{{ m.thinking }}" + refuse_if("m.thinking and m.content"), "<assistant>why\n\ntext"),
    ],
)
def test_a_thought_goes_where_the_template_reads_it(each, rendered):
    assert render([calling({}, reasoning="why") | {"content": "text"}], template(each)) == rendered + "f{}"


def test_a_thought_may_be_a_content_part():
    source = "{% for m in messages if m.content is not string %}{{ m.content[0].thinking }}{% endfor %}"
    assert render([say("assistant", "text", reasoning="why")], source) == "why"
    parts = [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "text"}]
    assert render([say("assistant", parts)], template("{{ m.reasoning }}")) == "why<assistant>text"


def test_foreign_ids_are_rewritten_for_a_model_that_would_imitate_them():
    calls = (
        "{% for c in m.tool_calls or [] %}<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}"
        "<|tool_call_argument_begin|>{}{% endfor %}{{ m.tool_call_id }}"
    )
    rendered = render([calling({}), result(0, ""), calling({}), result(0, "")], template(calls=calls))
    assert (rendered.count("functions.f:0"), rendered.count("functions.f:1"), rendered.count("id0")) == (
        2,
        2,
        0,
    )


def test_a_function_gets_the_fields_that_its_template_needs():
    assert render([say("user", "")], "{{ tools | tojson }}", tools=[TOOL]) == json.dumps([TOOL])
    assert render([say("user", "")], "{{ '//' + tools[0].function.description }}", tools=[TOOL]) == "//"


def test_either_switch_turns_thinking_on():
    source = "{{ thinking }} {{ enable_thinking }}"
    assert render([say("user", "")], source, thinking=True) == "True True"
    assert render([say("user", "")], source, enable_thinking=False) == "False False"


@pytest.mark.parametrize(
    ("parser", "ending", "last", "thinking"),
    [
        ("qwen3", "<think>\n", say("user", ""), Thinking.OPEN),
        ("qwen3", "<think>\n\n</think>\n\n", say("user", ""), Thinking.OVER),
        ("qwen3", "<assistant>", say("user", "<think>"), Thinking.MAY_OPEN),
        ("deepseek_r1", "<assistant>", say("user", "</think>"), Thinking.UNMARKED),
        ("deepseek_r1", "<assistant>", result(0, ""), Thinking.MAY_OPEN),
        ("gemma4", "<|channel>thought\n", result(0, ""), Thinking.OPEN),
        ("qwen3", "", say("assistant", "<think>So far"), Thinking.OPEN),
        ("deepseek_r1", "", say("assistant", "<think>a</think>So"), Thinking.OVER),
        ("openai_gptoss", "<|end|><|start|>assistant", say("user", ""), Thinking.MAY_OPEN),
    ],
)
def test_where_a_prompt_leaves_the_thought(parser, ending, last, thinking):
    kwargs = {"add_generation_prompt": bool(ending), "continue_final_message": not ending}
    conversation = Conversation([last], template() + ending, kwargs)
    output_format = OutputFormat(reasoning=REASONING_FORMATS[parser])
    assert prepare(byte_facts(), conversation, output_format=output_format).syntax.thinking is thinking


def test_deepseek_v32_gets_a_template_whose_calls_its_parser_reads():
    facts = byte_facts(special=("｜DSML｜",), bos="<bos>")
    own = facts.chat_template(None)
    assert (own.tool_parser, own.reasoning_parser, own.ignores_tools) == (
        "deepseek_v32",
        "deepseek_v3",
        False,
    )
    arguments = {"text": "1", "lines": [1, None]}
    messages = [say("system", "Rules."), say("user", "Go."), calling(arguments, {}, reasoning="Why.")]
    messages += [result(0, "a"), result(1, "b")]
    output_format = OutputFormat(
        functions=[Function("f", None)],
        several_calls=True,
        tool_format=TOOL_FORMATS["deepseek_v32"],
        reasoning=REASONING_FORMATS["deepseek_v3"],
    )
    conversation = Conversation(messages, None, {"tools": [TOOL], "enable_thinking": True})
    prompt = prepare(facts, conversation, output_format=output_format)

    start, _, rest = prompt.text.partition("<｜User｜>Go.<｜Assistant｜><think>")
    turn, _, end = rest.partition("<｜end▁of▁sentence｜>")
    assert start.startswith("<bos>Rules.\n\n## Tools") and '{"name": "f"}\n</functions>' in start
    parsed = parse(prompt.syntax, [turn])
    assert (parsed.reasoning, parsed.calls) == ("Why.", [["f", json.dumps(arguments)], ["f", "{}"]])
    assert (
        end
        == "\n\n<function_results>\n<result>a</result>\n<result>b</result>\n</function_results>\n\n<think>"
    )
    later = render_chat(facts, Conversation([*messages, say("user", "More.")])).text
    assert "Why." not in later and later.endswith("<｜User｜>More.<｜Assistant｜></think>")
