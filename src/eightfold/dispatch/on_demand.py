"""Binding without an engine, for `eightfold.ops`: a problem on its first call, or many problems at once."""

import atexit
import math
import threading
from collections.abc import Callable
from contextlib import closing
from functools import cache
from time import monotonic

import torch

from eightfold.dispatch.hardware.cards import find_device
from eightfold.dispatch.op import Kernel, Op, Problem
from eightfold.dispatch.plan import Binding, Plan
from eightfold.dispatch.registry import candidates
from eightfold.dispatch.trial.judge import Trials

# Seconds before each new attempt at a trial that could not run. The last delay repeats.
_RETRY_DELAYS = (0, 10, 30, 100, 300)

_one_trial_at_a_time = threading.Lock()


def bind_on_demand(op: Op, problem: Problem, device: torch.device) -> Binding:
    """The first call on a problem runs its trial. Registering another kernel causes a new choice."""
    return _choice(op, problem, device, candidates(op)).binding()


def bind_together(bind_all: Callable[[Plan], object], device: torch.device) -> Plan:
    """Settles a plan with its trials in one batch. No trial process outlives the call."""
    plan = Plan(find_device(str(device)))
    with _one_trial_at_a_time, closing(Trials(plan.device)) as trials:
        plan.settle(bind_all, trials)
    return plan


class _Choice:
    """The kernel for one problem. It is chosen again as long as a better kernel's trial could not run."""

    def __init__(self, op: Op, problem: Problem, device: torch.device) -> None:
        self._op = op
        self._problem = problem
        self._device = device
        # The last one serves. Earlier ones stay alive, because a CUDA graph may hold their code and buffers.
        self._bindings: list[Binding] = []
        self._attempts = 0
        self._retry_at = math.inf

    def binding(self) -> Binding:
        if self._needs_trial():
            with _one_trial_at_a_time:
                if self._needs_trial():  # another thread may have run it meanwhile
                    self._choose()
        return self._bindings[-1]

    def _needs_trial(self) -> bool:
        if not self._bindings:
            return True
        return monotonic() >= self._retry_at and not _is_capturing(self._device)

    def _choose(self) -> None:
        trials = _trials(self._device)
        plan = Plan(trials.device)
        plan.settle(lambda plan: plan.bind(self._op, self._problem), trials)
        binding = plan.bind(self._op, self._problem)
        if not self._bindings or binding.kernel.label != self._bindings[-1].kernel.label:
            self._bindings.append(binding)

        delay = _RETRY_DELAYS[min(self._attempts, len(_RETRY_DELAYS) - 1)]
        self._retry_at = monotonic() + delay if plan.provisional else math.inf
        self._attempts += 1


@cache
def _choice(op: Op, problem: Problem, device: torch.device, kernels: tuple[Kernel, ...]) -> _Choice:
    """`kernels` is only part of the cache's key."""
    return _Choice(op, problem, device)


@cache
def _trials(device: torch.device) -> Trials:
    """The trial process stays alive for the next shape, and exits by itself once it is idle."""
    trials = Trials(find_device(str(device)), quiet=True)
    atexit.register(trials.close)
    return trials


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
