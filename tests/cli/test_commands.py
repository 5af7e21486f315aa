import io
import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from eightfold.bench.roofline import Peaks
from eightfold.bench.tuning import Tuner
from eightfold.cli import main
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.trial.child import TrialProcess
from eightfold.dispatch.trial.verdicts import Timed, Verdict
from eightfold.engine.engine import Engine
from tests.support.drafts import always
from tests.support.engines import greedy, unwrapped
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

FLOAT32 = ["--device", "cpu", "--dtype=float32"]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["eightfold", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        monkeypatch.setattr("eightfold.console.log.handlers", [])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return run


def test_generate_prints_what_the_api_returns(run, tiny, llm):
    flags = [
        "--temperature",
        0,
        "--max_tokens",
        9,
        "--max-model_len=64",
        "--no-enable-prefix-caching",
        "-tp",
        1,
    ]
    status, out, err = run("generate", tiny.folder, "[bold]a_b", *FLOAT32, *flags, "--show-plan")
    assert (status, out) == (0, llm.generate("[bold]a_b", greedy(9))[0].outputs[0].text + "\n")
    assert "Kernels on CPU" in err


def test_chat_keeps_the_conversation(run, tiny, llm):
    flags = [*FLOAT32, "--temperature", 0, "--max-tokens", 6, "--system-prompt", "Be brief."]
    messages, answers = [{"role": "system", "content": "Be brief."}], []
    for line in ("one", "two"):
        messages.append({"role": "user", "content": line})
        answers.append(llm.chat(messages, greedy(6))[0].outputs[0].text + "\n")
        messages.append({"role": "assistant", "content": answers[-1][:-1]})
    assert run("chat", tiny.folder, *flags, stdin="one\n\ntwo\n")[:2] == (0, "".join(answers))
    assert run("chat", tiny.folder, *flags, "-q", "one")[:2] == (0, answers[0])


def test_bench_reports_each_workload(run, tiny):
    flags = [
        *FLOAT32,
        "--input-len",
        8,
        "--output-len",
        100,
        "--num-prompts",
        2,
        "--batch-size",
        2,
        "--repeats",
        1,
    ]
    status, out, _ = run("bench", tiny.folder, *flags, "--json")
    decode, prefill, offline = json.loads(out)["results"]
    assert (status, prefill["workload"], offline["workload"]) == (0, "prefill, 2 x 8", "offline, 2 requests")
    # A step reads the layers, the norms, the head, and two contexts of 9 to 108 tokens, in float32.
    step_bytes = 4 * (2 * 192 * (512 + 3 * 328) + 5 * 192 + 272 * 192 + 2 * 58.5 * 256)
    assert decode["gigabytes_per_second"] == pytest.approx(decode["tokens_per_second"] / 2 * step_bytes / 1e9)
    assert decode["share_of_limit"] == pytest.approx(
        decode["tokens_per_second"] / decode["limit_tokens_per_second"]
    )
    header = run("bench", tiny.folder, *flags, "--workload", "prefill")[1].splitlines()[1]
    assert header.split() == ["workload", "tokens/s", "GB/s", "limit", "of", "limit"]


@pytest.fixture
def clock_of_steps(monkeypatch):
    """For `bench`, an engine's step takes a millisecond. Returns the parameters of the requests it got."""
    steps, requests = [], []
    step, add = Engine.step, Engine.add
    monkeypatch.setattr(Engine, "step", lambda engine: steps.append(1) or step(engine))
    monkeypatch.setattr(Engine, "add", lambda *arguments: requests.append(arguments[3]) or add(*arguments))
    monkeypatch.setattr(
        "eightfold.bench.workloads.time", SimpleNamespace(perf_counter=lambda: len(steps) / 1000)
    )
    monkeypatch.setattr("eightfold.bench.roofline.find_peaks", lambda device: Peaks(1e9))
    return requests


def test_bench_compares_each_way_of_sampling_with_greedy(run, tiny, clock_of_steps):
    flags = ["--workload", "sampling", "--batch-size", 2, "--input-len", 4, "--output-len", 3, "--repeats", 1]
    results = json.loads(run("bench", tiny.folder, *FLOAT32, *flags, "--json")[1])["results"]
    names = ["greedy", "top-p", "top-k", "penalty", "seeded", "logprobs"]
    assert [row["workload"] for row in results] == [f"{name}, batch 2" for name in names]
    assert [row["tokens_per_second"] for row in results] == pytest.approx([2000] * 6)
    assert [row["share_of_greedy"] for row in results] == pytest.approx([None] + [1] * 5)
    assert {
        (p.temperature, p.top_p, p.top_k, p.presence_penalty, p.seed, p.logprobs) for p in clock_of_steps
    } == {
        (0, 1, 0, 0, None, None),
        (0.7, 0.9, 0, 0, None, None),
        (0.6, 0.95, 20, 0, None, None),
        (0.7, 0.8, 20, 1.5, None, None),
        (1, 1, 0, 0, 0, None),
        (1, 1, 0, 0, 1, None),
        (0, 1, 0, 0, None, 5),
    }


def test_bench_gives_drafts_their_acceptance_and_no_limit(run, tiny, clock_of_steps, caplog):
    config = always(2, "draft_model", model=str(tiny.folder))  # its own draft is always right
    flags = ["--batch-size", 2, "--num-prompts", 2, "--input-len", 7, "--output-len", 12, "--repeats", 1]
    command = ["bench", tiny.folder, *FLOAT32, *flags, "--speculative-config", json.dumps(config)]
    _, out, err = run(*command, "--json")
    decode, prefill, offline = json.loads(out)["results"]
    assert (decode["drafts"], offline["drafts"], prefill["drafts"]) == (8, 4, None)
    for row in (decode, offline):
        assert row["acceptance_length"] == 3
        assert row["gigabytes_per_second"] is row["limit_tokens_per_second"] is row["share_of_limit"] is None
    assert "The prompts are random tokens" in caplog.text + err
    row = run(*command, "--workload", "decode")[1].splitlines()[2]
    assert " ".join(row.split()).endswith("- - - (acceptance length 3.00 over 8 drafts)")


def test_bench_times_the_first_token_of_the_prompts_that_fit(run, tiny, clock_of_steps, caplog):
    flags = ["--workload", "first-token", "--max-model-len", 200, "--max-num-batched-tokens", 64]
    status, out, err = run("bench", tiny.folder, *FLOAT32, *flags)
    (row,) = out.splitlines()[2:]
    # Two steps compute the prompt, and a third reads the token.
    assert status == 0 and row.startswith("first token, 128") and row.endswith("(3.0 ms)")
    assert "leaves out prompts of 600, 1100, 2500, 32000" in caplog.text + err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "./absent", "x"], "no folder './absent'"),
        (["generate", "MODEL", ""], "prompt is empty"),
        (["generate", "MODEL", "x", "--top-p", 7], "top_p must be"),
        (["generate", "MODEL", "x", "--max-model-length", 7], "--max-model-len"),
        (["generate", "MODEL", "x", "--arch", "sm_80"], "cannot run the sm_80 path"),
        (["generate", "MODEL", "x", "--kernel", "linear=torch", "--kernel", "attention=x"], "no kernel 'x'"),
        (["doctor", "--gpu", "rtx3900"], "Did you mean 'rtx3090'"),
        (["doctor", "--arch", "sm_61"], "Unknown architecture"),
        (["chat", "MODEL", "-tp", 0], "tensor_parallel_size must be"),
        (["bench", "MODEL", "--workload", "serve"], "--workload must be one of"),
        (["bench", "MODEL", "--json"], "needs a context of 769"),
    ],
    ids=str,
)
def test_errors_are_one_message_and_status_2(arguments, message, run, tiny):
    status, out, err = run(*(tiny.folder if word == "MODEL" else word for word in arguments), *FLOAT32)
    assert (status, out) == (2, "") and message in err and "Traceback" not in err


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "eightfold", "generate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--gpu-memory-utilization" in done.stdout and " torch" not in done.stderr


def test_doctor_describes_the_machine_and_no_secret(run, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("EIGHTFOLD_API_KEY", "secret")
    status, out, _ = run("doctor")
    assert status == 0 and torch.__version__ in out and "secret" not in out and "Kernels on" not in out


def test_doctor_gives_the_version_of_the_code_that_runs(run, monkeypatch):
    """An installed copy's metadata may be another version's, or be missing."""
    monkeypatch.setattr("eightfold.__version__", "9.9")
    assert json.loads(run("doctor", "--json")[1])["environment"]["versions"]["eightfold"] == "9.9"


def test_doctor_lists_kernel_libraries_without_importing_them(run, monkeypatch, tmp_path):
    origin = tmp_path / "flashinfer" / "__init__.py"
    wheel = tmp_path / "flashinfer_python-0.6.1.dist-info"
    wheel.mkdir()
    (wheel / "METADATA").write_text("Name: flashinfer-python\nVersion: 0.6.1\n")
    monkeypatch.setattr("eightfold.dispatch.libraries.location", {"flashinfer": origin}.get)
    versions = json.loads(run("doctor", "--json")[1])["environment"]["versions"]
    assert (versions["deepgemm"], versions["flashinfer"]) == ("none", "0.6.1")
    assert ["flashinfer", "0.6.1"] in map(str.split, run("doctor")[1].splitlines())


def test_doctor_reports_a_gpu_that_will_not_start(run, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)
    status, out, _ = run("doctor", "--device", "cpu")
    assert status == 0 and "none that PyTorch can use: The NVIDIA driver" in out


def test_doctor_needs_no_weights(run, tmp_path):
    write_tiny(tmp_path, fmt="block")
    (tmp_path / "model.safetensors").unlink()
    status, out, _ = run("doctor", tmp_path, *FLOAT32, "--verbose")
    assert status == 0 and "triton: needs a GPU" in out and "Fits: 2.6 MiB of weights" in out


@pytest.mark.parametrize("command", [["doctor"], ["serve", "--check", "--port", 0]])
def test_doctor_and_check_name_the_speculative_method(command, run, tiny):
    out = run(*command, tiny.folder, *FLOAT32, "-sc.method=ngram", "-sc.num_speculative_tokens=3")[1]
    assert "Speculative decoding: ngram, up to 3 draft tokens a step, as the engine chooses." in out


def test_doctor_leads_with_its_verdict_and_fits_100_columns(run, tiny):
    out = run("doctor", tiny.folder, *FLOAT32)[1]
    assert out.startswith("Fits: ") and "Kernels: none failed." in out and "needs a GPU" not in out
    assert max(len(line) for line in out.splitlines() if str(tiny.folder) not in line) <= 100
    assert run("doctor", "--device", "cpu")[1].startswith("Models will run on the CPU.")
    row = json.loads(run("doctor", tiny.folder, *FLOAT32, "--json")[1])["plan"][0]
    assert row.keys() >= {"op", "problem", "tokens", "kernel", "check", "set_aside", "tuned"}
    assert row["set_aside"]["triton"] == ["needs a GPU"]


def test_doctor_answers_for_a_card_that_is_not_here(run, tmp_path, forked_trials):
    write_tiny(tmp_path).edit_config(num_hidden_layers=80, hidden_size=8192, intermediate_size=8192)
    flags = ["--gpu", "RTX 3090", "--max-num-batched-tokens", 16]
    status, out, _ = run("doctor", tmp_path, *flags)
    out = unwrapped(out)
    assert status == 0 and "Compiled only: nothing was run on rtx3090 (sm_86)" in out
    assert (
        "Does not fit. The model needs 30.6 GiB" in out and "--quantization fp8 (weights of 15.3 GiB)" in out
    )
    report = json.loads(run("doctor", tmp_path, *flags, "--quantization", "fp8", "--json")[1])
    assert report["compiled_only"] and report["memory"]["fits"] and report["device"]["arch"] == "sm_86"
    assert {row["check"] for row in report["plan"]} == {"compiled"}
    assert any("no FP8 matrix instruction" in str(row["set_aside"]) for row in report["plan"])


def test_a_terminal_that_is_not_utf8(tiny):
    def chat(typed):
        command = [sys.executable, "-m", "eightfold", "chat", tiny.folder, *FLOAT32, "--max-tokens=30"]
        return subprocess.run(
            command, input=typed, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
        )

    done = chat(b"hello\ncaf\xe9\n")
    assert b"?" in done.stdout and done.returncode == 2 and b"not valid Unicode" in done.stderr


@pytest.fixture
def made_up_gpu(monkeypatch, empty_cache):
    """Every trial passes on it, and a kernel's other tilings take half the time. Returns the jobs timed."""
    timed = []

    def ask(worker, verb, packed, log):
        if not (job := pickle.loads(packed)).stopwatch:
            return Verdict()
        timed.append(job)
        return Timed(microseconds=[5.0 if job.kernel.tiling else 10.0] * len(job.stopwatch.args[0]))

    gpu = replace(absent_device("a100"), index=0)
    monkeypatch.setattr("eightfold.dispatch.hardware.cards.find_device", lambda *_: gpu)
    monkeypatch.setattr(TrialProcess, "ask", ask)
    return timed


def test_tune_reports_resumes_and_clears(run, tiny, made_up_gpu):
    command = "tune", tiny.folder, "--max-num-batched-tokens", 4
    decide, decided = Tuner._decide, []

    def interrupt_the_third(tuner, contest):
        if len(decided) == 2:
            raise KeyboardInterrupt
        decided.append(decide(tuner, contest))

    with mock.patch.object(Tuner, "_decide", interrupt_the_third):
        status, out, err = run(*command)
    assert status == 130 and "2 of 2 problems got faster, by 2.00x" in out and "Interrupted" in err

    status, out, _ = run(*command, "--json")
    problems = json.loads(out)["problems"]
    assert status == 0 and [bool(problem["microseconds"]) for problem in problems[:3]] == [False, False, True]
    assert {problem["outcome"]["winner_microseconds"] < 6 for problem in problems} == {True}
    made_up_gpu.clear()
    assert run(*command)[0] == 0 and not made_up_gpu
    assert run(*command, "--again")[0] == 0 and made_up_gpu
    assert run("tune", "--clear")[:2] == (0, f"Forgot {len(problems)} tuned problem(s).\n")
    assert json.loads(run("tune", "--clear", "--json")[1]) == {"cleared": 0}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["MODEL", "--device", "cpu"], "needs a GPU"),
        ([], "either a MODEL"),
        (["MODEL", "--clear"], "either a MODEL"),
    ],
)
def test_tune_refuses_clearly(run, arguments, words):
    status, out, err = run("tune", *arguments)
    assert (status, out) == (2, "") and words in err
