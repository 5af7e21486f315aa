"""What an operator needs from a real server: logs, request ids, priorities, adapters and a load test."""

import asyncio
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import eightfold
from eightfold.bench.serve.options import BenchOptions
from eightfold.bench.serve.run import run as run_bench
from tests.support.adapters import write_adapter
from tests.support.server import Server, wait_for
from tests.support.tiny import write_tiny

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("operations")]

KEY = "operator-key"
STAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z (INFO|WARNING) "
HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/completions": ("cmpl-", {"prompt": "Hello", "max_tokens": 1}),
    "/v1/chat/completions": ("chatcmpl-", {"messages": HELLO, "max_tokens": 1}),
    "/v1/responses": ("resp_", {"input": "Hello", "max_output_tokens": 1}),
    "/v1/messages": ("msg_", {"messages": HELLO, "max_tokens": 1}),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operated")
    return write_tiny(folder, tokenizer=True, num_hidden_layers=1, max_position_embeddings=2**15)


@pytest.fixture(scope="module")
def server(model):
    flags = """--device cpu --dtype float32 --max-model-len 32768 --num-gpu-blocks-override 4096
        --served-model-name tiny --max-num-seqs 1 --scheduling-policy priority --max-request-bytes 100000
        --enable-lora"""
    with mock.patch.dict(os.environ, VLLM_ALLOW_RUNTIME_LORA_UPDATING="True"):
        starting = Server(model.folder, *flags.split(), key=KEY)
    with starting as server:
        yield server
        assert KEY not in server.log and "Traceback" not in server.log, server.log[-3000:]


def test_the_start_is_summed_up_with_timestamps(server):
    for line in (
        f"Eightfold {eightfold.__version__} on .*CPU",
        "Running on ",
        "Context: 32,768 tokens. KV cache: 65,536 tokens, or 2.0 full contexts.",
        "Kernels set aside: none.",
        r"Started in \d+\.\d s.",
    ):
        assert re.search(f"^{STAMP}{line}", server.log, re.MULTILINE), server.log
    assert re.search("^Serving tiny at ", server.log, re.MULTILINE)


@pytest.mark.parametrize("route", ROUTES)
def test_a_request_id_reaches_the_reply_and_the_log(server, route):
    prefix, body = ROUTES[route]
    for headers, fields, expected in (
        ({"X-Request-Id": "header"}, {"request_id": "body"}, "header"),
        ({}, {"request_id": "body"}, "body"),
        ({}, {"request_id": 7}, "7"),
        ({}, {"request_id": ["no id"]}, "[0-9a-f]{32}"),
        ({}, {"request_id": "a" * 999}, "a{256}"),
    ):
        reply = server.http.post(route, json=body | fields, headers=headers)
        request_id = reply.headers["x-request-id"]
        assert re.fullmatch(expected, request_id) and reply.json()["id"] == prefix + request_id
        line = f'"POST {route} HTTP/1.1" 200 request_id={request_id}\n'
        wait_for(lambda line=line: line in server.log, 60)


def test_a_request_id_stays_text(server):
    text = "a\r\nSet-Cookie: b\x1b[0m %s é\ud800"
    escaped = "a%0D%0ASet-Cookie:%20b%1B[0m%20%s%20%C3%A9%ED%A0%80"
    body = {"prompt": "Hello", "max_tokens": 1, "stream": True, "request_id": text}
    reply = server.http.post("/v1/completions", content=json.dumps(body))
    assert reply.headers["x-request-id"] == escaped and "set-cookie" not in reply.headers
    assert json.loads(reply.text.splitlines()[0].removeprefix("data: "))["id"] == f"cmpl-{text}"
    wait_for(lambda: f"200 request_id={escaped}\n" in server.log, 60)


def test_errors_have_their_request_id(server):
    for status, headers, body in (
        (401, {"X-Request-Id": "mine", "Authorization": ""}, {}),
        (413, {"X-Request-Id": "mine"}, {"prompt": "a" * 100_000}),
        (404, {}, {"prompt": "a", "model": "other", "request_id": "mine"}),
    ):
        reply = server.http.post("/v1/completions", json=body, headers=headers)
        assert (reply.status_code, reply.headers["x-request-id"]) == (status, "mine")


def test_waiting_requests_start_by_priority_and_the_load_is_logged(server):
    """Each never ends, and only one runs at a time. The access log has a line when one starts."""
    priorities = {"/v1/completions": 5, "/v1/chat/completions": 2, "/v1/responses": 0, "/v1/messages": -1}
    endless = {"max_tokens": 32_000, "max_output_tokens": 32_000, "ignore_eos": True, "stream": True}

    def started():
        return re.findall(r"request_id=turn(\S*)", server.log)

    peers = {"": server.send_only({"prompt": "a", "request_id": "turn"} | endless)}
    wait_for(started, 30)
    for route, priority in priorities.items():
        body = ROUTES[route][1] | endless | {"priority": priority, "request_id": f"turn{route}"}
        peers[route] = server.send_only(body, route)
        wait_for(lambda: server.metric("num_requests_waiting") == len(peers) - 1, 30)
    for count in range(1, len(peers) + 1):
        wait_for(lambda count=count: len(started()) == count, 30)
        peers[started()[-1]].close()
    assert started() == ["", *sorted(priorities, key=priorities.get)]
    wait_for(lambda: re.search(f"^{STAMP}Avg prompt throughput", server.log, re.MULTILINE), 60)


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_bench_serve_counts_what_the_server_does(server, backend, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.wait_until_idle()
    before = server.metric("prompt_tokens_total")
    asyncio.run(
        run_bench(
            BenchOptions(base_url=server.url, backend=backend, num_prompts=3, input_len=30, output_len=4)
        )
    )
    rows = dict(re.findall(r"(.+): +(\S+)", capsys.readouterr().out))
    assert (rows["Successful requests"], rows["Total generated tokens"]) == ("3", "12")
    assert int(rows["Total input tokens"]) == server.metric("prompt_tokens_total") - before


def load(server, name, path, **fields):
    return server.http.post(
        "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)} | fields
    )


def test_an_adapter_is_loaded_replaced_and_unloaded(server, model, tmp_path):
    def answer():
        reply = server.complete(
            [1, 2, 3], {"return_token_ids": True, "ignore_eos": True}, model="a", max_tokens=8
        )
        return reply.choices[0].token_ids

    for seed in (1, 2):
        adapter = write_adapter(tmp_path / "a", model, seed=seed, lora_alpha=40, sizes=lambda _: (4, 10))
        reply = load(server, "a", adapter.folder, load_inplace=seed == 2)
        assert reply.text == "Success: LoRA adapter 'a' added successfully."
        shutil.rmtree(adapter.folder)
        assert answer() == adapter.greedy([1, 2, 3], 8) != model.greedy([1, 2, 3], 8)
    assert "already been loaded" in load(server, "a", tmp_path).text
    assert load(server, "a", tmp_path, load_inplace=True).status_code == 400
    assert answer() == adapter.greedy([1, 2, 3], 8)
    assert [card.id for card in server.client.models.list()] == ["tiny", "a"]
    for status in (200, 404):
        assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "a"}).status_code == status
    assert server.http.post("/v1/completions", json={"model": "a", "prompt": "a"}).status_code == 404


def test_steps_go_on_while_an_adapter_is_read(server, tmp_path):
    config = tmp_path / "adapter_config.json"
    os.mkfifo(config)  # reading it blocks until the test has written it
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load, server, "slow", tmp_path)
        with config.open("w") as pipe:
            assert server.complete("a", max_tokens=1).usage.completion_tokens == 1 and not loading.done()
            pipe.write("{}")
        assert "has no adapter_model.safetensors" in loading.result().text


def test_bad_adapter_updates_are_refused(server, tmp_path):
    for name, cause in (("tiny", "own name"), ("a\nb", "printed"), ("a" * 257, "256"), ("b", "no folder")):
        reply = load(server, name, tmp_path / "missing")
        assert reply.status_code == 400 and cause in reply.text
    assert load(server, "b", "/" * 100_000).status_code == 413
    for route in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        assert server.http.post(route, json={}, headers={"Authorization": ""}).status_code == 401
