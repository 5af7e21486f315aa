"""`quant_method: fp8`: in blocks as Qwen and DeepSeek ship it, or per tensor as AutoFP8 writes it."""

from typing import Any

from eightfold.checkpoint.formats.scheme import Scheme, fp8_in_blocks, ignoring, require


def read(config: dict[str, Any]) -> Scheme:
    require("fp8", "fmt", config.get("fmt"), None, "e4m3", "float8_e4m3fn")
    static = config.get("activation_scheme") == "static"
    rules = (
        ignoring(config.get("ignored_layers")),
        ignoring(config.get("modules_to_not_convert")),
        ignoring(_kept_by_auto_round(config.get("extra_config"))),
    )
    block_size = config.get("weight_block_size")
    if block_size is None:
        return Scheme("fp8", static_inputs=static, rules=rules)
    blocks = fp8_in_blocks("weight_block_size", block_size)
    return Scheme("fp8", (blocks,), scale_name="weight_scale_inv", static_inputs=static, rules=rules)


def _kept_by_auto_round(settings: object) -> list[str]:
    """The modules that auto-round left unquantized. It lists each exception with its number of bits."""
    if not isinstance(settings, dict):
        return []
    return [
        name for name, entry in settings.items() if isinstance(entry, dict) and entry.get("bits") in (16, 32)
    ]
