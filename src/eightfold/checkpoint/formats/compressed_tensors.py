"""`quant_method: compressed-tensors`, as llmcompressor writes it."""

from typing import Any

import torch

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
    int4,
    int8_error,
    require,
    switch,
)
from eightfold.checkpoint.packed import SYMMETRIC_ZERO_POINT, Nibbles, Packing
from eightfold.errors import EightfoldError

_METHOD = "compressed-tensors"
_MIXED = "mixed-precision"

_INT4_PACKING = Packing(
    Nibbles("weight_packed"), "weight_scale", group_index="weight_g_idx", shape="weight_shape"
)
_ZERO_POINTS = Nibbles("weight_zero_point", along_n=True)
# For W4A8, llmcompressor stores one signed code in each byte.
_UNPACKED = "int-quantized"
_UNPACKED_INT4 = Packing(
    Nibbles("weight", word="I8", added_to_words=SYMMETRIC_ZERO_POINT),
    "weight_scale",
    group_index="weight_g_idx",
)
_MXFP4_PACKING = Packing(Nibbles("weight_packed", word="U8"), "weight_scale")
_NVFP4_PACKING = _MXFP4_PACKING._replace(global_scale="weight_global_scale", global_scale_divides=True)


def read(config: dict[str, Any]) -> Scheme:
    if config.get("transform_config"):
        raise EightfoldError(
            f"This {_METHOD} checkpoint has a transform_config; rotations are not supported."
        )
    require(_METHOD, "sparsity format", (config.get("sparsity_config") or {}).get("format"), None, "dense")
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:
        return Scheme()  # it quantizes the KV cache alone
    quantizations = [_quantization(group, group.get("format") or config.get("format")) for group in groups]
    # Activations of 4-bit modules are never quantized, so their settings do not count.
    fp8_inputs = [
        group.get("input_activations")
        for group, quantization in zip(groups, quantizations, strict=True)
        if quantization.format.is_fp8
    ]
    for settings in filter(None, fp8_inputs):
        _require_fp8("input_activations", settings)
    return Scheme(
        _METHOD,
        tuple(quantizations),
        static_inputs=all(settings and not settings.get("dynamic") for settings in fp8_inputs),
        weight_only=not all(fp8_inputs),
        rules=(ignoring(config.get("ignore")), *_target_rules(groups, quantizations)),
    )


def _target_rules(groups: list[dict[str, Any]], quantizations: list[Quantization]) -> list[Rule]:
    """A target by name wins over a target by class. Modules that nothing targets stay in 16 bits."""
    by_name = []
    by_class = []
    for group, quantization in zip(groups, quantizations, strict=True):
        targets = read_modules(group.get("targets") or "Linear")
        by_name.append(Rule(targets, quantization))
        if any(name.endswith("Linear") for name in targets.names):
            by_class.append(Rule(EVERY_MODULE, quantization))
    return [*by_name, *by_class, Rule(EVERY_MODULE, None)]


def _quantization(group: dict[str, Any], file_format: object) -> Quantization:
    weights = group["weights"]
    require(_METHOD, "num_bits", weights.get("num_bits"), 8, 4)
    if weights["num_bits"] == 8:
        return _fp8(weights, file_format)
    require(_METHOD, "type", weights.get("type"), "int", "float")
    return _int4(weights, file_format) if weights["type"] == "int" else _fp4(weights, file_format)


def _require_fp8(part: str, settings: dict[str, Any]) -> None:
    require(_METHOD, "num_bits", settings.get("num_bits"), 8)
    if settings.get("type") == "int":
        raise int8_error(_METHOD, f"its {part} have num_bits 8 and type 'int'")
    require(f"8-bit {_METHOD}", "type", settings.get("type"), "float")
    require(_METHOD, "symmetric", _is_symmetric(settings), True)


def _is_symmetric(settings: dict[str, Any]) -> bool:
    return switch(_METHOD, settings, "symmetric", default=True)


def _fp8(weights: dict[str, Any], file_format: object) -> Quantization:
    _require_fp8("weights", weights)
    require(_METHOD, "format", file_format, None, "float-quantized", "naive-quantized", _MIXED)
    strategy = weights.get("strategy") or "tensor"
    require(_METHOD, "weight strategy", strategy, "tensor", "channel", "block", "group")
    if strategy == "block":
        return fp8_in_blocks("block_structure", weights.get("block_structure"))
    if strategy == "group":
        return fp8_in_blocks("group_size", [1, weights.get("group_size")])
    return PER_ROW if strategy == "channel" else PER_TENSOR


def _int4(weights: dict[str, Any], file_format: object) -> Quantization:
    method = f"INT4 {_METHOD}"
    require(method, "format", file_format, None, "pack-quantized", _UNPACKED, _MIXED)
    require(method, "weight strategy", weights.get("strategy"), "group", "channel")
    group_size = weights.get("group_size") if weights["strategy"] == "group" else -1
    symmetric = _is_symmetric(weights)
    packing = _INT4_PACKING if symmetric else _INT4_PACKING._replace(zero_points=_ZERO_POINTS)
    if file_format == _UNPACKED:
        require(f"{_UNPACKED} {_METHOD}", "symmetric", symmetric, True)
        packing = _UNPACKED_INT4
    reordered = weights.get("actorder") in ("group", "dynamic", True)  # "weight" changes nothing in the file
    return Quantization(int4(group_size, symmetric, torch.bfloat16), packing, reordered)


def _fp4(weights: dict[str, Any], file_format: object) -> Quantization:
    method = f"FP4 {_METHOD}"
    require(method, "format", file_format, None, "nvfp4-pack-quantized", "mxfp4-pack-quantized", _MIXED)
    require(method, "symmetric", _is_symmetric(weights), True)
    require(method, "weight strategy", weights.get("strategy"), "tensor_group", "group")
    is_nvfp4 = weights["strategy"] == "tensor_group"
    quantization = Quantization(NVFP4, _NVFP4_PACKING) if is_nvfp4 else Quantization(MXFP4, _MXFP4_PACKING)
    require(method, "group_size", weights.get("group_size"), quantization.format.group)
    return quantization
