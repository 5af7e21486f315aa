"""The Responses and Messages APIs, through their official clients, on a model that recites known outputs."""

import json
import os
import random
import uuid
from copy import deepcopy
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
import torch
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.shared import ErrorResponse
from openai.types.responses import Response, ResponseStreamEvent
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from eightfold.server import limits
from eightfold.server.anthropic.messages_body import MessagesBody
from eightfold.server.openai.responses_body import ResponsesBody
from eightfold.server.openai.responses_tools import CustomInput
from eightfold.text.chat import Conversation, render_chat
from tests.support.reciter import write_reciter
from tests.support.server import Server, wait_for
from tests.support.text import byte_facts

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("agents' server")]

KEY, MODEL, CONTEXT, MAX_BYTES = "s3cret", "reciter", 3000, 1_500_000
RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
THOUGHT = ["<think>", "Let me", " see.", "</think>"]
PATCH = '*** Begin Patch\n+print("é😀\\n")\n*** End Patch'


def call(name, *arguments):
    return ["<tool_call>", f'\n{{"name": "{name}", "arguments": ', *arguments, "}\n", "</tool_call>"]


WEATHER_CALL = call("weather", '{"city": "Zü', 'rich"}')
SECOND_CALL = ['\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>']
ENCODED_PATCH = json.dumps({"input": PATCH})
SCRIPTS = {
    "@hello": ["Hello", " there", "."],
    "@think": [*THOUGHT, "Four."],
    "@weather": [*THOUGHT, "I will look.", *WEATHER_CALL],
    "@twice": [*WEATHER_CALL, *SECOND_CALL],
    "@patch": call("apply_patch", ENCODED_PATCH[:27], ENCODED_PATCH[27:49], ENCODED_PATCH[49:]),
    "@search": call("mcp__docs__search", '{"query": "fp8"}'),
    "@broken": ["<tool_call>", '\n{"name": "weather", "arguments": {"city": "Rome"', " oops", "</tool_call>"],
    "@odd": call("weather", '{"city": "\\ud800 a\nb", "n": 1e999}'),
    "@endless": ["la", " di", "la"],
    "@overflow": ["Fine", " so far", " NaN"],
    "@result": ["It is", " sunny."],
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Tells the weather."}
CHAT_TOOL = {"type": "function", "function": WEATHER | {"parameters": CITY}}
RESPONSES_TOOL = {"type": "function", **WEATHER, "parameters": CITY}
MESSAGES_TOOL = WEATHER | {"input_schema": CITY}
PATCH_TOOL = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /.+/s'},
}
DOCS_TOOL = {
    "type": "namespace",
    "name": "mcp__docs__",
    "description": "The manual.",
    "tools": [{"type": "function", "name": "search", "parameters": {"type": "object"}}],
}
# Only one text fits it.
FIXED = {
    "type": "object",
    "properties": {"n": {"const": 7}},
    "required": ["n"],
    "additionalProperties": False,
}
ANTHROPIC_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}
WAYS = ["whole", "events", "helper"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    folder = write_reciter(tmp_path_factory.mktemp("agents"), SCRIPTS, plain=markers, context=CONTEXT)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    broken = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("ĠNaN")
    tensors["model.embed_tokens.weight"][broken] = torch.nan
    save_file(tensors, folder / "model.safetensors")

    adapter = tmp_path_factory.mktemp("adapter")
    rows, columns = tensors["model.layers.0.mlp.up_proj.weight"].shape
    module = "base_model.model.model.layers.0.mlp.up_proj"
    sides = {"A": torch.zeros(4, columns), "B": torch.zeros(rows, 4)}
    sides["A"][0] = tensors["model.layers.0.mlp.up_proj.weight"][0]
    sides["B"][:, 0] = -1  # this cancels the MLP, so the model repeats a script's first piece
    weights = {f"{module}.lora_{side}.weight": tensor for side, tensor in sides.items()}
    save_file(weights, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}))

    flags = f"""--device cpu --num-gpu-blocks-override 1024 --served-model-name {MODEL} --root-path /proxy
        --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser hermes --max-num-queued-reqs 1
        --max-request-bytes {MAX_BYTES} --enable-lora --lora-modules tuned={adapter}
        --enable-prompt-tokens-details"""
    with Server(folder, *flags.split(), key=KEY) as server:
        http_client = anthropic.DefaultHttpxClient(trust_env=False)
        settings = {"base_url": server.url, "api_key": KEY, "max_retries": 0, "timeout": 60}
        with anthropic.Anthropic(**settings, http_client=http_client) as server.anthropic:
            yield server
        assert "Traceback" not in server.log, server.log[-3000:]


def user(content):
    return {"role": "user", "content": content}


def least(path, content="@hello"):
    """The smallest body that the route takes."""
    if path == RESPONSES:
        return {"input": [user(content)]}
    return {"messages": [user(content)]} | ({} if path == COUNT else {"max_tokens": 32_000})


def post(server, path, body, **options):
    return server.http.post(path, content=json.dumps(body), **options)


def read_events(reply):
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith("text/event-stream")
    *frames, rest = reply.text.split("\n\n")
    assert rest == ""
    events = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {event['type']}" for event in events]
    return events


def error_message(reply, status):
    """Checks that the error has the shape of the route's API."""
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    if MESSAGES in reply.url.path:
        assert error["type"] == ANTHROPIC_ERRORS.get(status, "invalid_request_error")
        if status != 413:  # the SDK has no type for it
            ErrorResponse.model_validate(reply.json(), strict=True)
        assert reply.json()["type"] == "error"
    else:
        assert reply.json().keys() == {"error"} and error.keys() == {"message", "type", "param", "code"}
    return error["message"]


def assert_same_prompt(server, path, body, messages, **chat_fields):
    """The route's prompt is that of a chat with these messages: it is as long, and is found in the cache."""
    salt = uuid.uuid4().hex
    reply = post(server, path, body | {"cache_salt": salt})
    if body.get("stream"):
        usage = read_events(reply)[-1 if path == RESPONSES else -2]
        usage = usage.get("response", usage)["usage"]
    else:
        assert reply.status_code == 200, reply.text
        usage = reply.json()["usage"]
    chat_fields |= {"messages": messages, "cache_salt": salt, "max_tokens": 1}
    chat = post(server, "/v1/chat/completions", chat_fields).json()["usage"]
    assert usage["input_tokens"] == chat["prompt_tokens"]
    assert chat["prompt_tokens_details"]["cached_tokens"] == (chat["prompt_tokens"] - 1) // 16 * 16
    return reply


def chat_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


# Responses

RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def add_up_response(events):
    """Checks a stream's types and order, and that its deltas add up. Returns the last response."""
    for event in events:
        assert RESPONSE_EVENT.validate_python(event, strict=True).type == event["type"]
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    created, in_progress, *middle, last = events
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert last["type"] == f"response.{last['response']['status']}"
    assert last["response"]["id"] == created["response"]["id"]
    done, item, text = [], None, ""
    for event in middle:
        assert event["output_index"] == len(done)
        if event["type"] == "response.output_item.added":
            assert item is None
            item, text = event["item"], ""
            assert not (item.get("content") or item.get("arguments") or item.get("input"))
        elif event["type"] == "response.output_item.done":
            assert event["item"]["id"] == item["id"]
            whole = event["item"].get("content", [event["item"]])[0]
            assert text == whole.get("text", whole.get("arguments", whole.get("input")))
            done.append(event["item"])
            item = None
        else:
            assert event["item_id"] == item["id"]
            text += event.get("delta", "")
            assert all(event.get(name, text) == text for name in ("text", "arguments", "input"))
    assert item is None and done == last["response"]["output"]
    return last["response"]


def respond(server, way, input, **fields):
    responses = server.client.responses
    fields |= {"model": MODEL, "input": input}
    if way == "helper":
        with responses.stream(**fields) as stream:
            return stream.get_final_response()
    if way == "events":
        response = add_up_response([event.to_dict() for event in responses.create(**fields, stream=True)])
    else:
        response = responses.create(**fields).to_dict()
    return Response.model_validate(response, strict=True)


@pytest.mark.parametrize("way", WAYS)
def test_openais_client_completes_a_tool_loop(server, way):
    history = [user("@weather")]
    first = respond(server, way, history, tools=[RESPONSES_TOOL], instructions="Be brief.")
    thought, text, called = first.output
    assert (thought.content[0].text, text.content[0].text) == ("Let me see.", "I will look.")
    assert (called.name, json.loads(called.arguments)) == ("weather", {"city": "Zürich"})
    assert {first.status, *(item.status for item in first.output)} == {"completed"}
    assert (first.instructions, first.tools[0].name, first.model) == ("Be brief.", "weather", MODEL)
    usage = first.usage
    assert usage.output_tokens == len(SCRIPTS["@weather"]) + 1 == usage.total_tokens - usage.input_tokens
    assert usage.output_tokens_details.reasoning_tokens == 2

    history += [
        *first.output,
        {"type": "function_call_output", "call_id": called.call_id, "output": "@result"},
    ]
    second = respond(server, way, history, tools=[RESPONSES_TOOL], instructions="Be brief.")
    assert second.output_text == "It is sunny."
    assert second.usage.input_tokens_details.cached_tokens >= usage.input_tokens - 16


def codex_request(*items):
    return {
        "model": MODEL,
        "instructions": "You are a coding agent.",
        "input": list(items),
        "tools": [RESPONSES_TOOL | {"strict": False}, PATCH_TOOL, DOCS_TOOL, {"type": "web_search"}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "0199-aaaa",
        "client_metadata": {"x-codex-installation-id": "1"},
    }


def codex_message(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text} for text in texts]}


def codex_history():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    thought = [{"type": "reasoning_text", "text": "Hm."}]
    return [
        codex_message("user", "<environment/>", "Fix it."),
        codex_message("developer", "Ask first."),
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": thought, "encrypted_content": None},
        codex_message("assistant", "On it."),
        {"type": "web_search_call", "status": "completed"},
        {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": PATCH},
        {
            "type": "function_call",
            "call_id": "b",
            "name": "search",
            "namespace": "mcp__docs__",
            "arguments": "{}",
        },
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
        {
            "type": "function_call_output",
            "call_id": "b",
            "output": [{"type": "input_text", "text": "See"}, image],
        },
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAA"},
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "wait"}]},
        {
            "type": "agent_message",
            "author": "/a",
            "recipient": "/b",
            "content": codex_message("user", "Go.")["content"],
        },
    ]


def test_codexs_history_becomes_the_same_prompt_as_a_chat(server):
    meaning = "The tool's whole input, as raw text. It must match this lark grammar:\n"
    raw = {"type": "string", "description": meaning + PATCH_TOOL["format"]["definition"]}
    one_string = {"type": "object", "properties": {"input": raw}, "required": ["input"]}
    one_string["additionalProperties"] = False
    functions = [
        CHAT_TOOL["function"],
        {"name": "apply_patch", "description": "Edits files.", "parameters": one_string},
        {"name": "mcp__docs__search", "description": "The manual.", "parameters": {"type": "object"}},
        {"name": "wait"},
    ]
    calls = [chat_call("a", "apply_patch", {"input": PATCH}), chat_call("b", "mcp__docs__search", {})]
    left_out = "[An image or file was left out here, because this model reads only text.]"
    messages = [
        {"role": "system", "content": "You are a coding agent."},
        user("<environment/>\nFix it."),
        {"role": "developer", "content": "Ask first."},
        {"role": "assistant", "reasoning": "Hm.", "content": "On it.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Done."},
        {"role": "tool", "tool_call_id": "b", "content": f"See\n{left_out}"},
        user("Go."),
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    reply = assert_same_prompt(server, RESPONSES, codex_request(*codex_history()), messages, tools=tools)
    (message,) = add_up_response(read_events(reply))["output"]
    assert message["content"][0]["text"] == "Hello there."


@pytest.mark.parametrize("stream", [False, True])
def test_custom_and_namespaced_calls_come_back_as_they_were_declared(server, stream):
    def only_item(cue):
        reply = post(server, RESPONSES, codex_request(codex_message("user", cue)) | {"stream": stream})
        (item,) = (add_up_response(read_events(reply)) if stream else reply.json())["output"]
        return item

    patch, search = only_item("@patch"), only_item("@search")
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    assert (search["type"], search["namespace"], search["name"]) == ("function_call", "mcp__docs__", "search")
    assert json.loads(search["arguments"]) == {"query": "fp8"}


@pytest.mark.parametrize(
    ("arguments", "raw"),
    [
        (ENCODED_PATCH, PATCH),
        (json.dumps({"input": PATCH, "more": "x"}, ensure_ascii=False, indent=2), PATCH),
        (json.dumps({"first": "x", "input": PATCH}), PATCH),
        (json.dumps({"patch": PATCH}), PATCH),
        (r'{"input": "a\ud83d\n\ud83db"}', "a\ud83d\n\ud83db"),
        (r'{"input": "cut\u00', "cut"),
        ('{"a": 1}', '{"a": 1}'),
    ],
)
def test_a_custom_tools_input_is_the_same_at_any_split(arguments, raw):
    for size in range(1, len(arguments) + 1):
        reader = CustomInput()
        pieces = [reader.feed(arguments[start : start + size]) for start in range(0, len(arguments), size)]
        assert "".join([*pieces, reader.finish()]) == reader.text == raw


@pytest.mark.parametrize("way", WAYS[:2])
def test_responses_formats_choices_and_limits(server, way):
    def names(cue, **fields):
        output = respond(server, way, cue, reasoning={"effort": "none"}, **fields).output
        return [getattr(item, "name", item.type) for item in output]

    text = {"format": {"type": "json_schema", "name": "fixed", "schema": FIXED}}
    answer = respond(server, way, "@hello", text=text, reasoning={"effort": "none"})
    assert json.loads(answer.output_text) == {"n": 7}
    fixed = {"type": "function", "name": "fixed", "parameters": FIXED}
    both = [RESPONSES_TOOL, DOCS_TOOL | {"tools": [fixed]}]
    assert names("@twice", tools=both) == ["weather", "weather"]
    assert names("@twice", tools=both, parallel_tool_calls=False) == ["weather"]
    assert names("@twice", tools=both, tool_choice="none") == ["message"]
    assert names("@hello", tools=both, tool_choice={"type": "function", "name": "fixed"}) == ["fixed"]
    assert names("@hello", tools=[fixed], tool_choice="required", parallel_tool_calls=False) == ["fixed"]

    cut = respond(server, way, "@hello", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output_text, cut.output[0].status) == ("Hello there", "incomplete")
    assert respond(server, way, "@hello", max_output_tokens=10**30).output_text == "Hello there."


def test_responses_enforces_strict_and_allowed_tools(server):
    strict = RESPONSES_TOOL | {"parameters": FIXED, "strict": True}
    fields = {"reasoning": {"effort": "none"}, "parallel_tool_calls": False, "max_output_tokens": 200}
    (called,) = respond(server, "events", "@twice", tools=[strict], temperature=0, **fields).output
    assert json.loads(called.arguments) == {"n": 7}

    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "fixed"}]}
    tools = [RESPONSES_TOOL, strict | {"name": "fixed"}]
    (called,) = respond(server, "whole", "@twice", tools=tools, tool_choice=allowed, **fields).output
    assert called.name == "fixed"


@pytest.mark.parametrize("way", WAYS[:2])
def test_responses_marks_a_broken_call(server, way):
    cut = respond(server, way, "@twice", tools=[RESPONSES_TOOL], max_output_tokens=3)
    assert (cut.status, cut.output[0].status, cut.output[0].arguments) == (
        "incomplete",
        "incomplete",
        '{"city": "Zü',
    )
    malformed = respond(server, way, "@broken", tools=[RESPONSES_TOOL])
    assert (malformed.status, malformed.output[0].status) == ("completed", "incomplete")


def test_a_custom_call_that_is_cut_short_has_its_input_so_far(server):
    body = least(RESPONSES, "@patch") | {"tools": [PATCH_TOOL], "max_output_tokens": 3}
    (item,) = add_up_response(read_events(post(server, RESPONSES, body | {"stream": True})))["output"]
    assert item["status"] == "incomplete" and item["input"].startswith("*** Begin Patch")


def test_effort_none_switches_thinking_off(server):
    body = least(RESPONSES) | {"reasoning": {"effort": "none"}}
    assert_same_prompt(
        server, RESPONSES, body, body["input"], chat_template_kwargs={"enable_thinking": False}
    )


@pytest.mark.parametrize("characters", [CONTEXT, 100 * CONTEXT])
def test_responses_reports_overflow_as_codex_expects(server, characters):
    body = least(RESPONSES, "x" * characters)
    first, *_, last = read_events(post(server, RESPONSES, body | {"stream": True}))
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="maximum context length") as raised:
        server.client.responses.create(model=MODEL, **body)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")


def test_a_response_repeats_only_so_much_of_its_request(server):
    assert respond(server, "whole", "@hello", metadata={"a": "b"}).metadata == {"a": "b"}
    bulky = {"a": "b" * limits.MAX_REPEATED_CHARACTERS}
    assert respond(server, "whole", "@hello", metadata=bulky).metadata is None


# Messages

MESSAGE_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def add_up_message(events):
    """Checks a stream's types and order. Returns the message that it adds up to."""
    for event in events:
        MESSAGE_EVENT.validate_python(event, strict=True)
    start, *middle, end, stop = events
    assert [event["type"] for event in (start, end, stop)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    content, block = [], None
    for event in middle:
        assert event["index"] == len(content)
        if event["type"] == "content_block_start":
            assert block is None
            block = dict(event["content_block"])
        elif event["type"] == "content_block_delta":
            (name,) = event["delta"].keys() - {"type"}
            block[name] = block.get(name, "") + event["delta"][name]
        else:
            if block["type"] == "tool_use" and end["delta"]["stop_reason"] != "max_tokens":
                block["input"] = json.loads(block.pop("partial_json"))
            content.append(block)
            block = None
    assert block is None and start["message"]["usage"]["input_tokens"] == end["usage"]["input_tokens"]
    return start["message"] | end["delta"] | {"content": content, "usage": end["usage"]}


def message(server, way, messages, **fields):
    client = server.anthropic.messages
    messages = [user(messages)] if isinstance(messages, str) else messages
    fields = {"model": MODEL, "max_tokens": 32_000, "messages": messages} | fields
    if way == "helper":
        with client.stream(**fields) as stream:
            return stream.get_final_message()
    if way == "events":
        reply = add_up_message([event.to_dict() for event in client.create(**fields, stream=True)])
    else:
        reply = client.create(**fields).to_dict()
    return Message.model_validate(reply, strict=True)


@pytest.mark.parametrize("way", WAYS)
def test_anthropics_client_completes_a_tool_loop(server, way):
    history = [user("@weather")]
    fields = {"tools": [MESSAGES_TOOL], "system": "Be short.", "thinking": {"type": "adaptive"}}
    first = message(server, way, history, **fields)
    thought, text, called = first.content
    assert (thought.thinking, text.text) == ("Let me see.", "I will look.") and thought.signature
    assert (called.name, called.input, first.stop_reason) == ("weather", {"city": "Zürich"}, "tool_use")
    assert first.usage.output_tokens == len(SCRIPTS["@weather"]) + 1

    result = {"type": "tool_result", "tool_use_id": called.id, "content": "@result"}
    history += [{"role": "assistant", "content": first.content}, user([result])]
    second = message(server, way, history, **fields)
    assert ([block.text for block in second.content], second.stop_reason) == (["It is sunny."], "end_turn")
    counted = server.anthropic.messages.count_tokens(model=MODEL, messages=history, **fields).input_tokens
    assert second.usage.cache_read_input_tokens > 0
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted


def claude_code_request():
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    reference = {"type": "tool_reference", "tool_name": "weather"}
    turn = [
        {"type": "thinking", "thinking": "Hm.", "signature": "abc"},
        {"type": "redacted_thinking", "data": "abc"},
        text("On it."),
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Zürich"}},
        {"type": "tool_use", "id": "toolu_2", "name": "weather", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("See"), image, reference]},
        text("Go on."),
        {"type": "tool_result", "tool_use_id": "toolu_2", "content": "No city.", "is_error": True},
    ]
    return {
        "model": MODEL,
        "max_tokens": 32_000,
        "stream": True,
        "system": [
            text(f"x-anthropic-billing-header: cch={uuid.uuid4()};"),
            text("You code."),
            text("Well."),
        ],
        "messages": [
            user([text("<system-reminder/>"), text("Fix it.")]),
            {"role": "assistant", "content": turn},
            user(results),
            {"role": "system", "content": [text("Ask first.")]},
        ],
        "tools": [
            MESSAGES_TOOL | {"defer_loading": True},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "user_1"},
    }


def test_claude_codes_history_becomes_the_same_prompt_as_a_chat(server):
    calls = [chat_call("toolu_1", "weather", {"city": "Zürich"}), chat_call("toolu_2", "weather", {})]
    left_out = "[An image or file was left out here, because this model reads only text.]"
    messages = [
        {"role": "system", "content": "You code.\nWell."},
        user("<system-reminder/>\nFix it."),
        {"role": "assistant", "reasoning": "Hm.", "content": "On it.", "tool_calls": calls},
        {
            "role": "tool",
            "tool_call_id": "toolu_1",
            "content": f"See\n{left_out}\nThe tool weather is available.",
        },
        {"role": "tool", "tool_call_id": "toolu_2", "content": "Error: No city."},
        user("Go on."),
        {"role": "system", "content": "Ask first."},
    ]
    body = claude_code_request()
    reply = assert_same_prompt(server, f"{MESSAGES}?beta=true", body, messages, tools=[CHAT_TOOL])
    answer = add_up_message(read_events(reply))
    assert answer["content"] == [{"type": "text", "text": "Hello there."}]

    del body["max_tokens"], body["stream"]
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219"}
    counted = post(server, f"{COUNT}?beta=true", body, headers=headers).json()
    assert counted == {"input_tokens": answer["usage"]["input_tokens"]}


@pytest.mark.parametrize("way", WAYS[:2])
def test_messages_formats_choices_and_stops(server, way):
    def names(cue, **choice):
        tools = [{"name": "fixed", "input_schema": FIXED}] + [MESSAGES_TOOL] * (choice["type"] != "any")
        reply = message(server, way, cue, tools=tools, tool_choice=choice, thinking={"type": "disabled"})
        return [getattr(block, "name", block.type) for block in reply.content], reply.stop_reason

    output_config = {"format": {"type": "json_schema", "schema": FIXED}}
    answer = message(server, way, "@hello", output_config=output_config, thinking={"type": "disabled"})
    assert json.loads(answer.content[0].text) == {"n": 7}
    assert names("@twice", type="auto") == (["weather", "weather"], "tool_use")
    assert names("@twice", type="auto", disable_parallel_tool_use=True) == (["weather"], "tool_use")
    assert names("@twice", type="none") == (["text"], "end_turn")
    assert names("@hello", type="tool", name="fixed") == (["fixed"], "tool_use")
    assert names("@hello", type="any", disable_parallel_tool_use=True) == (["fixed"], "tool_use")

    stopped = message(server, way, "@hello", stop_sequences=["never", "here"])
    assert (stopped.content[0].text, stopped.stop_reason) == ("Hello t", "stop_sequence")
    assert stopped.stop_sequence == "here"
    cut = message(server, way, "@hello", max_tokens=2)
    assert (cut.content[0].text, cut.stop_reason, cut.stop_sequence) == ("Hello there", "max_tokens", None)


def test_messages_enforces_strict_tools(server):
    fields = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}, "max_tokens": 200}
    strict = WEATHER | {"input_schema": FIXED, "strict": True}
    reply = message(server, "helper", "@twice", tools=[strict], thinking={"type": "disabled"}, **fields)
    assert [block.input for block in reply.content] == [{"n": 7}]


def test_a_broken_call_is_no_tool_use(server):
    cut = message(server, "whole", "@twice", tools=[MESSAGES_TOOL], max_tokens=3)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})
    cut = message(server, "events", "@twice", tools=[MESSAGES_TOOL], max_tokens=3)
    assert (cut.stop_reason, cut.content[0].partial_json) == ("max_tokens", '{"city": "Zü')
    malformed = message(server, "whole", "@broken", tools=[MESSAGES_TOOL])
    assert (malformed.stop_reason, malformed.content[0].input) == ("end_turn", {})


def test_odd_arguments_leave_a_message_valid_json(server):
    reply = post(server, MESSAGES, least(MESSAGES, "@odd") | {"tools": [MESSAGES_TOOL]})
    (called,) = json.loads(reply.text, parse_constant=pytest.fail)["content"]
    assert called["input"]["city"].endswith(" a\nb")


def test_thinking_can_be_disabled(server):
    assert [block.type for block in message(server, "whole", "@think").content] == ["thinking", "text"]
    body = least(MESSAGES) | {"thinking": {"type": "disabled"}}
    assert_same_prompt(
        server, MESSAGES, body, body["messages"], chat_template_kwargs={"enable_thinking": False}
    )
    # The model is made to think although it was told not to.
    body = least(MESSAGES, "@think") | {"thinking": {"type": "disabled"}}
    reply = post(server, MESSAGES, body | {"chat_template_kwargs": {"enable_thinking": True}})
    assert reply.json()["content"] == [{"type": "text", "text": "Four."}]


def test_a_last_message_of_the_assistant_is_continued(server):
    messages = [user("Who wrote it?"), {"role": "assistant", "content": "It was"}]
    body = least(MESSAGES) | {"messages": messages}
    assert_same_prompt(server, MESSAGES, body, messages, continue_final_message=True)
    body["messages"] = [messages[0], {"role": "assistant", "content": ""}]
    assert_same_prompt(server, MESSAGES, body, messages[:1])


def test_max_tokens_is_cut_to_fit_and_a_longer_prompt_is_too_long(server):
    def count(text):
        return post(server, COUNT, least(COUNT, text)).json()["input_tokens"]

    fits = "@endless" + "x" * (CONTEXT - 3 - count("@endless"))
    reply = message(server, "whole", fits, max_tokens=10**400)
    assert (reply.usage.output_tokens, reply.stop_reason) == (3, "max_tokens")
    too_long = post(server, MESSAGES, least(MESSAGES, fits + "xxx") | {"stream": True})
    assert error_message(too_long, 400) == f"prompt is too long: {CONTEXT} tokens > {CONTEXT - 1} maximum"
    far_too_long = post(server, MESSAGES, least(MESSAGES, fits + "x" * 100_000))
    assert error_message(far_too_long, 400).startswith("prompt is too long")
    assert count(fits + "x" * 100_000) == CONTEXT - 3 + 100_000


# Both

IMAGE = {"type": "image", "source": {"type": "url", "url": "a.png"}}
LONG_NAME = "n" * (limits.MAX_TOOL_NAME_CHARACTERS + 1)
HUGE_SCHEMA = {"const": "x" * 2**18}
STATE = "needs stored state"
REFUSED = [
    (RESPONSES, {"previous_response_id": "resp_1"}, f"previous_response_id {STATE}"),
    (RESPONSES, {"conversation": "conv_1"}, f"conversation {STATE}"),
    (RESPONSES, {"prompt": {"id": "pmpt_1"}}, f"prompt {STATE}"),
    (RESPONSES, {"background": True}, f"background {STATE}"),
    (RESPONSES, {"store": True}, f"store {STATE}"),
    (RESPONSES, {"input": [{"id": "msg_1"}]}, f"input.0: An item of type item_reference {STATE}"),
    (RESPONSES, {"tools": [{"type": "file_search"}]}, f"tools.0: file_search {STATE}"),
    (RESPONSES, {"tools": [{"type": "mcp"}]}, "tools.0: The built-in tool 'mcp' is not supported"),
    (RESPONSES, {"tools": [{"type": "function"}]}, "tools.0.function.name: Field required"),
    (RESPONSES, {"tools": [PATCH_TOOL | {"name": LONG_NAME}]}, "at most 256 characters"),
    (RESPONSES, {"tools": [DOCS_TOOL, PATCH_TOOL | {"name": "mcp__docs__search"}]}, "Two different tools"),
    (RESPONSES, {"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
    (RESPONSES, {"tool_choice": {"type": "web_search_preview"}}, "tool_choice.type: Input should be"),
    (RESPONSES, {"input": [user([{"type": "input_image"}])]}, "input.0.message.content.0: Images"),
    (RESPONSES, {"input": [user([{"type": "input_file"}])]}, "reads only text"),
    (RESPONSES, {"input": []}, "input has no messages"),
    (RESPONSES, {"input": None}, "input: Field required"),
    (RESPONSES, {"input": [user("a")] * (limits.MAX_MESSAGES + 1)}, "input: List should have at most 16384"),
    (RESPONSES, {"input": [user("a")] * limits.MAX_MESSAGES, "instructions": "a"}, "input: List should have"),
    (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens: Input should be greater"),
    (RESPONSES, {"top_logprobs": 1}, "gives no logprobs"),
    (RESPONSES, {"temperature": -1}, "temperature must be"),
    (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format of type json_schema needs"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": HUGE_SCHEMA}}}, "262144"),
    (RESPONSES, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "--trust-request-chat-template"),
    (MESSAGES, {"container": "container_1"}, f"container {STATE}"),
    (MESSAGES, {"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
    (MESSAGES, {"max_tokens": None}, "max_tokens: Input should be"),
    (MESSAGES, {"messages": [user([IMAGE])]}, "messages.0.content.0: Images"),
    (COUNT, {"messages": [user([{"type": "document"}])]}, "reads only text"),
    (MESSAGES, {"messages": [user([{"type": "thinking", "thinking": ""}])]}, "messages.0: A thinking block"),
    (MESSAGES, {"messages": []}, "messages: List should have at least"),
    (
        COUNT,
        {"messages": [user("a")] * (limits.MAX_MESSAGES + 1)},
        "messages: List should have at most 16384",
    ),
    (COUNT, {"messages": [user("a" * 2**20)]}, "the limit of count_tokens"),
    (MESSAGES, {"stop_sequences": ["a"] * 65}, "stop_sequences: List should have at most 64"),
    (MESSAGES, {"stop_sequences": ["a" * 257]}, "stop_sequences.0: String should have at most 256"),
    (MESSAGES, {"tools": [{"name": "a"}]}, "tools.0.input_schema: Field required"),
    (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "built-in tool 'bash_20250124'"),
    (MESSAGES, {"tool_choice": {"type": "tool"}}, "needs a name"),
    (MESSAGES, {"top_k": "many"}, "top_k: Input should be"),
    (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": HUGE_SCHEMA}}}, "262144"),
]


@pytest.mark.parametrize(("path", "fields", "cause"), REFUSED, ids=[cause for *_, cause in REFUSED])
def test_a_bad_request_gets_400_and_its_cause(server, path, fields, cause):
    assert cause in error_message(post(server, path, least(path) | fields | {"stream": True}), 400)


@pytest.mark.parametrize("prefix", ["", "/proxy"])
@pytest.mark.parametrize("route", [RESPONSES, MESSAGES, COUNT])
def test_every_stage_answers_in_the_apis_own_shape(server, route, prefix):
    path, body = prefix + route, least(route)
    no_bearer = {"Authorization": ""}
    assert post(server, path, body, headers=no_bearer | {"x-api-key": KEY}).status_code == 200
    assert post(server, path, body, headers={"x-api-key": "stale"}).status_code == 200
    assert "API key" in error_message(post(server, path, body, headers=no_bearer | {"x-api-key": "no"}), 401)
    assert "API key" in error_message(post(server, path, body, headers=no_bearer), 401)
    assert "does not exist" in error_message(post(server, path, body | {"model": "other"}), 404)
    assert error_message(post(server, f"{path}/more", body), 404) == "Not Found"
    assert error_message(server.http.get(path), 405) == "Method Not Allowed"
    assert "not valid JSON" in error_message(server.http.post(path, content="{"), 400)
    assert "larger than" in error_message(post(server, path, least(route, "x" * MAX_BYTES)), 413)
    assert "lists and objects" in error_message(post(server, path, body | {"junk": [[]] * 2**18}), 413)
    headers = {f"x-{index}": "a" for index in range(limits.MAX_HEADERS)}
    assert "headers are over" in error_message(server.http.get(path, headers=headers), 400)


def test_an_error_in_mid_stream_is_the_last_event(server):
    *before, last = read_events(post(server, RESPONSES, least(RESPONSES, "@overflow") | {"stream": True}))
    failed = RESPONSE_EVENT.validate_python(last, strict=True).response
    assert (failed.status, failed.error.code, last["sequence_number"]) == (
        "failed",
        "server_error",
        len(before),
    )
    assert "not finite" in failed.error.message and failed.output[0].status == "incomplete"

    *_, last = read_events(post(server, MESSAGES, least(MESSAGES, "@overflow") | {"stream": True}))
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")
    with pytest.raises(anthropic.APIStatusError, match="not finite"):
        message(server, "helper", "@overflow")
    for path in (RESPONSES, MESSAGES):
        assert "not finite" in error_message(post(server, path, least(path, "@overflow")), 500)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_full_queue_gives_429_and_a_hang_up_frees_it(server, path, stream):
    server.wait_until_idle()
    aborted = server.metric("request_success_total", finished_reason="abort")
    with server.send_only(least(path, "@endless") | {"stream": stream}, path):
        wait_for(lambda: server.metric("num_requests_running"))
        refused = post(server, path, least(path))
        assert "is full" in error_message(refused, 429) and refused.headers["retry-after"] == "1"
    server.wait_until_idle()
    assert server.metric("request_success_total", finished_reason="abort") == aborted + 1


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_metrics_and_adapters_work_as_on_chat(server, path):
    generated = server.metric("generation_tokens_total")
    assert "Hello there." in post(server, path, least(path)).text
    assert server.metric("generation_tokens_total") == generated + 4

    body = least(path) | {"model": "tuned", "max_tokens": 2, "max_output_tokens": 2}
    reply = post(server, path, body)
    assert reply.json()["model"] == "tuned" and "HelloHello" in reply.text


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_no_depth_of_nesting_fails_the_server(server, path):
    tool = RESPONSES_TOOL | {"parameters": {"a": "NESTED"}, "input_schema": {"a": "NESTED"}}
    body = least(path) | {"tools": [tool if path == RESPONSES else tool | {"type": "custom"}], "stream": True}
    called = {"type": "tool_use", "id": "a", "name": "weather", "input": "NESTED"}
    body |= {"metadata": {"a": "NESTED"}, "messages": [{"role": "assistant", "content": [called]}, user("a")]}
    for depth in [300, *range(960, 1000)]:
        content = json.dumps(body).replace('"NESTED"', "[" * depth + "]" * depth)
        assert server.http.post(path, content=content).status_code in (200, 400)


TEMPLATES_FOLDER = os.getenv("EIGHTFOLD_TEST_TEMPLATES")
TEMPLATES = sorted(Path(TEMPLATES_FOLDER).glob("*.jinja")) if TEMPLATES_FOLDER else []


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_real_templates_render_both_agents_requests(template):
    codex = ResponsesBody.from_fields(codex_request(*codex_history()))
    claude_code = MessagesBody.from_fields(claude_code_request())
    for fields, words in (
        (
            codex.chat_fields(codex.toolbox()),
            ["coding agent", "Begin Patch", "mcp__docs__search", "Done.", "Go."],
        ),
        (claude_code.chat_fields(), ["You code.", "rich", "No city.", "Go on."]),
    ):
        kwargs = {"tools": fields["tools"], **fields["chat_template_kwargs"]}
        conversation = Conversation(fields["messages"], template.read_text("utf-8"), kwargs)
        prompt = render_chat(byte_facts(bos="<bos>"), conversation).text
        assert [word for word in [*words, "Fix it.", "Ask first.", "left out"] if word not in prompt] == []


def places(value):
    """Each container inside a JSON value, with each of its keys or indexes."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_no_damage_to_an_agents_request_fails_the_server(server, path):
    original = codex_request(*codex_history()) if path == RESPONSES else claude_code_request()
    draw = random.Random(0)
    for _ in range(120):
        body = deepcopy(original) | {"max_tokens": 1, "max_output_tokens": 1}
        container, key = draw.choice(list(places(body)))
        container[key] = draw.choice([None, 1, "", "\ud800", [], [[]], {}, {"type": []}, {"type": "\ud800"}])
        reply = post(server, path, body)
        assert reply.status_code in (200, 400, 404), (container, key, reply.text)
