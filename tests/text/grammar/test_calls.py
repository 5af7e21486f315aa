"""Whatever a grammar lets a model write, the parser reads as calls that fit their schemas."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from eightfold import SamplingParams, StructuredOutputsParams
from eightfold.errors import RequestError
from eightfold.text.chat import Conversation
from eightfold.text.detokenizer import Detokenizer
from eightfold.text.grammar.content import structured_output_rule
from eightfold.text.grammar.output import Function, OutputFormat
from eightfold.text.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from eightfold.text.parsers.layout import CALL_ID, TaggedArguments
from eightfold.text.prepare import prepare
from eightfold.text.schema import json_rule
from tests.support.text import Parsed, byte_facts, parse
from tests.text.test_parsers import OUTPUTS, SAVE

pytestmark = pytest.mark.slow

NODE = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "kids": {"type": "array", "items": {"$ref": "#/$defs/node"}}},
    "required": ["name"],
    "additionalProperties": False,
}
SCHEMAS = {
    "scalars": {
        "properties": {
            "text": {"type": "string", "maxLength": 10_000},
            "count": {"type": "integer", "minimum": 10, "maximum": 20},
            "on": {"type": "boolean"},
            "unit": {"enum": ["", "null", "12", "a b"]},
        },
        "required": ["count"],
    },
    "strings": {
        "properties": {
            "day": {"type": "string", "format": "date"},
            "code": {"type": "string", "pattern": "^[a-c]{2}/\\d$"},
            "short": {"type": "string", "minLength": 2, "maxLength": 3},
        },
        "required": ["day", "code", "short"],
    },
    "unions": {
        "properties": {
            "note": {"type": ["string", "null"], "minLength": 5},
            "size": {
                "anyOf": [
                    {"type": "string", "maxLength": 500},
                    {"type": "integer", "minimum": 100},
                    {"const": True},
                ]
            },
            "list": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "null"}}]},
            "anything": {},
        },
        "required": ["note", "size", "list"],
    },
    "nested": {
        "properties": {
            "tree": {"$ref": "#/$defs/node"},
            "pair": {"type": "array", "prefixItems": [{"const": 1}, {"type": "string"}], "items": False},
            "few": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
            "again": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        },
        "$defs": {"node": NODE},
    },
    "either": {
        "oneOf": [
            {"properties": {"kind": {"const": "a"}, "x": {"type": "number"}}, "required": ["kind", "x"]},
            {"properties": {"kind": {"const": "b"}, "x": {"type": "string"}}, "required": ["kind", "x"]},
        ]
    },
    "map": {"additionalProperties": {"type": "integer"}},
    "words": {"additionalProperties": {"type": "string"}},
    "no-parameters": None,
}
FUNCTIONS = [Function(name, schema, strict=True) for name, schema in SCHEMAS.items()]
FLAG = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


def set_up(name, special, functions=FUNCTIONS, **fields):
    """With `special`, the format's tags are special tokens. Otherwise they are text."""
    reasoning = REASONING_FORMATS["openai_gptoss" if name == "openai" else "qwen3"]
    tools = TOOL_FORMATS[name]
    markers = [*tools.layouts[0].markers, reasoning.start, reasoning.end]
    tags = re.findall(r'｜DSML｜|\[[A-Z_]+\]|<(?:\|"\||[^<>\s"=D]+)>', " ".join(markers))
    facts = byte_facts(special=tuple(dict.fromkeys(tags)) if special else ())
    output_format = OutputFormat(
        functions=functions, tool_format=tools, reasoning=reasoning, several_calls=True, **fields
    )
    conversation = Conversation([{"role": "user", "content": ""}], "Go.")
    prompt = prepare(facts, conversation, output_format=output_format)
    matcher = LLMatcher(facts.grammar_tokenizer, prompt.grammar)
    assert not matcher.is_error(), matcher.get_error()
    return facts, prompt.syntax, matcher, [marker for marker in markers if marker]


def sample(facts, matcher, markers, draw):
    """Writes as a mischievous model would: mostly markers, constants and punctuation. None if it runs on."""
    matcher = matcher.deep_copy()
    encode = facts.tokenizer.backend.encode
    words = [
        *markers,
        *markers,
        "null",
        "None",
        "true",
        "5",
        "12",
        '"',
        '"',
        "}",
        "]",
        ")",
        "\n",
        "é",
        "\\",
        " ",
    ]
    (eos,) = facts.eos_ids
    tokens = []
    while not matcher.is_stopped():
        if len(tokens) > 500:
            return None
        if matcher.is_accepting() and draw.random() < 0.3:
            break
        wanted = encode(draw.choice(words), add_special_tokens=False)
        taken = wanted[: matcher.try_consume_tokens(wanted)]
        if not taken and not matcher.is_stopped():
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            taken = [int(draw.choice(np.flatnonzero(mask)))]
            if taken == [eos]:
                break
            matcher.consume_tokens(taken)
        tokens += taken
        assert not matcher.is_error(), (facts.tokenizer.decode(tokens), matcher.get_error())
    return facts.tokenizer.decode(tokens)


def parsed_samples(name, special, count, **fields):
    facts, syntax, matcher, markers = set_up(name, special, **fields)
    draw = random.Random(0)
    for text in filter(None, (sample(facts, matcher, markers, draw) for _ in range(count))):
        parsed = parse(syntax, [text])
        assert not parsed.broken, text
        for function, arguments in parsed.calls:
            schema = SCHEMAS[function] or {"maxProperties": 0}
            validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
            assert validator.is_valid(json.loads(arguments)), (text, arguments)
        yield parsed


each_format = pytest.mark.parametrize("name", OUTPUTS)
each_tokenizer = pytest.mark.parametrize("special", [True, False], ids=["tokens", "text"])


@each_format
@each_tokenizer
def test_a_required_call_is_valid(name, special):
    samples = list(parsed_samples(name, special, 60, call_required=True))
    assert all(parsed.calls and not parsed.content for parsed in samples)
    assert len({function for parsed in samples for function, _ in parsed.calls}) >= 5


@each_format
@each_tokenizer
def test_a_strict_call_is_valid_and_the_model_may_answer_instead(name, special):
    samples = list(parsed_samples(name, special, 100))
    assert any(parsed.calls for parsed in samples)
    assert any(parsed.content and not parsed.calls for parsed in samples)


@each_format
def test_the_answer_is_a_call_or_fits_its_format(name):
    samples = list(
        parsed_samples(name, False, 40, content_rule=json_rule(FLAG | {"additionalProperties": False}))
    )
    assert {bool(parsed.calls) for parsed in samples} == {True, False}
    for parsed in samples:
        assert not parsed.content if parsed.calls else list(json.loads(parsed.content)) == ["name"]


STRICT_SAVE = [Function("save-file", SAVE | {"additionalProperties": False}, strict=True)]
ANYTHING = {"regex": "(?s).*"}


def content_rule(kind):
    return structured_output_rule(StructuredOutputsParams(**kind)) if kind else None


def one_call(name, line):
    """A call of save-file as the format's grammar spells it, but with any text for `line`."""
    layout = TOOL_FORMATS[name].layouts[0]
    syntax = layout.arguments
    if isinstance(syntax, TaggedArguments):
        arguments = f"{syntax.opening}line{syntax.key_end}{line}{syntax.value_end}"
    else:
        key = "line" if syntax.bare_keys else '"line"'
        arguments = f"{syntax.opening}{key}{syntax.assign}{line}{syntax.closing}"
    call = f"save-file{layout.name_end.replace(CALL_ID, '0')}{arguments}"
    if layout.arguments_key:
        call = f'{{"name": "save-file", "{layout.arguments_key}": {arguments}}}'
    return f"{layout.opening}{layout.start}{call}{layout.end}{layout.closing}"


def spellings(facts, text):
    """The text's usual tokens, and its bytes, with which a model can spell a special token's text."""
    encode = facts.tokenizer.encode
    return [encode(text, 1000), [token for character in text for token in encode(character, 9)]]


def allows(matcher, tokens):
    matcher = matcher.deep_copy()
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@each_format
@each_tokenizer
@pytest.mark.parametrize("kind", [None, ANYTHING, {"json_object": True}, {"choice": ["yes", "{no}", "[s]"]}])
def test_content_never_passes_for_a_strict_call(name, special, kind):
    facts, syntax, matcher, _ = set_up(name, special, STRICT_SAVE, content_rule=content_rule(kind))
    thought = f"{syntax.reasoning.start}Hm.{syntax.reasoning.end}"
    answer_start = syntax.reasoning.answer_start
    for before in ("", thought, f"{thought}\n\n"):
        valid = before + one_call(name, 7)
        assert allows(matcher, facts.tokenizer.encode(valid, 1000)), valid
        assert parse(syntax, [valid]).calls == [["save-file", '{"line": 7}']]

    invalid = one_call(name, '"bad"')
    calls = [invalid, invalid.replace('"parameters"', '"arguments"'), invalid.replace("save", " save")]
    calls += ['{"parameters": {"line": "bad"}, "name": "save-file"}', invalid.replace("-", "\\u002d")]
    befores = ["", " ", "\n", "\x1c", "Sure.\n", thought, f" {thought}", thought * 2, one_call(name, 7)]
    befores += [answer_start, f"{answer_start}Sure.{syntax.reasoning.end}"]
    for text in {before + call for before in befores for call in calls}:
        if any(allows(matcher, tokens) for tokens in spellings(facts, text)):
            for pieces in ([text], [*text, ""]):
                assert parse(syntax, pieces).calls in ([], [["save-file", '{"line": 7}']]), text


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("llama3_json", {"json_object": True}, '{"name": "save-file", "arguments": {"line": "bad"}}'),
        ("llama3_json", {"json_object": True}, '{"name": "Ann", "parameters": 1}'),
        ("llama3_json", {"regex": r"\{.*"}, '{"name": "save-file"}'),
        ("pythonic", {"choice": ["[save-file]", "[b]"]}, "[save-file]"),
        ("hermes", ANYTHING, "Sure.\n" + one_call("hermes", '"bad"')),
        ("openai", {"grammar": "start: /(?s).+/"}, "A.<|end|><|start|>assistant" + one_call("openai", "[]")),
    ],
)
def test_beside_a_strict_function_content_may_resemble_a_call(name, kind, text):
    facts, syntax, matcher, _ = set_up(name, False, STRICT_SAVE, content_rule=content_rule(kind))
    output = syntax.reasoning.answer_start + text
    assert allows(matcher, facts.tokenizer.encode(output, 1000))
    assert parse(syntax, [*output, ""]) == Parsed(content=text)


@each_format
def test_a_format_that_demands_an_invalid_call_gets_a_valid_one(name):
    invalid = one_call(name, '"bad"')
    kinds = [{"choice": [invalid]}]
    if name == "llama3_json":
        kinds.append({"json": {"const": json.loads(invalid)}})
    for kind in kinds:
        facts, syntax, matcher, markers = set_up(name, False, STRICT_SAVE, content_rule=content_rule(kind))
        draw = random.Random(0)
        texts = filter(None, (sample(facts, matcher, markers, draw) for _ in range(20)))
        calls = [call for text in texts for call in parse(syntax, [text]).calls]
        assert calls
        for _, arguments in calls:
            jsonschema.validate(json.loads(arguments), SAVE)


@each_format
@each_tokenizer
def test_a_strict_call_is_valid_beside_a_regex_that_allows_anything(name, special):
    samples = list(parsed_samples(name, special, 40, content_rule=content_rule(ANYTHING)))
    assert any(parsed.content for parsed in samples)
    assert not any(parsed.calls and parsed.content for parsed in samples)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "glm47", "minimax_m2"])
@pytest.mark.parametrize(("first", "is_allowed"), [('["', False), ('["a"]', True), ('[a](b) is 5"', True)])
def test_a_value_of_any_type_cannot_swallow_a_required_parameter(name, first, is_allowed):
    schema = {"properties": {"x": {}, "line": {"type": "integer"}, "y": {}}, "required": ["line"]}
    facts, syntax, matcher, _ = set_up(name, False, [Function("save-file", schema, strict=True)])
    tags = TOOL_FORMATS[name].layouts[0].arguments
    text = one_call(name, f'7{tags.value_end}{tags.opening}y{tags.key_end}"]')
    line = f"{tags.opening}line"
    text = text.replace(line, f"{tags.opening}x{tags.key_end}{first}{tags.value_end}{line}")
    assert allows(matcher, facts.tokenizer.encode(text, 1000)) == is_allowed
    if is_allowed:
        assert json.loads(parse(syntax, [text]).calls[0][1])["line"] == 7


def test_a_grammar_beside_a_strict_function_is_refused():
    rule = content_rule({"grammar": "start: /.*/"})
    with pytest.raises(RequestError, match="strict function cannot be combined with a grammar"):
        set_up("hermes", False, STRICT_SAVE, content_rule=rule)


@each_format
@pytest.mark.parametrize(("stop", "is_call"), [("7", True), ("Su", False)])
def test_a_stop_string_ends_content_but_not_a_strict_call(name, stop, is_call):
    facts, syntax, _, _ = set_up(name, True, STRICT_SAVE)
    text = one_call(name, 170) if is_call else f"{syntax.reasoning.answer_start}Oh. Sure."
    detokenizer = Detokenizer(facts.tokenizer, [0], SamplingParams(stop=stop), syntax)
    stopped = any(detokenizer.add(token, may_stop=True) for token in facts.tokenizer.encode(text, 1000))
    assert stopped != is_call
    expected = Parsed(calls=[["save-file", '{"line": 170}']]) if is_call else Parsed(content="Oh. ")
    assert parse(syntax, [detokenizer.settled_text]) == expected


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm47", "minimax_m2", "deepseek_v32", "pythonic"])
def test_beside_a_strict_function_the_others_stay_free(name):
    functions = [Function("save-file", SAVE | {"required": ["never"]}), Function("now", None, strict=True)]
    facts, _, matcher, _ = set_up(name, True, functions)
    assert matcher.consume_tokens(facts.tokenizer.encode(OUTPUTS[name], 1000)) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (Function("two words", None), "cannot hold the function name 'two words'"),
        (Function("f", {"properties": {"a>b": {}}, "required": ["a>b"]}), "'f' .* cannot hold the key 'a>b'"),
        (Function("f", {"properties": {"a": {"type": "array", "uniqueItems": True}}}), "'f' .*uniqueItems"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(function, message):
    with pytest.raises(RequestError, match=message):
        set_up("qwen3_coder", False, [function], call_required=True)
