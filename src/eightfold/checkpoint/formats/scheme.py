"""What a quantization config says that loading needs."""

from dataclasses import dataclass
from typing import Any

from eightfold.errors import EightfoldError
from eightfold.kernels.four_bit.coding import Table
from eightfold.kernels.fp8 import Block

WHOLE = 2**62  # a block size that spans its axis
PER_TENSOR: Block = (WHOLE, WHOLE)
PER_ROW: Block = (1, WHOLE)


@dataclass(frozen=True)
class Scheme:
    method: str | None = None  # None for a checkpoint with no quantization config
    blocks: tuple[Block, ...] = (PER_TENSOR, PER_ROW)  # granularities that a weight may have, the usual first
    scale_name: str = "weight_scale"
    static_inputs: bool = False  # every FP8 module must have an `input_scale`
    weight_only: bool = False
    # For dummy weights, which have no tensors to tell:
    table: Table | None = None  # of a 4-bit format
    skipped: tuple[str, ...] = ()  # modules, or their parents, that stay in 16 bits

    def quantizes(self, module: str) -> bool:
        return self.method is not None and not any(f".{name}." in f".{module}." for name in self.skipped)

    def blocks_for(self, n: int, k: int) -> list[Block]:
        return list(dict.fromkeys((min(rows, n), min(columns, k)) for rows, columns in self.blocks))


def as_block(key: str, value: Any) -> Block:
    match value:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise EightfoldError(f"The quantization config's {key} should be two positive integers, not {value!r}.")


def require(method: str, key: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        options = ", ".join(repr(option) for option in supported if option is not None) or "none"
        raise EightfoldError(f"This {method} checkpoint has {key} {value!r}; Eightfold supports {options}.")
