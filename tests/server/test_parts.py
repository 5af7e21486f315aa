"""The server's parts that bound a client's cost, each alone."""

import asyncio
import json
import os
import random
import socket
import subprocess
import sys
from array import array
from unittest import mock

import pytest

from eightfold import SamplingParams
from eightfold.api.async_llm import Updates
from eightfold.api.messages import Delta, Ready, Submission, frame, read_frame
from eightfold.config.engine_options import EngineOptions
from eightfold.server import limits, run
from eightfold.server.admission import EngineQuotas, Upload, body_quotas
from eightfold.server.errors import APIError
from eightfold.server.json_reply import LazyList, _slices, json_pieces
from eightfold.server.options import ServerOptions
from eightfold.server.served_model import ServedModel
from eightfold.text import grammar_compiler as grammars


def random_json(draw, depth):
    """A value, and the same with some of its lists lazy."""
    kind = draw.choice(["dict", "nested", "flat"]) if depth else "leaf"
    if kind == "leaf":
        return (draw.choice([None, 1.5, "é\ud800", [], {}]),) * 2
    if kind == "flat":
        numbers = [*range(draw.choice([0, 1, 16, 17, 20_000]))]
        return numbers, LazyList(iter(numbers))
    pairs = [random_json(draw, depth - 1) for _ in range(draw.randrange(4))]
    plain, lazy = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if kind == "dict":
        return dict(zip("abc", plain, strict=False)), dict(zip("abc", lazy, strict=False))
    return plain, draw.choice([lazy, LazyList(iter(lazy), batch=1)])


@pytest.mark.parametrize("seed", range(20))
def test_slices_add_up_to_the_same_json(seed):
    plain, lazy = random_json(random.Random(seed), 3)
    *full, last = _slices(json_pieces(lazy))
    assert "".join([*full, last]) == json.dumps(plain, separators=(",", ":"))
    assert all(len(text) == 2**16 for text in full) and len(last) < 2**16


def submission(tokens, n=1):
    return Submission([array("i", bytes(4 * tokens))], SamplingParams(n=n), None, None, "")


def test_queued_prompt_tokens_are_bounded_but_one_request_always_has_its_turn():
    queue, large = EngineQuotas(4096), submission(limits.MAX_QUEUED_PROMPT_TOKENS // 128, n=128)
    with queue.hold(large), pytest.raises(APIError, match="prompt tokens is full"), queue.hold(submission(1)):
        pass
    with queue.hold(large._replace(prompts=large.prompts * 2)):
        pass


def test_a_small_body_is_taken_when_large_ones_fill_the_quota():
    quotas, ordinary = body_quotas(), bytes(limits.SMALL_BODY_BYTES + 2**17)
    for _ in range(limits.MAX_LANE_BYTES // 2**17):
        Upload(quotas).add(ordinary)
    upload = Upload(quotas)
    upload.add(bytes(limits.SMALL_BODY_BYTES))
    with pytest.raises(APIError, match="is full"):
        upload.add(b" ")


def test_a_requests_prompt_tokens_are_bounded():
    served = ServedModel("m", ServerOptions(), Ready(2**17, 100, 1, 16, {}, None, {}))
    assert served._packed([[1] * 2**16], SamplingParams(n=128))
    with pytest.raises(APIError, match="tokens times n are over"):
        served._packed([[1] * (2**16 + 1)], SamplingParams(n=128))


def test_tokens_that_wait_for_one_client_are_bounded(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNSENT_ENTRIES", 5)

    async def scenario():
        updates, delta = (
            Updates(mock.Mock(), submission(1), mock.Mock()),
            Delta(0, None, "a", None, None, None, None),
        )
        for _ in range(3):  # a client that keeps up may get any number
            for _ in range(5):
                updates.put(delta._replace(token_ids=array("i", [1])))
            assert [delta.text for delta in await updates.take()] == ["aaaaa"]
        updates.put(delta._replace(token_ids=array("i", [1] * 6)))
        await updates.take_all()

    with pytest.raises(APIError, match="waiting to be sent"):
        asyncio.run(scenario())


def test_the_grammar_cache_is_sized_in_bytes():
    cache, small = grammars._Cache(limits.GRAMMAR_CACHE_BYTES), [f"schema {index}" for index in range(1000)]
    for lark in small:
        cache.put(lark, "compiled")
    assert all(map(cache.get, small))
    large = [letter * limits.MAX_GRAMMAR_CHARACTERS for letter in "abcdef"]
    for lark in large:
        cache.put(lark, "compiled")
        cache.get(small[0])
    assert [bool(cache.get(lark)) for lark in (small[0], small[1], large[0], large[-1])] == [
        True,
        False,
        False,
        True,
    ]


def test_a_known_grammar_is_ready_at_once(llm):
    compiler = grammars.Grammars(llm._engine.facts)
    matcher = compiler.compile('start: "a"').result()
    assert compiler.compile('start: "a"').result(timeout=0) is matcher


@pytest.mark.parametrize("last_words", [frame((0, None))[:-2], b"\0\0\0", (3).to_bytes(8) + b"bad"])
def test_the_engine_leaves_when_the_http_process_dies_inside_a_frame(tiny, last_words):
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-m", "eightfold.api.engine_process", str(theirs.fileno())]
    with theirs:
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    try:
        with ours, ours.makefile("rb") as file:
            ours.sendall(
                frame((EngineOptions(model=tiny.folder, device="cpu", skip_tokenizer_init=True), []))
            )
            assert isinstance(read_frame(file), Ready)
            ours.sendall(last_words)
        assert process.wait(60) == 0
    finally:
        process.kill()


def test_another_machine_uses_the_download_dir_and_the_token(monkeypatch):
    seen = {}
    monkeypatch.setattr(run, "never_block_on_output", lambda: None)
    monkeypatch.setattr("eightfold.engine.distributed.launch.follow", lambda _: seen.update(os.environ))
    with mock.patch.dict(os.environ):
        options = EngineOptions(model="m", tensor_parallel_size=2, nnodes=2, node_rank=1)
        run.run(options, ServerOptions(download_dir="models", hf_token="token"))
    assert (seen["HF_HUB_CACHE"], seen["HF_TOKEN"]) == ("models", "token")


def test_the_hub_reads_its_variables_only_after_they_are_set():
    code = "import sys, eightfold.cli, eightfold.server.run; sys.exit('huggingface_hub' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
