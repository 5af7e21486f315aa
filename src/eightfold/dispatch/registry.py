"""Third-party kernels, from `register_kernel` and from entry points."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import metadata
from operator import methodcaller
from typing import Any

from torch import Tensor

from eightfold.console import notice
from eightfold.dispatch.hardware.device import Device
from eightfold.dispatch.op import Alias, Kernel, Op, Problem, Run
from eightfold.dispatch.trial.compare import map_tensors
from eightfold.errors import summarize

Objections = Callable[[Any, Device], Any]
PrivateFeatures = Callable[[Any], list[str]]

_registered: dict[str, dict[str, Kernel]] = {}
entry_point_packages: set[str] = set()
_entry_points_seen = False


def register(op: Op | Alias, name: str, run: Run, objections: Objections | None) -> None:
    """A second kernel of the same name replaces the first, as when a notebook's cell is run again."""
    _load_entry_points()
    private_features: PrivateFeatures = methodcaller("private_features")
    if isinstance(op, Alias):
        run = partial(_with_arguments, op.arguments, run)
        private_features = op.private_features
    collect = partial(_collect_objections, private_features, objections)
    kernel = Kernel(name, collect, partial(_build, run), third_party=True)
    _registered.setdefault(op.name, {})[name] = kernel


def candidates(op: Op | Alias) -> tuple[Kernel, ...]:
    """Registered kernels in registration order, then the built-in ones whose names they did not take."""
    _load_entry_points()
    registered = _registered.get(op.name, {})
    return (*registered.values(), *(kernel for kernel in op.kernels if kernel.name not in registered))


def any_registered() -> bool:
    return bool(registered_kernels())


def registered_kernels() -> dict[str, dict[str, Kernel]]:
    """The registry itself: by op name, and then by kernel name."""
    _load_entry_points()
    return _registered


def _load_entry_points() -> None:
    global _entry_points_seen
    if _entry_points_seen:
        return
    _entry_points_seen = True  # set first, because each entry point calls `register`
    for entry in metadata.entry_points(group="eightfold.kernels"):
        try:
            entry_point_packages.add(entry.module.partition(".")[0])
            with redirect_stdout(sys.stderr):  # standard output is for results
                entry.load()()
        except (Exception, SystemExit) as error:  # a broken plug-in must not stop the engine
            notice(f"The kernels of entry point {entry.name!r} are left out: {summarize(error)}")


def _with_arguments(convert: Callable[..., tuple[Any, ...]], run: Run, *arguments: Any) -> Any:
    return run(*convert(*arguments))


def _collect_objections(
    private_features: PrivateFeatures, objections: Objections | None, problem: Problem, device: Device
) -> list[str]:
    if features := private_features(problem):
        return [f"only built-in kernels are offered {' and '.join(features)}"]
    try:
        reasons = objections(problem, device) if objections else None
        if not reasons:
            return []
        return [reasons] if isinstance(reasons, str) else [str(reason) for reason in reasons]
    except Exception as error:
        return [f"its objections raised {summarize(error)}"]


def _build(run: Run, problem: Problem, device: Device) -> Run:
    return lambda *arguments: map_tensors(_contiguous_and_aligned, run(*arguments))


def _contiguous_and_aligned(tensor: Tensor) -> Tensor:
    """The next kernel was tried on contiguous, aligned inputs, and would misread a transposed view."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
