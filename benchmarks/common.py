"""What the kernel benchmarks share."""

from collections.abc import Callable
from contextlib import closing

from eightfold.dispatch import Device, Plan
from eightfold.dispatch.trial.judge import Trials


def settled_plan(device: Device, bind_all: Callable[[Plan], object]) -> Plan:
    plan = Plan(device)
    with closing(Trials(device)) as trials:
        plan.settle(bind_all, trials)
    return plan
