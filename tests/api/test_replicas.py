"""Replicas with no server above them: their devices, their trials and their restarts."""

import asyncio
import os
from array import array
from contextlib import ExitStack, closing
from dataclasses import replace

import psutil
import pytest
import torch

import eightfold
from eightfold import EightfoldError, ReplicaLostError, SamplingParams
from eightfold.api.engine_client import EngineClient, EngineStoppedError
from eightfold.api.messages import Submission
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.trial.child import IN_TRIAL
from eightfold.engine.distributed.launch import replica_options
from tests.support.engines import generate, greedy, on_cpu
from tests.support.forking import is_gone
from tests.support.server import wait_for

PROMPT = [5, 9, 3]


@pytest.fixture
def eight_gpus(monkeypatch):
    def find_device(name):
        return replace(absent_device("h100"), index=int(name.partition(":")[2] or 0))

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr("eightfold.engine.distributed.launch.find_device", find_device)


@pytest.mark.parametrize(
    ("device", "ranks", "expected"),
    [
        ("auto", 1, [("cuda:0", 0.8), ("cuda:1", 0.8)]),
        ("cuda:4", 2, [("cuda:4,cuda:5", 0.8), ("cuda:6,cuda:7", 0.8)]),
        ("cuda:0,cuda:0", 1, [("cuda:0", 0.4), ("cuda:0", 0.4)]),
        ("cuda:3,cuda:1,cuda:3", 1, [("cuda:3", 0.4), ("cuda:1", 0.8), ("cuda:3", 0.4)]),
        ("cuda:0,cuda:1,cuda:0,cuda:1", 2, [("cuda:0,cuda:1", 0.4), ("cuda:0,cuda:1", 0.4)]),
    ],
)
def test_each_replica_gets_its_gpus_and_its_share_of_their_memory(eight_gpus, device, ranks, expected):
    sizes = {"tensor_parallel_size": ranks, "data_parallel_size": len(expected)}
    options = EngineOptions(model="any", device=device, gpu_memory_utilization=0.8, **sizes)
    own = [replica_options(options, replica) for replica in range(len(expected))]
    assert [(each.device, each.gpu_memory_utilization) for each in own] == expected
    assert {(each.data_parallel_size, each.tensor_parallel_size) for each in own} == {(1, ranks)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 4}, "data_parallel_size=3 with tensor_parallel_size=4 needs 12 GPUs"),
        ({"device": "cuda:0,cuda:1"}, r"a cuda:N for each of 1 rank\(s\) of each of 3 replicas"),
        ({"nnodes": 2, "tensor_parallel_size": 2}, "data_parallel_size must be 1 with several machines"),
    ],
)
def test_impossible_layouts_are_refused(eight_gpus, options, message):
    with pytest.raises(EightfoldError, match=message):
        replica_options(EngineOptions(model="any", data_parallel_size=3, **options), 0)


def test_with_expert_parallelism_all_gpus_form_one_engine(caplog):
    sizes = {"data_parallel_size": 8, "tensor_parallel_size": 2, "nnodes": 2}
    options = replace(EngineOptions(model="any", enable_expert_parallel=True, **sizes), seed=1)
    assert (options.data_parallel_size, options.tensor_parallel_size) == (1, 16)
    assert caplog.text.count("runs as one engine on all 16 GPUs") == 1


def test_llm_runs_one_engine_and_says_so(tiny, caplog):
    with on_cpu(tiny.folder, data_parallel_size=2) as llm:
        assert generate(llm, [PROMPT], greedy(4)) == [tiny.greedy(PROMPT, 4)]
    assert "data_parallel_size=2 has no effect here" in caplog.text


def submit_to_both(client, stack, params, prompt=PROMPT):
    """The prompt must be shorter than a page, so that only the load decides."""
    submission = Submission([array("i", prompt)], params)
    streams = [stack.enter_context(client.submit(submission)) for _ in range(2)]
    streams.sort(key=lambda stream: stream.replica)
    assert [stream.replica for stream in streams] == [0, 1]
    return streams


async def ask_both(client, params):
    with ExitStack() as stack:
        streams = submit_to_both(client, stack, params)
        return [list((await stream.take_all())[0].token_ids) for stream in streams]


def processes_of(client):
    engines = [psutil.Process(replica.process.pid) for replica in client.replicas]
    return engines + [child for engine in engines for child in engine.children(recursive=True)]


@pytest.mark.slow
def test_two_replicas_of_two_ranks_from_their_trials_to_their_end(
    tiny, tmp_path, own_kernels, empty_cache, caplog
):
    triers = tmp_path / "triers"
    triers.mkdir()

    def linear(*arguments):
        if IN_TRIAL in os.environ:
            (triers / str(os.getppid())).touch()
        return eightfold.reference("linear")(*arguments)

    async def scenario(client):
        died = asyncio.Event()
        client.attach(on_death=died.set)
        assert await ask_both(client, greedy(4)) == [tiny.greedy(PROMPT, 4)] * 2
        sampled = {"max_tokens": 16, "temperature": 2, "ignore_eos": True}
        first, second = await ask_both(client, SamplingParams(**sampled))
        assert first != second
        first, second = await ask_both(client, SamplingParams(**sampled, seed=1))
        assert first == second

        # A lost rank stops its replica, in mid-stream.
        survivor, victim = client.replicas
        (rank,) = psutil.Process(victim.process.pid).children()
        with ExitStack() as stack:
            kept, lost = submit_to_both(client, stack, greedy(100))
            await lost.take()
            rank.kill()
            with pytest.raises(ReplicaLostError, match=r"Replica 1 has stopped.*Rank 1"):
                await lost.take_all()
            assert list((await kept.take_all())[0].token_ids) == tiny.greedy(PROMPT, 100)

        # A restart that leaves too little memory for the context counts as a crash.
        client._post(victim, victim.info._replace(context=16))
        while victim.restarts == 1:
            await asyncio.sleep(0.05)
        assert "Its KV cache holds only 16 of 512 tokens" in caplog.text

        while victim.state != "stopped":  # a crash loop
            victim.process.kill()
            await asyncio.sleep(0.05)
        assert victim.restarts == 5 and not died.is_set()
        client.require_alive()

        survivor.process.kill()
        await died.wait()
        with pytest.raises(EngineStoppedError, match="The engine has stopped"):
            client.require_alive()

    eightfold.register_kernel("linear", "mine", linear)
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": 2, "max_num_batched_tokens": 16}
    options = EngineOptions(
        model=tiny.folder, device="cpu", dtype="float32", skip_tokenizer_init=True, **sizes
    )
    with closing(EngineClient(options)) as client:
        client.wait_until_ready()
        assert [path.name for path in triers.iterdir()] == [str(client.replicas[0].process.pid)]
        for replica in client.replicas:
            assert "mine" in {row["kernel"] for row in replica.info.plan["plan"]}
        processes = processes_of(client)
        asyncio.run(asyncio.wait_for(scenario(client), 300))
    wait_for(lambda: all(is_gone(process.pid) for process in processes), 60)


@pytest.mark.slow
def test_two_replicas_share_a_gpu(gpu, tiny):
    small = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 64}
    device = f"{gpu.torch},{gpu.torch}"
    options = EngineOptions(
        model=tiny.folder, data_parallel_size=2, device=device, skip_tokenizer_init=True, **small
    )

    async def scenario(client):
        client.attach()
        first, second = await ask_both(client, greedy(8))
        assert first == second and len(first) == 8
        # Rounding may swap two tokens that are almost equally likely.
        table = tiny.logprobs(PROMPT + first[:-1])[len(PROMPT) - 1 :]
        assert (table.amax(1) - table[range(8), first]).max() < 0.5

    with closing(EngineClient(options)) as client:
        client.wait_until_ready()
        assert [replica.info.pages for replica in client.replicas] == [64, 64]
        processes = processes_of(client)
        asyncio.run(asyncio.wait_for(scenario(client), 300))
    assert all(is_gone(process.pid) for process in processes)
