"""A verdict is reused exactly as long as nothing that it depends on has changed."""

import importlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from eightfold import EightfoldError
from eightfold.dispatch import Kernel, Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.op import no_objections
from eightfold.dispatch.trial.child import TrialProcess
from eightfold.dispatch.trial.fingerprint import fingerprint
from eightfold.dispatch.trial.judge import Trials
from eightfold.dispatch.trial.run import Job, token_counts
from eightfold.dispatch.trial.verdicts import Verdict, VerdictCache
from eightfold.kernels.gemm.four_bit.codes import INT4
from eightfold.kernels.gemm.op import BUCKETS, LINEAR
from tests.support.kernels import linear_problem

pytestmark = pytest.mark.usefixtures("empty_cache")

VERSIONS = tuple((name, "1") for name in ("torch", "triton", "nvrtc", "cublas", "driver"))
GPU = replace(absent_device("h100"), index=0, versions=VERSIONS)
PROBLEM = linear_problem(1, 256, 256, torch.bfloat16)


def is_tried(device=GPU, problem=PROBLEM, outcome=Verdict()):  # noqa: B008
    with mock.patch.object(TrialProcess, "ask", return_value=outcome) as ask:
        Trials(device, quiet=True).judge([Job(LINEAR, LINEAR.kernels[-1], problem, device)])
    return ask.called


def test_any_change_brings_a_new_trial():
    assert is_tried() and not is_tried() and not is_tried(replace(GPU, index=3))
    upgrades = [tuple((dict(VERSIONS) | {name: "2"}).items()) for name, _ in VERSIONS]
    changes = [{"name": "h200"}, {"arch": "sm_80", "host_arch": "sm_90"}, {"index": None}]
    for change in changes + [{"versions": versions} for versions in upgrades]:
        assert is_tried(replace(GPU, **change)), change
    for change in ({"n": 128}, {"tokens": BUCKETS[1]}, {"dtype": torch.float16}, {"bias": True}):
        assert is_tried(problem=replace(PROBLEM, **change)), change
    with mock.patch("eightfold.dispatch.trial.fingerprint._our_source", return_value=b"edited"):
        assert is_tried()


def test_a_crash_on_4_bit_weights_does_not_cover_fp8_ones():
    four_bit = replace(PROBLEM, block=(1, 128), table=INT4)
    assert is_tried(problem=four_bit, outcome=Verdict("crashed", whole_op=True))
    assert not is_tried(problem=replace(four_bit, n=128))
    assert is_tried()


def test_a_hang_covers_the_op_until_the_timeout_is_raised(monkeypatch):
    monkeypatch.setenv("EIGHTFOLD_TRIAL_TIMEOUT", "5")
    assert is_tried(outcome=Verdict("hung", whole_op=True, timeout=5))
    assert not is_tried(problem=replace(PROBLEM, n=128))
    monkeypatch.setenv("EIGHTFOLD_TRIAL_TIMEOUT", "6")
    assert is_tried() and not is_tried()
    monkeypatch.setenv("EIGHTFOLD_TRIAL_TIMEOUT", "soon")
    with pytest.raises(EightfoldError, match="EIGHTFOLD_TRIAL_TIMEOUT"):
        is_tried()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: "",
        lambda text: text[:-9],
        lambda text: "[1]",
        lambda text: '{"format": 1}',
        lambda text: text.replace('"format": 1', '"format": 99'),
        lambda text: text.replace('"wrong"', "null"),
    ],
)
def test_a_corrupt_or_foreign_entry_costs_one_trial(spoil, empty_cache):
    is_tried(outcome=Verdict("wrong"))
    (entry,) = (empty_cache / "verdicts").iterdir()
    entry.write_text(spoil(entry.read_text()))
    assert is_tried() and not is_tried()


def test_a_cache_that_cannot_be_written_costs_only_time(empty_cache):
    empty_cache.write_text("a file where the folder should be")
    assert is_tried() and is_tried()


def test_readers_never_see_half_a_write(empty_cache):
    verdicts = [Verdict(str(index) * 50_000) for index in range(4)]
    VerdictCache().write("key", verdicts[0])

    def write_and_read(verdict):
        return [VerdictCache().write("key", verdict) or VerdictCache().read("key") for _ in range(25)]

    with ThreadPoolExecutor(4) as pool:
        assert all(set(seen) <= set(verdicts) for seen in pool.map(write_and_read, verdicts))
    assert [path.name for path in (empty_cache / "verdicts").iterdir()] == ["key.json"]


def test_format_1_stays_readable(empty_cache):
    verdict = {
        "fault": "hung for more than 60 s",
        "whole_op": True,
        "capturable": True,
        "matrix_instructions": "",
        "timeout": 60.0,
        "log": "trials.log",
        "lasting": True,
    }
    checksum = "383b0991a0fb0b8365e73d6013f1fc4d56d1aba7257b14e213e12486911606fc"
    (empty_cache / "verdicts").mkdir(parents=True)
    (empty_cache / "verdicts/abc.json").write_text(
        json.dumps({"format": 1, "verdict": verdict, "checksum": checksum})
    )
    assert VerdictCache().read("abc") == Verdict(
        "hung for more than 60 s", True, timeout=60, log="trials.log"
    )


def fingerprint_of(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return fingerprint(Kernel("mine", no_objections, partial(namespace["run"]), third_party=True))


SOURCE = """
import torch
WARPS = 4
def helper(x): return x + 1
class Tiles:
    rows = 64
def make(stages):
    return lambda x, eps=0.1: ([helper(torch.relu(x)) for _ in range(WARPS)], Tiles.rows, stages)
run = make(3)
unrelated = 7
"""


def test_a_kernels_fingerprint_covers_its_helpers_and_options():
    assert fingerprint_of(SOURCE) == fingerprint_of(SOURCE.replace("= 7", "= 8"))
    for edit in (
        ("= 4", "= 8"),
        ("+ 1", "+ 2"),
        ("64", "32"),
        ("(3)", "(5)"),
        ("0.1", "0.2"),
        ("relu", "tanh"),
    ):
        assert fingerprint_of(SOURCE) != fingerprint_of(SOURCE.replace(*edit)), edit


def test_a_kernels_fingerprint_covers_modules_that_it_imports_late(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source, prints = "def run(x):\n    import late_helper\n    return late_helper.TILE", []
    for text in ("TILE = 64", "TILE = 128"):
        (tmp_path / "late_helper.py").write_text(text)
        importlib.invalidate_caches()
        prints.append(fingerprint_of(source))
    assert prints[0] != prints[1]


def test_a_kernels_source_is_read_once_each_time_that_a_plan_is_settled():
    mine = Kernel("mine", no_objections, lambda *_: abs, third_party=True)
    op, plan, trials = replace(LINEAR, kernels=(mine,)), Plan(GPU), Trials(GPU, quiet=True)

    def in_two_rounds(n, plan):
        if plan.bind(op, replace(PROBLEM, n=n)).verdict:
            plan.bind(op, replace(PROBLEM, n=n + 1))

    with (
        mock.patch.object(TrialProcess, "ask", return_value=Verdict()) as ask,
        mock.patch("eightfold.dispatch.trial.fingerprint._facts", return_value=[]) as read,
    ):
        for n in (128, 256):
            plan.settle(partial(in_two_rounds, n), trials)
    assert (ask.call_count, read.call_count) == (4, 2)


def test_trials_take_each_buckets_edges_and_odd_counts():
    for bucket in BUCKETS:
        counts = token_counts(bucket)
        assert {bucket.low, bucket.high or 1024} <= set(counts) and counts[-1] % 2
        assert all(bucket.low <= count <= (bucket.high or 1024) for count in counts)


def test_the_fingerprint_sees_through_wrappers_and_imports(tmp_path, monkeypatch):
    def of(run):
        return fingerprint(Kernel("mine", no_objections, partial(print, run), third_party=True))

    def wrapper(tile, getter):
        return type("Wrapper", (), {"fn": abs, "tile": tile, "size": property(getter)})()

    one, two = lambda _: 1, lambda _: 2
    assert of(wrapper(1, one)) == of(wrapper(1, one)) not in (of(wrapper(2, one)), of(wrapper(1, two)))

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "outer_helper.py").write_text("import inner_helper")
    (tmp_path / "inner_helper.py").write_text("TILE = 1")
    helper = importlib.import_module("outer_helper")
    before = of(helper)
    (tmp_path / "inner_helper.py").write_text("TILE = 22")
    assert of(helper) != before
