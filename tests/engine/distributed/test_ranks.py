"""Engines of several processes: what reaches the ranks, and how they end."""

import gc
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest

import eightfold
from eightfold import EightfoldError, SamplingParams
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch.trial.child import IN_TRIAL
from eightfold.engine.distributed.launch import follow
from eightfold.parallel import rendezvous
from tests.support.adapters import write_adapter
from tests.support.engines import generate, greedy, on_cpu, random_tokens
from tests.support.forking import forked_ranks, is_gone
from tests.support.internals import engine_of

pytestmark = pytest.mark.slow

PROMPTS = [random_tokens(19), random_tokens(4, seed=1)]
TWO = {
    "tensor_parallel_size": 2,
    "max_num_batched_tokens": 16,
    "max_num_seqs": 4,
    "skip_tokenizer_init": True,
}


@pytest.fixture
def started():
    """The ranks' processes, all of which must be gone when the test ends."""
    with forked_ranks() as processes:
        yield processes
    assert all(is_gone(process.pid) for process in processes)


def assert_right(llm, tiny):
    assert generate(llm, PROMPTS, greedy(4)) == [tiny.greedy(prompt, 4) for prompt in PROMPTS]


def listening(pid):
    return {c.laddr for c in psutil.Process(pid).net_connections() if c.status == psutil.CONN_LISTEN}


def test_two_engines_in_one_process(tiny, llm, started, tmp_path):
    before = listening(os.getpid())
    first, second = on_cpu(tiny.folder, **TWO), on_cpu(tiny.folder, **TWO, enable_lora=True)
    opened = set().union(*(listening(p.pid) for p in started), listening(os.getpid()) - before)
    assert {address.ip for address in opened} == {"127.0.0.1"}

    # Only rank 0 samples, so these tokens reach the other rank from it.
    drawn = SamplingParams(seed=3, max_tokens=5, ignore_eos=True)
    assert generate(first, PROMPTS, drawn) == generate(llm, PROMPTS, drawn)
    # One slot, so that the second adapter must replace the first on both ranks.
    adapters = write_adapter(tmp_path / "a", tiny), write_adapter(tmp_path / "b", tiny, ("o_proj",), seed=1)
    outputs = second.generate(PROMPTS, greedy(4), lora_request=[adapter.request for adapter in adapters])
    for adapter, prompt, output in zip(adapters, PROMPTS, outputs, strict=True):
        assert output.outputs[0].token_ids == adapter.greedy(prompt, 4)

    second.close()
    assert_right(first, tiny)
    del first
    gc.collect()
    assert listening(os.getpid()) == before


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (signal.SIGKILL, r"Rank 1 died \(Killed\)"),
        (signal.SIGSTOP, "Rank 1 has (not answered|made no progress)"),
    ],
)
def test_a_lost_rank_is_named(sent, message, tiny, started):
    llm = on_cpu(tiny.folder, **TWO, distributed_timeout_seconds=3)
    engine_of(llm).check_health()
    os.kill(started[0].pid, sent)
    for call in (lambda: generate(llm, PROMPTS, greedy(4)), engine_of(llm).check_health):
        with pytest.raises(EightfoldError, match=message):
            call()


def test_ctrl_c_in_a_step_ends_the_ranks(tiny, started):
    def interrupt(*_):
        raise KeyboardInterrupt

    llm = on_cpu(tiny.folder, **TWO)
    with llm.plan.wrapped(interrupt), pytest.raises(KeyboardInterrupt):
        generate(llm, PROMPTS, greedy(4))
    assert is_gone(started[0].pid)
    with pytest.raises(EightfoldError, match="Rank 0 was interrupted"):
        generate(llm, PROMPTS, greedy(4))


def on_rank_1(op, fault):
    """A kernel that passes its trial, and is right on rank 0."""
    right, leader, in_trial = eightfold.reference(op), os.getpid(), IN_TRIAL

    def run(*arguments):
        result = right(*arguments)
        return result if os.getpid() == leader or in_trial in os.environ else fault(result)

    eightfold.register_kernel(op, "planted", run)


@pytest.mark.usefixtures("own_kernels", "forked_trials")
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda result: result * 1.1, "differs from its reference"),
        (lambda _: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_the_canary_of_one_rank_changes_the_plan_of_all(fault, reason, tiny, started):
    on_rank_1("silu_mul", fault)
    with on_cpu(tiny.folder, **TWO) as llm:
        (why,) = next(b for b in llm.plan if b.op.name == "silu_mul").set_aside["planted"]
        assert reason in why and why.endswith("(on rank 1)")
        assert_right(llm, tiny)


@pytest.mark.usefixtures("own_kernels", "forked_trials")
def test_a_rank_that_lives_but_is_stuck(tiny, started):
    on_rank_1("silu_mul", lambda _: time.sleep(600))
    with pytest.raises(EightfoldError, match="Rank 1 has made no progress for 3 s"):
        on_cpu(tiny.folder, **TWO, distributed_timeout_seconds=3)


@pytest.fixture
def machines():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return TWO | {"nnodes": 2, "master_port": probe.getsockname()[1], "device": "cpu"}


@pytest.fixture
def second_machine(tiny, machines, started):
    with ThreadPoolExecutor(1) as pool:
        yield lambda **own: pool.submit(
            follow, EngineOptions(**machines | {"model": tiny.folder} | own, node_rank=1)
        )


def test_two_machines(tiny, machines, second_machine):
    other = second_machine(dtype="bfloat16")  # the first machine's options hold
    with on_cpu(tiny.folder, **machines) as llm:
        assert_right(llm, tiny)
        with pytest.raises(EightfoldError, match=r"Cannot listen on 127.0.0.1.*master_port a free port"):
            on_cpu(tiny.folder, **machines)
    assert other.result(30) is None


@pytest.fixture
def name_server(monkeypatch):
    """Gives the name "leader" each of these lists of addresses in turn, and then the last for good."""
    resolve = socket.getaddrinfo

    def answer_with(*answers):
        remaining = list(answers)

        def getaddrinfo(host, *rest, **options):
            if host != "leader":
                return resolve(host, *rest, **options)
            addresses = remaining.pop(0) if len(remaining) > 1 else remaining[0]
            if not addresses:
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
            return [found for address in addresses for found in resolve(address, *rest, **options)]

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)

    monkeypatch.setattr(rendezvous, "_DNS_RETRY_SECONDS", 0.01)
    return answer_with


def test_both_machines_wait_for_the_leaders_name(name_server, caplog):
    name_server([], [], ["127.0.0.1"])
    hosted, store = rendezvous.Rendezvous("leader", 0, timeout=60).host()
    name_server([], [], ["127.0.0.1"])
    assert hosted._replace(address="leader").own_address() == "127.0.0.1"
    assert store.port == hosted.port
    assert caplog.text.count("master_addr 'leader' does not resolve yet") == 2


def test_a_name_that_never_resolves_is_an_error(name_server, monkeypatch):
    monkeypatch.setattr(rendezvous, "JOIN_SECONDS", 0.05)
    name_server([])
    nowhere = rendezvous.Rendezvous("leader", 29501, timeout=60)
    for call in (nowhere.host, nowhere.own_address):
        with pytest.raises(EightfoldError, match="leader:29501: Name or service not known"):
            call()


def test_the_leader_prefers_an_address_that_others_can_reach(name_server):
    name_server(["127.0.1.1", "192.0.2.7"])
    with (
        mock.patch.object(socket, "create_server", side_effect=OSError) as create_server,
        pytest.raises(EightfoldError, match="Cannot listen"),
    ):
        rendezvous.Rendezvous("leader", 29501, timeout=60).host()
    assert create_server.call_args.args == (("192.0.2.7", 29501),)


def test_a_leader_on_loopback_says_that_others_cannot_reach_it(
    tiny, machines, second_machine, name_server, caplog, capsys
):
    name_server(["127.0.1.1"])
    other = second_machine(master_addr="127.0.1.1")
    with on_cpu(tiny.folder, **machines, master_addr="leader") as llm:
        assert_right(llm, tiny)
    assert other.result(30) is None
    assert "can reach this one: master_addr 'leader' is the loopback address 127.0.1.1" in caplog.text
    assert capsys.readouterr().err.count("Running on the CPU.") == 2


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"tensor_parallel_size": 4}, "tensor_parallel_size is 4 here, but 2 on"),
        ({"model": "/no/model"}, "Rank 1: There is no folder '/no/model'"),
    ],
)
def test_both_machines_hear_of_a_mistake_on_one(own, message, tiny, machines, second_machine):
    other = second_machine(**own)
    for call in (lambda: on_cpu(tiny.folder, **machines), lambda: other.result(30)):
        with pytest.raises(EightfoldError, match=message):
            call()


SCRIPT = """
import psutil, sys
from eightfold import LLM, SamplingParams

llm = LLM(sys.argv[1], device="cpu", dtype="float32", tensor_parallel_size=2, skip_tokenizer_init=True)
print(llm.generate([1, 2, 3], SamplingParams(temperature=0, max_tokens=1))[0].outputs[0].token_ids[0])
print(psutil.Process().children()[0].pid, flush=True)
input()
"""


def test_a_script_without_a_guard_that_is_killed(tiny, tmp_path):
    Path(script := tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script, tiny.folder], **pipes, text=True) as process:
        token, rank = (int(process.stdout.readline()) for _ in range(2))
        process.kill()
        _, errors = process.communicate(timeout=30)  # the rank has the same standard error, until it is gone
    assert [token] == tiny.greedy([1, 2, 3], 1) and "Traceback" not in errors
    while not is_gone(rank):
        time.sleep(0.05)
