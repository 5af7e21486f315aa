"""Makes sure that all ranks have the same GPUs, software, model, verdicts and plan."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from eightfold.dispatch import Device, Kernel, Plan
from eightfold.dispatch.trial.fingerprint import fingerprint, release_digest
from eightfold.dispatch.trial.judge import Trials
from eightfold.dispatch.trial.run import Job
from eightfold.dispatch.trial.verdicts import Verdict
from eightfold.engine.startup.model_spec import ModelSpec
from eightfold.errors import EightfoldError
from eightfold.parallel.control_plane import ControlPlane


def require_same_setup(control: ControlPlane, spec: ModelSpec) -> None:
    """Only rank 0 runs trials, so all that a verdict depends on must match, except for the driver."""
    device = spec.device
    libraries = ", ".join(" ".join(version) for version in device.versions if version[0] != "driver")
    model = hashlib.sha256(repr((spec.config, spec.scheme)).encode()).hexdigest()
    facts = {
        # Compared first, because another release may describe the same GPU or model differently.
        "releases of Eightfold": f"source {release_digest()[:12]}",
        "cards": f"{device} with {device.sm_count} SMs" if device.is_gpu else str(device),
        "libraries": libraries,
        "models": f"config {model[:8]}",
    }
    first, *others = control.exchange(facts)
    for rank, theirs in enumerate(others, 1):
        for kind in facts:
            if theirs[kind] != first[kind]:
                remedy = " CUDA_VISIBLE_DEVICES chooses among them." if kind == "cards" else ""
                raise EightfoldError(
                    f"Ranks need like {kind}, but rank 0 has {first[kind]} and rank {rank} has "
                    f"{theirs[kind]}.{remedy}"
                )


class SharedTrials(Trials):
    """Runs only the trials whose verdict is not in `verdicts`, and adds the new ones to it."""

    def __init__(self, device: Device, verdicts: dict[str, dict[str, Any]], *, quiet: bool) -> None:
        super().__init__(device, quiet=quiet)
        self._known = verdicts

    def judge(self, jobs: list[Job], source_of: Callable[[Kernel], str] = fingerprint) -> list[Verdict]:
        keys = {job: f"{job.op.name} {job.kernel.label} {job.problem}" for job in jobs}
        unknown = [job for job in jobs if keys[job] not in self._known]
        for job, verdict in zip(unknown, super().judge(unknown, source_of), strict=True):
            self._known[keys[job]] = asdict(verdict)
        return [Verdict(**self._known[keys[job]]) for job in jobs]


def require_same_plan(control: ControlPlane, plan: Plan) -> None:
    """Ranks must bind the same kernel to a problem. With unequal shards, not all have each problem."""
    bindings = {f"{binding.op.name} {binding.problem}": binding for binding in plan}
    labels = {key: binding.kernel.label for key, binding in bindings.items()}
    for rank, theirs in enumerate(control.exchange(labels)):
        for key, binding in bindings.items():
            if key in theirs and theirs[key] != labels[key]:
                raise EightfoldError(
                    f"For {binding.op_name} on {binding.problem.describe()}, rank {control.group.rank} chose "
                    f"{binding.kernel.label!r} and rank {rank} {theirs[key]!r}. Register the same kernels on "
                    "every machine."
                )
