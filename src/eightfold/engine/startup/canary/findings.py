"""Faults that the canary finds, and how every rank learns of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from eightfold.dispatch import Binding, Plan, Run
from eightfold.errors import summarize
from eightfold.parallel.control_plane import ControlPlane


class Disagreement(Exception):
    """`culprit` is None where no kernel could be blamed."""

    def __init__(self, culprit: Binding | None, reason: str) -> None:
        super().__init__(reason)
        self.culprit = culprit


class _Finding(NamedTuple):
    position: int  # in the step; the earliest fault is the cause of the later ones
    rank: int
    kernel: list[str] | None  # the culprit's op and label
    reason: str


class Findings:
    """A rank must finish a step in which the others wait for it, so it only notes a fault there."""

    def __init__(self, plan: Plan, control: ControlPlane) -> None:
        self.control = control
        self._plan = plan
        self._first: _Finding | None = None

    def report(self, culprit: Binding | None, reason: str, position: int = 0) -> None:
        """With one rank, raises Disagreement at once. With several, `raise_if_any` does that later."""
        if not self.control.group.communicates:
            raise Disagreement(culprit, reason)
        if self._first is None:
            kernel = _kernel_of(culprit) if culprit else None
            self._first = _Finding(position, self.control.group.rank, kernel, reason)

    def raise_if_any(self) -> None:
        """Raises the same Disagreement on all ranks, if any of them has reported one."""
        findings = [_Finding(*finding) for finding in self.control.exchange(self._first) if finding]
        if findings:
            earliest = min(findings)
            culprit = next(
                (binding for binding in self._plan if _kernel_of(binding) == earliest.kernel), None
            )
            raise Disagreement(culprit, f"{earliest.reason} (on rank {earliest.rank})")

    @contextmanager
    def blaming_kernels(self) -> Iterator[None]:
        """Inside, an exception from a kernel is reported under its name."""

        def call(binding: Binding, run: Run, *arguments: Any) -> Any:
            try:
                return run(*arguments)
            except Exception as error:
                if binding.is_last_resort or isinstance(error, torch.OutOfMemoryError | MemoryError):
                    raise
                self.report(binding, f"raised {summarize(error)}")
            return binding.op.reference(*arguments)

        with self._plan.wrapped(call):
            yield


def _kernel_of(binding: Binding) -> list[str]:
    return [binding.op_name, binding.kernel.label]
