"""Other people's kernels."""

from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from typing import Any

from torch import Tensor

from eightfold.console import notice
from eightfold.dispatch.compare import map_tensors
from eightfold.dispatch.device import Device
from eightfold.dispatch.op import Kernel, Op, Problem, Run
from eightfold.errors import summarize

Objections = Callable[[Any, Device], Any]

_registered: dict[str, dict[str, Kernel]] = {}


def register(op: Op, name: str, run: Run, objections: Objections | None) -> None:
    """A second kernel of the same name replaces the first, as when a notebook's cell is run again."""
    kernel = Kernel(name, partial(_ask, objections), partial(_build, run), third_party=True)
    _registered.setdefault(op.name, {})[name] = kernel


def candidates(op: Op) -> tuple[Kernel, ...]:
    """Registered kernels in the order in which they came, then the built-in ones."""
    _load_entry_points()
    return (*_registered.get(op.name, {}).values(), *op.kernels)


@cache
def _load_entry_points() -> None:
    for entry in metadata.entry_points(group="eightfold.kernels"):
        try:
            entry.load()()
        except Exception as error:  # a broken plug-in must not stop the engine
            notice(f"The kernels of entry point {entry.name!r} are left out: {summarize(error)}")


def _ask(objections: Objections | None, problem: Problem, device: Device) -> list[str]:
    try:
        reasons = objections(problem, device) if objections else None
        return (
            [reasons] if reasons and isinstance(reasons, str) else [str(reason) for reason in reasons or ()]
        )
    except Exception as error:
        return [f"its objections raised {summarize(error)}"]


def _build(run: Run, problem: Problem, device: Device) -> Run:
    return lambda *arguments: map_tensors(_as_plain_memory, run(*arguments))


def _as_plain_memory(tensor: Tensor) -> Tensor:
    """The next kernel was tried on contiguous, aligned inputs, and would misread a transposed view."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
