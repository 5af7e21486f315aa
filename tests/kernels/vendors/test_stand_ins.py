"""The adapters and their fallbacks, on stand-ins for the libraries. `test_on_gpu.py` has the real ones."""

import shutil
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Plan, libraries
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.hardware.device import INTERPRETER
from eightfold.dispatch.op import no_objections
from eightfold.dispatch.trial.check import check
from eightfold.dispatch.trial.fingerprint import fingerprint
from eightfold.dispatch.trial.judge import Trials
from eightfold.dispatch.trial.run import Job
from eightfold.engine.startup.model_spec import read_spec
from eightfold.errors import EightfoldError
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, PagedBatch
from eightfold.kernels.gemm.op import LINEAR, bucket_of
from tests.kernels.vendors.cases import CASES, DENSE
from tests.support.kernels import inputs

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins run on the CPU")

H100 = replace(absent_device("h100"), index=0)  # as if it were here
B200 = replace(absent_device(arch="sm_100"), index=0)
PACKAGES = ("deep_gemm", "flashinfer", "stand_in")


def imported():
    return [name for name in sys.modules if name.partition(".")[0] in PACKAGES]


@pytest.fixture
def installed(tmp_path, monkeypatch, device, empty_cache):
    folder = shutil.copytree(Path(__file__).parent / "stand_ins", tmp_path / "site")
    monkeypatch.syspath_prepend(folder)
    libraries.location.cache_clear()
    yield folder
    libraries.location.cache_clear()
    for name in imported():
        del sys.modules[name]


def named(op, name):
    return next(kernel for kernel in op.kernels if kernel.name == name)


class LibraryTrials(Trials):
    def applies_to(self, kernel):
        return bool(kernel.library)


def settled(*cases, quiet=True):
    """The bindings, when each op has only the library's kernel and then its last one."""
    problems = []
    for op, name, problem in map(CASES.get, cases):
        kernels = [replace(kernel, objections=no_objections) for kernel in (named(op, name), op.kernels[-1])]
        problems.append((replace(op, kernels=tuple(kernels)), problem))
    plan = Plan(INTERPRETER, tuned=False)
    with closing(LibraryTrials(INTERPRETER, quiet=quiet)) as trials:
        plan.settle(lambda plan: [plan.bind(*each) for each in problems], trials)
    return list(plan)


def served(bindings):
    return [binding.kernel.name for binding in bindings]


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_agrees_with_the_reference(case, installed):
    op, name, problem = CASES[case]
    kernel = named(op, name)
    assert kernel.objections(problem, H100) == []
    run = kernel.build(problem, INTERPRETER)
    for tokens in (1, 7 if op.name == "attention" else 131):
        arguments = inputs(op, problem, tokens, INTERPRETER, kernel.takes_fp8)
        assert check(op, run, tuple(arguments), op.tolerance(problem, kernel.takes_fp8))[1] is None


def test_flashinfer_has_another_gemm_for_blackwell(installed):
    problem = replace(DENSE, n=256)
    kernel = named(LINEAR, "flashinfer")
    assert kernel.objections(problem, B200) == []
    arguments = tuple(inputs(LINEAR, problem, 19, INTERPRETER, takes_fp8=True))
    assert check(LINEAR, kernel.build(problem, B200), arguments, LINEAR.tolerance(problem, True))[1] is None


@pytest.mark.parametrize("case", ["deepgemm-dense", "deepgemm-down", "flashinfer-dense"])
@pytest.mark.parametrize(("tokens", "later_counts"), [(17, (18, 27, 32)), (513, (777, 1400, 5500))])
def test_a_library_gets_only_row_counts_that_were_tried(case, tokens, later_counts, installed):
    op, name, problem = CASES[case]
    problem = replace(problem, tokens=bucket_of(tokens))
    kernel = named(op, name)

    def rows_seen(run, count):
        rows = sys.modules["stand_in"].ROWS_SEEN
        rows.clear()
        arguments = tuple(inputs(op, problem, count, INTERPRETER, takes_fp8=True))
        assert check(op, run, arguments, op.tolerance(problem, True))[1] is None
        return set(rows)

    on_trial = kernel.variants(problem, H100) or [kernel]
    tried = set().union(*(rows_seen(each.build(problem, INTERPRETER), tokens) for each in on_trial))
    assert len(tried) == len(on_trial)
    run = kernel.build(problem, INTERPRETER)
    assert rows_seen(run, tokens) == tried  # the first call loads every binary
    assert all(rows_seen(run, count) <= tried for count in later_counts)


@pytest.mark.parametrize("experts", [slice(1, 2), slice(2, 4)], ids=["no pairs", "some pairs"])
def test_a_rank_may_hold_only_some_experts(experts, installed):
    op, name, problem = CASES["deepgemm-down"]
    x, weight, scale, block, order, starts, *rest = inputs(op, problem, 50, INTERPRETER, takes_fp8=True)
    arguments = (
        x,
        weight[experts],
        scale[experts],
        block,
        order,
        starts[experts.start : experts.stop + 1],
        *rest,
    )
    run = named(op, name).build(problem, INTERPRETER)
    assert check(op, run, arguments, op.tolerance(problem, True))[1] is None


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), [("refusal", "planted refusal"), ("wrong", "at 17 tokens")])
def test_a_fault_costs_a_line_and_falls_back(fault, words, installed, forked_trials, monkeypatch, caplog):
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    bindings = settled("deepgemm-dense", "deepgemm-up", "flashinfer-dense", "flashinfer-fp8-cache")
    assert served(bindings) == ["triton_w8a16"] * 3 + ["triton"]
    assert [words in line for line in caplog.messages] == [True] * 4
    assert imported() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases", [("deepgemm-dense", "deepgemm-up"), ("flashinfer-dense", "flashinfer-decode")]
)
def test_a_broken_install_costs_one_line(cases, installed, forked_trials, monkeypatch, caplog):
    monkeypatch.setenv("STAND_IN_FAULT", "broken")
    assert all(name.startswith("triton") for name in served(settled(*cases)))
    (line,) = caplog.messages
    assert "are set aside: loading it raised OSError: undefined symbol" in line


@pytest.mark.slow
def test_a_repair_and_a_later_break_are_both_noticed(installed, forked_trials, monkeypatch, caplog):
    for fault, kernel in [("broken", "triton_w8a16"), ("", "deepgemm"), ("broken", "triton_w8a16")]:
        monkeypatch.setenv("STAND_IN_FAULT", fault)
        sys.modules.pop("deep_gemm", None)
        caplog.clear()
        assert served(settled("deepgemm-dense")) == [kernel]
        assert len(caplog.messages) == bool(fault)


@pytest.mark.slow
def test_compiling_shows_as_progress_and_is_not_taken_for_a_hang(
    installed, forked_trials, monkeypatch, capsys
):
    monkeypatch.setenv("STAND_IN_FAULT", "slow compile")
    monkeypatch.setenv("EIGHTFOLD_TRIAL_TIMEOUT", "0.7")
    monkeypatch.setenv("COLUMNS", "200")
    assert served(settled("deepgemm-dense", quiet=False)) == ["deepgemm"]
    assert "compiling those of deep_gemm" in capsys.readouterr().err


@pytest.mark.slow
def test_a_build_that_hangs_costs_one_line(installed, forked_trials, monkeypatch, caplog):
    monkeypatch.setenv("STAND_IN_FAULT", "hang")
    monkeypatch.setenv("EIGHTFOLD_TRIAL_TIMEOUT", "3")
    monkeypatch.setattr("eightfold.dispatch.trial.child._SETUP_SECONDS", 3)
    assert served(settled("deepgemm-dense")) == ["triton_w8a16"]
    (line,) = caplog.messages
    assert "hung for more than 3 s" in line


def test_a_verdict_is_for_one_version_and_one_toolkit(installed, monkeypatch):
    kernel = named(LINEAR, "flashinfer")
    ours = fingerprint(LINEAR.kernels[-1])
    seen = {fingerprint(kernel)}
    record = installed / "flashinfer_python.dist-info"
    record.mkdir()
    for version in ("0.7.3", "0.7.4"):
        (record / "METADATA").write_text(f"Name: flashinfer-python\nVersion: {version}\n")
        seen.add(fingerprint(kernel))
    (installed / "flashinfer/gemm.py").write_text("")
    seen.add(fingerprint(kernel))
    monkeypatch.setenv("CUDA_HOME", str(installed))
    seen.add(fingerprint(kernel))
    assert len(seen) == 5 and fingerprint(kernel) in seen
    assert fingerprint(LINEAR.kernels[-1]) == ours
    assert imported() == []


@pytest.mark.parametrize(
    ("case", "card", "change", "words"),
    [
        ("deepgemm-dense", B200, {}, "rounded"),
        ("deepgemm-dense", absent_device("h100"), {}, "a GPU that is here"),
        ("deepgemm-dense", H100, {"block": (1, 256)}, "128x128"),
        ("deepgemm-up", H100, {"bias": True}, "no bias"),
        ("flashinfer-dense", B200, {}, "whole 128x128"),
        ("flashinfer-dense", H100, {"k": 320}, "whole 64x128"),
        ("flashinfer-dense", H100, {"dtype": torch.float16}, "bfloat16"),
        ("flashinfer-decode", H100, {"decode_only": False}, "on the host"),
        ("flashinfer-decode", H100, {"window": 64}, "full attention"),
    ],
)
def test_objections(case, card, change, words, installed):
    op, name, problem = CASES[case]
    (objection,) = named(op, name).objections(replace(problem, **change), card)
    assert words in objection


def model_plan(real_configs, card, without=()):
    plan = Plan(card, tuned=False)
    options = EngineOptions(model=real_configs / "qwen3-30b-a3b", hf_overrides={"num_hidden_layers": 1})
    model = read_spec(options, card).with_dummy_weights()
    model.bind(plan, 1024, 64)
    for _ in range(3):  # banning a fusion brings up its stages
        for binding in plan:
            if binding.kernel.name in without:
                plan.ban(binding, "ruled out")
        plan._forget_choices()
        model.bind(plan, 1024, 64)
    return plan


def test_they_rank_behind_hoppers_kernels_and_ahead_of_triton(installed, real_configs):
    def chosen(*arguments):
        plan = model_plan(real_configs, *arguments)
        return {(binding.op_name, binding.kernel.name) for binding in plan if binding.kernel.library}, plan

    assert chosen(H100)[0] == set()
    kernels, plan = chosen(H100, ("cuda_sm90", "stream_w8a8"))
    assert kernels == {("linear", "deepgemm"), ("grouped_linear", "deepgemm"), ("attention", "flashinfer")}
    assert "triton_w8a8" not in served(plan)
    kernels, plan = chosen(B200)
    assert kernels == {("linear", "flashinfer"), ("attention", "flashinfer")}
    decoding = [each for each in plan if each.op_name == "attention_quantize" and each.problem.decode_only]
    assert set(served(decoding)) == {"unfused"}
    assert imported() == []


def test_without_them_only_forcing_mentions_them(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *_: None)
    libraries.location.cache_clear()
    plan = Plan(H100, {"linear": "deepgemm"}, tuned=False)
    with pytest.raises(EightfoldError, match="cannot serve: deep_gemm is not installed"):
        plan.settle(lambda plan: plan.bind(LINEAR, DENSE), None)
    assert Plan(B200, tuned=False).bind(LINEAR, DENSE).set_aside.keys().isdisjoint({"deepgemm", "flashinfer"})
    libraries.location.cache_clear()


def test_a_sequence_that_repeats_a_page_may_be_longer_than_the_cache(installed):
    op, name, problem = CASES["flashinfer-decode"]
    q, cache, batch, *rest = inputs(op, problem, 1, INTERPRETER)
    pages = torch.arange(3 * len(cache.keys), dtype=torch.int32) % 2
    cache.keys[:2].normal_()
    cache.values[:2].normal_()
    pages[len(cache.keys) :] = 1
    first = torch.zeros(1, dtype=torch.int32)
    batch = PagedBatch(batch.query_start[:2], first + len(pages) * PAGE_SIZE, first, pages)
    run = named(op, name).build(problem, INTERPRETER)
    assert check(op, run, (q, cache, batch, *rest), op.tolerance(problem, False))[1] is None


def build_page_table(problem, device):
    from eightfold.kernels.vendors.triton import page_table

    return lambda q, cache, batch, *_: page_table(batch, len(q), len(cache.keys), device)


@pytest.mark.slow
def test_the_page_table_kernel_compiles(forked_trials, empty_cache):
    op, _, problem = CASES["flashinfer-decode"]
    card = absent_device("h100")
    with closing(Trials(card, quiet=True)) as trials:
        (verdict,) = trials.judge([Job(op, replace(op.kernels[-1], build=build_page_table), problem, card)])
    assert verdict.fault is None
