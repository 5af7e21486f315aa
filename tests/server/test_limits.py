"""No client can stall another. The tests look at order and at memory, never at speed."""

import os
import re
import resource
import select
import subprocess
import sys
from contextlib import ExitStack

import httpx
import psutil
import pytest

from eightfold.server import limits
from tests.support.server import Server, wait_for
from tests.support.tiny import write_tiny

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("limited server")]

KEY, TIMEOUT, MIB = "s3cret", 3, 2**20
FLAGS = ["--device", "cpu", "--dtype", "float32", "--num-gpu-blocks-override", 1024]
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
# Megabytes of stream from a few steps.
TALKATIVE = {"prompt": "a", "n": 128, "max_tokens": 40, "logprobs": 20, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limited")
    return write_tiny(folder, tokenizer=True, num_hidden_layers=1, max_position_embeddings=2048).folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--client-timeout", TIMEOUT, "--max-num-queued-reqs", 1024]
    with Server(folder, *FLAGS, *flags, key=KEY) as server:
        yield server
        assert "Traceback" not in server.log, server.log[-3000:]


def status_of(peer):
    return int(peer.recv(2**16)[9:12])


def unanswered(peers):
    return len(peers) - len(select.select(peers, [], [], 0)[0])


def growth(server, work):
    """By how many MiB the HTTP process's peak memory rises over what it holds now."""
    pid = server.process.pid
    with open(f"/proc/{pid}/clear_refs", "w") as file:  # noqa: PTH123
        file.write("5")  # resets the peak
    before = psutil.Process(pid).memory_info().rss
    work()
    with open(f"/proc/{pid}/status") as file:  # noqa: PTH123
        return (int(re.search(r"VmHWM:\s+(\d+)", file.read())[1]) * 1024 - before) / MIB


def with_open_files(soft, hard):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))}


def test_the_soft_limit_on_files_is_raised_and_the_hard_one_gives_429(folder):
    with Server(folder, *FLAGS, **with_open_files(100, 300)) as server:
        with ExitStack() as stack:
            statuses = []
            for _ in range(350):
                peer = stack.enter_context(server.connect())
                peer.sendall(HEALTH)
                statuses.append(status_of(peer))
        assert set(statuses[:240]) == {200} and set(statuses[300:]) == {429}
        wait_for(lambda: httpx.get(f"{server.url}/health", trust_env=False).status_code == 200)
        assert server.log.count("open connections") == 1 and "Too many open files" not in server.log


@pytest.mark.parametrize(
    "head",
    [
        b"GET /" + b"a" * 10**5,
        b"GET / HTTP/1.1\r\nA: " + b"a" * 10**5,
        b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 300,
    ],
    ids=["URL", "one header", "many headers"],
)
def test_headers_are_bounded(server, head):
    with server.connect() as peer:
        peer.sendall(head)
        assert b"over this server's limit" in peer.recv(2**16)


def test_pipelining_is_bounded(server):
    with server.connect() as peer:
        peer.sendall(HEALTH * 1000)
        assert status_of(peer) == 429


@pytest.mark.parametrize("sent", [b"", b"POST /v1/comp", b"POST /tokenize HTTP/1.1\r\nHost:"])
def test_a_client_that_sends_no_request_is_dropped(server, sent):
    with server.connect() as peer:
        peer.sendall(sent)
        assert peer.recv(1) == b""


def start_upload(server, announced, sent, path="/tokenize", method="POST", key=KEY):
    peer = server.connect()
    head = f"{method} {path} HTTP/1.1\r\nAuthorization: Bearer {key}\r\nContent-Length: {announced}\r\n\r\n"
    peer.sendall(head.encode() + b" " * sent)
    return peer


def test_a_body_that_stops_gets_408(server):
    with start_upload(server, 100, 10) as peer:
        assert status_of(peer) == 408


@pytest.mark.parametrize(("method", "path"), [("GET", "/health"), ("POST", "/health"), ("POST", "/tokenize")])
def test_a_client_with_no_key_costs_no_memory(server, method, path):
    def upload():
        with ExitStack() as stack:
            for _ in range(8):
                stack.enter_context(start_upload(server, 16 * MIB, 15 * MIB, path, method, key="wrong"))

    assert growth(server, upload) < 16


def test_unfinished_uploads_fill_a_quota_and_give_it_back(folder):
    with Server(folder, *FLAGS, key=KEY) as server, ExitStack() as stack:
        size = 16 * MIB
        count = limits.MAX_QUEUED_BODY_BYTES // size + 4
        uploads = [stack.enter_context(start_upload(server, size, size - 1)) for _ in range(count)]
        (refused, *_), _, _ = select.select(uploads, [], [], 120)
        assert status_of(refused) == 429
        assert server.http.post("/tokenize", json={"prompt": "a" * 300_000}).status_code == 200
        stack.close()
        wait_for(lambda: server.http.post("/tokenize", content=b" " * size).status_code == 400)


def test_clients_that_hang_up_leave_no_bodies_behind(server):
    def upload():
        with server.send_only(
            {"prompt": "word " * 100_000 + " " * 2 * MIB}, "/tokenize"
        ):  # keeps the thread busy
            for _ in range(40):
                start_upload(server, 15 * MIB, 15 * MIB).close()

    assert growth(server, upload) < 400


def is_dropped(server, peer):
    port = peer.getsockname()[1]
    return all(
        not c.raddr or c.raddr.port != port for c in psutil.Process(server.process.pid).net_connections()
    )


def test_a_stream_that_is_never_read_is_dropped(server):
    with server.send_only(TALKATIVE, receive_buffer=4096) as peer:
        assert status_of(peer) == 200
        wait_for(lambda: is_dropped(server, peer), 120)
        assert b"[DONE]" not in b"".join(iter(lambda: peer.recv(MIB), b""))
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_finished_answer_holds_no_place_while_it_is_read(folder, stream):
    with Server(folder, *FLAGS, "--max-num-queued-reqs", 128, "--client-timeout", 1000) as server:
        with server.send_only(TALKATIVE | {"stream": stream}, receive_buffer=4096) as peer:
            wait_for(lambda: server.metric("request_success_total", finished_reason="length") == 128)
            assert server.complete("a", max_tokens=1).choices and not is_dropped(server, peer)


def test_a_hang_up_ends_a_stream_that_has_a_request_pipelined_behind_it(server):
    aborted = server.metric("request_success_total", finished_reason="abort")
    with server.send_only({"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}) as peer:
        peer.sendall(HEALTH)
        assert status_of(peer) == 200
    server.wait_until_idle()
    assert server.metric("request_success_total", finished_reason="abort") == aborted + 1


def test_a_client_that_pauses_for_less_than_the_timeout_gets_everything(server):
    with server.send_only(TALKATIVE, receive_buffer=2**16) as peer:
        received = b""
        for _ in range(4):  # longer than the timeout in all
            select.select([], [], [], TIMEOUT / 3)
            goal = len(received) + 400_000
            while len(received) < goal:
                received += peer.recv(2**16) or pytest.fail("dropped")
        while not received.endswith(b"0\r\n\r\n"):
            received += peer.recv(MIB) or pytest.fail("dropped")
        assert b"[DONE]" in received


def test_sigterm_does_not_wait_for_a_client_that_never_reads(folder):
    with Server(folder, *FLAGS, "--client-timeout", 1) as server:
        with server.send_only(TALKATIVE, receive_buffer=4096) as peer:
            assert status_of(peer) == 200
            server.process.terminate()
            assert server.process.wait(120) == 0


def test_a_large_answer_is_never_held_whole(server):
    body = {"prompt": [5] * 500, "prompt_logprobs": 20, "n": 64, "max_tokens": 1, "temperature": 0}
    replies = []
    assert growth(server, lambda: replies.append(server.http.post("/v1/completions", json=body))) < 24
    assert len(replies[0].content) > 40 * MIB
    choices = replies[0].json()["choices"]
    assert [choice["index"] for choice in choices] == [*range(64)]
    assert len(choices[0]["prompt_logprobs"]) == 500
    assert all(choice["prompt_logprobs"] == choices[0]["prompt_logprobs"] for choice in choices)


def test_small_requests_pass_a_large_answer_that_is_being_written(server):
    body = {"prompt": [5] * 2000, "prompt_logprobs": 20, "n": 128, "max_tokens": 1}
    with server.http.stream("POST", "/v1/completions", json=body) as large:
        slices = large.iter_bytes()
        next(slices)
        assert server.complete([5] * 300, echo=True, logprobs=1, max_tokens=0).choices[0].logprobs.tokens
        assert next(slices)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_prompt_costs_only_what_is_kept(server, side):
    body = {"truncate_prompt_tokens": 3, "truncation_side": side, "echo": True, "max_tokens": 0}
    body["prompt"] = "abc " + "the quick fox " * MIB + "xyz"
    replies = []
    assert growth(server, lambda: replies.append(server.http.post("/v1/completions", json=body))) < 150
    assert replies[0].json()["choices"][0]["text"] == {"left": "xyz", "right": "abc"}[side]


def test_small_requests_do_not_wait_behind_larger_ones(server):
    with ExitStack() as stack:
        large = [
            stack.enter_context(server.send_only({"prompt": "the quick fox " * 17_000}, "/tokenize"))
            for _ in range(30)
        ]
        assert server.http.post("/tokenize", json={"prompt": "ab"}).json()["count"] == 2
        assert unanswered(large) > 0


def schema_request(schema):
    return {"prompt": "a", "max_tokens": 1, "guided_json": schema}


def test_schemas_that_are_known_or_quick_do_not_wait_behind_slow_ones(server):
    known, new = ({"type": "object", "properties": {name: {"type": "string"}}} for name in ("known", "new"))
    assert server.http.post("/v1/completions", json=schema_request(known)).status_code == 200
    endless = [{"type": "integer", "multipleOf": 10**9 + index, "maximum": 10**12} for index in range(8)]
    with ExitStack() as stack:
        slow = [stack.enter_context(server.send_only(schema_request(schema))) for schema in endless]
        for schema in (known, new):
            assert server.http.post("/v1/completions", json=schema_request(schema)).status_code == 200
        assert unanswered(slow) > 0


TOO_MUCH = {
    "lists": ("/v1/completions", {"prompt": "a", "junk": [[]] * 2**18}, 413, "strings, lists and objects"),
    "strings": ("/v1/completions", {"prompt": ["a"] * 2**18}, 413, "strings, lists and objects"),
    "numbers": ("/v1/completions", {"prompt": [1] * (2**21 + 1)}, 413, "JSON values"),
    "text": ("/v1/completions", {"prompt": "word " * MIB}, 400, "maximum context length is 2048"),
    "messages": ("/tokenize", {"messages": [{"role": "user", "content": "a"}] * 16_385}, 400, "16384"),
    "tokenize": ("/tokenize", {"prompt": "word " * MIB}, 400, "limit of /tokenize"),
    "detokenize": ("/detokenize", {"tokens": [1] * (2**19 + 1)}, 400, "524288 tokens"),
    "logprobs": (
        "/v1/completions",
        {"prompt": [[1] * 2000] * 4, "n": 128, "prompt_logprobs": 20},
        400,
        "logprobs of prompts",
    ),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_passing_a_limit_names_it(server, case):
    path, body, status, cause = TOO_MUCH[case]
    response = server.http.post(path, json=body)
    assert response.status_code == status and cause in response.json()["error"]["message"]


def test_punctuation_inside_text_counts_as_no_value(server):
    prompt = '["a\\\\", {"b": 1}], ' * 200_000
    body = {"prompt": prompt, "truncate_prompt_tokens": 5, "echo": True, "max_tokens": 0}
    assert server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == prompt[-5:]


def test_a_long_text_is_tokenized_whole(server):
    reply = server.http.post("/tokenize", json={"prompt": "ab" * 10**5, "return_token_strs": True}).json()
    assert reply["count"] == len(reply["tokens"]) == 2 * 10**5 and reply["token_strs"] == ["a", "b"] * 10**5
    assert server.http.post("/detokenize", json=reply).json()["prompt"] == "ab" * 10**5


@pytest.mark.parametrize("state", ["unread", "broken", "closed"])
def test_no_state_of_the_output_streams_stops_the_server(folder, tmp_path, state):
    unread, writable = os.pipe()
    if state == "broken":
        os.close(unread)
    command = [sys.executable, "-m", "eightfold", "serve", folder, *map(str, FLAGS), "--port", "0"]
    close = (lambda: os.closerange(0, 3)) if state == "closed" else None
    process = subprocess.Popen(command, stdout=writable, stderr=writable, preexec_fn=close)
    try:
        ports = lambda: [c.laddr.port for c in psutil.Process(process.pid).net_connections()]  # noqa: E731
        with httpx.Client(
            base_url=f"http://127.0.0.1:{wait_for(ports)[0]}", timeout=300, trust_env=False
        ) as http:
            for _ in range(40):  # the access log gains 2 MB
                assert http.get("/health", params={"pad": "a" * 50_000}).status_code == 200
            assert http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(writable)


def test_the_manual_states_each_limit(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/serving.md").read_text()

    def spellings(value):
        sizes = [
            f"{value // size} {unit}" for size, unit in ((2**10, "KiB"), (MIB, "MiB")) if value % size == 0
        ]
        return [f"{value:,}", *sizes]

    stated = {name: value for name, value in vars(limits).items() if name.startswith(("MAX_", "MIN_"))}
    missing = [name for name, value in stated.items() if not any(text in manual for text in spellings(value))]
    assert missing == []
