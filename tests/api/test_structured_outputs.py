import json
import pickle
import re

import pytest

from eightfold import SamplingParams, StructuredOutputsParams
from eightfold.errors import RequestError
from tests.support.engines import on_cpu

FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
CLOSED_FLAG = FLAG | {"additionalProperties": False}


def demanding(**keys):
    return SamplingParams(n=3, seed=0, max_tokens=60, structured_outputs=StructuredOutputsParams(**keys))


def texts(outputs):
    return [completion.text for output in outputs for completion in output.outputs]


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ({"json": CLOSED_FLAG}, r'\{"on": (true|false)\}'),
        ({"json": json.dumps(CLOSED_FLAG)}, r'\{"on": (true|false)\}'),
        ({"json_object": True}, r"(?s)\{.*"),
        ({"regex": r"\d{3}-[ab]"}, r"\d{3}-[ab]"),
        ({"choice": ["yes", "nö"]}, "yes|nö"),
        ({"grammar": 'start: "(" start ")" | "x" content\ncontent: "}"'}, r"\(*x\}\)*"),
        ({"grammar": 'root ::= digit "+" digit\ndigit ::= [0-9]'}, r"\d\+\d"),
    ],
)
def test_generate_and_chat_keep_to_the_format(llm, keys, pattern):
    params = demanding(**keys)
    outputs = llm.generate(["a", {"prompt_token_ids": [5]}], params)
    outputs += llm.chat([{"role": "user", "content": "a"}], params, chat_template="{{ messages[0].content }}")
    assert len(texts(outputs)) == 9
    assert all(re.fullmatch(pattern, text) for text in texts(outputs))


def test_each_prompt_has_its_own_format_and_fails_alone(llm):
    params = [demanding(choice=["a"]), demanding(regex="(b"), demanding(choice=["c"])]
    first, failed, last = llm.generate(["x"] * 3, params)
    assert texts([first, last]) == list("aaaccc")
    assert "unclosed group" in str(failed.error)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "but has none"),
        ({"json": {}, "regex": "a"}, "but has json and regex"),
        ({"json": [FLAG]}, "json must be a JSON schema"),
        ({"json": "{"}, "not valid JSON"),
        ({"choice": []}, "non-empty strings"),
        ({"regexp": "a"}, "Did you mean 'regex'"),
        ({"structural_tag": "{}"}, "structural_tag is not supported"),
        ({"choice": ["a" * 300_000]}, "the limit is 262144"),
        ({"grammar": "start: <|absent|>"}, "absent"),
    ],
)
def test_a_bad_format_is_refused_with_its_cause(llm, keys, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate("a", demanding(**keys))


def test_a_format_that_was_changed_later_is_checked(llm):
    params = demanding(regex="a")
    params.structured_outputs.choice = ["b"]
    with pytest.raises(RequestError, match="but has regex and choice"):
        llm.generate("a", params)
    with pytest.raises(RequestError, match="must be a StructuredOutputsParams"):
        SamplingParams(structured_outputs={"regex": "a"})


def test_the_parameters_can_be_pickled():
    params = demanding(json=FLAG)
    assert pickle.loads(pickle.dumps(params)) == params


def test_a_batch_of_grammars_with_a_tokenizer_that_is_larger_than_the_model(tiny):
    llm = on_cpu(tiny.folder, load_format="dummy", hf_overrides={"vocab_size": 200, "eos_token_id": None})
    choices = [["yes", "no"], ["left", "right"], ["up"]] * 3
    params = [SamplingParams(structured_outputs=StructuredOutputsParams(choice=each)) for each in choices]
    outputs = llm.generate([[1, 2]] * 10, [*params, SamplingParams(allowed_token_ids=[7], max_tokens=2)])
    assert all(output.outputs[0].text in each for output, each in zip(outputs, choices, strict=False))
    assert outputs[-1].outputs[0].token_ids == [7, 7]
