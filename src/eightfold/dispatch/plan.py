"""The plan: which kernel serves each problem, and why each better one was set aside."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from eightfold.dispatch.device import Device
from eightfold.dispatch.op import Bucket, Kernel, Op, Problem, Run

REFERENCE = "reference"
UNFUSED = "unfused"


@dataclass(eq=False)
class Binding:
    """The kernel chosen for one problem. Layers keep this and call `run`."""

    op: Op
    problem: Problem
    kernel: Kernel
    run: Run
    set_aside: dict[str, list[str]] = field(default_factory=dict)  # kernel name -> reasons


class Plan:
    """Binds each problem once, at load. `str(plan)` is a table of the choices."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._bindings: dict[tuple[Op, Problem], Binding] = {}

    def bind(self, op: Op, problem: Problem) -> Binding:
        if (op, problem) not in self._bindings:
            self._bindings[op, problem] = self._choose(op, problem)
        return self._bindings[op, problem]

    def __iter__(self) -> Iterator[Binding]:
        return iter(self._bindings.values())

    def _choose(self, op: Op, problem: Problem) -> Binding:
        set_aside = {}
        for kernel in op.kernels:
            if not (objections := kernel.objections(problem, self.device)):
                break
            set_aside[kernel.name] = objections
        else:
            kernel = self._last_resort(op)
        return Binding(op, problem, kernel, kernel.build(problem, self.device), set_aside)

    def _last_resort(self, op: Op) -> Kernel:
        if (unfused := op.unfused) is None:
            return Kernel(REFERENCE, _none, lambda *_: op.reference, capturable=op.reference_capturable)
        return Kernel(UNFUSED, _none, lambda problem, _: unfused(problem, lambda *part: self.bind(*part).run))

    def __str__(self) -> str:
        table = [("op", "problem", "tokens", "kernel", "set aside"), *self._rows()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        return "\n".join([f"Kernels on {self.device}", *lines])

    __repr__ = __str__

    def _rows(self) -> Iterator[tuple[str, ...]]:
        """Neighbouring buckets with the same outcome share a row; each further reason gets its own."""

        def outcome(binding: Binding) -> tuple[str, str, str, list[str]]:
            problem = binding.problem
            shape = f"{problem.describe()}, {str(problem.dtype).removeprefix('torch.')}"
            reasons = [f"{name}: {'; '.join(why)}" for name, why in binding.set_aside.items()]
            return binding.op.name, shape, binding.kernel.name, reasons

        ordered = sorted(self, key=lambda binding: (*outcome(binding)[:2], binding.problem.tokens.low))
        for (op, shape, kernel, reasons), alike in groupby(ordered, outcome):
            buckets = [binding.problem.tokens for binding in alike]
            yield op, shape, str(Bucket(buckets[0].low, buckets[-1].high)), kernel, "".join(reasons[:1])
            yield from (("", "", "", "", reason) for reason in reasons[1:])


def _none(problem: Problem, device: Device) -> list[str]:
    return []
