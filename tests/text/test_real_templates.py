"""The makers' own chat templates, and outputs in their formats. Both are kept outside the project.

EIGHTFOLD_TEST_TEMPLATES names a folder of .jinja files. EIGHTFOLD_TEST_TOOL_CASES names a JSON list of
requests, each with an `output` and its `expected` parse.
"""

import json
import os
import random
import re
from pathlib import Path

import pytest

from eightfold.text.chat import Conversation, render_chat
from eightfold.text.grammar.output import Function, OutputFormat
from eightfold.text.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from eightfold.text.prepare import prepare
from tests.support.text import byte_facts, parse, random_split

FOLDER = os.getenv("EIGHTFOLD_TEST_TEMPLATES")
CASES_FILE = os.getenv("EIGHTFOLD_TEST_TOOL_CASES")
TEMPLATES = {path.name: path.read_text("utf-8") for path in Path(FOLDER).glob("*.jinja")} if FOLDER else {}
CASES = json.loads(Path(CASES_FILE).read_text("utf-8")) if CASES_FILE and FOLDER else []
each_case = pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])


def facts_of(case):
    tokens = map(tuple, (case["plain_tokens"], case["special_tokens"]))
    return byte_facts(*tokens, case["bos_token"], case["eos_tokens"][0])


def prompt_of(case, **fields):
    facts = facts_of(case)
    template = TEMPLATES[case["template"]]
    output_format = OutputFormat(
        functions=[
            Function(tool["function"]["name"], tool["function"].get("parameters")) for tool in case["tools"]
        ],
        several_calls=True,
        tool_format=facts.chat_template(template).tool_format(case["tool_parser"]),
        reasoning=REASONING_FORMATS.get(case["reasoning_parser"]),
        **fields,
    )
    kwargs = {"tools": case["tools"], **case["chat_template_kwargs"]}
    return prepare(facts, Conversation(case["messages"], template, kwargs), output_format=output_format)


@each_case
def test_an_output_parses_right_at_any_split(case):
    syntax = prompt_of(case).syntax
    expected = case["expected"]
    draw = random.Random(0)
    output = case["output"]
    for pieces in ([output], list(output), *(random_split(output, draw) for _ in range(10))):
        parsed = parse(syntax, pieces)
        assert parsed.reasoning.strip() == (expected["reasoning"] or "").strip()
        assert parsed.content.strip() == (expected["content"] or "").strip()
        calls = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in parsed.calls]
        assert json.dumps(calls, sort_keys=True) == json.dumps(expected["tool_calls"], sort_keys=True)
        assert all(re.fullmatch(case["id_pattern"], call_id) for call_id in parsed.ids)


@each_case
def test_auto_picks_the_parsers_that_fit(case):
    template = facts_of(case).chat_template(TEMPLATES[case["template"]])
    assert TOOL_FORMATS[template.tool_parser] == TOOL_FORMATS[case["tool_parser"]]
    assert template.reasoning_parser == case["reasoning_parser"]


def writes_only_calls(case):
    """As its template would, which is what a grammar enforces. Mistral's lists also have the model's ids."""
    is_canonical = case["output_source"] == "template" and '"id"' not in case["output"]
    return is_canonical and case["expected"]["tool_calls"] and not case["expected"]["content"]


@pytest.mark.parametrize("case", [*filter(writes_only_calls, CASES)], ids=lambda case: case["id"])
def test_the_grammar_takes_what_the_model_would_write(case):
    from llguidance import LLMatcher

    facts = facts_of(case)
    matcher = LLMatcher(facts.grammar_tokenizer, prompt_of(case, call_required=True).grammar)
    tokens = facts.tokenizer.encode(case["output"], facts.context, add_special_tokens=False)
    taken = matcher.try_consume_tokens(tokens)
    assert facts.tokenizer.decode(tokens[:taken]) == case["output"] and matcher.is_accepting()


def tool_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


PARAMETERS = {
    "type": "object",
    "properties": {
        "place": {"type": "string"},
        "days": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "unit": {"type": ["string", "null"], "description": "A unit."},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}},
        "anything": {},
    },
    "$defs": {"Stop": {"type": "object", "properties": {"name": {"type": "string"}}}},
}
TOOLS = [
    {"type": "function", "function": {"name": "look_up", "parameters": PARAMETERS, "strict": None}},
    {"type": "function", "function": {"name": "clock", "description": None}},
]
# As an agent sends it. Results come out of order, and one call was cut short.
HISTORY = [
    {"role": "system", "content": "rule_one"},
    {"role": "developer", "content": "rule_two"},
    {"role": "user", "content": "question_one"},
    {"role": "user", "content": [{"type": "text", "text": "question_two"}]},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "refusal_one"}]},
    {"role": "user", "content": "question_three"},
    {"role": "developer", "content": "rule_three"},
    {
        "role": "assistant",
        "content": "Looking.",
        "reasoning": "thought_one",
        "tool_calls": [
            tool_call("toolu_01A09q90qw90lq917835lq9", "look_up", '{"place": "value_one"}'),
            tool_call("call_2", "look_up", '{"place": "value_two", "days": 2}'),
        ],
    },
    {"role": "tool", "tool_call_id": "call_2", "content": [{"type": "text", "text": "result_two"}]},
    {"role": "tool", "tool_call_id": "toolu_01A09q90qw90lq917835lq9", "content": "result_one"},
    {"role": "assistant", "content": None, "tool_calls": [tool_call("3", "look_up", '{"place": "value_thr')]},
    {"role": "tool", "tool_call_id": "3", "content": None},
    {"role": "assistant", "content": None, "tool_calls": [tool_call("4", "clock", "")]},
    {"role": "developer", "content": "rule_four"},
    {"role": "tool", "tool_call_id": "4", "content": "result_four"},
    {"role": "user", "content": "question_four"},
]


@pytest.mark.parametrize("name", sorted(TEMPLATES))
@pytest.mark.parametrize("history", [HISTORY, HISTORY[:-1]], ids=["question", "result"])
def test_nothing_of_a_history_is_lost(name, history):
    conversation = Conversation(history, TEMPLATES[name], {"tools": TOOLS})
    prompt = render_chat(byte_facts(bos="<bos>"), conversation).text
    for word in re.findall(r"(?:rule|question|refusal|value|result)_\w+", str(history)):
        assert prompt.count(word) == 1, word
    assert prompt.index("value_one") < prompt.index("result_one") < prompt.index("result_two")
    assert "None" not in prompt[prompt.index("question_three") :]
    assert '\\"place\\": \\"value_one' not in prompt  # encoded twice


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_the_thought_of_an_unfinished_turn_is_kept(name):
    facts = byte_facts(bos="<bos>")
    conversation = Conversation(HISTORY[:10], TEMPLATES[name], {"tools": TOOLS, "enable_thinking": True})
    reads_thoughts = re.search("reasoning_content|message.thinking|'thinking'", TEMPLATES[name])
    assert ("thought_one" in render_chat(facts, conversation).text) == bool(reads_thoughts)
