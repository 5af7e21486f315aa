"""The winners that `eightfold tune` found. Each overrides a default choice, so any may be missing."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields

from eightfold.dispatch.hardware.device import Device
from eightfold.dispatch.op import TUNED_AS, Kernel, Op, Problem
from eightfold.dispatch.store import Store


@dataclass(frozen=True)
class Outcome:
    """`rule` and `winner` are keys of `choices`. Later releases may add fields, but must read these."""

    rule: str  # the default choice, which serves without tuning
    winner: str
    rule_microseconds: float
    winner_microseconds: float
    measured_with: str  # a digest of the libraries' versions and the kernels' source


def choices(kernel: Kernel, problem: Problem, device: Device) -> dict[str, Kernel]:
    """The kernel with each tiling that it offers, by label. The default tiling comes first."""
    try:
        tiled = [kernel.tiled(tiling) for tiling in kernel.tilings(problem, device)] if kernel.tilings else []
    except Exception:  # such as an import error, which the kernel's trial will report
        tiled = []
    if not tiled:
        return {kernel.name: kernel}
    if kernel.variants(problem, device):  # its default is no single tiling
        return {kernel.name: kernel} | {other.label: other for other in tiled}
    # The default tiling maps to the untiled kernel, whose verdict the engine already has.
    return {other.label: other for other in tiled} | {tiled[0].label: kernel}


def own_choice(kernel: Kernel, problem: Problem, device: Device) -> str:
    return next(iter(choices(kernel, problem, device)))


class TunedTable:
    """One entry for each GPU, op and problem."""

    def __init__(self) -> None:
        self._store = Store("tuned", "outcome")

    def read(self, device: Device, op: Op, problem: Problem) -> Outcome | None:
        entry = self._store.read(_key(device, op, problem))
        known = fields(Outcome)
        if isinstance(entry, dict) and all(type(entry.get(field.name)) is field.type for field in known):
            return Outcome(*(entry[field.name] for field in known))
        return None

    def write(self, device: Device, op: Op, problem: Problem, outcome: Outcome) -> bool:
        return self._store.write(_key(device, op, problem), asdict(outcome))

    def clear(self) -> int:
        return self._store.clear()

    def winner(self, device: Device, op: Op, problem: Problem, rule: Kernel) -> Kernel | None:
        """The kernel that beat the default, `rule`. A win over an earlier release's default is ignored.

        But a kernel that picks its tiling at each call has no one default. A win over any of its own counts.
        """
        outcome = self.read(device, op, problem)
        if not outcome or outcome.winner == outcome.rule:
            return None
        beat_a_tiling = rule.served_tilings and outcome.rule.partition(" ")[0] == rule.name
        if not beat_a_tiling and outcome.rule != own_choice(rule, problem, device):
            return None
        for kernel in op.kernels:
            if kernel.name == outcome.winner.partition(" ")[0] and not kernel.objections(problem, device):
                return choices(kernel, problem, device).get(outcome.winner)
        return None


def _key(device: Device, op: Op, problem: Problem) -> str:
    """Fields at their defaults are left out, so that a problem can gain a field and keep its key."""
    shape = {}
    for field in fields(problem):
        value = getattr(problem, field.name)
        if TUNED_AS in field.metadata:
            value = field.metadata[TUNED_AS](value)
        if value != field.default:
            shape[field.name] = value
    card = device.name, device.sm_count, device.arch, device.host_arch
    return hashlib.sha256(
        json.dumps([card, op.named_for(problem).name, shape], sort_keys=True, default=str).encode()
    ).hexdigest()
