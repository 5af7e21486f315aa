"""A real `eightfold serve`, in its own process and on a port of its own."""

import json
import os
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def _age_order(process):
    return process.create_time(), process.pid  # two replicas may start in one tick of that clock


class Server:
    def __init__(
        self, *arguments, key=None, certificate=None, program=("-m", "eightfold"), **process_options
    ):
        """`certificate` is a file for HTTPS, which also holds the private key."""
        self._tls = ssl.create_default_context(cafile=certificate) if certificate else None
        if certificate:
            arguments += ("--ssl-certfile", certificate)
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        keys = ["--api-key", key] if key else []
        command = [sys.executable, *program, "serve", *map(str, arguments), "--port", "0", *keys]
        environment = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
        streams = {"stdout": self._log, "stderr": self._log}
        self.process = subprocess.Popen(command, env=environment, **streams | process_options)
        self._key = key

    def __enter__(self):
        found = wait_for(lambda: re.search(r"at (https?://\S+)", self.log) or self.process.poll() is not None)
        assert found is not True, self.log
        self.url = found[1]
        self.engines = sorted(psutil.Process(self.process.pid).children(), key=_age_order)
        self.engine = self.engines[0]
        self.headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        settings = {"timeout": 60, "trust_env": False, "verify": self._tls or True}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, **settings)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self._key or "none",
            max_retries=0,
            timeout=60,
            http_client=httpx.Client(**settings),
        )
        self.model = self.client.models.list().data[0].id
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def connect(self, receive_buffer=None, handshake=True):
        """A bare connection, for a client that misbehaves."""
        peer = socket.socket()
        if receive_buffer:
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        peer.settimeout(120)
        peer.connect(("127.0.0.1", httpx.URL(self.url).port))
        if self._tls and handshake:
            return self._tls.wrap_socket(peer, server_hostname="127.0.0.1")
        return peer

    def send_only(self, body, path="/v1/completions", receive_buffer=None):
        """A client that does not read. It hangs up when the socket is closed."""
        peer, content = self.connect(receive_buffer), json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {self._key}\r\n"
        peer.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
        return peer

    def complete(self, prompt, extra=None, **fields):
        fields = {"model": self.model, "temperature": 0} | fields
        return self.client.completions.create(prompt=prompt, extra_body=extra, **fields)

    def chat(self, messages, extra=None, **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        fields = {"model": self.model, "temperature": 0} | fields
        return self.client.chat.completions.create(messages=messages, extra_body=extra, **fields)

    def chat_both_ways(self, messages, extra=None, **fields):
        """The first choice, once it is known that a stream adds up to the same."""
        choice = self.chat(messages, extra, **fields).choices[0]
        chunks = [chunk.choices[0] for chunk in self.chat(messages, extra, stream=True, **fields)]
        for field in ("content", "reasoning", "reasoning_content"):
            streamed = "".join(getattr(chunk.delta, field, None) or "" for chunk in chunks)
            assert streamed == (getattr(choice.message, field, None) or "")
        calls = {}
        for piece in (piece for chunk in chunks for piece in chunk.delta.tool_calls or ()):
            call = calls.setdefault(piece.index, {"name": piece.function.name, "arguments": ""})
            call["arguments"] += piece.function.arguments
        assert [*calls.items()] == [
            (index, call.function.model_dump()) for index, call in enumerate(choice.message.tool_calls or ())
        ]
        assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [
            choice.finish_reason
        ]
        return choice

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [
            sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"
        ]
        (value,) = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return value

    def wait_until_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_for(lambda: not any(map(self.metric, gauges)), 60)
