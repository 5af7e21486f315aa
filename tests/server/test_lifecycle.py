"""How the server starts and ends."""

import signal
import socket
import subprocess
import sys

import openai
import psutil
import pytest

from tests.support.adapters import write_adapter
from tests.support.forking import is_gone
from tests.support.server import Server, wait_for

pytestmark = pytest.mark.slow

FLAGS = ["--device", "cpu", "--dtype", "float32", "--skip-tokenizer-init"]


def long_stream(server, tokens):
    stream = server.complete(
        [1], {"ignore_eos": True, "return_token_ids": True}, max_tokens=tokens, stream=True
    )
    return stream, next(stream)


def test_sigterm_lets_running_requests_finish(tiny):
    with Server(tiny.folder, *FLAGS) as server:
        stream, first = long_stream(server, 200)
        server.process.terminate()
        server.engine.terminate()  # as systemd does
        chunks = [first, *stream]
        assert sum(len(chunk.choices[0].token_ids) for chunk in chunks) == 200
        assert server.process.wait(60) == 0 and is_gone(server.engine.pid)


def test_requests_that_outlast_the_shutdown_timeout_get_an_error(tiny):
    with Server(tiny.folder, *FLAGS, "--shutdown-timeout", 0, "--max-num-seqs", 2) as server:
        stream = server.complete([1], {"ignore_eos": True}, max_tokens=500, n=128, stream=True)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0 and "Traceback" not in server.log, server.log


@pytest.mark.parametrize("how", ["second Ctrl-C", "timeout"])
def test_a_forced_stop_drops_stalled_clients_without_a_traceback(tiny, how):
    flags = ["--shutdown-timeout", 0] if how == "timeout" else []
    endless = {"prompt": [1], "n": 128, "max_tokens": 500, "ignore_eos": True}
    with Server(tiny.folder, *FLAGS, *flags, "--client-timeout", 1000, "--max-num-seqs", 2) as server:
        with (
            server.connect() as upload,
            server.send_only(endless),
            server.send_only(endless | {"stream": True}),
        ):
            upload.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
            wait_for(lambda: server.metric("num_requests_waiting") > 128)
            server.process.send_signal(signal.SIGINT)
            if how == "second Ctrl-C":
                wait_for(lambda: "Waiting for connections" in server.log)
                server.process.send_signal(signal.SIGINT)
            assert server.process.wait(60) == 130
        assert "Traceback" not in server.log and "ERROR" not in server.log, server.log


def test_sigterm_ends_the_other_machines_cleanly(tiny):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [*FLAGS, "-tp", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    with serve(tiny.folder, *flags, "--node-rank", 1) as second, Server(tiny.folder, *flags) as server:
        server.process.terminate()
        assert (server.process.wait(60), second.wait(60)) == (0, 0), second.stderr.read()


def test_when_the_engine_dies_everyone_is_told(tiny):
    with Server(tiny.folder, *FLAGS) as server:
        stream, _ = long_stream(server, 500)
        server.engine.kill()
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert server.http.get("/health").status_code == 503
        assert server.http.post("/v1/completions", json={"prompt": [1]}).status_code == 503
        assert server.process.wait(60) == 1 and "signal 9" in server.log


def test_two_ranks_serve_an_adapter_until_one_is_lost(tiny, tmp_path):
    adapter = write_adapter(tmp_path, tiny)
    flags = ["-tp", 2, "--enable-lora", "--lora-modules", f"tuned={tmp_path}"]
    with Server(tiny.folder, *FLAGS, *flags) as server:
        prompt, extra = [5, 9, 3], {"ignore_eos": True, "return_token_ids": True}
        assert adapter.greedy(prompt, 8) != tiny.greedy(prompt, 8)
        for name, model in ((server.model, tiny), ("tuned", adapter)):
            (choice,) = server.complete(prompt, extra, model=name, max_tokens=8).choices
            assert choice.token_ids == model.greedy(prompt, 8)

        (rank,) = server.engine.children()
        stream, _ = long_stream(server, 500)
        rank.kill()
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert server.process.wait(60) == 1 and is_gone(server.engine.pid)
        assert "Rank 1" in server.log and "Traceback" not in server.log, server.log


def serve(*arguments):
    command = [sys.executable, "-m", "eightfold", "serve", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_a_killed_server_takes_its_engine_along_even_while_it_loads(tiny):
    with serve(tiny.folder, "--port", 0, *FLAGS) as process:
        (engine,) = wait_for(psutil.Process(process.pid).children)
        process.kill()
        wait_for(lambda: is_gone(engine.pid), 120)


def test_a_port_in_use_is_reported_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = serve("./absent", "--port", port := taken.getsockname()[1])
        assert f"port {port} of '127.0.0.1': " in process.communicate()[1] and process.returncode == 2


def test_the_port_opens_with_a_python_that_lacks_a_socket_options_name():
    """Such as conda's, which is built with old headers."""
    code = (
        "import socket; vars(socket).pop('TCP_NOTSENT_LOWAT', None); from eightfold.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "serve", "./absent", "--port", "0", *FLAGS]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.stderr == "error: There is no folder './absent'.\n"


def test_the_engines_refusal_is_one_line():
    process = serve("./absent", "--port", 0, *FLAGS)
    assert (process.communicate()[1], process.returncode) == ("error: There is no folder './absent'.\n", 2)
