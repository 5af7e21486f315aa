"""The plan: which kernel serves each problem, and why each better one was set aside."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

from eightfold.console import COLUMNS, notice, wrap
from eightfold.dispatch.hardware.device import Device
from eightfold.dispatch.libraries import location
from eightfold.dispatch.op import Bucket, Kernel, Op, Problem, Run, no_objections
from eightfold.dispatch.registry import any_registered, candidates
from eightfold.dispatch.trial.fingerprint import fingerprint
from eightfold.dispatch.trial.judge import Trials
from eightfold.dispatch.trial.run import Job
from eightfold.dispatch.trial.verdicts import Verdict
from eightfold.dispatch.tuned import TunedTable
from eightfold.errors import EightfoldError, summarize

REFERENCE = "reference"
UNFUSED = "unfused"  # in the table, for a fusion whose stages are bound one by one


@dataclass(eq=False)
class Binding:
    """The kernel chosen for one problem. A chain keeps this, and calls `run` once the plan is settled."""

    op: Op
    problem: Problem
    kernel: Kernel
    set_aside: dict[str, list[str]]  # kernel name -> reasons
    verdict: Verdict | None = None  # None if it has had no trial
    tuned: bool = False  # `eightfold tune` found it faster than the rule's choice
    failed: list[str] = field(default_factory=list)  # those of `set_aside` that failed a trial or the canary
    run: Run = field(init=False)

    @property
    def op_name(self) -> str:
        """The name by which users know the op for this problem."""
        return self.op.named_for(self.problem).name

    @property
    def is_last_resort(self) -> bool:
        return self.kernel.name in (REFERENCE, UNFUSED)

    @property
    def capturable(self) -> bool:
        return self.kernel.capturable and (self.verdict is None or self.verdict.capturable)


class Row(NamedTuple):
    """A line of the plan's table."""

    op: str
    problem: str
    tokens: str
    kernel: str
    check: str  # "tried", "compiled" or "-"
    set_aside: dict[str, list[str]]
    tuned: str | None  # the winner with its tiling, where `eightfold tune` chose it
    failed: list[str]


class Plan:
    """`str(plan)` is a table of the choices, and `plan.table(verbose=True)` adds every reason.

    `forced` maps an op's name to the kernel that must serve it. `unfused` names fusions that are turned off.
    Without `tuned`, the winners of `eightfold tune` are left out.
    """

    def __init__(
        self,
        device: Device,
        forced: Mapping[str, str] | None = None,
        unfused: Collection[str] = (),
        *,
        tuned: bool = True,
    ) -> None:
        self.device = device
        self.forced = forced or {}
        self._turned_off = unfused
        self._tuned = TunedTable() if tuned else None
        self._verdicts: dict[tuple[Op, str, Problem], Verdict] = {}
        self._banned: dict[tuple[str, str], str] = {}  # (op name, kernel label) -> reason
        self._broken_libraries: dict[str, str] = {}  # library -> reason
        self._forget_choices()

    def __iter__(self) -> Iterator[Binding]:
        """The bound kernels, and then the fusions that were set aside."""
        unfused = [row for key, row in self._unfused.items() if row and key not in self._bindings]
        return iter([*self._bindings.values(), *unfused])

    @property
    def provisional(self) -> bool:
        """A trial could not be held, as when memory ran out, so a new plan may choose a better kernel."""
        return any(not verdict.lasting for verdict in self._verdicts.values())

    def settle(self, bind_all: Callable[["Plan"], Any], trials: Trials | None) -> None:
        """Calls `bind_all` until every kernel that it is given has passed its trial, then builds them.

        Each round binds untried kernels as if they had passed, so that their trials run in one batch.
        """
        source_of = cache(fingerprint)  # cached only for this call, as a user's source files may change
        while True:
            self._forget_choices()
            bind_all(self)
            untried = [binding for binding in self if trials and self._needs_trial(binding, trials)]
            if not trials or not untried:
                break
            jobs = [Job(binding.op, binding.kernel, binding.problem, self.device) for binding in untried]
            verdicts = trials.judge(jobs, source_of)
            self._record(list(zip(untried, verdicts, strict=True)))
        self._require_forced()
        if self.device.absent:
            return
        for binding in self:
            try:
                binding.run = binding.kernel.build(binding.problem, self.device)
            except Exception as error:
                if not binding.kernel.library:
                    raise
                # The install broke after its verdict was cached.
                self._drop_library(binding, f"loading it raised {summarize(error)}")
                self.settle(bind_all, trials)
                return

    def choose(self, op: Op, problem: Problem) -> Binding:
        """The kernel that `bind` would give. Only a bound kernel is tried, built and listed."""
        key = op, problem
        choice = self._choices.get(key)
        if choice is None:
            choice = self._choices[key] = self._first_without_objections(op, problem)
        return choice

    def bind(self, op: Op, problem: Problem) -> Binding:
        binding = self._bindings[op, problem] = self.choose(op, problem)
        return binding

    @property
    def may_have_user_kernels(self) -> bool:
        return bool(self.forced) or any_registered()

    def is_user_kernel(self, choice: Binding) -> bool:
        """Whether the user forced or registered this kernel."""
        return choice.kernel.third_party or self.forced.get(choice.op_name) == choice.kernel.name

    def has_kernel(self, fusion: Binding) -> bool:
        """A fusion's last resort is its stages. Its reference serves only if it is forced."""
        return not fusion.is_last_resort or self.is_user_kernel(fusion)

    def note_unfused(self, fusion: Binding, reason: str | None = None) -> None:
        """Lists a fusion that is not used. `reason` is why its chosen kernel gives way, if it has one."""
        op = fusion.op
        problem = fusion.problem
        key = op, problem
        if key in self._unfused:
            return
        # Most cards have no kernel for most fusions, which needs no line in the table.
        if op.name not in self.forced and all(
            kernel.objections(problem, self.device) for kernel in candidates(op)
        ):
            self._unfused[key] = None
            return
        set_aside = fusion.set_aside | ({fusion.kernel.name: [reason]} if reason else {})
        never_run = replace(_reference_of(op), name=UNFUSED, capturable=True)
        self._unfused[key] = Binding(op, problem, never_run, set_aside, failed=fusion.failed)

    def ban(self, binding: Binding, reason: str) -> None:
        """Sets a kernel aside for its whole op. It takes effect when the plan is settled again."""
        self._refuse_if_forced(binding, reason)
        self._banned[binding.op_name, binding.kernel.label] = reason

    @contextmanager
    def wrapped(self, wrapper: Callable[..., Any]) -> Iterator[None]:
        """Inside, every call of a bound kernel becomes `wrapper(binding, its run, *arguments)`."""
        originals = {binding: binding.run for binding in self}
        for binding, run in originals.items():
            binding.run = partial(wrapper, binding, run)
        try:
            yield
        finally:
            for binding, run in originals.items():
                binding.run = run

    def _forget_choices(self) -> None:
        self._choices: dict[tuple[Op, Problem], Binding] = {}
        self._bindings: dict[tuple[Op, Problem], Binding] = {}
        self._unfused: dict[tuple[Op, Problem], Binding | None] = {}

    @staticmethod
    def _needs_trial(binding: Binding, trials: Trials) -> bool:
        return not binding.is_last_resort and binding.verdict is None and trials.applies_to(binding.kernel)

    def _first_without_objections(self, op: Op, problem: Problem) -> Binding:
        named = op.named_for(problem)
        forced = self.forced.get(named.name)
        if forced == REFERENCE:
            return Binding(op, problem, _reference_of(op), {})
        is_turned_off = op.name in self._turned_off
        set_aside: dict[str, list[str]] = {}
        failed = []
        for kernel in sorted(candidates(named), key=lambda kernel: kernel.name != forced):
            if kernel.library and not location(kernel.library) and kernel.name != forced:
                continue  # not worth a line in the table
            verdict, fault = self._record_of(op, kernel, problem)
            if objections := kernel.objections(problem, self.device):
                set_aside[kernel.name] = objections
            elif fault:
                set_aside[kernel.name] = [fault]
                failed.append(kernel.name)
            elif is_turned_off and kernel.name != forced:
                set_aside[kernel.name] = ["turned off in compilation_config"]
            else:
                binding = Binding(op, problem, kernel, set_aside, verdict, failed=failed)
                return binding if forced or kernel.third_party else self._retuned(binding)
        return Binding(op, problem, _reference_of(op), set_aside, failed=failed)

    def _record_of(self, op: Op, kernel: Kernel, problem: Problem) -> tuple[Verdict | None, str | None]:
        """The kernel's verdict, and the fault or ban that rules it out, if any."""
        verdict = self._verdicts.get((op, kernel.label, problem))
        op_name = op.named_for(problem).name
        ban = self._banned.get((op_name, kernel.name)) or self._banned.get((op_name, kernel.label))
        library_fault = self._broken_libraries.get(kernel.library)
        trial_fault = verdict.fault if verdict else None
        return verdict, ban or library_fault or trial_fault

    def _retuned(self, rule: Binding) -> Binding:
        """The stored winner in place of the rule's choice. It needs a trial like any other kernel."""
        op = rule.op
        problem = rule.problem
        winner = self._tuned.winner(self.device, op, problem, rule.kernel) if self._tuned else None
        if winner is None:
            return rule
        verdict, fault = self._record_of(op, winner, problem)
        if fault or (verdict and not verdict.capturable):
            rule.set_aside[winner.label] = [fault or "cannot be captured in a CUDA graph"]
            if fault:
                rule.failed.append(winner.label)
            return rule
        beaten = {} if winner.name == rule.kernel.name else {rule.kernel.name: ["slower when tuned"]}
        return Binding(op, problem, winner, rule.set_aside | beaten, verdict, tuned=True, failed=rule.failed)

    def _record(self, results: list[tuple[Binding, Verdict]]) -> None:
        """Keeps the verdicts, and gives one notice for each kernel that failed."""
        failures: dict[tuple[str, str], list[tuple[Binding, Verdict]]] = {}
        for binding, verdict in results:
            self._verdicts[binding.op, binding.kernel.label, binding.problem] = verdict
            if verdict.fault:
                failures.setdefault((binding.op_name, binding.kernel.label), []).append((binding, verdict))
        for (op, kernel), failed in failures.items():
            binding, verdict = max(failed, key=lambda failure: failure[1].whole_op)
            reason = f"{verdict.fault} (log: {verdict.log})" if verdict.log else str(verdict.fault)
            if verdict.broken_library:
                self._drop_library(binding, reason)
                continue
            self._refuse_if_forced(binding, reason)
            if verdict.whole_op:
                self.ban(binding, str(verdict.fault))
            extent = "every problem" if verdict.whole_op else f"{len(failed)} problem(s)"
            notice(f"The {op} kernel {kernel!r} is set aside for {extent}: {reason}")

    def _drop_library(self, binding: Binding, reason: str) -> None:
        """Sets aside all the kernels of a library that does not load, with one notice."""
        self._refuse_if_forced(binding, reason)
        library = binding.kernel.library
        if library not in self._broken_libraries:
            self._broken_libraries[library] = reason
            notice(f"The kernels of {library} are set aside: {reason}")

    def _refuse_if_forced(self, binding: Binding, reason: str) -> None:
        if self.forced.get(binding.op_name) == binding.kernel.name:
            raise EightfoldError(
                f"The forced {binding.op_name} kernel {binding.kernel.name!r} failed on "
                f"{binding.problem.describe()}: {reason}. Without --kernel, the next one would serve."
            )

    def _require_forced(self) -> None:
        """A forced kernel may decline some problems, as an FP8 kernel declines a 16-bit head, but not all."""
        for op, name in self.forced.items():
            bindings = [binding for binding in self if binding.op_name == op]
            declined = [binding.set_aside[name] for binding in bindings if binding.kernel.name != name]
            if declined and len(declined) == len(bindings):
                raise EightfoldError(
                    f"The forced {op} kernel {name!r} cannot serve: {'; '.join(declined[0])}."
                )
            if declined or not bindings:
                served = len(bindings) - len(declined)
                notice(f"The forced {op} kernel {name!r} serves {served} of {len(bindings)} problems.")

    def rows(self, *, verbose: bool = True) -> Iterator[Row]:
        """Neighbouring buckets with the same outcome share a row.

        Without `verbose`, `set_aside` has only the kernels that failed, and the user's own.
        """

        def outcome(binding: Binding) -> Row:
            problem = binding.problem
            shape = f"{problem.describe()}, {str(problem.dtype).removeprefix('torch.')}"
            check = "-"
            if binding.verdict:
                check = "compiled" if self.device.absent else "tried"
            tuned = binding.kernel.label if binding.tuned else None
            set_aside = binding.set_aside if verbose else self._unexpected_reasons(binding)
            return Row(
                binding.op_name, shape, "", binding.kernel.name, check, set_aside, tuned, binding.failed
            )

        ordered = sorted(self, key=lambda binding: (*outcome(binding)[:2], binding.problem.tokens.low))
        for row, alike in groupby(ordered, outcome):
            buckets = [binding.problem.tokens for binding in alike]
            yield row._replace(tokens=str(Bucket(buckets[0].low, buckets[-1].high)))

    def _unexpected_reasons(self, binding: Binding) -> dict[str, list[str]]:
        named = binding.op.named_for(binding.problem)
        registered = [kernel.name for kernel in candidates(named) if kernel.third_party]
        shown = {*binding.failed, *registered, self.forced.get(binding.op_name)}
        return {name: reasons for name, reasons in binding.set_aside.items() if name in shown}

    def failures(self) -> list[str]:
        """The kernels that failed a trial or the canary, each as "KERNEL for OP"."""
        return sorted({f"{name} for {binding.op_name}" for binding in self for name in binding.failed})

    def table(self, *, verbose: bool = False) -> str:
        """What serves and what failed. With `verbose`, also why each other kernel was set aside."""
        headline = f"Kernels on {self.device}: {describe_failures(self.failures())}."
        return "\n".join([wrap(headline), *_table_lines(list(self.rows(verbose=verbose)))])

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__


def describe_failures(failures: Collection[str]) -> str:
    return f"{len(failures)} failed ({', '.join(failures)})" if failures else "none failed"


def _table_lines(rows: list[Row]) -> Iterator[str]:
    """An op is a heading over its problems. A reason goes under the row that it explains."""
    titles = ("tokens", "kernel", "check")

    def cells(row: Row) -> tuple[str, ...]:
        return row.tokens, f"{row.kernel} (tuned)" if row.tuned else row.kernel, row.check

    widths = [max(map(len, column)) for column in zip(titles, *map(cells, rows), strict=True)]
    left_over = max(COLUMNS - sum(width + 2 for width in widths), COLUMNS // 3)
    title = "op and problem"
    problem_width = min(max([len(title), *(len(row.problem) + 2 for row in rows)]), left_over)

    def line(first: str, others: tuple[str, ...]) -> str:
        return "  ".join([first.ljust(problem_width), *map(str.ljust, others, widths)]).rstrip()

    yield line(title, titles)
    for op, of_op in groupby(rows, lambda row: row.op):
        yield op
        for problem, of_problem in groupby(of_op, lambda row: row.problem):
            *above, label = wrap(problem, "  ", problem_width).splitlines()
            yield from above
            for row in of_problem:
                yield line(label, cells(row))
                label = ""
                for name, reasons in row.set_aside.items():
                    prefix = "      FAILED " if name in row.failed else "      "
                    yield wrap(f"{name}: {'; '.join(reasons)}", prefix)


def _reference_of(op: Op) -> Kernel:
    return Kernel(REFERENCE, no_objections, lambda *_: op.reference, capturable=op.reference_capturable)
