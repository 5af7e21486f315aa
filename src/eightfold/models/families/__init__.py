"""A file for each model family. docs/adding-a-model.md says how to add one."""

from eightfold.models.families import (
    deepseek_v3,
    deepseek_v32,
    gemma3,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    llama,
    llama4,
    minimax_m2,
    ministral3,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
)

# By the `model_type` of config.json.
FAMILIES = {
    "llama": llama.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
    "qwen3_5": qwen3_5.DENSE,
    "qwen3_5_moe": qwen3_5.MOE,
    "deepseek_v3": deepseek_v3.FAMILY,
    "deepseek_v32": deepseek_v32.DEEPSEEK,
    "llama4": llama4.FAMILY,
    "mistral": mistral.FAMILY,  # before ministral3, as it is the default text model of Mistral 3
    "ministral3": ministral3.FAMILY,
    "mixtral": mixtral.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "glm4_moe_lite": glm4_moe_lite.FAMILY,
    "glm_moe_dsa": deepseek_v32.GLM,
    "minimax_m2": minimax_m2.FAMILY,
    "gemma3": gemma3.FAMILY,
    "gemma4": gemma4.FAMILY,
    "gemma4_unified": gemma4.UNIFIED,
    "gpt_oss": gpt_oss.FAMILY,
}
