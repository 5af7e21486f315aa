"""`eightfold bench serve`, against a stand-in for another vendor's server."""

import json
import socket
import statistics
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest

from eightfold.bench.serve import report
from eightfold.bench.serve.client import Outcome, _read_events
from eightfold.bench.serve.options import BenchOptions
from eightfold.bench.serve.run import arrival_times
from eightfold.cli import main
from eightfold.cli.bench_serve import join_command_name
from tests.support.tiny import write_tiny


class Handler(BaseHTTPRequestHandler):
    """Streams an x for each token, reports no usage, and ends by closing. Some prompts make it fail."""

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": "listed", "root": str(self.server.folder)}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, self.headers, body))
        if "messages" in body:
            choices = [{"delta": {"role": "assistant", "content": ""}}]
            choices += [{"delta": {"content": "x"}}] * body["max_completion_tokens"]
        else:
            choices = [{"text": "x"}] * body["max_tokens"]
        events = [{"choices": [choice]} for choice in choices]
        prompt = body.get("prompt")
        events += [{"error": {"message": "broken"}}] * (prompt == "fail late")
        text = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events) + "data: [DONE]\r\n\r\n"
        self.reply(
            429 if prompt == "refuse" else 200, text, length=len(text) + 1 if prompt == "cut" else None
        )

    def reply(self, status, text, length=None):
        self.send_response(status)
        if length:
            self.send_header("content-length", length)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = write_tiny(tmp_path_factory.mktemp("m"), tokenizer=True, num_hidden_layers=1).folder
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(server, monkeypatch, capsys, tmp_path):
    """Returns the exit status, the output and the saved result."""

    def bench(flags):
        server.seen = []
        line = f"eightfold bench serve --port {server.server_port} --save-result --save-detailed {flags}"
        monkeypatch.setattr(sys, "argv", line.split())
        monkeypatch.setattr("eightfold.console.log.handlers", [])
        with pytest.raises(SystemExit) as exited:
            main()
        saved = [json.loads(path.read_text()) for path in tmp_path.glob("openai*qps*.json")]
        return exited.value.code, "".join(capsys.readouterr()), *saved

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    return bench


def test_random_prompts_have_their_lengths_and_flags(bench, server):
    status, out, saved = bench(
        "--num-prompts 5 --random-input-len 20 --random-output-len 3 --request-rate 500 --max-concurrency 2 "
        '--header a=1 b=2 --top_p 0.5 --extra-body {"priority":3} --request-id-prefix p --metadata tp=2 '
        "--tokenizer-mode mistral --trust-remote-code"
    )
    assert status == 0 and f"{'Total generated tokens:':<40} 15\n" in out and "secret" not in out + str(saved)
    assert (saved["completed"], saved["output_lens"], saved["tp"]) == (5, [3] * 5, "2")
    assert statistics.median(saved["input_lens"]) == 20 and saved["max_concurrent_requests"] <= 2
    assert sorted(headers["x-request-id"] for _, headers, _ in server.seen) == [f"p{i}" for i in range(5)]
    path, headers, body = server.seen[0]
    assert (path, headers["authorization"], headers["b"]) == ("/v1/completions", "Bearer secret", "2")
    assert {"model": "listed", "top_p": 0.5, "priority": 3, "ignore_eos": True}.items() <= body.items()


def test_sharegpt_goes_to_chat_without_its_unusable_conversations(bench, server, tmp_path):
    turns = [["a question", "answer"], ["alone"], ["long" * 300, "answer"], ["a question", "no"]]
    entries = [{"conversations": [{"value": text} for text in texts]} for texts in turns]
    (tmp_path / "set").write_text(json.dumps(entries))
    _, _, saved = bench(
        "--backend openai-chat --dataset-name sharegpt --dataset-path set --num-prompts 2 --num-warmups 1"
    )
    sent = [(path, body["messages"][0]["content"]) for path, _, body in server.seen]
    assert sent == [("/v1/chat/completions", "a question")] * 3
    tokens = server.seen[0][2]["max_completion_tokens"]
    assert saved["output_lens"] == [tokens] * 2 and len(saved["itls"][0]) == tokens - 1


def test_failed_requests_count_in_no_figure(bench, tmp_path):
    prompts = ["fine", "refuse", "fail late", "cut"]
    (tmp_path / "set").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    status, out, saved = bench(
        "--dataset-name custom --dataset-path set --skip-chat-template --num-prompts 4 --output-len 2"
    )
    assert (status, saved["completed"], saved["failed"], saved["total_output_tokens"]) == (0, 1, 3, 2)
    assert "3 of 4 requests failed" in out
    for cause in ("Status 429 from /v1/completions", "broken", "closed the connection"):
        assert cause in " ".join(saved["errors"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_dataset_is_read_as_windows_saves_it(bench, server, tmp_path, encoding):
    prompts = ["Grüße", "one\u2028line"]
    lines = [json.dumps({"prompt": prompt}, ensure_ascii=False) + "\r\n" for prompt in prompts]
    (tmp_path / "set").write_bytes("".join(lines).encode(encoding))
    bench("--dataset-name custom --dataset-path set --skip-chat-template --num-prompts 2 --output-len 1")
    assert sorted(body["prompt"] for _, _, body in server.seen) == prompts


def test_a_tilde_that_names_no_user_stays_in_the_results_path(bench, tmp_path):
    assert bench("--num-prompts 1 --input-len 4 --output-len 1 --result-filename ~no-such-user.json")[0] == 0
    assert json.loads((tmp_path / "~no-such-user.json").read_text())["completed"] == 1


def test_a_server_that_is_down_is_an_error(bench):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        flags = f"--port {silent.getsockname()[1]} --skip-tokenizer-init --num-prompts 1"
        assert bench(flags)[0] == 2
        status, out = bench(f"{flags} --model m")
    assert status == 2 and "No request succeeded" in out


@pytest.mark.parametrize("model", ["", "--model m"])
@pytest.mark.parametrize(("listens", "cause"), [(True, "not finished a reply"), (False, "Connect")])
def test_the_ready_check_gives_up(bench, model, listens, cause):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:  # as a server does while its model loads
            silent.listen()
        flags = f"--port {silent.getsockname()[1]} --skip-tokenizer-init --num-prompts 1"
        status, out = bench(f"{flags} {model} --ready-check-timeout-sec 1")
    assert status == 2 and "not ready after 1 s" in out and cause in out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--request-rate 0", "request_rate must be"),
        ("--goodput itl:5", "--goodput must be one of"),
        ("--metric-percentiles 50,101", "from 0 to 100"),
        ("--dataset-name sharegpt", "--dataset-path"),
        ("--dataset-name custom --dataset-path bad", "Line 2 of"),
        ("--dataset-name sharegpt --dataset-path bad", "ShareGPT's format"),
        ("--dataset-name custom --dataset-path ~no-such-user/set", "No such file"),
        ("--header secret", "NAME=VALUE"),
        ("--endpoint /v1/chat/completions", "--backend openai-chat"),
    ],
)
def test_bad_flags_are_named_and_nothing_is_sent(bench, server, tmp_path, flags, cause):
    (tmp_path / "bad").write_text('{"prompt": "a"}\n[]')
    status, out = bench(flags)
    assert status == 2 and cause in out and "secret" not in out and not server.seen


def test_the_figures_of_known_times():
    options = BenchOptions(percentile_metrics="ttft,tpot,itl,e2el", goodput=["ttft:300"])
    outcomes = [Outcome(0, [0.2, 0.4, 1.2], "", 10, 6), Outcome(0.5, [1.0], "", 20, 1), Outcome(0, error="x")]
    result = report.summarize(options, outcomes, duration=2)
    expected = {
        "request_throughput": 1,
        "request_goodput": 0.5,
        "output_throughput": 3.5,
        "total_token_throughput": 18.5,
        "max_output_tokens_per_s": 4,
        "max_concurrent_requests": 2,
        "mean_ttft_ms": 350,
        "p99_ttft_ms": 497,
        "mean_tpot_ms": 200,
        "median_itl_ms": 500,
        "mean_e2el_ms": 850,
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert f"{'P99 TTFT (ms):':<40} 497.00" in report.table(options, result).splitlines()


def test_an_event_arrives_with_the_end_of_its_line():
    outcome = Outcome(0)
    _read_events([(1, b': ping\n\ndata: {"choices": [{"text": "\xc3'), (2, b'\xa9"}]}\n\n')], outcome)
    assert (outcome.chunk_times, outcome.text) == ([2], "é")


@pytest.mark.parametrize("burstiness", [0.25, 1, float("inf")])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness):
    times = arrival_times(BenchOptions(num_prompts=5000, request_rate=10, burstiness=burstiness))
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert times[-1] == pytest.approx(500)
    assert statistics.stdev(gaps) == pytest.approx(0.1 / burstiness**0.5, rel=0.1, abs=1e-9)


def test_a_model_in_a_folder_named_serve_is_still_benchmarked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "serve").mkdir()
    assert join_command_name(["bench", "serve"]) == ["bench serve"]
    (tmp_path / "serve/config.json").touch()
    assert join_command_name(["bench", "serve"]) == ["bench", "serve"]
