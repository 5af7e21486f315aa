"""`quant_method: awq`, as AutoAWQ writes it. Its scaling of channels is already folded into the weights."""

from typing import Any

import torch

from eightfold.checkpoint.formats.module_list import substrings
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

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # a word holds its four even outputs, and then the odd ones

_PACKING = Packing(
    codes=Nibbles("qweight", input_major=True, along_n=True, places=_PLACES),
    scales="scales",
    zero_points=Nibbles("qzeros", input_major=True, along_n=True, places=_PLACES),
)


def read(config: dict[str, Any]) -> Scheme:
    """The defaults are AutoAWQ's."""
    require_four_bits("AWQ", setting("AWQ", config, "bits", "w_bit", default=4))
    require("AWQ", "version", setting("AWQ", config, "version", "format", default="gemm"), "gemm")
    require("AWQ", "zero_point", switch("AWQ", config, "zero_point", default=True), True)
    group_size = setting("AWQ", config, "group_size", "q_group_size", default=128)
    format = int4(group_size, False, torch.float16)
    skipped = Rule(substrings(config.get("modules_to_not_convert")), None)
    return Scheme("awq", (Quantization(format, _PACKING),), rules=(skipped,))
