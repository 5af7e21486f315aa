"""`quant_method: compressed-tensors`, as llmcompressor writes it."""

from typing import Any

from eightfold.checkpoint.formats.module_list import EVERY_MODULE, read_modules
from eightfold.checkpoint.formats.scheme import PER_ROW, PER_TENSOR, Rule, Scheme, as_block, ignoring, require
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import ScaleBlock

_METHOD = "compressed-tensors"


def read(config: dict[str, Any]) -> Scheme:
    if config.get("transform_config"):
        raise EightfoldError(
            f"This {_METHOD} checkpoint has a transform_config; rotations are not supported."
        )
    require(_METHOD, "sparsity format", (config.get("sparsity_config") or {}).get("format"), None, "dense")
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:
        return Scheme()  # it quantizes the KV cache alone
    inputs = [group.get("input_activations") for group in groups]
    weights = [group["weights"] for group in groups]
    for settings in weights + [settings for settings in inputs if settings]:
        # INT8 and FP4 checkpoints use the same keys, so the values must be checked.
        require(_METHOD, "type", settings.get("type"), "float")
        require(_METHOD, "num_bits", settings.get("num_bits"), 8)
        require(_METHOD, "symmetric", settings.get("symmetric", True), True)
    formats = "float-quantized", "naive-quantized", "mixed-precision"
    require(_METHOD, "format", config.get("format"), None, *formats)
    return Scheme(
        _METHOD,
        tuple(_block(group["weights"]) for group in groups),
        static_inputs=all(settings and not settings.get("dynamic") for settings in inputs),
        weight_only=not all(inputs),
        rules=(ignoring(config.get("ignore")), *_target_rules(groups)),
    )


def _target_rules(groups: list[dict[str, Any]]) -> list[Rule]:
    """A target by name wins over a target by class. Modules that nothing targets stay in 16 bits."""
    by_name = []
    by_class = []
    for group in groups:
        targets = read_modules(group.get("targets") or "Linear")
        block = _block(group["weights"])
        by_name.append(Rule(targets, block))
        if any(name.endswith("Linear") for name in targets.names):
            by_class.append(Rule(EVERY_MODULE, block))
    return [*by_name, *by_class, Rule(EVERY_MODULE, None)]


def _block(weights: dict[str, Any]) -> ScaleBlock:
    strategy = weights.get("strategy") or "tensor"
    require(_METHOD, "weight strategy", strategy, "tensor", "channel", "block", "group")
    if strategy == "block":
        return as_block("block_structure", weights.get("block_structure"))
    if strategy == "group":
        return as_block("group_size", [1, weights.get("group_size")])
    return PER_ROW if strategy == "channel" else PER_TENSOR
