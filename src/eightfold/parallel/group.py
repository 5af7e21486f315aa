"""The ranks that share one model, as layers see them."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "broadcast"]


class Pending(NamedTuple):
    """A collective under way. On a GPU, `wait` blocks the current stream, not the host."""

    wait: Callable[[], Tensor]


class Group:
    """This base class cannot communicate. It is enough for declaring and binding one rank's shard.

    All ranks must call the same collectives in the same order, with equal shapes. Gathering and scattering
    go along the first axis, in the order of the ranks. A tensor that is being sent must not be written to.
    """

    capturable = False  # whether its collectives may run inside a CUDA graph

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.communicates = size > 1  # if False, layers skip their collectives

    def share(self, count: int) -> range:
        """This rank's part of `count` things. The parts' sizes differ by one at most."""
        return range(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum, with the same bits on every rank. It may overwrite `x`."""
        return self._start("all_reduce", x, overlap=False).wait()

    def broadcast(self, x: Tensor) -> Tensor:
        """Returns rank 0's `x`. A contiguous `x` is overwritten with it."""
        return self._start("broadcast", x, overlap=False).wait()

    def all_gather(self, x: Tensor) -> Tensor:
        """[rows, ...] to [size * rows, ...]."""
        return self._start("all_gather", x, overlap=False).wait()

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """[size * rows, ...] to this rank's [rows, ...] of the sum."""
        return self._start("reduce_scatter", x, overlap=False).wait()

    def start_all_gather(self, x: Tensor) -> Pending:
        """Overlaps with the kernels launched before `wait`, which must be called in the same step."""
        return self._start("all_gather", x, overlap=True)

    def start_reduce_scatter(self, x: Tensor) -> Pending:
        return self._start("reduce_scatter", x, overlap=True)

    def _start(self, collective: Collective, x: Tensor, overlap: bool) -> Pending:
        raise RuntimeError(f"{collective} in a group that has no processes")


ALONE = Group()
