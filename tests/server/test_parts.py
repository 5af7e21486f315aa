"""The server's parts that bound a client's cost, each alone."""

import asyncio
import json
import os
import random
import subprocess
import sys
from array import array
from unittest import mock

import pytest
from huggingface_hub import constants

from eightfold import SamplingParams
from eightfold.api.engine_client import DeltaStream
from eightfold.api.messages import EngineInfo, Submission
from eightfold.config.engine_options import EngineOptions
from eightfold.engine.delta import Delta
from eightfold.errors import RequestError
from eightfold.server import limits, run
from eightfold.server.admission import EngineQuotas, Upload, body_quotas
from eightfold.server.errors import APIError
from eightfold.server.json_reply import LazyList, _slices, json_pieces
from eightfold.server.options import ServerOptions
from eightfold.server.protocol import CompletionBody
from eightfold.server.request import make_submission
from eightfold.server.served_model import ServedModel
from eightfold.text.prepare import Prompt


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
    quotas = EngineQuotas(4096)
    large = submission(limits.MAX_QUEUED_PROMPT_TOKENS // 128, n=128)
    with (
        quotas.hold(large),
        pytest.raises(APIError, match="prompt tokens is full"),
        quotas.hold(submission(1)),
    ):
        pass
    with quotas.hold(large._replace(prompts=large.prompts * 2)):
        pass


def test_a_small_body_is_taken_when_large_ones_fill_the_quota():
    quotas, ordinary = body_quotas(), bytes(limits.SMALL_BODY_BYTES + 2**17)
    for _ in range(limits.MAX_QUEUED_BODY_BYTES // 2**17):
        Upload(quotas).add(ordinary)
    upload = Upload(quotas)
    upload.add(bytes(limits.SMALL_BODY_BYTES))
    with pytest.raises(APIError, match="is full"):
        upload.add(b" ")


def test_a_requests_prompt_tokens_are_bounded():
    model = ServedModel("m", ServerOptions(), EngineInfo(100, 2**17, frozenset(), None, 1, 16, {}, {}))
    body, params = CompletionBody(prompt=None), SamplingParams(n=128)
    assert make_submission(model, body, [Prompt([1] * 2**16)], params)
    with pytest.raises(RequestError, match="tokens times n are over"):
        make_submission(model, body, [Prompt([1] * (2**16 + 1))], params)


def test_tokens_that_wait_for_one_client_are_bounded():
    async def scenario():
        stream = DeltaStream(submission(1), max_unread=5)
        for _ in range(3):  # a client that keeps up may get any number
            for _ in range(5):
                stream.put(Delta(0, 0, "a", [1]))
            assert [delta.text for delta in await stream.take()] == ["aaaaa"]
        stream.put(Delta(0, 0, "a", [1] * 6))
        await stream.take_all()

    with pytest.raises(RequestError, match="waiting to be sent") as raised:
        asyncio.run(scenario())
    assert APIError.of(raised.value).status == 400


def test_another_machine_uses_the_download_dir_and_the_token(monkeypatch):
    seen = {}
    monkeypatch.setattr(constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)  # so that it is restored
    monkeypatch.setattr(run, "never_block_on_output", lambda: None)
    monkeypatch.setattr(run, "log_with_timestamps", lambda: None)
    monkeypatch.setattr("eightfold.engine.distributed.launch.follow", lambda _: seen.update(os.environ))
    with mock.patch.dict(os.environ):
        options = EngineOptions(model="m", tensor_parallel_size=2, nnodes=2, node_rank=1)
        run.run(options, ServerOptions(download_dir="models", hf_token="token"))
    assert (seen["HF_HUB_CACHE"], seen["HF_TOKEN"]) == ("models", "token")


def test_the_hub_reads_its_variables_only_after_they_are_set():
    code = "import sys, eightfold.cli, eightfold.server.run; sys.exit('huggingface_hub' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
