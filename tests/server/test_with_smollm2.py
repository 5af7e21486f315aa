"""The real server and a real model, driven by OpenAI's own client."""

import json

import openai
import pydantic
import pytest

from tests.support.server import Server

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("smollm2 server")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def server():
    with Server(MODEL, "--device", "cpu", "--dtype", "float32", "--max_model_len", 256) as server:
        yield server


def test_chat(server):
    choice = server.chat_both_ways(QUESTION, max_tokens=30)
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")


def test_a_stream_ends_with_its_usage(server):
    *chunks, last = server.chat(QUESTION, max_tokens=3, stream=True, stream_options={"include_usage": True})
    messages = [{"role": "user", "content": QUESTION}]
    prompt = server.http.post("/tokenize", json={"messages": messages}).json()["count"]
    assert chunks[0].choices[0].delta.role == "assistant" and not any(chunk.usage for chunk in chunks)
    assert (last.choices, last.usage.prompt_tokens, last.usage.total_tokens) == ([], prompt, prompt + 3)


def test_the_start_of_a_stop_string_is_never_streamed(server):
    choice = server.chat_both_ways(QUESTION, max_tokens=30, stop=["ance is P"])
    assert (choice.message.content, choice.stop_reason) == ("The capital of Fr", "ance is P")


def test_streamed_samples_equal_unstreamed_ones(server):
    prompts, fields = ["Once upon", "我是"], {"temperature": 1, "seed": 3, "n": 2, "max_tokens": 6}
    whole, texts = server.complete(prompts, **fields), [""] * 4
    for chunk in server.complete(prompts, stream=True, **fields):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices] and len(set(texts)) == 4
    assert whole.usage.completion_tokens == 24


def test_an_echo_scores_the_prompt_as_generating_it_did(server):
    (made,) = server.complete("The capital of France", max_tokens=3, logprobs=2).choices
    (echo,) = server.complete(
        "The capital of France" + made.text, max_tokens=0, logprobs=2, echo=True
    ).choices
    scores = echo.logprobs
    assert echo.text == "".join(scores.tokens) == "The capital of France" + made.text
    assert scores.token_logprobs[0] is None and scores.text_offset[:3] == [0, 3, 11]
    assert scores.token_logprobs[-3:] == pytest.approx(made.logprobs.token_logprobs, abs=1e-4)
    assert [max(top, key=top.get) for top in scores.top_logprobs[-3:]] == made.logprobs.tokens


def test_chat_logprobs_have_the_bytes_of_split_characters(server):
    (choice,) = server.chat("Hi", {"guided_choice": ["🦀 é"]}, logprobs=True, top_logprobs=2).choices
    positions = choice.logprobs.content
    assert (
        b"".join(bytes(position.bytes) for position in positions).decode() == choice.message.content == "🦀 é"
    )
    assert {len(position.top_logprobs) for position in positions} == {2}


def test_a_schema_is_enforced(server):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        large: bool

    messages = [{"role": "user", "content": "Describe the capital of France in JSON."}]
    answer = server.client.chat.completions.parse(
        model=MODEL, messages=messages, response_format=City, temperature=0
    )
    assert answer.choices[0].message.parsed.name == "Paris"


def test_a_named_tool_is_called_and_its_result_taken(server):
    city = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    function = {"name": "weather", "parameters": city | {"additionalProperties": False}}
    tools = [{"type": "function", "function": function}]
    messages = [{"role": "user", "content": "How is the weather in Paris?"}]
    named = {"type": "function", "function": {"name": "weather"}}
    message = server.chat(messages, tools=tools, tool_choice=named).choices[0].message
    (call,) = message.tool_calls
    assert (message.content, call.function.name) == (None, "weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    assert server.chat(messages, tools=tools, tool_choice="none", max_tokens=2).choices[0].message.content
    with pytest.raises(openai.BadRequestError, match="--enable-auto-tool-choice"):
        server.chat(messages, tools=tools)


def test_bad_words_are_avoided(server):
    text = server.complete("The capital of France is", {"bad_words": ["Paris"]}, max_tokens=1).choices[0].text
    assert text and "Paris" not in text


def test_tokenize_and_back(server):
    found = server.http.post("/tokenize", json={"prompt": "Grüße, world", "return_token_strs": True}).json()
    assert (found["max_model_len"], found["token_strs"][-1]) == (256, "Ġworld")
    assert server.http.post("/detokenize", json={"tokens": found["tokens"]}).json() == {
        "prompt": "Grüße, world"
    }
