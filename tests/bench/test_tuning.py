"""Tuning, with made-up times: who may be timed, who wins, and when a stored winner serves."""

import json
import os
import pickle
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import pytest
import torch

from eightfold import register_kernel
from eightfold.bench.tuning import Tuner
from eightfold.checkpoint.formats.scheme import MXFP4
from eightfold.dispatch import Draw, Kernel, Plan
from eightfold.dispatch.hardware.cards import absent_device, find_device
from eightfold.dispatch.hardware.device import CPU
from eightfold.dispatch.on_demand import bind_on_demand
from eightfold.dispatch.op import no_objections
from eightfold.dispatch.store import Store
from eightfold.dispatch.trial.child import TrialProcess
from eightfold.dispatch.trial.judge import Trials
from eightfold.dispatch.trial.run import Job, compile_only
from eightfold.dispatch.trial.verdicts import Timed, Verdict
from eightfold.dispatch.tuned import Outcome, TunedTable, _key, choices
from eightfold.errors import EightfoldError
from eightfold.kernels.catalog import OPS
from eightfold.kernels.gemm.op import BUCKETS, LINEAR, linear
from eightfold.kernels.moe.op import GROUPED_LINEAR, GroupedProblem
from tests.support.kernels import linear_problem

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("empty_cache", "own_kernels")]

GPU = replace(absent_device("h100"), index=0, versions=(("triton", "1"),))
PROBLEM = linear_problem(32, 128, 128, torch.bfloat16)
MIXTURE = {"experts": 8, "top_k": 2, "x_per_token": True, "weighted": False}


@dataclass(frozen=True)
class Tiling:
    width: int


def build(problem, device, tiling=None):
    return linear


def toy(name, *widths, build=build, **rest):
    return Kernel(name, no_objections, build, tilings=lambda *_: map(Tiling, widths), **rest)


def op_with(*kernels):
    return replace(LINEAR, kernels=kernels)


OP = op_with(toy("first", 1, 2, 3), toy("second", 1, 2))


@pytest.fixture
def card():
    """Stands in for the trial process. `times` and `verdicts` go by the kernel's label."""

    def ask(verb, packed, log):
        job = pickle.loads(packed)
        label = job.kernel.label
        if not job.stopwatch:
            return state.verdicts.get(label, Verdict())
        state.timed.append(label)
        time = state.times.get(label, 10.0)
        time = time() if callable(time) else time
        return Timed(microseconds=time if isinstance(time, tuple) else (time, time))

    state = mock.Mock(times={}, verdicts={}, timed=[])
    with mock.patch.object(TrialProcess, "ask", side_effect=ask):
        yield state


def bound(op=OP, device=GPU, problem=PROBLEM, **options):
    plan = Plan(device, **options)
    plan.settle(lambda plan: plan.bind(op, problem), Trials(device, quiet=True))
    return plan, plan.bind(op, problem)


def serving(*arguments, **options):
    return bound(*arguments, **options)[1].kernel.label


def tune(op=OP, device=GPU, **options):
    tuner = Tuner(bound(op, device, tuned=False, **options)[0], 8192, Trials(device, quiet=True))
    tuner.recall()
    return list(tuner.run())


def test_the_winner_serves_and_the_plan_says_so(card):
    card.times = {"second": 11.0, "second width=2": 8.0}
    (contest,) = tune()
    assert (contest.outcome.rule, contest.outcome.winner) == ("first width=1", "second width=2")
    plan, binding = bound()
    assert binding.kernel.label == "second width=2" and binding.verdict is not None
    assert "second (tuned)" in plan.table(verbose=True) and "first: slower when tuned" in plan.table(
        verbose=True
    )
    assert serving(tuned=False) == "first"


@pytest.mark.parametrize(
    "time", [9.8, (5.0, 10.5), iter([5.0, *[10.0] * 9]).__next__], ids=["narrowly", "at one size", "by luck"]
)
def test_a_win_must_be_clear(card, time):
    card.times = {"first width=2": time}
    tune()
    assert not bound()[1].tuned


def test_a_slow_kernel_s_tilings_are_not_tried(card):
    card.times = {"second": 20.0}
    tune()
    assert card.timed == ["first", "second", "first width=2", "first width=3"]


@pytest.mark.parametrize(
    ("first", "times", "winner"),
    [
        ("wide", {"fp8": 9.0}, "wide"),
        ("wide", {"fp8": 7.0}, "fp8"),
        ("fp8", {"fp8": 9.0}, "fp8"),  # where its producer quantizes for nothing, the other would be slower
        ("fp8", {"fp8": 10.0}, "wide"),
    ],
)
def test_quantizing_counts(card, first, times, winner):
    op = op_with(*sorted([toy("wide"), toy("fp8", takes_fp8=True)], key=lambda kernel: kernel.name != first))
    card.times = times | {"triton": 2.0}  # the quantizer
    tune(op)
    assert serving(op) == winner


@pytest.mark.parametrize(
    "verdict", [Verdict("wrong"), Verdict("hung", whole_op=True), Verdict(capturable=False)]
)
def test_what_has_not_passed_is_neither_timed_nor_held_against_other_tilings(card, verdict):
    card.times, card.verdicts = {"first width=2": 1.0, "first width=3": 8.0}, {"first width=2": verdict}
    (contest,) = tune()
    assert "first width=2" not in card.timed and list(contest.faults) == ["first width=2"]
    assert (serving(), serving(tuned=False)) == ("first width=3", "first")


def test_after_an_upgrade_a_winner_needs_a_new_trial_and_is_timed_again(card):
    card.times = {"first width=2": 5.0}
    assert tune() and not tune()
    newer, broken = (replace(GPU, versions=(("triton", version),)) for version in "23")
    assert serving(device=newer) == "first width=2" and tune(device=newer)
    card.verdicts = {"first width=2": Verdict("refuses this shape")}
    assert serving(device=broken) == "first"


def test_the_canary_can_take_a_winner_away(card):
    card.times = {"first width=2": 5.0}
    tune()
    plan, binding = bound()
    plan.ban(binding, "canary")
    plan.settle(lambda plan: plan.bind(OP, PROBLEM), None)
    assert plan.bind(OP, PROBLEM).kernel.label == "first"


def test_a_winner_is_for_its_own_card_problem_and_rule(card, caplog):
    card.times = {"second width=2": 5.0}
    tune()
    assert serving(device=replace(GPU, index=1)) == "second width=2"
    for change in ({"name": "h200"}, {"sm_count": 60}, {"arch": "sm_80", "host_arch": "sm_90"}):
        assert serving(device=replace(GPU, **change)) == "first"
    assert serving(problem=replace(PROBLEM, n=256)) == "first"
    first, second = OP.kernels
    declining = replace(second, objections=lambda *_: ["no longer"])
    for later in ([first], [first, toy("second", 1)], [first, declining], [toy("first", 2), second]):
        assert serving(op_with(*later)) == "first"
    assert serving(op_with(toy("newer"), first, second)) == "newer"
    assert not caplog.records


def test_the_user_s_choice_comes_first(card):
    card.times = {"first width=2": 5.0}
    tune()
    assert serving(forced={"linear": "first"}) == "first" and not tune(forced={"linear": "first"})
    register_kernel("linear", "mine", linear, lambda *_: ["not this shape"])
    assert serving() == "first width=2"
    register_kernel("linear", "mine", linear)
    TunedTable().clear()
    assert serving() == "mine" and not tune()


@pytest.mark.parametrize(
    "entry", [None, [], {"winner": "second width=2"}, {"rule": 1, "winner": []}, b"{", b"\xff"]
)
def test_a_spoilt_entry_is_passed_over(card, empty_cache, caplog, entry):
    card.times = {"second width=2": 5.0}
    tune()
    (file,) = (empty_cache / "tuned").iterdir()
    file.write_bytes(entry) if isinstance(entry, bytes) else Store("tuned", "outcome").write(file.stem, entry)
    assert serving() == "first" and not caplog.records


def test_the_first_format_stays_readable(card, empty_cache):
    """Never change this entry or its key: users have such files."""
    key = "05b7fd83fea0ae7c262476b03c6f4df5ca42cdcf39f28158f9df05d1202f8146"
    outcome = {
        "rule": "first width=1",
        "winner": "first width=3",
        "measured_with": "",
        "from_a_later_release": 1,
    }
    outcome |= {"rule_microseconds": 2.0, "winner_microseconds": 1.0}
    checksum = "bd8128ef66a60fc8e146a0415642107ee1a564d40e95006fd529d66f92ed56c7"
    (empty_cache / "tuned").mkdir(parents=True)
    entry = {"format": 1, "outcome": outcome, "checksum": checksum}
    (empty_cache / f"tuned/{key}.json").write_text(json.dumps(entry))
    assert _key(GPU, OP, PROBLEM) == key and serving() == "first width=3"


def test_a_cache_that_cannot_be_written_is_an_error(card, empty_cache):
    empty_cache.mkdir()
    (empty_cache / "tuned").touch()
    with pytest.raises(EightfoldError, match="EIGHTFOLD_CACHE_DIR"):
        tune()


def test_eightfold_ops_use_the_winners():

    op, problem = op_with(toy("first", 1, 2)), linear_problem(1, 128, 128, torch.float32)
    outcome = Outcome("first width=1", "first width=2", 2.0, 1.0, "")
    TunedTable().write(find_device("cpu"), op, replace(problem, constant_weight=True), outcome)
    assert bind_on_demand(op, problem, CPU.torch).tuned


def test_a_crash_while_being_timed_costs_only_that_candidate(forked_trials):
    def build_badly(problem, device, tiling=None):
        return (lambda *arguments: 2 * linear(*arguments)) if tiling == Tiling(2) else linear

    def stopwatch(token_counts, job):
        time = {"": 10.0, "width=2": 1.0, "width=4": 8.0}.get(job.kernel.tiling) or os.abort()
        return [time] * len(token_counts)

    op = op_with(toy("first", 1, 2, 3, 4, build=build_badly))
    with (
        closing(Trials(CPU, quiet=True)) as trials,
        mock.patch("eightfold.dispatch.trial.judge._MAX_COMPILERS", 1),
    ):
        (contest,) = Tuner(bound(op, CPU)[0], 8192, trials, stopwatch).run()
    assert (
        "relative error" in contest.faults["first width=2"] and "crashed" in contest.faults["first width=3"]
    )
    assert serving(op, CPU) == "first width=4"


SWITCHING = op_with(toy("first", 1, 2, 3, served_tilings=lambda *_: map(Tiling, (1, 2))), toy("second", 1))


def test_a_kernel_that_picks_a_tiling_for_each_call_serves_only_if_each_passes(card):
    card.verdicts = {"first width=2": Verdict("wrong"), "first width=3": Verdict("never served")}
    binding = bound(SWITCHING)[1]
    assert binding.kernel.name == "second"
    assert binding.set_aside == {"first": ["with the tiling width=2, wrong"]}


def test_one_tiling_must_beat_that_kernel_at_many_token_counts(card):
    problem = replace(PROBLEM, tokens=BUCKETS[-1])
    card.times = dict.fromkeys(("first", "first width=2", "second"), (10.0,) * 8)
    card.times |= {"first width=1": (9.0,) * 8, "first width=3": (5.0, 11.0, *(5.0,) * 6)}
    (contest,) = tune(SWITCHING, problem=problem)
    assert contest.token_counts == [513, 762, 1132, 1682, 2499, 3712, 5514, 8192]
    assert (contest.outcome.rule, contest.outcome.winner) == ("first", "first width=1")
    assert serving(SWITCHING, problem=problem) == "first width=1"


def test_a_winner_over_the_one_tiling_that_hopper_s_gemm_had_in_the_first_release_still_serves(card):
    problem = linear_problem(513, 4096, 4096, torch.bfloat16)
    rule = "cuda_sm90 consumers=2,width=128,panels=2,cluster=1,stages=3"
    winner = "cuda_sm90 consumers=2,width=160,panels=1,cluster=2,stages=5"
    assert serving(LINEAR, problem=problem) == "cuda_sm90"
    TunedTable().write(GPU, LINEAR, problem, Outcome(rule, winner, 2.0, 1.0, ""))
    assert serving(LINEAR, problem=problem) == winner


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if any(k.tilings for k in op.kernels)])
def test_the_first_tiling_on_offer_is_the_rule_s_own(name):
    op, device, launches = OPS[name], absent_device("h100"), []
    unchecked = {kernel.name for kernel in op.kernels if kernel.tilings}

    def record(*arguments, **options):
        launches.append(repr([value for value in (*arguments, options) if isinstance(value, int | dict)]))

    with (
        mock.patch("eightfold.kernels.common.nvrtc._compile", lambda *recipe: (record(dict(recipe[2])), "")),
        mock.patch("eightfold.kernels.gemm.triton._gemm", mock.MagicMock(__getitem__=lambda *_: record)),
        mock.patch("eightfold.kernels.gemm.four_bit.permute._arrange"),
    ):
        problems = [linear_problem(tokens, 1024, 2048, torch.bfloat16) for tokens in (1, 16, 64, 512, 4096)]
        problems.append(linear_problem(64, 1024, 2048, torch.bfloat16, **vars(MXFP4)))
        for problem in problems:
            if name.startswith("grouped"):
                problem = GroupedProblem(**vars(problem), **MIXTURE)
            for kernel in op.kernels:
                if kernel.tilings and not kernel.objections(problem, device):
                    own, *others = map(kernel.tiled, kernel.tilings(problem, device))
                    labels = {each.label for each in (own, *others)}
                    if kernel.variants(problem, device):
                        labels.add(kernel.name)
                    assert set(choices(kernel, problem, device)) == labels
                    launches.clear()
                    for variant in (kernel, own, *others[-1:]):
                        compile_only(Job(op, variant, problem, device))
                    assert launches[0] == launches[1], kernel.name
                    assert not others or (launches[2] == launches[0]) == (others[-1].label == own.label)
                    unchecked.discard(kernel.name)
    assert not unchecked


def test_a_mixture_is_timed_with_all_its_experts_in_use():
    problem = GroupedProblem(**vars(PROBLEM), **MIXTURE)
    arguments = GROUPED_LINEAR.typical_inputs(problem, 32, False, Draw(0, CPU.torch))
    assert len(arguments[1]) == 8 and arguments[5].diff().min() > 0
    assert GROUPED_LINEAR.reference(*arguments).isfinite().all()


def test_on_a_gpu_every_candidate_passes_and_is_timed(gpu, half):
    problem = linear_problem(32, 1024, 1024, half)
    with closing(Trials(gpu, quiet=True)) as trials:
        settle = partial(Plan.settle, bind_all=lambda plan: plan.bind(LINEAR, problem), trials=trials)
        settle(untuned := Plan(gpu, tuned=False))
        (contest,) = Tuner(untuned, 8192, trials).run()
        settle(tuned := Plan(gpu))
    assert not contest.faults and len(contest.timings) > 1
    assert tuned.bind(LINEAR, problem).tuned == (contest.outcome.winner != contest.rule)
