"""The parts of a quantization config that loading needs, in a form common to all formats."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from eightfold.checkpoint.formats.module_list import ModuleList, read_modules
from eightfold.config.rules import integer, list_of
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import ScaleBlock
from eightfold.kernels.gemm.four_bit.coding import Table

WHOLE = 2**62  # a block size that spans its axis
PER_TENSOR: ScaleBlock = (WHOLE, WHOLE)
PER_ROW: ScaleBlock = (1, WHOLE)

_BLOCK_SIZE = list_of("integers", integer(1)).where("two positive integers", lambda sizes: len(sizes) == 2)
_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.(?:(gate|up)|down)_proj$")


class Rule(NamedTuple):
    """The scale block size that a config gives to a set of modules."""

    modules: ModuleList
    block: ScaleBlock | None  # None if they stay in 16 bits


def ignoring(entries: object, *, globs: bool = False) -> Rule:
    return Rule(read_modules(entries, globs=globs), None)


@dataclass(frozen=True)
class Scheme:
    method: str | None = None  # None for a checkpoint with no quantization config
    blocks: tuple[ScaleBlock, ...] = (
        PER_TENSOR,
        PER_ROW,
    )  # the possible scale block sizes, the default first
    scale_name: str = "weight_scale"
    static_inputs: bool = False  # every FP8 module must have an `input_scale`
    weight_only: bool = False
    # The rest is only for dummy weights, where no stored tensor shows the format.
    table: Table | None = None  # the values of the 16 codes, for a 4-bit format
    rules: tuple[Rule, ...] = ()  # the first matching rule wins; other modules get the default block size
    prefix: str = ""  # what the rules put before the language model's module names
    fuses_experts: bool = False  # the format stores all of Llama 4's experts in one tensor per projection

    def block_of(self, module: str, n: int, k: int) -> ScaleBlock | None:
        """The scale block size that the config gives an [n, k] weight, or None if it stays in 16 bits."""
        if self.method is None:
            return None
        names = {self.prefix + module}
        # In memory, Transformers 5 nests the language model and fuses experts. A rule may name them that way.
        if module.startswith("model."):
            names.add("model." + self.prefix + module.removeprefix("model."))
        names |= {
            _EXPERT.sub(lambda found: "gate_up_proj" if found[1] else "down_proj", name) for name in names
        }
        matching = (rule.block for rule in self.rules if any(name in rule.modules for name in names))
        block = next(matching, self.blocks[0])
        return None if block is None else _clipped(block, n, k)

    def blocks_for(self, n: int, k: int) -> list[ScaleBlock]:
        """The distinct block sizes that an [n, k] weight may have."""
        return list(dict.fromkeys(_clipped(block, n, k) for block in self.blocks))


def _clipped(block: ScaleBlock, n: int, k: int) -> ScaleBlock:
    return min(block[0], n), min(block[1], k)


def as_block(key: str, value: object) -> ScaleBlock:
    rows, columns = _BLOCK_SIZE.check(f"The quantization config's {key}", value)
    return rows, columns


def require(method: str, key: str, value: object, *supported: object) -> None:
    if value not in supported:
        options = ", ".join(repr(option) for option in supported if option is not None) or "none"
        raise EightfoldError(f"This {method} checkpoint has {key} {value!r}; Eightfold supports {options}.")
