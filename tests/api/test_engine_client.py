"""The engine in its own process, with no server above it."""

import asyncio
import os
import pickle
import struct
from array import array
from contextlib import closing
from unittest import mock

import psutil
import pytest
import torch

from eightfold.api import engine_process
from eightfold.api.engine_client import EngineClient, EngineStoppedError
from eightfold.api.messages import AbortRequest, AddRequest, EngineInfo, Start, Submission, TrialsDone
from eightfold.config.engine_options import EngineOptions
from eightfold.errors import RequestError
from eightfold.process import Child
from tests.support.engines import greedy, on_cpu
from tests.support.internals import engine_of
from tests.support.tiny import VOCABULARY

pytestmark = pytest.mark.slow

PROMPTS = [[5, 9, 3], [7, 1]]


def options_for(tiny):
    return EngineOptions(model=tiny.folder, device="cpu", dtype="float32", skip_tokenizer_init=True)


def submission(prompts, params):
    return Submission([array("i", prompt) for prompt in prompts], params)


async def generate(llm, prompts, params):
    with llm.submit(submission(prompts, params)) as stream:
        deltas = await stream.take_all()
    return [list(delta.token_ids) for delta in sorted(deltas, key=lambda delta: delta.choice)]


def test_requests_fail_alone_until_the_engine_dies(tiny):
    async def scenario(llm):
        died = asyncio.Event()
        llm.attach(on_death=died.set)
        good, bad = await asyncio.gather(
            generate(llm, PROMPTS, greedy(4, n=2)),
            generate(llm, [[1], [VOCABULARY]], greedy(4)),
            return_exceptions=True,
        )
        assert good == [tiny.greedy(prompt, 4) for prompt in PROMPTS for _ in range(2)]
        assert isinstance(bad, RequestError) and bad.param == "prompt"

        # The stopped process reads nothing, so a blocking send of these megabytes would never return.
        process = psutil.Process(llm.replicas[0].process.pid)
        process.suspend()
        with llm.submit(submission([[1] * 2**22], greedy(1))) as stream:
            process.kill()
            with pytest.raises(EngineStoppedError, match="signal 9"):
                await stream.take()
        assert died.is_set()
        with pytest.raises(EngineStoppedError):
            await generate(llm, PROMPTS, greedy(1))

    with closing(EngineClient(options_for(tiny))) as llm:
        llm.wait_until_ready()
        asyncio.run(scenario(llm))


def test_a_step_that_runs_out_of_memory_fails_its_requests_and_no_later_one(tiny):
    engine = engine_of(on_cpu(tiny.folder))
    inbox = engine_process._Inbox()
    deltas = []

    def on_report(report):
        deltas.extend(report.deltas)
        inbox.closed = any(delta.finish_reason for delta in report.deltas)

    def run(request_id):
        deltas.clear()
        inbox.closed = False
        inbox.put(AddRequest(request_id, submission(PROMPTS[:1], greedy(4))))
        loop.run()

    loop = engine_process._EngineLoop(engine, mock.Mock(send=on_report), inbox)
    with mock.patch.object(engine.runner, "sample", side_effect=torch.OutOfMemoryError):
        run(0)
    assert [(delta.request_id, str(delta.error)) for delta in deltas] == [(0, "The GPU ran out of memory.")]
    run(1)
    assert [token for delta in deltas for token in delta.token_ids] == tiny.greedy(PROMPTS[0], 4)


def framed(body):
    """As `multiprocessing.connection` sends it."""
    return struct.pack("!i", len(body)) + body


@pytest.mark.parametrize(
    "last_bytes",
    [framed(pickle.dumps(AbortRequest(0)))[:-2], b"\0\0\0", framed(b"bad")],
    ids=["torn body", "torn header", "no pickle"],
)
def test_the_engine_leaves_when_its_parent_stops_inside_a_message(tiny, last_bytes):
    process = Child(engine_process.__name__, options_for(tiny), [], b"")
    process.connection.send(Start(0, 0, 0))
    assert [type(process.connection.recv()) for _ in range(2)] == [TrialsDone, EngineInfo]
    os.write(process.connection.fileno(), last_bytes)
    process.connection.close()
    assert process.wait(60) == 0
