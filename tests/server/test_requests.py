"""One server on a tiny model with a small cache: what it refuses, what it enforces, and how it bears load."""

import asyncio
import json
import random
import re

import httpx
import openai
import psutil
import pytest
import transformers

from tests.support.engines import greedy, on_cpu
from tests.support.server import Server, wait_for
from tests.support.tiny import EOS, VOCABULARY, write_tiny

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tiny server")]

KEY, CONTEXT, QUEUE = "s3cret-key", 256, 300
THINK, END_THINK = EOS + 1, EOS + 2
HELLO = [{"role": "user", "content": "Hello"}]
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
FLAG |= {"additionalProperties": False}
WITH_REFERENCE = FLAG | {"properties": {"on": {"$ref": "#/$defs/on"}}, "$defs": {"on": {"const": "é"}}}
TOOLS = [
    {"type": "function", "function": {"name": "switch", "parameters": WITH_REFERENCE}},
    {"type": "function", "function": {"name": 'say "x"'}},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("served"), tokenizer=True, num_hidden_layers=1).folder
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])  # as in Qwen3
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = f"""--device cpu --dtype float32 --max-model-len {CONTEXT} --num-gpu-blocks-override 64
        --served-model-name tiny other/name --reasoning-parser qwen3 --enable-auto-tool-choice
        --tool-call-parser hermes --max-request-bytes 400000 --max-num-queued-reqs {QUEUE}
        --enable-prompt-tokens-details --allowed-origins ["http://localhost"]"""
    with Server(folder, *flags.split(), key=KEY) as server:
        yield server
        assert KEY not in server.log and "Traceback" not in server.log, server.log[-3000:]


def test_the_key_guards_every_route_but_health(server):
    paths = [
        "/v1/models",
        "/v1/completions",
        "/tokenize",
        "/metrics",
        "/plan",
        "/version",
        "/docs",
        "/health/",
    ]
    for header in ("", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"):
        headers = {"Authorization": header.encode()}
        assert {server.http.get(path, headers=headers).status_code for path in paths} == {401}
        assert server.http.get("/health", headers=headers).status_code == 200
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


def test_only_named_origins_may_call_from_a_browser(server):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        return server.http.options("/v1/completions", headers=headers).status_code == 200

    assert allowed("http://localhost") and not allowed("http://localhost:1")


def test_adapter_updates_and_priorities_are_off_by_default(server):
    for route in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        assert server.http.post(route, json={}).status_code == 404
    reply = server.http.post("/v1/completions", json={"prompt": "a", "priority": 1})
    assert reply.status_code == 400 and "--scheduling-policy priority" in reply.text


def test_the_small_routes(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert [model.id for model in server.client.models.list()] == ["tiny", "other/name"]
    assert server.client.models.retrieve("other/name").max_model_len == CONTEXT
    assert re.match(r"\d+\.\d+", server.http.get("/version").json()["version"])
    assert ("attention", "reference") in {
        (row["op"], row["kernel"]) for row in server.http.get("/plan").json()["plan"]
    }
    assert server.http.get("/nowhere").json()["error"]["code"] == 404
    with pytest.raises(openai.NotFoundError, match="tiny, other/name"):
        server.complete("a", model="absent")


def deep(levels):
    return {"type": "array", "items": deep(levels - 1)} if levels else {}


def chain(links, link):
    definitions = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {"type": "null"}}}


BAD_COMPLETIONS = [
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": ["a", [1, True]]}, "token ids"),
    ({"prompt": None}, "prompt: Field required"),
    ({"prompt": "\ud800"}, "Unicode"),
    ({"prompt": [VOCABULARY]}, "outside the vocabulary"),
    ({"prompt": [-(10**30)], "echo": True}, "outside the vocabulary"),
    (
        {"prompt": "a" * 200, "max_tokens": 57},
        "maximum context length is 256 tokens, but the request needs 257",
    ),
    ({"prompt": ["a"] * 9, "n": 128}, "limit is 1024"),
    ({"logit_bias": {"9999": 1}}, "logit_bias"),
    ({"logit_bias": {"x": 1}}, "logit_bias"),
    ({"stop_token_ids": [9999]}, "stop_token_ids"),
    ({"allowed_token_ids": [9999]}, "allowed_token_ids"),
    ({"allowed_token_ids": [EOS], "min_tokens": 2}, "no token"),
    ({"bad_words": ["\ud800"]}, "Unicode"),
    ({"n": 129}, "128"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "warm"}, "temperature"),
    ({"top_p": float("nan")}, "NaN"),
    ({"seed": 2**70}, "seed"),
    ({"stop": [""]}, "stop"),
    ({"stop": "x" * 257}, "256 characters"),
    ({"logprobs": 21}, "0 to 20"),
    ({"prompt_logprobs": -1}, "0 to 20"),
    ({"use_beam_search": True}, "use_beam_search is not supported"),
    ({"structured_outputs": {"grammar": "x"}}, "needs a rule `start"),
    ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag is not supported"),
    ({"structured_outputs": {"regex": "a", "regexp": "a"}}, "Unknown key of structured_outputs 'regexp'"),
    ({"structured_outputs": {"regex": "a"}, "guided_regex": "b"}, "only one of"),
    ({"guided_regex": "(a"}, "cannot be enforced"),
    ({"guided_json": {"type": "thing"}}, "cannot be enforced"),
    ({"guided_json": {"$ref": "file:///absent"}}, "cannot be enforced"),
    (
        {"guided_json": {"not": {}, "x-guidance": {"lenient": True}, "uniqueItems": True}},
        "cannot be enforced",
    ),
    ({"guided_json": {"properties": {"\ud800": {"uniqueItems": True}}}}, "`uniqueItems` at #/properties/"),
    ({"guided_json": deep(200)}, "cannot be enforced"),
    ({"guided_json": {"description": "x" * 300_000}}, "the limit is"),
    ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
]
BAD_CHATS = [
    ({"messages": []}, "non-empty"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "must be text"),
    (
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}]},
        "function's name",
    ),
    ({"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "--trust-request-chat-template"),
    ({"chat_template_kwargs": {"tokenize": True}}, "tokenize"),
    ({"tools": [{"type": "function"}]}, "tools.0.function"),
    ({"documents": [{"title": 1}]}, "documents.0.title"),
    ({"response_format": {"type": "json_schema", "json_schema": FLAG}}, "inside json_schema.schema"),
    ({"tool_choice": "required"}, "not in tools"),
    ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not in tools"),
    ({"top_logprobs": 2}, "logprobs to be true"),
    ({"max_completion_tokens": CONTEXT}, "maximum context length"),
]
BAD = [("/v1/completions", {"prompt": "a"} | body, cause) for body, cause in BAD_COMPLETIONS]
BAD += [("/v1/chat/completions", {"messages": HELLO} | body, cause) for body, cause in BAD_CHATS]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_400_and_its_cause(server, stream):
    for path, body, cause in BAD:
        response = server.http.post(path, content=json.dumps(body | {"stream": stream}))
        assert response.status_code == 400, (cause, response.text[:300])
        error = response.json()["error"]
        assert error["type"] == "invalid_request_error" and cause in error["message"]


def test_bodies_that_are_no_requests(server):
    for content in (b"", b"{", b"[]", b"\xff", b"[" * 100_000):
        assert server.http.post("/v1/completions", content=content).status_code == 400
    assert server.http.post("/detokenize", json={"tokens": [2**40]}).status_code == 400
    for content in (b" " * 400_001, iter([b" " * 100_000] * 5)):  # of a stated length, and not
        assert server.http.post("/v1/completions", content=content).status_code == 413
    assert server.http.post("/tokenize", content='{"prompt": "ab"}'.encode("utf-8-sig")).json()["count"] == 2


@pytest.mark.parametrize(
    "format",
    [
        {"json": chain(5000, lambda next: next)},
        {"json": chain(4000, lambda next: {"allOf": [next, {}]})},
        {"json": chain(4000, lambda next: {"anyOf": [next]})},
        {"json": {"type": "array", "minItems": 10**9}},
        {"json": {"type": "integer", "multipleOf": 10**9, "maximum": 10**12}},
        {"regex": "(" * 5000 + "a" + ")" * 5000},
        {"regex": "((a{1000}){1000}){1000}"},
    ],
    ids=range(7),
)
def test_no_format_takes_the_engine_down(server, format):
    body = {"prompt": "a", "max_tokens": 2, "structured_outputs": format}
    assert server.http.post("/v1/completions", json=body).status_code in (200, 400)
    assert server.complete("a", max_tokens=1).usage.completion_tokens == 1


def test_a_prompt_may_fill_the_context_up_to_max_tokens(server):
    extra = {"ignore_eos": True}
    assert server.complete("a" * 250, extra, max_tokens=6).usage.total_tokens == CONTEXT
    assert server.complete("a" * 250, extra).usage.total_tokens == CONTEXT  # the default of 16 is cut
    cut = server.complete("a" * 900 + "z", {"truncate_prompt_tokens": 2, "return_token_ids": True}, echo=True)
    assert cut.choices[0].text.startswith("az") and len(cut.choices[0].prompt_token_ids) == 2


def test_a_character_that_the_prompt_began_comes_once(server):
    *begun, last = server.http.post("/tokenize", json={"prompt": "a€"}).json()["tokens"]
    for echo, text in ((False, "€"), (True, "a€")):
        (choice,) = server.complete(begun, {"allowed_token_ids": [last]}, max_tokens=1, echo=echo).choices
        assert choice.text == text


def test_a_salt_keeps_cached_prompts_apart(server):
    usages = [server.complete("salted" * 6, {"cache_salt": salt}, max_tokens=1).usage for salt in "aba"]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 0, 32]


def test_formats_hold_for_every_choice_of_a_batch(server):
    pattern, fields = r"\d{3}/[a-cé]{2,5}", {"temperature": 1, "n": 8, "max_tokens": 40}
    choices = server.complete(["x", "y"], {"structured_outputs": {"regex": pattern}}, **fields).choices
    assert all(re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop" for choice in choices)
    assert len({choice.text for choice in choices}) > 8


def test_a_format_may_spell_an_added_token(server):
    pattern = "<think>[a-z]{3}</think>yes"
    (choice,) = server.complete("a", {"structured_outputs": {"regex": pattern}}, max_tokens=40).choices
    assert re.fullmatch(pattern, choice.text)


def test_bulky_requests_and_answers_are_the_same_as_others(server):
    extra = {"truncate_prompt_tokens": 200, "prompt_logprobs": 2}
    (whole,) = server.complete("ab" * 100, extra, max_tokens=1).choices
    chunks = list(server.complete("ab" * 150_000, extra, max_tokens=1, n=2, stream=True))
    assert [chunk.choices[0].text for chunk in chunks] == [whole.text] * 2
    for chunk in chunks:
        assert [*map(list, chunk.choices[0].prompt_logprobs[1:])] == [*map(list, whole.prompt_logprobs[1:])]


def test_thinking_is_set_apart_and_the_schema_follows_it(server):
    schema = {"type": "json_schema", "json_schema": {"name": "flag", "schema": FLAG}}
    extra = {"chat_template_kwargs": {"opening": "<think>\n"}}
    fields = {"temperature": 1, "seed": 1, "logit_bias": {END_THINK: 3}, "max_tokens": 200}
    message = server.chat_both_ways(HELLO, extra, response_format=schema, **fields).message
    assert message.reasoning and json.loads(message.content) in ({"on": True}, {"on": False})

    opened = server.chat_both_ways(HELLO, {"allowed_token_ids": [THINK]}, max_tokens=3).message
    assert (opened.reasoning, opened.content) == ("<think><think>", None)


@pytest.mark.parametrize("grammar", ['start: "yes" | call\ncall: "no"', 'root ::= "yes" | "no"'])
def test_a_grammar_follows_the_reasoning_and_leaves_room_for_calls(server, grammar):
    extra = {"chat_template_kwargs": {"opening": "<think>\n"}, "guided_grammar": grammar}
    fields = {"temperature": 1, "seed": 1, "logit_bias": {END_THINK: 3}, "max_tokens": 200}
    message = server.chat_both_ways(HELLO, extra, **fields).message
    assert message.reasoning and message.content in ("yes", "no")

    extra = {"structured_outputs": {"grammar": grammar}}
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "max_tokens": 100}
    y, n = server.http.post("/tokenize", json={"prompt": "yn", "add_special_tokens": False}).json()["tokens"]
    (answer,) = server.chat(HELLO, extra, logit_bias={THINK: -100, y: 100}, **fields).choices
    (call,) = server.chat(HELLO, extra, logit_bias={THINK: -100, y: -100, n: -100}, **fields).choices
    assert (answer.message.content, call.finish_reason) == ("yes", "tool_calls")


def test_a_json_schema_format_with_no_schema_takes_any_object(server):
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}, "max_tokens": 1}
    (choice,) = server.chat(HELLO, logit_bias={THINK: -100}, **fields).choices
    assert choice.message.content == "{"


def test_disable_additional_properties_is_followed(server):
    extra = {"structured_outputs": {"json": FLAG.copy(), "disable_additional_properties": True}}
    del extra["structured_outputs"]["json"]["additionalProperties"]
    (comma,) = server.http.post("/tokenize", json={"prompt": ",", "add_special_tokens": False}).json()[
        "tokens"
    ]
    (choice,) = server.complete("a", extra, logit_bias={comma: 100}, max_tokens=30).choices
    assert json.loads(choice.text) in ({"on": True}, {"on": False})


def test_required_tools(server):
    fields = {"tools": TOOLS, "tool_choice": "required", "temperature": 1, "logit_bias": {THINK: -100}}
    seen = set()
    for seed in range(6):
        choice = server.chat_both_ways(HELLO, parallel_tool_calls=False, seed=seed, **fields)
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        seen.add((call.function.name, call.function.arguments))
    assert seen == {("switch", '{"on": "é"}'), ('say "x"', "{}")}

    fields["logit_bias"][EOS] = -100
    choice = server.chat_both_ways(HELLO, seed=0, max_tokens=150, **fields)
    assert len(choice.message.tool_calls) > 1 and choice.finish_reason == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_429_and_a_hang_up_frees_it(server, stream):
    server.wait_until_idle()
    aborted = server.metric("request_success_total", finished_reason="abort")
    body = {"prompt": ["a"] * 3, "n": QUEUE // 3, "max_tokens": 250, "ignore_eos": True, "stream": stream}
    with server.send_only(body):
        wait_for(lambda: server.metric("kv_cache_usage_perc"))
        with pytest.raises(openai.RateLimitError):
            server.complete("a")
    server.wait_until_idle()
    assert server.metric("request_success_total", finished_reason="abort") > aborted + QUEUE / 2
    assert server.complete("a", max_tokens=1).choices


def test_metrics_count_what_was_served(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    names += ["inter_token_latency_seconds_count", "e2e_request_latency_seconds_count"]
    before = [server.metric(name, model_name="tiny") for name in names]
    server.complete("abcde", {"ignore_eos": True}, max_tokens=4)
    assert [server.metric(name) - was for name, was in zip(names, before, strict=True)] == [5, 4, 1, 3, 1]


async def post(port, path, body, hang_up_after=None):
    """Far lighter than a client library, which would cost more than the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.0\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(content)}"
    writer.write(f"{head}\r\n\r\n{content}".encode())
    response = await (reader.read() if hang_up_after is None else asyncio.sleep(hang_up_after, b""))
    writer.close()
    return response.decode()


def test_2000_requests_of_which_some_are_bad_or_hang_up(server, folder):
    draw, port = random.Random(0), httpx.URL(server.url).port
    prompts = [draw.choices(range(EOS), k=draw.randint(1, 40)) for _ in range(50)]
    expected = [output.outputs[0].token_ids for output in on_cpu(folder).generate(prompts, greedy(4))]
    sound = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}

    async def one(number):
        index = draw.randrange(len(prompts))
        body = sound | {"prompt": prompts[index], "stream": draw.random() < 0.5}
        if number % 10 == 0:
            assert " 400 " in (await post(port, *draw.choice(BAD)[:2]))[:20]
        elif number % 10 == 1:
            await post(port, "/v1/completions", body | {"max_tokens": 200}, draw.choice([0, 0.01, 0.3]))
        else:
            lists = re.findall(r'"token_ids":(\[.*?\])', await post(port, "/v1/completions", body))
            assert [token for found in lists for token in json.loads(found)] == expected[index]

    async def client(numbers):
        for number in numbers:
            await one(number)

    async def wave(numbers):
        await asyncio.gather(*(client(numbers) for _ in range(256)))

    def memory_after(count):
        asyncio.run(wave(iter(range(count))))
        server.wait_until_idle()  # so no page has leaked
        return [process.memory_info().rss for process in (psutil.Process(server.process.pid), server.engine)]

    warm, later = memory_after(600), memory_after(1400)
    assert all(after - before < 16 * 2**20 for before, after in zip(warm, later, strict=True))
    assert server.metric("num_preemptions_total") > 0
