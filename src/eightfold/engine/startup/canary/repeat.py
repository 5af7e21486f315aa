"""Finding out why a step gave other bits the second time, or in a CUDA graph.

The step runs twice more, and every result is kept. The first kernel whose results differ is to blame.

A sum over ranks need not repeat: NCCL may add in another order each time. That is no fault, but it changes
the input of every later kernel. So the second run goes on with the first run's sums.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from eightfold.console import notice
from eightfold.dispatch import Binding, Plan, Run
from eightfold.dispatch.trial.compare import map_tensors, mismatch, same_bits
from eightfold.engine.runner.graphs import Graphs
from eightfold.engine.runner.runner import Runner
from eightfold.engine.runner.shapes import Shape
from eightfold.engine.sequence import Chunk
from eightfold.engine.startup.canary.findings import Findings
from eightfold.parallel import Group, Pending

_SUM_ROUNDINGS = 4  # units in the last place by which the order of addition may move a sum


class _Result(NamedTuple):
    # A kernel's result, what this rank adds to a sum, or that sum.
    source: Binding | Literal["addend", "sum"]
    value: Any


class RepeatCheck:
    def __init__(
        self, runner: Runner, plan: Plan, findings: Findings, forward: Callable[[Shape], Tensor]
    ) -> None:
        self._runner = runner
        self._plan = plan
        self._findings = findings
        self._forward = forward
        self._group = findings.control.group
        self._sums_vary = False

    def explain(self, shape: Shape, chunks: list[Chunk], in_graph: bool) -> None:
        """Reports what is to blame for the step that the buffer holds, unless it is the order of a sum."""
        reason = (
            "gives other bits in a CUDA graph than outside it" if in_graph else "gives other bits each time"
        )
        first = self._replay(shape, chunks) if in_graph else self._run(shape)
        second = self._run(shape, sums=(value for source, value in first if source == "sum"))
        suspect: tuple[Binding | None, int] | None = None  # the first kernel that differs, and its position
        for position, ((source, ours), (_, theirs)) in enumerate(zip(first, second, strict=True)):
            if same_bits(ours, theirs):
                if source == "addend":
                    suspect = None  # only unused rows differed, such as those of other ranks' experts
            elif isinstance(source, Binding):
                suspect = suspect or (None if source.is_last_resort else source, position)
            elif source == "sum" and _differ_by_rounding(ours, theirs):
                self._sums_vary = True
            else:
                suspect = suspect or (None, position)
                break
        if suspect:
            culprit, position = suspect
            self._findings.report(culprit, reason, position)
        # Nothing may have differed this time. With one rank that is a fault all the same. With several, a sum
        # that seldom varies explains it, unless the step came from a graph, which may hold a stale input.
        seen_to_vary = any(self._findings.control.exchange(self._sums_vary))
        if not self._group.communicates or (in_graph and not seen_to_vary):
            self._findings.report(None, reason, len(first))
        elif not (seen_to_vary or suspect):
            notice("A step of the canary gave other bits once, and not again. The order of a sum may vary.")

    def _run(self, shape: Shape, sums: Iterator[Tensor] | None = None) -> list[_Result]:
        """Every result of one eager step. The model goes on with `sums`, if given, in place of its own."""
        results: list[_Result] = []

        def keep_result(binding: Binding, run: Run, *arguments: Any) -> Any:
            result = run(*arguments)
            results.append(_Result(binding, map_tensors(torch.clone, result)))
            return result

        def keep_addend(addend: Tensor) -> Tensor:
            results.append(_Result("addend", addend.clone()))
            return addend

        def keep_sum(total: Tensor) -> Tensor:
            results.append(_Result("sum", total.clone()))
            return total if sums is None else total.copy_(next(sums))

        with self._plan.wrapped(keep_result), _around_each_sum(self._group, keep_addend, keep_sum):
            self._forward(shape)
        return results

    def _replay(self, shape: Shape, chunks: list[Chunk]) -> list[_Result]:
        """The same from a graph. It is captured over padding like the real one, so it goes stale alike."""
        results: list[_Result] = []

        def step(shape: Shape) -> Tensor:
            results[:] = self._run(shape)
            return torch.empty(0)

        graphs: Graphs[Shape, Tensor] = Graphs()
        try:
            self._runner.buffer.fill(shape, [])
            graphs.capture([shape], step)
            self._runner.buffer.fill(shape, chunks)
            graphs.replay(shape)
            return [_Result(source, map_tensors(torch.clone, value)) for source, value in results]
        finally:
            graphs.clear()  # NCCL cannot shut down while a graph holds its collectives


def _differ_by_rounding(ours: Tensor, theirs: Tensor) -> bool:
    return mismatch(ours, theirs, _SUM_ROUNDINGS * torch.finfo(ours.dtype).eps) is None


@contextmanager
def _around_each_sum(
    group: Group, before: Callable[[Tensor], Tensor], after: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Inside, every collective that adds has its input passed through `before`, and its result `after`."""

    def blocking(collective: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return after(collective(before(x)))

    def overlapped(start: Callable[[Tensor], Pending], x: Tensor) -> Pending:
        pending = start(before(x))
        return Pending(lambda: after(pending.wait()))

    wrappers: dict[str, Callable[..., Any]] = {
        "all_reduce": blocking,
        "reduce_scatter": blocking,
        "start_reduce_scatter": overlapped,
    }
    originals = {name: getattr(group, name) for name in wrappers}
    for name, wrapper in wrappers.items():
        setattr(group, name, partial(wrapper, originals[name]))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(group, name, original)
