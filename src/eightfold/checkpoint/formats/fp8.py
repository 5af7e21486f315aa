"""`quant_method: fp8`: in blocks as Qwen and DeepSeek ship it, or per tensor as AutoFP8 writes it."""

from typing import Any

from eightfold.checkpoint.formats.scheme import Scheme, as_block, ignoring, require


def read(config: dict[str, Any]) -> Scheme:
    require("fp8", "fmt", config.get("fmt"), None, "e4m3", "float8_e4m3fn")
    static = config.get("activation_scheme") == "static"
    rules = (
        ignoring(config.get("ignored_layers")),
        ignoring(config.get("modules_to_not_convert")),
        ignoring(_kept_by_auto_round(config.get("extra_config"))),
    )
    if (block := config.get("weight_block_size")) is None:
        return Scheme("fp8", static_inputs=static, rules=rules)
    return Scheme("fp8", (as_block("weight_block_size", block),), "weight_scale_inv", static, rules=rules)


def _kept_by_auto_round(settings: Any) -> list[str]:
    """auto-round lists its exceptions, each with its number of bits."""
    if not isinstance(settings, dict):
        return []
    return [name for name, own in settings.items() if isinstance(own, dict) and own.get("bits") in (16, 32)]
