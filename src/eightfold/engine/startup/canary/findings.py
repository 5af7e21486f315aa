"""What goes wrong while a loaded model is tried, and how all ranks come to hear of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from eightfold.dispatch import Binding, Plan, Run
from eightfold.errors import summarize
from eightfold.parallel.control_plane import ControlPlane


class Disagreement(Exception):
    """`culprit` is None where no kernel could be blamed."""

    def __init__(self, culprit: Binding | None, reason: str) -> None:
        super().__init__(reason)
        self.culprit = culprit


class Findings:
    """A rank must finish a step in which the others wait for it, so it only notes a fault there."""

    def __init__(self, plan: Plan, control: ControlPlane) -> None:
        self._plan, self.control = plan, control
        self._first: tuple[int, tuple[str, str] | None, str] | None = None

    def report(self, culprit: Binding | None, reason: str, position: int = 0) -> None:
        """Raises at once on a rank that is alone. Among ranks' findings, the lowest `position` counts."""
        if not self.control.group.communicates:
            raise Disagreement(culprit, reason)
        kernel = (culprit.op.name, culprit.kernel.label) if culprit else None
        self._first = self._first or (position, kernel, reason)

    def raise_if_any(self) -> None:
        """Raises the same Disagreement on all ranks, if any of them has reported one."""
        found = [
            (own[0], rank, *own[1:]) for rank, own in enumerate(self.control.exchange(self._first)) if own
        ]
        if found:
            _, rank, kernel, reason = min(found)
            named = (b for b in self._plan if [b.op.name, b.kernel.label] == kernel)
            raise Disagreement(next(named, None), f"{reason} (on rank {rank})")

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
