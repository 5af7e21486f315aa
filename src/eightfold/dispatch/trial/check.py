"""Checks one call of a kernel against its reference, in guarded memory that exposes stray accesses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from eightfold.dispatch.op import Op, Run
from eightfold.dispatch.trial.compare import map_tensors, mismatch, same_bits


def check(op: Op, run: Run, arguments: tuple[Any, ...], tolerance: float) -> tuple[Any, str | None]:
    """Returns the kernel's result, and what is wrong with it if anything is.

    The kernel gets guarded copies of the arguments. It must modify them as the reference does the originals.
    """
    memory = GuardedMemory()
    copies = memory.copy(arguments)
    with memory:
        result = run(*copies)
    return result, memory.find_overwritten_guard() or disagreement(op, result, copies, arguments, tolerance)


def disagreement(
    op: Op, result: Any, arguments: tuple[Any, ...], untouched: tuple[Any, ...], tolerance: float
) -> str | None:
    """Runs the reference on `untouched`, and compares the results and what is left in the arguments."""
    if op.reference_given_result:
        expected = op.reference_given_result(result, *untouched)
    else:
        expected = op.reference(*untouched)
    if fault := mismatch(result, expected, tolerance, op.sums_may_cancel):
        return fault
    if same_bits(arguments, untouched):
        return None
    for index, (ours, theirs) in enumerate(zip(arguments, untouched, strict=True)):
        if fault := mismatch(ours, theirs, tolerance):
            return f"left argument {index} wrong: {fault}"
    return None


_GUARD_BYTES = 4096  # a multiple of every alignment that a kernel can assume
_NAN_BYTE = 0xFF  # repeated, it is NaN in every float type and -1 in every signed one
_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided)
_FILLERS = (
    *(torch.zeros, torch.zeros_like, Tensor.new_zeros, torch.ones, torch.ones_like, Tensor.new_ones),
    *(torch.full, torch.full_like, Tensor.new_full),
)


class GuardedMemory(TorchFunctionMode):
    """While active, new tensors have guard bytes on both sides, and those from `torch.empty` hold NaN."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[tuple[Tensor, tuple[int, ...]]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _FILLERS:
            return self._allocate_like(result).copy_(result)
        return self._allocate_like(result) if func in _ALLOCATORS else result

    def copy(self, value: Any) -> Any:
        """Copies each tensor in `value` between guard bytes, keeping its strides. A stray read gives NaN."""
        return map_tensors(lambda tensor: self._allocate_like(tensor).copy_(tensor), value)

    def find_overwritten_guard(self) -> str | None:
        """Describes the first guard that was overwritten, if any was."""
        guards = [
            guard for block, _ in self._blocks for guard in (block[:_GUARD_BYTES], block[-_GUARD_BYTES:])
        ]
        for device in {guard.device for guard in guards}:  # in one read, since each read waits for the GPU
            own = [index for index, guard in enumerate(guards) if guard.device == device]
            broken = (torch.stack([guards[index] for index in own]) != _NAN_BYTE).any(dim=1).tolist()
            if any(broken):
                block_index, is_after = divmod(own[broken.index(True)], 2)
                _, shape = self._blocks[block_index]
                side = "after" if is_after else "before"
                return f"wrote out of bounds, {side} a tensor of shape {list(shape)}"
        return None

    def _allocate_like(self, like: Tensor) -> Tensor:
        if like.numel() == 0:
            return like
        span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
        size = span * like.element_size() + 2 * _GUARD_BYTES
        block = torch.full((size,), _NAN_BYTE, dtype=torch.uint8, device=like.device)
        self._blocks.append((block, tuple(like.shape)))
        return block[_GUARD_BYTES:-_GUARD_BYTES].view(like.dtype).as_strided(like.shape, like.stride())
