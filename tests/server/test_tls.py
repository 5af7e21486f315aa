"""HTTPS has the same limits as HTTP. Each wait here is shorter than asyncio's own timeout for TLS."""

import asyncio
import http.client
import json
import subprocess
from unittest import mock

import psutil
import pytest
import uvicorn
from uvicorn.server import ServerState

from eightfold.server.connections import Connection
from tests.support.server import Server, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("TLS server")]

FLAGS = ["--device", "cpu", "--dtype", "float32"]
LARGE_REPLY = {"prompt": [5] * 100, "prompt_logprobs": 20, "n": 16, "max_tokens": 1}  # megabytes


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout - -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    path.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
    return path


@pytest.fixture(scope="module")
def server(tiny, certificate):
    with Server(tiny.folder, *FLAGS, "--client-timeout", 2, certificate=certificate) as server:
        yield server
        assert "Traceback" not in server.log, server.log


def is_connected(server, peer):
    connections = psutil.Process(server.process.pid).net_connections()
    return peer.getsockname() in [connection.raddr for connection in connections]


def test_stalled_clients_are_dropped(server):
    with (
        server.connect(handshake=False) as no_handshake,
        server.connect() as no_request,
        server.send_only(LARGE_REPLY, receive_buffer=4096) as not_reading,
    ):
        peers = (no_handshake, no_request, not_reading)
        wait_for(lambda: not any(is_connected(server, peer) for peer in peers), 25)


def test_closing_sends_the_rest_of_a_reply(server):
    body = json.dumps(LARGE_REPLY)
    with server.connect(receive_buffer=4096) as peer:
        head = f"POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}"
        peer.sendall(f"{head}\r\n\r\n{body}".encode())
        response = http.client.HTTPResponse(peer)
        response.begin()
        assert len(json.load(response)["choices"]) == 16


def test_sigterm_waits_for_requests_but_not_for_idle_clients(tiny, certificate):
    with Server(tiny.folder, *FLAGS, "--client-timeout", 1000, certificate=certificate) as server:
        with server.connect(handshake=False):
            assert server.http.get("/health").status_code == 200  # its connection stays open
            body = {"prompt": [1], "max_tokens": 100, "ignore_eos": True, "stream": True}
            with server.send_only(body) as peer:
                response = http.client.HTTPResponse(peer)
                response.begin()
                server.process.terminate()
                assert response.read().endswith(b"[DONE]\n\n")
                assert server.process.wait(25) == 0
        assert "Traceback" not in server.log, server.log


def test_the_write_buffer_is_as_small_as_without_tls():
    """A reader's progress shows only when the buffer empties, so a large one hides a slow reader's."""
    transport = mock.Mock(asyncio.Transport, get_extra_info={}.get)

    async def connect():
        config = uvicorn.Config(mock.Mock(), log_config=None, ws="none")
        Connection(timeout=1, config=config, server_state=ServerState(), app_state={}).connection_made(
            transport
        )

    asyncio.run(connect())
    transport.set_write_buffer_limits.assert_called_once_with(high=64 * 1024)
