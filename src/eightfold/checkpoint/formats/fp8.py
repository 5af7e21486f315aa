"""`quant_method: fp8`: in blocks as Qwen and DeepSeek ship it, or per tensor as AutoFP8 writes it."""

from typing import Any

from eightfold.checkpoint.formats.scheme import Scheme, as_block, require


def read(config: dict[str, Any]) -> Scheme:
    require("fp8", "fmt", config.get("fmt"), None, "e4m3", "float8_e4m3fn")
    static = config.get("activation_scheme") == "static"
    if (block := config.get("weight_block_size")) is None:
        return Scheme("fp8", static_inputs=static)
    return Scheme("fp8", (as_block("weight_block_size", block),), "weight_scale_inv", static)
