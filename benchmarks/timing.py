"""What the kernel benchmarks share."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import closing

import torch

from eightfold.dispatch import Device, Plan
from eightfold.dispatch.trials import Trials


def settled_plan(device: Device, bind_all: Callable[[Plan], object]) -> Plan:
    plan = Plan(device)
    with closing(Trials(device)) as trials:
        plan.settle(bind_all, trials)
    return plan


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """A call's mean time in a CUDA graph of them all; the median of five replays."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / len(calls))
    return statistics.median(times)
