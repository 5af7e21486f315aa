"""NVIDIA ModelOpt, from `quantization_config` or from the side file `hf_quant_config.json`."""

from collections import defaultdict
from typing import Any

from eightfold.checkpoint.formats.module_list import EVERY_MODULE, read_modules
from eightfold.checkpoint.formats.scheme import (
    MXFP4,
    NVFP4,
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
from eightfold.checkpoint.packed import Nibbles, Packing

_MIXED = "MIXED_PRECISION"
_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "MXFP4")

_MXFP4_PACKING = Packing(Nibbles("weight", word="U8"), "weight_scale")
_NVFP4_PACKING = _MXFP4_PACKING._replace(global_scale="weight_scale_2")


def read(config: dict[str, Any]) -> Scheme:
    config = config.get("quantization") or config
    if config.get("quant_algo") is None:
        return Scheme()  # it quantizes the KV cache alone
    require("ModelOpt", "quant_algo", _algorithm(config), *_ALGORITHMS, _MIXED)
    rules = [ignoring(config.get(key), globs=True) for key in ("exclude_modules", "ignore")]
    settings = [config]
    if _algorithm(config) == _MIXED:
        layers = config.get("quantized_layers") or {}
        settings = list(layers.values())
        rules += _layer_rules(layers)
    if not settings:
        return Scheme()
    fp8_algorithms = {name for name in map(_algorithm, settings) if name.startswith("FP8")}
    return Scheme(
        "modelopt",
        tuple(dict.fromkeys(map(_quantization, settings))),
        static_inputs=fp8_algorithms == {"FP8"},
        weight_only="FP8_PB_WO" in fp8_algorithms,
        rules=tuple(rules),
        fuses_experts=True,
    )


def _algorithm(settings: dict[str, Any]) -> str:
    algorithm = str(settings.get("quant_algo")).upper()
    if algorithm.startswith(("INT8", "W8A8_SQ", "W8A16")):
        raise int8_error("ModelOpt", f"quant_algo {algorithm!r}")
    return algorithm


def _layer_rules(layers: dict[str, dict[str, Any]]) -> list[Rule]:
    """A name may be that of a parent, such as `mlp.experts`. Modules that are not listed stay in 16 bits."""
    names = defaultdict(list)
    for name, settings in layers.items():
        names[_quantization(settings)].append(name)
    listed = [Rule(read_modules(own, globs=True), quantization) for quantization, own in names.items()]
    return [*listed, Rule(EVERY_MODULE, None)]


def _quantization(settings: dict[str, Any]) -> Quantization:
    algorithm = _algorithm(settings)
    require("ModelOpt", "quant_algo", algorithm, *_ALGORITHMS)
    if algorithm == "FP8":
        return PER_TENSOR
    if algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
        return PER_ROW
    if algorithm == "FP8_PB_WO":
        size = settings.get("group_size") or 128
        return fp8_in_blocks("group_size", [size, size])
    if algorithm == "MXFP4":
        require("MXFP4", "group_size", settings.get("group_size"), None, MXFP4.group)
        return Quantization(MXFP4, _MXFP4_PACKING)
    require("NVFP4", "group_size", settings.get("group_size"), None, NVFP4.group)
    return Quantization(NVFP4, _NVFP4_PACKING)
