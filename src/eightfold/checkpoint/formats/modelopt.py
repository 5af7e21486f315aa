"""NVIDIA ModelOpt, from `quantization_config` or from the side file `hf_quant_config.json`."""

from dataclasses import replace
from typing import Any

from eightfold.checkpoint.formats.scheme import PER_ROW, PER_TENSOR, Scheme, as_block, ignoring, require


def read(config: dict[str, Any]) -> Scheme:
    config = config.get("quantization") or config
    algorithm = config.get("quant_algo")
    if algorithm is None:
        return Scheme()  # it quantizes the KV cache alone
    algorithm = algorithm.upper()
    require("ModelOpt", "quant_algo", algorithm, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
    rules = tuple(ignoring(config.get(key), globs=True) for key in ("exclude_modules", "ignore"))
    scheme = Scheme("modelopt", rules=rules, fuses_experts=True)
    if algorithm == "FP8":
        return replace(scheme, blocks=(PER_TENSOR,), static_inputs=True)
    if algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
        return replace(scheme, blocks=(PER_ROW,))
    size = config.get("group_size") or 128
    return replace(scheme, blocks=(as_block("group_size", [size, size]),), weight_only=True)
