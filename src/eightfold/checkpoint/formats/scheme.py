"""What a quantization config says that loading needs."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from eightfold.checkpoint.formats.module_list import ModuleList, read_modules
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import Block
from eightfold.kernels.gemm.four_bit.coding import Table

WHOLE = 2**62  # a block size that spans its axis
PER_TENSOR: Block = (WHOLE, WHOLE)
PER_ROW: Block = (1, WHOLE)

_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.(?:(gate|up)|down)_proj$")


class Rule(NamedTuple):
    """What a config says of some of its modules."""

    modules: ModuleList
    block: Block | None  # None if they stay in 16 bits


def ignoring(entries: Any, *, globs: bool = False) -> Rule:
    return Rule(read_modules(entries, globs=globs), None)


@dataclass(frozen=True)
class Scheme:
    method: str | None = None  # None for a checkpoint with no quantization config
    blocks: tuple[Block, ...] = (PER_TENSOR, PER_ROW)  # granularities that a weight may have, the usual first
    scale_name: str = "weight_scale"
    static_inputs: bool = False  # every FP8 module must have an `input_scale`
    weight_only: bool = False
    # For dummy weights, which have no tensors to tell:
    table: Table | None = None  # of a 4-bit format
    rules: tuple[Rule, ...] = ()  # the first that names a module decides; with none, it has the usual block
    prefix: str = ""  # what the rules put before the language model's module names
    fuses_experts: bool = False  # its writer keeps Llama 4's experts in one tensor for each projection

    def block_of(self, module: str, n: int, k: int) -> Block | None:
        """The granularity that the config gives an [n, k] weight, or None if it stays in 16 bits."""
        if self.method is None:
            return None
        name = self.prefix + module
        # Transformers 5 fuses experts in memory, so a rule may name them that way.
        fused_name = _EXPERT.sub(lambda found: "gate_up_proj" if found[1] else "down_proj", name)
        matching = (rule.block for rule in self.rules if name in rule.modules or fused_name in rule.modules)
        block = next(matching, self.blocks[0])
        return None if block is None else _clipped(block, n, k)

    def blocks_for(self, n: int, k: int) -> list[Block]:
        return list(dict.fromkeys(_clipped(block, n, k) for block in self.blocks))


def _clipped(block: Block, n: int, k: int) -> Block:
    return min(block[0], n), min(block[1], k)


def as_block(key: str, value: Any) -> Block:
    match value:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise EightfoldError(f"The quantization config's {key} should be two positive integers, not {value!r}.")


def require(method: str, key: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        options = ", ".join(repr(option) for option in supported if option is not None) or "none"
        raise EightfoldError(f"This {method} checkpoint has {key} {value!r}; Eightfold supports {options}.")
