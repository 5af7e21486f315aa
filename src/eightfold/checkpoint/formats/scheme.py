"""The parts of a quantization config that loading needs, in a form common to all formats."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from eightfold.checkpoint.formats.module_list import ModuleList, read_modules
from eightfold.checkpoint.packed import Packing
from eightfold.config.rules import integer, list_of
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import FP8, ScaleBlock
from eightfold.kernels.gemm.four_bit.codes import E2M1, INT4, UINT4
from eightfold.kernels.gemm.weight import E8M0, WeightFormat

WHOLE = 2**62  # a block size that spans its axis

NVFP4 = WeightFormat((1, 16), E2M1, FP8, global_scale=True)
MXFP4 = WeightFormat((1, 32), E2M1, E8M0)

_BLOCK_SIZE = list_of("integers", integer(1)).where("two positive integers", lambda sizes: len(sizes) == 2)
_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.(?:(gate|up)|down)_proj$")


class Quantization(NamedTuple):
    """One way in which a checkpoint stores modules."""

    format: WeightFormat
    packing: Packing | None = None  # the tensors of a 4-bit module, unless its format has a reader of its own
    reordered: bool = False  # it has activation order

    def for_size(self, n: int, k: int) -> "Quantization":
        """With its block cut down to an [n, k] weight. The order of a single group does not matter."""
        assert self.format.block is not None
        height, width = self.format.block
        format = replace(self.format, block=(min(height, n), min(width, k)))
        return self._replace(format=format, reordered=self.reordered and width < k)


def fp8_in(block: ScaleBlock) -> Quantization:
    return Quantization(WeightFormat(block))


PER_TENSOR = fp8_in((WHOLE, WHOLE))
PER_ROW = fp8_in((1, WHOLE))


def int4(group_size: object, symmetric: bool, scale_dtype: torch.dtype) -> WeightFormat:
    """A `group_size` of -1 is a whole row. `scale_dtype` is the usual one; stored tensors tell their own."""
    group = (
        WHOLE if group_size == -1 else integer(1).check("The quantization config's group_size", group_size)
    )
    return WeightFormat((1, group), INT4 if symmetric else UINT4, scale_dtype, zero_points=not symmetric)


class Rule(NamedTuple):
    """How a config quantizes a set of modules."""

    modules: ModuleList
    quantization: Quantization | None  # None if they stay in 16 bits


def ignoring(entries: object, *, globs: bool = False) -> Rule:
    return Rule(read_modules(entries, globs=globs), None)


@dataclass(frozen=True)
class Scheme:
    method: str | None = None  # None for a checkpoint with no quantization config
    quantizations: tuple[Quantization, ...] = (PER_TENSOR, PER_ROW)  # all that may occur, the default first
    # These three are about FP8 modules.
    scale_name: str = "weight_scale"
    static_inputs: bool = False  # each must have an `input_scale`
    weight_only: bool = False
    # The rest is for dummy weights, where no stored tensor shows the format.
    rules: tuple[Rule, ...] = ()  # the first matching rule wins; other modules get the default
    prefix: str = ""  # what the rules put before the language model's module names
    fuses_experts: bool = False  # the format stores all of Llama 4's experts in one tensor per projection

    @property
    def is_four_bit(self) -> bool:
        """Whether it has nothing in FP8."""
        return all(each.format.table for each in self.quantizations)

    def quantization_of(self, module: str, n: int, k: int) -> Quantization | None:
        """How the config quantizes an [n, k] weight, or None if it stays in 16 bits."""
        if self.method is None:
            return None
        names = {self.prefix + module}
        # In memory, Transformers 5 nests the language model and fuses experts. A rule may name them that way.
        if module.startswith("model."):
            names.add("model." + self.prefix + module.removeprefix("model."))
        names |= {
            _EXPERT.sub(lambda found: "gate_up_proj" if found[1] else "down_proj", name) for name in names
        }
        matching = (rule.quantization for rule in self.rules if any(name in rule.modules for name in names))
        quantization = next(matching, self.quantizations[0])
        return None if quantization is None else quantization.for_size(n, k)

    def quantizations_for(self, n: int, k: int) -> list[Quantization]:
        """The distinct ones that an [n, k] weight may have."""
        return list(dict.fromkeys(each.for_size(n, k) for each in self.quantizations))

    def fp8_blocks_for(self, n: int, k: int) -> list[ScaleBlock]:
        """The distinct block sizes that an [n, k] FP8 weight may have."""
        formats = [each.format for each in self.quantizations_for(n, k)]
        return [format.block for format in formats if format.block and format.is_fp8]


def fp8_in_blocks(key: str, value: object) -> Quantization:
    rows, columns = _BLOCK_SIZE.check(f"The quantization config's {key}", value)
    return fp8_in((rows, columns))


def setting(method: str, config: dict[str, Any], *keys: str, default: object = None) -> Any:
    """The value that any of `keys` gives, in lower case. Without a `default`, one must be there."""
    given = {key: config[key] for key in keys if config.get(key) is not None}
    values = [value.lower() if isinstance(value, str) else value for value in given.values()]
    if any(value != values[0] for value in values):
        both = " and ".join(f"{key} {value!r}" for key, value in given.items())
        raise EightfoldError(
            f"This {method} checkpoint has {both}, which contradict each other. Give both the right value."
        )
    if not values and default is None:
        raise EightfoldError(f"This {method} checkpoint's quantization config has no {keys[0]}.")
    return values[0] if values else default


def switch(method: str, config: dict[str, Any], key: str, default: bool) -> bool:
    value = setting(method, config, key, default=default)
    require(method, key, value, True, False)
    return bool(value)


def require(method: str, key: str, value: object, *supported: object) -> None:
    if value not in supported:
        options = ", ".join(repr(option) for option in supported if option is not None) or "none"
        found = f"no {key}" if value is None else f"{key} {value!r}"
        raise EightfoldError(f"This {method} checkpoint has {found}; Eightfold supports {options}.")


def int8_error(method: str, evidence: str) -> EightfoldError:
    """`evidence` is the setting that shows it."""
    return EightfoldError(
        f"This {method} checkpoint uses INT8 ({evidence}), which is not supported. "
        "Use its FP8 or 4-bit version, or the 16-bit one with --quantization fp8."
    )


def require_four_bits(method: str, bits: object) -> None:
    if bits == 8:
        raise int8_error(method, "bits 8")
    require(method, "bits", bits, 4)
