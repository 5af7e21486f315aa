"""Finds the fastest kernel and tiling for each GEMM of a plan. Every candidate runs in the trial process.

"The rule's choice" is the kernel and tiling that the plan binds without tuning.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
from torch import Tensor

from eightfold.bench.timing import cold_copies, microseconds
from eightfold.dispatch import Binding, Draw, Kernel, Plan
from eightfold.dispatch.trial.compare import map_tensors
from eightfold.dispatch.trial.fingerprint import fingerprint
from eightfold.dispatch.trial.judge import Trials
from eightfold.dispatch.trial.run import Job
from eightfold.dispatch.trial.verdicts import Timed
from eightfold.dispatch.tuned import Outcome, TunedTable, choices
from eightfold.errors import EightfoldError
from eightfold.kernels.gemm.op import LinearProblem
from eightfold.kernels.moe.op import GroupedProblem
from eightfold.kernels.rowwise.op import QUANTIZE, QuantizeProblem

_MARGIN = 1.04  # a winner must be this much faster than the rule's choice
_NOISE = 1.01  # and at most this much slower at any token count
_PROMISING = 1.25  # a kernel's other tilings are only compiled if it is within this factor of the fastest
_MAX_TILINGS = 8
_COUNTS_AGAINST_SEVERAL_TILINGS = 8
_CONFIRMATIONS = 3  # how many more times a winner and the rule's choice are each timed

Times = tuple[float, ...]  # microseconds, at each token count
Stopwatch = Callable[[Sequence[int], Job], Times]


def time_on_gpu(token_counts: Sequence[int], job: Job) -> Times:
    problem = job.problem
    run = job.kernel.build(job.problem, job.device)
    make_inputs = job.op.typical_inputs or job.op.make_inputs
    times = []
    for tokens in token_counts:
        arguments = make_inputs(problem, tokens, job.kernel.takes_fp8, Draw(0, job.device.torch))
        copies = [arguments]
        if isinstance(problem, LinearProblem):
            copies += _with_cloned_weights(problem, arguments)
        times.append(microseconds([partial(run, *copy) for copy in copies]))
    return tuple(times)


def _with_cloned_weights(problem: LinearProblem, arguments: tuple[object, ...]) -> list[tuple[object, ...]]:
    """Copies of `arguments` that each have their own weight, enough to keep L2 cold."""
    columns = problem.k // 2 if problem.table else problem.k
    weight_bytes = problem.matrices * problem.format.size(problem.n, problem.k, problem.dtype)

    def clone_if_weight(tensor: Tensor) -> Tensor:
        return tensor.clone() if tensor.shape[-2:] == (problem.n, columns) else tensor

    return [map_tensors(clone_if_weight, arguments) for _ in range(cold_copies(weight_bytes) - 1)]


class Timing(NamedTuple):
    """One candidate's times."""

    bare: Times  # the kernel alone
    with_quantize: Times  # with the launch that quantizes its input, if it takes FP8

    @property
    def typical(self) -> float:
        return geometric_mean(self.with_quantize)

    def beats(self, other: "Timing") -> bool:
        """The bare times must not lose either, as the previous kernel often quantizes at almost no cost."""
        ours = self.bare + self.with_quantize
        theirs = other.bare + other.with_quantize
        worst = max(own / others for own, others in zip(ours, theirs, strict=True))
        return self.typical * _MARGIN <= other.typical and worst <= _NOISE


@dataclass
class Contest:
    """The candidates for one problem, and their results. They are keyed by the names from `choices`."""

    binding: Binding
    token_counts: list[int]
    kernels: dict[str, Kernel]  # each with its default tiling; the rule's choice is first
    tilings: dict[str, dict[str, Kernel]]  # the other tilings of each entry in `kernels`
    timings: dict[str, Timing] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    outcome: Outcome | None = None  # stays None if the rule's choice could not be timed

    @property
    def rule(self) -> str:
        return next(iter(self.kernels))


class Tuner:
    """`plan` is settled, and holds the rules' choices. `max_tokens` is the top of the last bucket."""

    def __init__(
        self, plan: Plan, max_tokens: int, trials: Trials, stopwatch: Stopwatch = time_on_gpu
    ) -> None:
        self._device = plan.device
        self._trials = trials
        self._stopwatch = stopwatch
        self._table = TunedTable()
        self._quantization: dict[tuple[object, ...], Times | None] = {}
        self.contests: list[Contest] = []
        for binding in plan:
            if _is_ours_to_tune(binding, plan):
                contest = self._contest(binding, max_tokens)
                if len(contest.kernels) > 1 or contest.tilings[contest.rule]:
                    self.contests.append(contest)
        self.contests.sort(key=lambda contest: (_shape(contest), contest.token_counts))

    def recall(self) -> None:
        """Reuses the stored outcomes that were measured with the same libraries and kernels."""
        for contest in self.contests:
            outcome = self._table.read(self._device, contest.binding.op, contest.binding.problem)
            if (
                outcome
                and outcome.rule == contest.rule
                and outcome.measured_with == self._software_digest(contest)
            ):
                contest.outcome = outcome

    def run(self) -> Iterator[Contest]:
        """Yields each undecided contest once it is stored. Trials are batched, to compile in parallel."""
        pending = [contest for contest in self.contests if contest.outcome is None]
        self._run_trials([(contest, contest.kernels) for contest in pending])
        for _, group in groupby(pending, _shape):
            same_shape = list(group)
            for contest in same_shape:
                self._time_candidates(contest, contest.kernels)
            promising = [(contest, _promising_tilings(contest)) for contest in same_shape]
            self._run_trials(promising)
            for contest, tilings in promising:
                self._time_candidates(contest, tilings)
                self._decide(contest)
                yield contest

    def _contest(self, binding: Binding, max_tokens: int) -> Contest:
        problem = binding.problem
        kernels = {}
        tilings = {}
        bound_first = sorted(binding.op.kernels, key=lambda kernel: kernel != binding.kernel)
        for kernel in bound_first:
            if kernel.name in binding.set_aside or kernel.objections(problem, self._device):
                continue
            variants = choices(kernel, problem, self._device)
            default_name, *other_names = islice(variants, _MAX_TILINGS)
            kernels[default_name] = kernel
            tilings[default_name] = {name: variants[name] for name in other_names}
        low = problem.tokens.low
        high = max(min(problem.tokens.high or max_tokens, max_tokens), low)
        between = [math.isqrt(low * high)] if high > 4 * low else []
        if binding.kernel.variants(problem, self._device):
            # One tiling must beat a choice that changes with the token count, so sample that count densely.
            between = np.geomspace(low, high, _COUNTS_AGAINST_SEVERAL_TILINGS).round().astype(int).tolist()
        return Contest(binding, sorted({low, *between, high}), kernels, tilings)

    def _job(self, contest: Contest, kernel: Kernel) -> Job:
        return Job(contest.binding.op, kernel, contest.binding.problem, self._device)

    def _run_trials(self, entries: list[tuple[Contest, dict[str, Kernel]]]) -> None:
        flat = [(contest, name, kernel) for contest, kernels in entries for name, kernel in kernels.items()]
        verdicts = self._trials.judge([self._job(contest, kernel) for contest, _, kernel in flat])
        for (contest, name, kernel), verdict in zip(flat, verdicts, strict=True):
            if verdict.fault or not (verdict.capturable and kernel.capturable):
                contest.faults[name] = verdict.fault or "cannot be captured in a CUDA graph"

    def _time_candidates(self, contest: Contest, kernels: dict[str, Kernel]) -> None:
        for name, kernel in kernels.items():
            timing = self._time_candidate(contest, name, kernel)
            if timing is not None:
                contest.timings[name] = timing

    def _time_candidate(self, contest: Contest, name: str, kernel: Kernel) -> Timing | None:
        if name in contest.faults:
            return None
        result = self._trials.time(self._job(contest, kernel), partial(self._stopwatch, contest.token_counts))
        if not isinstance(result, Timed):
            contest.faults[name] = f"while being timed, {result.fault}"
            return None
        bare = tuple(result.microseconds)
        # Among kernels that all take FP8, adding the quantization would only blur the differences.
        if not kernel.takes_fp8 or all(other.takes_fp8 for other in contest.kernels.values()):
            return Timing(bare, bare)
        extra = self._time_to_quantize(contest)
        if extra is None:
            contest.faults[name] = "the quantization of its input could not be timed"
            return None
        with_quantize = tuple(gemm + quantize for gemm, quantize in zip(bare, extra, strict=True))
        return Timing(bare, with_quantize)

    def _time_to_quantize(self, contest: Contest) -> Times | None:
        gemm = contest.binding.problem
        assert isinstance(gemm, LinearProblem)
        problem = QuantizeProblem(dtype=gemm.dtype, width=gemm.k)
        spread = gemm.top_k if isinstance(gemm, GroupedProblem) and not gemm.x_per_token else 1
        rows = [tokens * spread for tokens in contest.token_counts]
        key = (problem, *rows)
        if key not in self._quantization:
            plan = Plan(self._device)
            plan.settle(lambda plan: plan.bind(QUANTIZE, problem), self._trials)
            kernel = plan.bind(QUANTIZE, problem).kernel
            result = self._trials.time(
                Job(QUANTIZE, kernel, problem, self._device), partial(self._stopwatch, rows)
            )
            self._quantization[key] = tuple(result.microseconds) if isinstance(result, Timed) else None
        return self._quantization[key]

    def _decide(self, contest: Contest) -> None:
        rule = contest.rule
        timings = contest.timings
        if rule not in timings:
            return
        faster = (name for name, timing in timings.items() if timing.beats(timings[rule]))
        winner = min(faster, key=lambda name: timings[name].typical, default=rule)
        if winner != rule and not self._confirm_winner(contest, winner):
            winner = rule
        outcome = Outcome(
            rule, winner, timings[rule].typical, timings[winner].typical, self._software_digest(contest)
        )
        if not self._table.write(self._device, contest.binding.op, contest.binding.problem, outcome):
            raise EightfoldError(
                "The cache folder cannot be written, so no winner would be kept. Set EIGHTFOLD_CACHE_DIR."
            )
        contest.outcome = outcome

    def _confirm_winner(self, contest: Contest, name: str) -> bool:
        """Times `name` and the rule's choice again in turns, as the best of many times is partly luck.

        Taking turns also cancels any drift in the GPU's clock speed.
        """
        kernels = dict(contest.kernels)
        for tilings in contest.tilings.values():
            kernels.update(tilings)
        repeats: dict[str, list[Timing]] = {contest.rule: [], name: []}
        for _ in range(_CONFIRMATIONS):
            for candidate, timings in repeats.items():
                timing = self._time_candidate(contest, candidate, kernels[candidate])
                if timing is None:
                    return False
                timings.append(timing)
        for candidate, timings in repeats.items():
            bare = _medians([timing.bare for timing in timings])
            with_quantize = _medians([timing.with_quantize for timing in timings])
            contest.timings[candidate] = Timing(bare, with_quantize)
        return contest.timings[name].beats(contest.timings[contest.rule])

    def _software_digest(self, contest: Contest) -> str:
        software = (self._device.versions, fingerprint(contest.binding.kernel))
        return hashlib.sha256(repr(software).encode()).hexdigest()


def _is_ours_to_tune(binding: Binding, plan: Plan) -> bool:
    """Only GEMMs are tuned. Attention's speed depends on context lengths, which are not in its problem."""
    chosen_by_user = binding.kernel.third_party or binding.op_name in plan.forced
    return isinstance(binding.problem, LinearProblem) and not (chosen_by_user or binding.is_last_resort)


def _shape(contest: Contest) -> str:
    return contest.binding.problem.describe()


def _promising_tilings(contest: Contest) -> dict[str, Kernel]:
    if contest.rule not in contest.timings:
        return {}
    limit = _PROMISING * min(timing.typical for timing in contest.timings.values())
    tilings = {}
    for name, timing in contest.timings.items():
        if timing.typical <= limit:
            tilings.update(contest.tilings[name])
    return tilings


def _medians(repeats: list[Times]) -> Times:
    return tuple(map(median, zip(*repeats, strict=True)))
