"""`quant_method: quark`, from AMD's Quark. Its files hold ordinary e4m3fn, not fnuz."""

from typing import Any

from eightfold.checkpoint.formats.module_list import EVERY_MODULE, read_modules
from eightfold.checkpoint.formats.scheme import (
    PER_ROW,
    PER_TENSOR,
    Quantization,
    Rule,
    Scheme,
    fp8_in_blocks,
    ignoring,
    int8_error,
    require,
)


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
        tuple(_quantization(layer["weight"]) for layer in layers),
        static_inputs=all(settings and not settings.get("is_dynamic") for settings in inputs),
        weight_only=not all(inputs),
        rules=_rules(config),
    )


def _rules(config: dict[str, Any]) -> tuple[Rule, ...]:
    """In Quark's order of precedence: exclusions, settings by name, settings by type, global settings."""
    rules = [ignoring(config.get("exclude"), globs=True)]
    for pattern, layer in (config.get("layer_quant_config") or {}).items():
        rules.append(Rule(read_modules(pattern, globs=True), _quantization_if_any(layer)))
    by_type = config.get("layer_type_quant_config") or {}
    default = by_type.get("Linear") or config.get("global_quant_config") or {}
    return (*rules, Rule(EVERY_MODULE, _quantization_if_any(default)))


def _quantization_if_any(layer: dict[str, Any]) -> Quantization | None:
    return _quantization(layer["weight"]) if layer.get("weight") else None


def _quantization(weight: dict[str, Any] | list[Any]) -> Quantization:
    if isinstance(weight, list):
        weight = {"dtype": "several stages"}
    if weight.get("dtype") in ("int8", "uint8"):
        raise int8_error("Quark", f"weight dtype {weight['dtype']!r}")
    require("Quark", "weight dtype", weight.get("dtype"), "fp8_e4m3")
    granularity = weight.get("qscheme")
    require("Quark", "weight qscheme", granularity, "per_tensor", "per_channel", "per_block")
    if granularity == "per_block":
        return fp8_in_blocks("block_size", weight.get("block_size"))
    if granularity == "per_channel":
        require("Quark", "weight ch_axis", weight.get("ch_axis"), 0, None)
        return PER_ROW
    return PER_TENSOR
