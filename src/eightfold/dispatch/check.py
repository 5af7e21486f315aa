"""Running a kernel beside its reference."""

from typing import Any

import torch

from eightfold.dispatch.compare import mismatch, tensors_in
from eightfold.dispatch.guarded import GuardedMemory
from eightfold.dispatch.op import Op, Run


def check(op: Op, run: Run, arguments: tuple[Any, ...], dtype: torch.dtype) -> tuple[Any, str | None]:
    """Returns the kernel's result, and what is wrong with it if anything is.

    The kernel gets guarded copies of the arguments, which must end up as the reference leaves the originals.
    """
    memory = GuardedMemory()
    copies = memory.copy(arguments)
    with memory:
        result = run(*copies)
    expected = op.reference(*arguments)
    tolerance = op.tolerance[dtype]
    return result, (
        memory.breach()
        or mismatch(result, expected, tolerance)
        or _side_effects(copies, arguments, tolerance)
    )


def _side_effects(actual: tuple[Any, ...], expected: tuple[Any, ...], tolerance: float) -> str | None:
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        # Most arguments are untouched, and comparing bytes is far cheaper than comparing values.
        pairs = zip(tensors_in(ours), tensors_in(theirs), strict=True)
        if not all(_same_bits(*pair) for pair in pairs) and (fault := mismatch(ours, theirs, tolerance)):
            return f"left argument {index} wrong: {fault}"
    return None


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return torch.equal(first.view(integer), second.view(integer))
