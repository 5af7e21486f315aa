"""NVIDIA ModelOpt, from `quantization_config` or from the side file `hf_quant_config.json`."""

from typing import Any

from eightfold.checkpoint.formats.scheme import PER_ROW, PER_TENSOR, Scheme, as_block, require


def read(config: dict[str, Any]) -> Scheme:
    config = config.get("quantization") or config
    algorithm = config.get("quant_algo")
    if algorithm is None:
        return Scheme()  # it quantizes the KV cache alone
    algorithm = algorithm.upper()
    require("ModelOpt", "quant_algo", algorithm, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
    if algorithm == "FP8":
        return Scheme("modelopt", (PER_TENSOR,), static_inputs=True)
    if algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
        return Scheme("modelopt", (PER_ROW,))
    size = config.get("group_size") or 128
    return Scheme("modelopt", (as_block("group_size", [size, size]),), weight_only=True)
