"""Running a kernel beside its reference."""

from typing import Any

from eightfold.dispatch.compare import mismatch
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
    expected = op.reference(*arguments)
    return result, memory.breach() or disagreement(result, copies, expected, arguments, tolerance)


def disagreement(
    result: Any,
    arguments: tuple[Any, ...],
    expected: Any,
    expected_arguments: tuple[Any, ...],
    tolerance: float,
) -> str | None:
    """Compares two calls by their results, and by what they left in their arguments."""
    if fault := mismatch(result, expected, tolerance):
        return fault
    for index, (ours, theirs) in enumerate(zip(arguments, expected_arguments, strict=True)):
        if fault := mismatch(ours, theirs, tolerance):
            return f"left argument {index} wrong: {fault}"
    return None
