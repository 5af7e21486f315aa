"""`quant_method: awq`, as AutoAWQ writes it. Its scaling of channels is already folded into the weights."""

from typing import Any

import torch

from eightfold.checkpoint.formats.module_list import substrings
from eightfold.checkpoint.formats.scheme import Quantization, Rule, Scheme, int4, require
from eightfold.checkpoint.packed import Nibbles, Packing

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # a word holds its four even outputs, and then the odd ones

_PACKING = Packing(
    codes=Nibbles("qweight", input_major=True, along_n=True, places=_PLACES),
    scales="scales",
    zero_points=Nibbles("qzeros", input_major=True, along_n=True, places=_PLACES),
)


def read(config: dict[str, Any]) -> Scheme:
    require("AWQ", "bits", config.get("bits", config.get("w_bit")), 4)
    require("AWQ", "version", str(config.get("format") or config.get("version") or "gemm").lower(), "gemm")
    require("AWQ", "zero_point", config.get("zero_point", True), True)
    format = int4(config.get("group_size", config.get("q_group_size")), False, torch.float16)
    skipped = Rule(substrings(config.get("modules_to_not_convert")), None)
    return Scheme("awq", (Quantization(format, _PACKING),), rules=(skipped,))
