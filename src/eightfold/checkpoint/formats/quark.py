"""`quant_method: quark`, from AMD's Quark. Its files hold ordinary e4m3fn, not fnuz."""

from typing import Any

from eightfold.checkpoint.formats.module_list import EVERY_MODULE, read_modules
from eightfold.checkpoint.formats.scheme import PER_ROW, PER_TENSOR, Rule, Scheme, as_block, ignoring, require
from eightfold.kernels.common.fp8 import ScaleBlock


def read(config: dict[str, Any]) -> Scheme:
    export = config.get("export") or {}
    require("Quark", "weight_format", export.get("weight_format"), None, "real_quantized")
    layers = [
        config.get("global_quant_config") or {},
        *(config.get("layer_quant_config") or {}).values(),
        *(config.get("layer_type_quant_config") or {}).values(),
    ]
    layers = [layer for layer in layers if layer.get("weight")]
    if not layers:
        return Scheme()  # it quantizes the KV cache alone
    inputs = [layer.get("input_tensors") for layer in layers]
    return Scheme(
        "quark",
        tuple(_block(layer["weight"]) for layer in layers),
        static_inputs=all(settings and not settings.get("is_dynamic") for settings in inputs),
        weight_only=not all(inputs),
        rules=_rules(config),
    )


def _rules(config: dict[str, Any]) -> tuple[Rule, ...]:
    """In Quark's order of precedence: exclusions, settings by name, settings by type, global settings."""
    rules = [ignoring(config.get("exclude"), globs=True)]
    for pattern, layer in (config.get("layer_quant_config") or {}).items():
        rules.append(Rule(read_modules(pattern, globs=True), _block_if_quantized(layer)))
    by_type = config.get("layer_type_quant_config") or {}
    default = by_type.get("Linear") or config.get("global_quant_config") or {}
    return (*rules, Rule(EVERY_MODULE, _block_if_quantized(default)))


def _block_if_quantized(layer: dict[str, Any]) -> ScaleBlock | None:
    return _block(layer["weight"]) if layer.get("weight") else None


def _block(weight: dict[str, Any] | list[Any]) -> ScaleBlock:
    if isinstance(weight, list):
        weight = {"dtype": "several stages"}
    require("Quark", "weight dtype", weight.get("dtype"), "fp8_e4m3")
    granularity = weight.get("qscheme")
    require("Quark", "weight qscheme", granularity, "per_tensor", "per_channel", "per_block")
    if granularity == "per_block":
        return as_block("block_size", weight.get("block_size"))
    if granularity == "per_channel":
        require("Quark", "weight ch_axis", weight.get("ch_axis"), 0, None)
        return PER_ROW
    return PER_TENSOR
