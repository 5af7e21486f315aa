"""Checking and timing, in child processes: a peer that crashes or hangs costs only its own column."""

import multiprocessing
import os
import re
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.versus.peers import Absent, Prepared, deepgemm
from benchmarks.versus.report import Results
from benchmarks.versus.rows import Entrant, GemmRow, Row, all_rows
from eightfold.bench.timing import Replay, cold_copies
from eightfold.dispatch import Device, Plan
from eightfold.dispatch.hardware.cards import find_device
from eightfold.dispatch.trial.compare import mismatch
from eightfold.dispatch.trial.judge import Trials
from eightfold.errors import EightfoldError, summarize

_TOLERANCE = 0.02  # in each row and each column
_ROUNDS = 5
# The power limit moves the clock by more than the few percent that these rows look for.
_ROUNDS_FOR_ODD_M = 41
_LARGE_M, _COPIES_AT_LARGE_M = 512, 12
_PATIENCE = 120  # seconds for one entrant's turn
_MOST_COMPILERS = 12
# This process never starts CUDA, so its children can be forks, which need not import PyTorch again.
_processes = multiprocessing.get_context("fork")


class Selection(NamedTuple):
    arch: str | None
    pattern: str

    def resolve(self) -> tuple[Device, list[Row]]:
        device = find_device("cuda", self.arch)
        return device, [row for row in all_rows(device) if re.search(self.pattern, str(row))]


def _settled_plan(device: Device, rows: list[Row]) -> Plan:
    plan = Plan(device)
    with closing(Trials(device)) as trials:
        plan.settle(lambda plan: [row.bind(plan) for row in rows], trials)
    return plan


def warm_up(selection: Selection) -> None:
    """Fills the caches on disk: our trials in one batch, and beside them DeepGEMM's compiles."""
    lanes = min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)
    tasks = [lambda: _settled_plan(*selection.resolve())]
    tasks += [partial(_compile_deepgemm, selection, lane, lanes) for lane in range(lanes)]
    children = [_processes.Process(target=_quietly, args=(task,)) for task in tasks]
    for child in children:
        child.start()
    for child in children:
        child.join(10 * _PATIENCE)
        child.kill()


def _quietly(task: Callable[[], object]) -> None:
    with suppress(Exception):  # the measurement meets the same error, and reports it
        task()


def _compile_deepgemm(selection: Selection, lane: int, lanes: int) -> None:
    device, rows = selection.resolve()
    for row in [row for row in rows if row.suite in ("gemm", "unseen") and device.fp8][lane::lanes]:
        call, cold = deepgemm(row.operands(device, row.m), quantizes=False)
        call(*cold)
    torch.cuda.synchronize()


def measure(selection: Selection) -> Iterator[Results]:
    """Yields the results so far after each row."""
    results: Results = {"rows": [], "lost": {}}
    while True:
        ours, theirs = _processes.Pipe(duplex=False)
        child = _processes.Process(target=_measure_rest, args=(selection, results, theirs))
        child.start()
        theirs.close()
        running, fate = None, f"hung for {_PATIENCE} s"
        try:
            while ours.poll(_PATIENCE if running else None):
                match ours.recv():
                    case "running", running:
                        pass
                    case "setup", setup:
                        results |= setup
                    case "row", row:
                        results["rows"].append(row)
                        yield results
                    case "failed", fate:
                        break
                    case "done", _:
                        return
        except EOFError:
            child.join()
            fate = f"ended its process with status {child.exitcode}"
        finally:
            child.kill()
            child.join()
        if running is None:
            raise EightfoldError(f"The benchmark cannot go on: {fate}")
        results["lost"][running[0]] = f"{fate}, on {running[1]}"


@torch.inference_mode()
def _measure_rest(selection: Selection, results: Results, parent: Connection) -> None:
    try:
        device, rows = selection.resolve()
        plan = _settled_plan(device, rows)
        parent.send(("setup", {"device": str(device), "versions": dict(device.versions)}))
        # The public ops take no --arch.
        with mock.patch("eightfold.dispatch.on_demand.find_device", return_value=device):
            for row in rows[len(results["rows"]) :]:
                parent.send(("row", _measure_row(row, plan, results["lost"], parent)))
        parent.send(("done", None))
    except Exception as error:
        parent.send(("failed", str(error) if isinstance(error, EightfoldError) else summarize(error)))


def _measure_row(row: Row, plan: Plan, lost: dict[str, str], parent: Connection) -> dict[str, Any]:
    """A cell holds microseconds, or the reason why there are none."""
    cells: dict[str, dict[str, float | str]] = {}
    replays: list[tuple[Entrant, Replay, list[float]]] = []
    copies: dict[int, list[torch.Tensor]] = {}  # entrants that take the same tensor share its copies

    for entrant in list(row.entrants(plan)):
        parent.send(("running", (entrant.name, str(row))))
        ready = f"lost: {lost[entrant.name]}" if entrant.name in lost else _checked(entrant)
        if isinstance(ready, str):
            cells.setdefault(entrant.measure, {})[entrant.name] = ready
            continue
        call, cold = ready
        count = cold_copies(sum(tensor.nbytes for tensor in cold))
        if isinstance(row, GemmRow) and row.m >= _LARGE_M:
            count = min(count, _COPIES_AT_LARGE_M)
        for tensor in cold:
            if id(tensor) not in copies:
                copies[id(tensor)] = [tensor, *(tensor.clone() for _ in range(count - 1))]
        turns = zip(*(copies[id(tensor)] for tensor in cold), strict=True)
        replays.append((entrant, Replay([partial(call, *turn) for turn in turns]), []))

    # All take turns, in an order that shifts, so that the card's power limit slows each alike.
    for round_ in range(_ROUNDS_FOR_ODD_M if row.suite == "odd" else _ROUNDS):
        first = round_ % _ROUNDS * len(replays) // _ROUNDS
        for entrant, replay, times in replays[first:] + replays[:first]:
            parent.send(("running", (entrant.name, str(row))))
            times.append(replay.microseconds())
    parent.send(("running", None))
    for entrant, _, times in replays:
        cells.setdefault(entrant.measure, {})[entrant.name] = round(statistics.median(times), 3)
    kernels = [binding.kernel.name + " (tuned)" * binding.tuned for binding in row.bind(plan)]
    return {"name": str(row), **asdict(row), "kernels": kernels, "microseconds": cells}


def _checked(entrant: Entrant) -> Prepared | str:
    """What it prepared, if that gives a right answer; or else the reason."""
    faults = []
    try:
        call, cold = prepared = entrant.prepare()
        result = call(*cold)
        for answer in entrant.right_answers:
            faults.append(mismatch(result, answer, _TOLERANCE))
            if faults[-1] is None:
                return prepared
    except Absent as error:
        if not faults:
            return f"absent: {error}"
    except Exception as error:
        torch.cuda.synchronize()  # raises if the fault has spoilt this process
        return f"failed: {summarize(error)}"
    return f"wrong: {faults[0]}"
