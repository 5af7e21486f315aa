"""Finding the fastest kernel and tiling for each GEMM of a plan. All of them run in the trial process."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from operator import truediv
from statistics import geometric_mean, median
from typing import NamedTuple

from eightfold.bench.timing import cold_copies, microseconds
from eightfold.dispatch import Binding, Draw, Kernel, Plan
from eightfold.dispatch.trial.compare import map_tensors
from eightfold.dispatch.trial.fingerprint import fingerprint
from eightfold.dispatch.trial.judge import Trials
from eightfold.dispatch.trial.run import Job
from eightfold.dispatch.trial.verdicts import Timed
from eightfold.dispatch.tuned import Outcome, TunedTable, choices
from eightfold.errors import EightfoldError
from eightfold.kernels.gemm.four_bit.op import FourBitProblem
from eightfold.kernels.gemm.op import LinearProblem
from eightfold.kernels.moe.op import GroupedProblem
from eightfold.kernels.rowwise.op import QUANTIZE, QuantizeProblem

_MARGIN = 1.04  # by which a winner must be faster than the rule's choice
_NOISE = 1.01  # by which it may seem slower at some token count
_WITHIN_REACH = 1.25  # of the fastest; a slower kernel's tilings are not worth compiling
_MOST_TILINGS = 8
_REMATCHES = 3

Times = tuple[float, ...]  # microseconds, at each token count
Stopwatch = Callable[[Sequence[int], Job], Times]


def time_on_gpu(token_counts: Sequence[int], job: Job) -> Times:
    problem, run = job.problem, job.kernel.build(job.problem, job.device)
    make_inputs, times = job.op.typical_inputs or job.op.make_inputs, []
    for tokens in token_counts:
        turns = [make_inputs(problem, tokens, job.kernel.takes_fp8, Draw(0, job.device.torch))]
        if isinstance(problem, LinearProblem):
            shape = problem.n, problem.k // 2 if isinstance(problem, FourBitProblem) else problem.k
            size = problem.matrices * math.prod(shape) * (1 if problem.block else problem.dtype.itemsize)
            turns += [
                map_tensors(lambda t: t.clone() if t.shape[-2:] == shape else t, turns[0])  # noqa: B023
                for _ in range(cold_copies(size) - 1)
            ]
        times.append(microseconds([partial(run, *arguments) for arguments in turns]))
    return tuple(times)


class Lap(NamedTuple):
    """One candidate's times."""

    bare: Times
    quantizing: Times  # with the launch that quantizes its input, if it takes FP8

    @property
    def typical(self) -> float:
        return geometric_mean(self.quantizing)

    def beats(self, other: "Lap") -> bool:
        """It must also hold its own bare: the kernel before it often quantizes at almost no cost."""
        worst = max(map(truediv, self.bare + self.quantizing, other.bare + other.quantizing))
        return self.typical * _MARGIN <= other.typical and worst <= _NOISE


@dataclass
class Contest:
    """All that is known about one problem. Candidates go by the names that `choices` gives them."""

    binding: Binding
    token_counts: list[int]
    kernels: dict[str, Kernel]  # each under its own tiling; the rule's choice is first
    tilings: dict[str, dict[str, Kernel]]  # for each of those, its others
    laps: dict[str, Lap] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    outcome: Outcome | None = None  # stays None if the rule's choice could not be timed

    @property
    def rule(self) -> str:
        return next(iter(self.kernels))


class Tuner:
    """`plan` is settled, and holds the rules' choices. `most_tokens` ends the last bucket."""

    def __init__(
        self, plan: Plan, most_tokens: int, trials: Trials, stopwatch: Stopwatch = time_on_gpu
    ) -> None:
        self._device, self._trials, self._stopwatch = plan.device, trials, stopwatch
        self._table = TunedTable()
        self._quantization: dict[tuple[object, ...], Times | None] = {}
        found = (self._contest(binding, most_tokens) for binding in plan if _is_ours_to_tune(binding, plan))
        self.contests = sorted(
            (contest for contest in found if len(contest.kernels) > 1 or contest.tilings[contest.rule]),
            key=lambda contest: (_shape(contest), contest.token_counts),
        )

    def recall(self) -> None:
        """Takes over the stored outcomes that were measured with the same libraries and kernels."""
        for contest in self.contests:
            outcome = self._table.read(self._device, contest.binding.op, contest.binding.problem)
            if outcome and (outcome.rule, outcome.measured_with) == (contest.rule, self._stamp(contest)):
                contest.outcome = outcome

    def run(self) -> Iterator[Contest]:
        """Yields each open contest once its outcome is stored. Trials go in batches, to compile at once."""
        pending = [contest for contest in self.contests if contest.outcome is None]
        self._try([(contest, contest.kernels) for contest in pending])
        for _, group in groupby(pending, _shape):
            alike = list(group)
            for contest in alike:
                self._race(contest, contest.kernels)
            promising = [(contest, _promising_tilings(contest)) for contest in alike]
            self._try(promising)
            for contest, tilings in promising:
                self._race(contest, tilings)
                self._decide(contest)
                yield contest

    def _contest(self, binding: Binding, most_tokens: int) -> Contest:
        problem, kernels, tilings = binding.problem, {}, {}
        for kernel in sorted(binding.op.kernels, key=lambda kernel: kernel != binding.kernel):
            if kernel.name not in binding.set_aside and not kernel.objections(problem, self._device):
                (own, _), *others = islice(choices(kernel, problem, self._device).items(), _MOST_TILINGS)
                kernels[own], tilings[own] = kernel, dict(others)
        low = problem.tokens.low
        high = max(min(problem.tokens.high or most_tokens, most_tokens), low)
        between = [math.isqrt(low * high)] if high > 4 * low else []
        return Contest(binding, sorted({low, *between, high}), kernels, tilings)

    def _job(self, contest: Contest, kernel: Kernel) -> Job:
        return Job(contest.binding.op, kernel, contest.binding.problem, self._device)

    def _try(self, entries: list[tuple[Contest, dict[str, Kernel]]]) -> None:
        flat = [(contest, *entry) for contest, kernels in entries for entry in kernels.items()]
        verdicts = self._trials.judge([self._job(contest, kernel) for contest, _, kernel in flat])
        for (contest, name, kernel), verdict in zip(flat, verdicts, strict=True):
            if verdict.fault or not (verdict.capturable and kernel.capturable):
                contest.faults[name] = verdict.fault or "cannot be captured in a CUDA graph"

    def _race(self, contest: Contest, kernels: dict[str, Kernel]) -> None:
        for name, kernel in kernels.items():
            if lap := self._lap(contest, name, kernel):
                contest.laps[name] = lap

    def _lap(self, contest: Contest, name: str, kernel: Kernel) -> Lap | None:
        if name in contest.faults:
            return None
        result = self._trials.time(self._job(contest, kernel), partial(self._stopwatch, contest.token_counts))
        if not isinstance(result, Timed):
            contest.faults[name] = f"while being timed, {result.fault}"
            return None
        bare = tuple(result.microseconds)
        # Among kernels that all take FP8, quantizing would only blur the differences.
        if not kernel.takes_fp8 or all(other.takes_fp8 for other in contest.kernels.values()):
            return Lap(bare, bare)
        if (extra := self._time_to_quantize(contest)) is None:
            contest.faults[name] = "the quantization of its input could not be timed"
            return None
        return Lap(bare, tuple(map(sum, zip(bare, extra, strict=True))))

    def _time_to_quantize(self, contest: Contest) -> Times | None:
        gemm = contest.binding.problem
        assert isinstance(gemm, LinearProblem)
        problem = QuantizeProblem(dtype=gemm.dtype, width=gemm.k)
        spread = gemm.top_k if isinstance(gemm, GroupedProblem) and not gemm.x_per_token else 1
        rows = [tokens * spread for tokens in contest.token_counts]
        if (key := (problem, *rows)) not in self._quantization:
            plan = Plan(self._device)
            plan.settle(lambda plan: plan.bind(QUANTIZE, problem), self._trials)
            kernel = plan.bind(QUANTIZE, problem).kernel
            result = self._trials.time(
                Job(QUANTIZE, kernel, problem, self._device), partial(self._stopwatch, rows)
            )
            self._quantization[key] = tuple(result.microseconds) if isinstance(result, Timed) else None
        return self._quantization[key]

    def _decide(self, contest: Contest) -> None:
        rule, laps = contest.rule, contest.laps
        if rule not in laps:
            return
        faster = (name for name, lap in laps.items() if lap.beats(laps[rule]))
        winner = min(faster, key=lambda name: laps[name].typical, default=rule)
        if winner != rule and not self._wins_rematch(contest, winner):
            winner = rule
        outcome = Outcome(rule, winner, laps[rule].typical, laps[winner].typical, self._stamp(contest))
        if not self._table.write(self._device, contest.binding.op, contest.binding.problem, outcome):
            raise EightfoldError(
                "The cache folder cannot be written, so no winner would be kept. Set EIGHTFOLD_CACHE_DIR."
            )
        contest.outcome = outcome

    def _wins_rematch(self, contest: Contest, name: str) -> bool:
        """The best of many times is partly luck, and clocks drift. So the two take turns, afresh."""
        kernels = contest.kernels | {k: v for others in contest.tilings.values() for k, v in others.items()}
        laps: dict[str, list[Lap]] = {contest.rule: [], name: []}
        for turn in [*laps] * _REMATCHES:
            if (lap := self._lap(contest, turn, kernels[turn])) is None:
                return False
            laps[turn].append(lap)
        for turn, own in laps.items():
            contest.laps[turn] = Lap(
                _medians([lap.bare for lap in own]), _medians([lap.quantizing for lap in own])
            )
        return contest.laps[name].beats(contest.laps[contest.rule])

    def _stamp(self, contest: Contest) -> str:
        return hashlib.sha256(
            repr((self._device.versions, fingerprint(contest.binding.kernel))).encode()
        ).hexdigest()


def _is_ours_to_tune(binding: Binding, plan: Plan) -> bool:
    """A GEMM's problem says all that its speed depends on. Attention's leaves out the contexts."""
    chosen_by_user = binding.kernel.third_party or binding.op.name in plan.forced
    return isinstance(binding.problem, LinearProblem) and not (chosen_by_user or binding.is_last_resort)


def _shape(contest: Contest) -> str:
    return contest.binding.problem.describe()


def _promising_tilings(contest: Contest) -> dict[str, Kernel]:
    if contest.rule not in contest.laps:
        return {}
    reach = _WITHIN_REACH * min(lap.typical for lap in contest.laps.values())
    near = (name for name, lap in contest.laps.items() if lap.typical <= reach)
    return {name: kernel for own in near for name, kernel in contest.tilings[own].items()}


def _medians(repeats: list[Times]) -> Times:
    return tuple(map(median, zip(*repeats, strict=True)))
