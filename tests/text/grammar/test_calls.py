"""Whatever a grammar lets a model write, the parser reads as calls that fit their schemas."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from eightfold.errors import RequestError
from eightfold.text.chat import Conversation
from eightfold.text.grammar.output import Function, OutputFormat
from eightfold.text.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from eightfold.text.prepare import prepare
from eightfold.text.schema import json_rule
from tests.support.text import byte_facts, parse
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
