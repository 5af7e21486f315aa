"""`quant_method: gptq`, as GPTQModel and AutoGPTQ write it."""

from typing import Any

import torch

from eightfold.checkpoint.formats.module_list import ModuleList
from eightfold.checkpoint.formats.scheme import (
    Quantization,
    Rule,
    Scheme,
    int4,
    require,
    require_four_bits,
    setting,
    switch,
)
from eightfold.checkpoint.packed import Nibbles, Packing

# Version 1 stores each zero point minus one. It subtracts from the whole word, so a 0 borrows from the next.
_ADDED_TO_ZERO_POINTS = {"gptq": 0x11111111, "gptq_v2": 0}


def read(config: dict[str, Any]) -> Scheme:
    rules = [_rule(pattern, config | changes) for pattern, changes in (config.get("dynamic") or {}).items()]
    overrides = [rule.quantization for rule in rules if rule.quantization]
    return Scheme("gptq", (_quantization(config), *overrides), rules=tuple(rules))


def _rule(pattern: str, settings: dict[str, Any]) -> Rule:
    """An entry of `dynamic`. Its regex starts with "-:" for modules that stay in 16 bits."""
    modules = ModuleList(regexes=(pattern.removeprefix("-:").removeprefix("+:"),))
    return Rule(modules, None if pattern.startswith("-:") else _quantization(settings))


def _quantization(settings: dict[str, Any]) -> Quantization:
    """The defaults are those that both tools share. Their group sizes differ, so that key must be there."""
    require_four_bits("GPTQ", setting("GPTQ", settings, "bits", default=4))
    require("GPTQ", "pack_dtype", settings.get("pack_dtype"), None, "int32")
    require("GPTQ", "is_marlin_format", settings.get("is_marlin_format"), None, False)
    version = setting("GPTQ", settings, "checkpoint_format", "format", default="gptq")
    require("GPTQ", "checkpoint_format", version, *_ADDED_TO_ZERO_POINTS)
    packing = Packing(
        codes=Nibbles("qweight", input_major=True),
        scales="scales",
        zero_points=Nibbles(
            "qzeros", input_major=True, along_n=True, added_to_words=_ADDED_TO_ZERO_POINTS[version]
        ),
        group_index="g_idx",
    )
    symmetric = switch("GPTQ", settings, "sym", default=True)
    format = int4(setting("GPTQ", settings, "group_size"), symmetric, torch.float16)
    # With static groups, the order changes only how the codes were found.
    static_groups = switch("GPTQ", settings, "static_groups", default=False)
    # A shuffled `g_idx` counts whatever `desc_act` says, so the tools' differing defaults do not matter.
    reordered = switch("GPTQ", settings, "desc_act", default=False) and not static_groups
    return Quantization(format, packing, reordered)
