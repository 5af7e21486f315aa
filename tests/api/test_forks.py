"""A forked child cannot use its parent's LLM, and cannot harm it."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import gc, os, signal, sys, torch
from eightfold import LLM, EightfoldError, SamplingParams

folder, ranks, device = sys.argv[1:]
torch.set_num_threads(2)
llm = LLM(folder, device=device, tensor_parallel_size=int(ranks), max_num_batched_tokens=16, max_num_seqs=4)

def generate():
    return llm.generate([1, 2, 3], SamplingParams(temperature=0, max_tokens=4))[0].outputs[0].token_ids

def use_in_every_way():
    uses = [
        generate,
        lambda: llm.chat([{"role": "user", "content": "Hi"}], SamplingParams()),
        lambda: llm.plan,
        llm.get_tokenizer,
        llm.get_default_sampling_params,
        llm.__enter__,
        lambda: LLM(folder, device=device),
    ]
    for use in uses:
        try:
            use()
        except EightfoldError as error:
            assert "fork" in str(error) and "spawn" in str(error), error
        else:
            sys.exit(f"{use} raised nothing")

def close():
    llm.close()

def collect():
    global llm
    del llm
    gc.collect()

def only_exit():
    pass

expected = generate()
for action in (use_in_every_way, close, collect, only_exit):
    llm._lock.acquire()  # as if another thread were generating at the fork
    pid = os.fork()
    if pid == 0:
        signal.alarm(120)  # a child that hangs must not outlive the test
        action()
        sys.exit(0)  # with atexit handlers and destructors
    llm._lock.release()
    print(action.__name__, os.waitpid(pid, 0)[1], generate() == expected, flush=True)
llm.close()
"""


def assert_children_fail_cleanly(folder, ranks, device):
    command = [sys.executable, "-c", SCRIPT, folder, str(ranks), device]
    done = subprocess.run(command, capture_output=True, text=True)
    expected = [f"{action} 0 True" for action in ("use_in_every_way", "close", "collect", "only_exit")]
    assert done.stdout.splitlines() == expected, done.stderr
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_forked_child_gets_errors_and_the_parent_goes_on(ranks, tiny):
    assert_children_fail_cleanly(tiny.folder, ranks, "cpu")


def test_a_forked_child_leaves_the_parents_gpu_alone(tiny, gpu):
    assert_children_fail_cleanly(tiny.folder, 1, "cuda")
