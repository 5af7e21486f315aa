"""The public way to add kernels."""

from collections.abc import Callable
from typing import Any

from eightfold.dispatch import registry
from eightfold.dispatch.plan import REFERENCE, UNFUSED
from eightfold.errors import EightfoldError
from eightfold.kernels.catalog import op_named


def reference(op: str) -> Callable[..., Any]:
    """The plain PyTorch function that defines an operation. Its docstring gives the shapes."""
    return op_named(op).reference


def register_kernel(
    op: str, name: str, run: Callable[..., Any], objections: Callable[[Any, Any], list[str]] | None = None
) -> None:
    """Offers a kernel to every engine made from now on. It ranks ahead of the built-in ones, after a trial.

    `run` takes the arguments of `reference(op)`, by position. `objections(problem, device)` lists the reasons
    why it cannot serve a problem.
    """
    operation = op_named(op)
    # Other built-in names may be reused, so that a future built-in kernel cannot break a user's program.
    taken = [REFERENCE, UNFUSED, operation.kernels[-1].name]
    if not isinstance(name, str) or not name or not name.isprintable() or name in taken:
        raise EightfoldError(
            f"A kernel's name must be a line of text other than {', '.join(taken)}; got {name!r}."
        )
    if not callable(run) or not (objections is None or callable(objections)):
        raise EightfoldError(f"run and objections of kernel {name!r} must be functions.")
    registry.register(operation, name, run, objections)
