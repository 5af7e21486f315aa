"""A file for each model family. docs/adding-a-model.md says how to add one."""

from eightfold.models.families import deepseek_v3, llama, llama4, qwen2, qwen3, qwen3_moe

# By the `model_type` of config.json.
FAMILIES = {
    "llama": llama.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "deepseek_v3": deepseek_v3.FAMILY,
    "llama4": llama4.FAMILY,
}
