"""Running a kernel beside its reference."""

from typing import Any

from eightfold.dispatch.compare import mismatch, same_bits
from eightfold.dispatch.guarded import GuardedMemory
from eightfold.dispatch.op import Op, Run


def check(op: Op, run: Run, arguments: tuple[Any, ...], tolerance: float) -> tuple[Any, str | None]:
    """Returns the kernel's result, and what is wrong with it if anything is.

    The kernel gets guarded copies of the arguments, which must end up as the reference leaves the originals.
    """
    memory = GuardedMemory()
    copies = memory.copy(arguments)
    with memory:
        result = run(*copies)
    return result, memory.breach() or disagreement(op, result, copies, arguments, tolerance)


def disagreement(
    op: Op, result: Any, arguments: tuple[Any, ...], untouched: tuple[Any, ...], tolerance: float
) -> str | None:
    """Runs the reference on `untouched`, and compares the results and what is left in the arguments."""
    expected = op.following(result, *untouched) if op.following else op.reference(*untouched)
    if fault := mismatch(result, expected, tolerance, op.cancels):
        return fault
    if same_bits(arguments, untouched):
        return None
    for index, (ours, theirs) in enumerate(zip(arguments, untouched, strict=True)):
        if fault := mismatch(ours, theirs, tolerance):
            return f"left argument {index} wrong: {fault}"
    return None
