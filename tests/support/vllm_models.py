"""Tiny block-FP8 checkpoints in shapes that vLLM loads."""

import json

from tests.support.tiny import write_tiny

# vLLM needs merged projections to meet at the edge of a scale block. A hidden size may end inside one.
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
_EXPERTS = {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}
_FAMILIES = {
    "qwen3": {},
    "qwen3_moe": _EXPERTS,
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 128},  # it also has biases
}


def write_for_vllm(folder, family, **changes):
    tiny = write_tiny(folder, family, "block", **(_SIZES | _HEADS | _FAMILIES[family] | changes))
    config = json.loads((folder / "config.json").read_text())
    # vLLM takes a router for FP8 unless the config says otherwise.
    layers = range(config["num_hidden_layers"])
    config["quantization_config"]["ignored_layers"] = [f"model.layers.{index}.mlp.gate" for index in layers]
    (folder / "config.json").write_text(json.dumps(config))
    return tiny
