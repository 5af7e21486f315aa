"""The public class for asyncio."""

import asyncio

import psutil
import pytest
from eightfold.engine.async_llm_engine import AsyncLLMEngine
from eightfold.v1.engine.exceptions import EngineDeadError

from eightfold import (
    AsyncEngineArgs,
    EightfoldError,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from tests.support.engines import greedy
from tests.support.server import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("async llm")]

PROMPT = [5, 9, 3]
ENDLESS = greedy(500, n=1000)  # half a million steps


def start(tiny, **options):
    """It has one slot, so a request that stayed in the engine would hold up the next."""
    arguments = AsyncEngineArgs(tiny.folder, device="cpu", dtype="float32", max_num_seqs=1, **options)
    return AsyncLLMEngine.from_engine_args(arguments)


@pytest.fixture(scope="module")
def engine(tiny):
    """Each test runs an event loop of its own on it."""
    with start(tiny) as engine:
        yield engine


async def collect(outputs):
    return [output async for output in outputs]


def test_cumulative_and_final_outputs(engine, tiny):
    tokens = tiny.greedy(PROMPT, 8)
    outputs = asyncio.run(collect(engine.generate(PROMPT, greedy(8), "a")))
    for output in outputs:
        (completion,) = output.outputs
        assert completion.token_ids == tokens[: len(completion.token_ids)]
        assert output.finished == (completion.token_ids == tokens)
    assert outputs[-1].finished

    params = greedy(8, n=2, logprobs=0, prompt_logprobs=0, output_kind=RequestOutputKind.FINAL_ONLY)
    (final,) = asyncio.run(collect(engine.generate(PROMPT, params, "a")))
    assert [completion.token_ids for completion in final.outputs] == [tokens] * 2
    assert [len(completion.logprobs) for completion in final.outputs] == [8, 8]
    assert len(final.prompt_logprobs) == len(PROMPT)


def test_structured_outputs(engine):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["north", "south"]))
    outputs = asyncio.run(collect(engine.generate("Go", params, "a")))
    assert outputs[-1].outputs[0].text in ("north", "south")


def test_abort_ends_running_waiting_and_unsent_requests(engine):
    async def scenario():
        running = engine.generate(PROMPT, ENDLESS, "running")
        await anext(running)
        tasks = [asyncio.create_task(collect(engine.generate(PROMPT, ENDLESS, "waiting")))]
        await anext(running)
        tasks.append(asyncio.create_task(collect(engine.generate(PROMPT, ENDLESS, "unsent"))))
        await asyncio.sleep(0)
        await engine.abort(["waiting", "unsent", "unknown"])
        await engine.abort("running")
        return [outputs[-1] for outputs in await asyncio.gather(collect(running), *tasks)]

    last_outputs = asyncio.run(scenario())
    for output in last_outputs:
        assert output.finished and output.outputs[-1].finish_reason == "abort"
    assert [bool(output.outputs[0].token_ids) for output in last_outputs] == [True, False, False]


@pytest.mark.parametrize("way", ["abort", "close", "cancel"])
def test_a_request_that_is_given_up_leaves_the_engine(engine, tiny, way):
    async def scenario():
        outputs = engine.generate(PROMPT, ENDLESS, "a")
        await anext(outputs)
        if way == "abort":
            await engine.abort("a")
        elif way == "close":
            await outputs.aclose()
        else:
            task = asyncio.create_task(collect(outputs))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        return await asyncio.wait_for(collect(engine.generate(PROMPT, greedy(2), "a")), 60)

    assert asyncio.run(scenario())[-1].outputs[0].token_ids == tiny.greedy(PROMPT, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PROMPT, greedy(1), "good"), "has not finished"),
        (([10**12], greedy(1), "bad"), "outside the vocabulary"),
        (([1] * 512, greedy(1), "bad"), "no room for output"),
        ((PROMPT, greedy(1), "bad", "a path"), "must be a LoRARequest"),
    ],
)
def test_a_bad_request_raises_and_harms_no_other(engine, tiny, arguments, message):
    async def scenario():
        requests = (engine.generate(PROMPT, greedy(5), "good"), engine.generate(*arguments))
        return await asyncio.gather(*map(collect, requests), return_exceptions=True)

    good, bad = asyncio.run(scenario())
    assert good[-1].outputs[0].token_ids == tiny.greedy(PROMPT, 5)
    assert isinstance(bad, ValueError) and message in str(bad)


def test_a_death_between_two_event_loops_is_noticed(tiny):
    with start(tiny, skip_tokenizer_init=True) as engine:
        asyncio.run(engine.check_health())
        psutil.Process(engine._client.replicas[0].process.pid).kill()
        wait_for(lambda: not engine._client.replicas[0]._listener.is_alive())
        with pytest.raises(EngineDeadError, match="signal 9"):
            asyncio.run(collect(engine.generate(PROMPT, greedy(1), "a")))
        assert engine.errored and not engine.is_running


def test_shutdown_fails_running_requests_and_ends_the_process(tiny):
    async def scenario():
        engine = start(tiny, skip_tokenizer_init=True)
        outputs = engine.generate(PROMPT, ENDLESS, "a")
        await anext(outputs)
        engine.shutdown()
        assert not psutil.pid_exists(engine._client.replicas[0].process.pid)
        for request in (outputs, engine.generate(PROMPT, greedy(1), "b")):
            with pytest.raises(EightfoldError, match="shut down"):
                await collect(request)

    asyncio.run(scenario())
