"""What a Gated DeltaNet layer keeps of a sequence, and where one step's sequences keep it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Problem


class RecurrentState(NamedTuple):
    """One layer's states. Each page holds the state after some prefix. Unwritten pages may hold NaN."""

    conv: Tensor  # [pages, conv size - 1, channels]: the convolution's last inputs, oldest first
    matrices: Tensor  # float32 [pages, value heads, key size * value size]


class StateBatch(NamedTuple):
    """The S sequences of a step, as int32 device tensors. Every row belongs to one sequence.

    A sequence reads one page and writes one, which may be the same. No other sequence uses the page that it
    writes. Page -1 is the null page: it reads as zeros, and what is written to it is dropped. So a new
    sequence has it as its source, and padding has it as both.
    """

    query_start: Tensor  # [S + 1]: sequence s owns rows query_start[s] up to query_start[s + 1]
    sources: Tensor  # [S]
    targets: Tensor  # [S]

    def sequences(self) -> Iterator[tuple[range, int, int]]:
        """The rows, source and target of each sequence that has rows. It waits for the device."""
        starts = self.query_start.tolist()
        pages = zip(self.sources.tolist(), self.targets.tolist(), strict=True)
        for index, (source, target) in enumerate(pages):
            if starts[index] < starts[index + 1]:
                yield range(starts[index], starts[index + 1]), source, target


@dataclass(frozen=True, kw_only=True)
class DeltaShape(Problem):
    """The shape of the heads and of their state. Neighbouring value heads share a key head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_size: int

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Of q, k and v together."""
        return 2 * self.key_heads * self.key_size + self.value_width

    @property
    def page_bytes(self) -> int:
        conv_bytes = (self.conv_size - 1) * self.channels * self.dtype.itemsize
        return conv_bytes + self.value_width * self.key_size * torch.float32.itemsize

    def describe(self) -> str:
        keys = f"{self.key_heads} key heads of {self.key_size}"
        return f"{keys}, {self.value_heads} value heads of {self.value_size}"

    def new_state(self, pages: int, device: torch.device) -> RecurrentState:
        """Uninitialized."""
        matrix_size = self.key_size * self.value_size
        return RecurrentState(
            torch.empty((pages, self.conv_size - 1, self.channels), dtype=self.dtype, device=device),
            torch.empty((pages, self.value_heads, matrix_size), dtype=torch.float32, device=device),
        )
