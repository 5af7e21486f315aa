"""Chooses the draft length that gives the most tokens a second, by what recent steps yielded and cost."""

import math
import random
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from eightfold.config.speculative_config import SpeculativeConfig
from eightfold.console import notice
from eightfold.engine.speculative.counts import DraftCounts

_TIMINGS = 3  # a length's cost is the median of so many steps
# Drafts are verified a step after they are made, and the host runs a step ahead of the device. So the time
# between two steps is only that of one length after this many steps of it.
_SETTLING_STEPS = 2
_PROBE_STEPS = _SETTLING_STEPS + _TIMINGS
_PROBE_BUDGET = 0.005  # the share of the time that probing one worse length may lose
_LEAST_SLOWDOWN = 0.1  # assumed of any length but the best, so that probes stay apart
_MEMORY = 0.98  # what is left of an acceptance count's weight after a step

_DRAFTS_BEFORE_NOTICE = 200
_POOR_ACCEPTANCE = 0.05


@dataclass
class _Acceptance:
    """How often the draft at one position is accepted, given that all before it were."""

    accepted: float = 0.5
    reached: float = 1.0
    step: int = 0  # when it was last updated

    def add(self, is_accepted: bool, step: int) -> None:
        weight = _MEMORY ** (step - self.step)
        self.accepted = weight * self.accepted + is_accepted
        self.reached = weight * self.reached + 1
        self.step = step


@dataclass
class _Batch:
    """What is known of one padded batch size. Its dicts are by draft length."""

    seconds: dict[int, deque[float]] = field(
        default_factory=lambda: defaultdict(partial(deque, maxlen=_TIMINGS))
    )
    last_used: dict[int, int] = field(default_factory=dict)
    # From the latest catch-up of a draft model, until `_SETTLING_STEPS` steps later.
    resume_seconds: dict[int, float] = field(default_factory=dict)
    steps: int = 0
    length: int = 0
    probe_ends: int = 0

    def catch_up_steps(self, length: int) -> float:
        """What it last cost to resume drafting at this length, in steps without drafts."""
        if length not in self.resume_seconds or 0 not in self.seconds:
            return 0
        return max(self.resume_seconds[length] / statistics.median(self.seconds[0]) - _SETTLING_STEPS, 0)


class _CatchUp(NamedTuple):
    """The step in which a draft model resumed drafting."""

    batch: int  # padded
    length: int
    step: int
    time: float


class DraftPolicy:
    """`largest_batches` says how many sequences a step can verify at each draft length."""

    def __init__(
        self,
        config: SpeculativeConfig,
        largest_batches: Mapping[int, int],
        pad_batch: Callable[[int], int],
        context: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.counts = DraftCounts.zeros(config.max_draft_tokens)
        self.context = context  # the longest that a sequence may get with its draft
        self.draft_falls_behind = config.draft_falls_behind
        self._config = config
        self._largest_batches = largest_batches
        self._pad_batch = pad_batch
        self._clock = clock
        self._acceptance = [_Acceptance() for _ in range(config.max_draft_tokens)]
        self._batches: dict[int, _Batch] = defaultdict(_Batch)
        self._steps = 0
        self._last_step: tuple[int, int] | None = None  # its padded batch and its length, if it can be timed
        self._last_step_time = 0.0
        self._equal_steps = 0
        self._catch_up: _CatchUp | None = None
        self._forced_rates = config.forced_rates
        self._random = random.Random(0)

    def draft_lengths(self, batch: int, longest: int) -> list[int]:
        """Those up to `longest` that a step of this batch can verify, longest first. The last is 0."""
        fitting = [length for length, largest in self._largest_batches.items() if batch <= largest]
        return [*sorted((length for length in fitting if length <= longest), reverse=True), 0]

    def choose(self, batch: int) -> int:
        """How many tokens the next step drafts for each of its sequences."""
        fixed = self._config.fixed_length(batch)
        if fixed is not None:
            return self.draft_lengths(batch, fixed)[0]
        known = self._batches[self._pad_batch(batch)]
        known.steps += 1
        if known.steps >= known.probe_ends:
            self._choose_anew(known, self.draft_lengths(batch, self._config.max_draft_tokens))
        known.last_used[known.length] = known.steps
        return known.length

    def accept_limit(self, num_draft_tokens: int) -> int:
        """The most draft tokens that one sequence may accept. With forced rates, it accepts all those."""
        if self._forced_rates is None:
            return num_draft_tokens
        luck = self._random.random()
        return sum(rate > luck for rate in self._forced_rates[:num_draft_tokens])

    def record_step(self, batch: int, verified: int, drafted: int, catches_up: bool = False) -> None:
        """Call it as each step that only decodes is scheduled."""
        now = self._clock()
        self._finish_timings(now)
        padded_batch = self._pad_batch(batch)
        step = (padded_batch, drafted) if verified == drafted else None
        self._equal_steps = self._equal_steps + 1 if step == self._last_step else 1
        self._last_step = step
        self._last_step_time = now
        if catches_up:
            self._catch_up = _CatchUp(padded_batch, drafted, self._steps, now)
        self._steps += 1

    def record_untimed_step(self) -> None:
        """Call it for any other step, or if there is none, so that its time counts for no draft length."""
        self._finish_timings(self._clock())
        self._last_step = None
        self._catch_up = None
        self._steps += 1

    def record_result(self, verified: int, proposed: int, accepted: int) -> None:
        """Of one sequence. `proposed` is less than `verified` where the method had no draft to give."""
        for position in range(min(accepted + 1, verified)):
            self._acceptance[position].add(position < accepted, self._steps)
        if proposed:
            self.counts.add(proposed, accepted)
            if self.counts.num_drafts == _DRAFTS_BEFORE_NOTICE:
                self._notice_poor_acceptance()

    def _finish_timings(self, now: float) -> None:
        if self._last_step and self._equal_steps >= _SETTLING_STEPS:
            batch, length = self._last_step
            self._batches[batch].seconds[length].append(now - self._last_step_time)
        catch_up = self._catch_up
        if catch_up and self._steps == catch_up.step + _SETTLING_STEPS:
            self._batches[catch_up.batch].resume_seconds[catch_up.length] = now - catch_up.time

    def _choose_anew(self, known: _Batch, lengths: list[int]) -> None:
        """Takes the fastest length, unless another is due for a probe. Worse ones are probed more rarely."""
        speeds = {
            length: self._expected_tokens(length) / statistics.median(seconds)
            for length, seconds in known.seconds.items()
        }
        best = max(speeds, key=speeds.__getitem__, default=0)
        known.length = best
        for length in lengths:
            slowdown = 1 - speeds[length] / speeds[best] if length in speeds else 0
            steps_lost_by_probe = _PROBE_STEPS * max(slowdown, _LEAST_SLOWDOWN)
            if best == 0:
                steps_lost_by_probe += known.catch_up_steps(length)
            steps_between_probes = steps_lost_by_probe / _PROBE_BUDGET
            steps_since_use = known.steps - known.last_used.get(length, -math.inf)
            if length != best and steps_since_use > steps_between_probes:
                known.length = length
                known.probe_ends = known.steps + _PROBE_STEPS
                return

    def _expected_tokens(self, length: int) -> float:
        rates = [each.accepted / each.reached for each in self._acceptance[:length]]
        return 1 + sum(accumulate(rates, mul))

    def _notice_poor_acceptance(self) -> None:
        rate = self.counts.accepted_by_position[0] / self.counts.num_drafts
        has_weights = self._config.method != "ngram"
        if rate < _POOR_ACCEPTANCE and has_weights and self._forced_rates is None:
            notice(
                f"Only {rate:.1%} of the first {self.counts.num_drafts} drafts began with the right token. "
                "The draft may not fit this model: check that it was trained for it."
            )
