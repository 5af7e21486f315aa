"""A real model that knows none of the formats makes a valid call in each."""

import json

import jsonschema
import pytest
from llguidance import LLMatcher

from eightfold import LLM, SamplingParams
from eightfold.engine.checked_params import CheckedParams
from eightfold.text.chat import Conversation
from eightfold.text.grammar.output import Function, OutputFormat
from eightfold.text.parsers.formats import HARMONY_REASONING, TOOL_FORMATS
from eightfold.text.prepare import prepare
from tests.scenarios.test_smollm2 import MODEL
from tests.support.internals import engine_of
from tests.support.text import parse

pytestmark = pytest.mark.hub

WEATHER = {
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
QUESTION = Conversation([{"role": "user", "content": "What is the weather in Oslo for 2 days?"}])


def test_smollm2_makes_a_valid_call_in_every_format():
    formats = {tools: name for name, tools in TOOL_FORMATS.items()}
    with LLM(MODEL, dtype="float32", max_model_len=512) as llm:
        engine = engine_of(llm)
        prompts = []
        for tools, name in formats.items():
            reasoning = HARMONY_REASONING if name == "openai" else None
            output_format = OutputFormat(None, [Function("weather", WEATHER)], True, False, tools, reasoning)
            prompt = prepare(engine.facts, QUESTION, output_format=output_format)
            # Offered a thought, this model never ends it. Harmony's calls start with " to".
            bias = dict.fromkeys(llm.get_tokenizer().encode(" to"), 100) if reasoning else None
            sampling = SamplingParams(temperature=0, max_tokens=300, logit_bias=bias)
            params = CheckedParams(sampling, engine.facts, prompt.syntax)
            grammar = LLMatcher(engine.facts.grammar_tokenizer, prompt.grammar)
            engine.add(len(prompts), prompt.token_ids, params, grammar=grammar)
            prompts.append(prompt)
        deltas = list(engine.run())

    for index, prompt in enumerate(prompts):
        own = [delta for delta in deltas if delta.request_id == index]
        pieces = [delta.text for delta in own]
        parsed = parse(prompt.syntax, pieces, own[-1].finish_reason)
        assert (own[-1].finish_reason, parsed.content, parsed.broken) == ("stop", "", 0), "".join(pieces)
        ((name, arguments),) = parsed.calls
        assert name == "weather"
        jsonschema.validate(json.loads(arguments), WEATHER)
