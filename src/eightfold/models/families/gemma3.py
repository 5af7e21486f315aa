"""Gemma 3: norms of 1 + weight before and after each sublayer, GELU, and a window in most layers."""

from eightfold.errors import EightfoldError
from eightfold.kernels.rowwise.op import Activation
from eightfold.layers.mlp import MLPConfig
from eightfold.models.block import Block
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import EmbeddingConfig, LayerConfig
from eightfold.models.families import llama
from eightfold.models.family import Family, is_vision_tensor, layer_slides, window_unless_null
from eightfold.models.fields import Fields
from eightfold.models.rope import FULL_LAYER, SLIDING_LAYER

_ACTIVATIONS: dict[str, Activation] = {"gelu_pytorch_tanh": "gelu_tanh", "silu": "silu"}


def read_activation(config: Fields) -> Activation:
    name = config.get("hidden_activation", "gelu_pytorch_tanh")
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise EightfoldError(
            f"hidden_activation {name!r} is not supported; Eightfold has {' and '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def _slides(config: Fields, index: int) -> bool:
    period = config.count("sliding_window_pattern", 6)
    return layer_slides(config, index, default=(index + 1) % period != 0)


def read_layer(config: Fields, index: int) -> LayerConfig:
    attention = llama.read_attention(config)._replace(
        qk_norm="learned",
        zero_centered_qk_norm=True,
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        sliding_rope=_slides(config, index),
    )
    return LayerConfig(
        attention, MLPConfig(config.count("intermediate_size"), activation=read_activation(config))
    )


def read_window(config: Fields, index: int) -> int | None:
    return window_unless_null(config) if _slides(config, index) else None


def read_embedding(config: Fields) -> EmbeddingConfig:
    is_capped = config.get("final_logit_softcapping") is not None
    return EmbeddingConfig(
        scale=config.count("hidden_size") ** 0.5,
        logit_cap=config.number("final_logit_softcapping") if is_capped else None,
    )


def build_block(parts: BlockParts) -> Block:
    return Block(
        mixer_norm=parts.norm("input_layernorm"),
        mixer=parts.attention("self_attn", llama.ATTENTION_NAMES),
        mixer_output_norm=parts.output_norm("post_attention_layernorm"),
        ffn_norm=parts.norm("pre_feedforward_layernorm"),
        ffn=parts.ffn("mlp", llama.MLP_NAMES),
        ffn_output_norm=parts.output_norm("post_feedforward_layernorm"),
    )


FAMILY = Family(
    ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
    read_layer,
    build_block,
    llama.MODEL_NAMES,
    # Google's configs leave out every key that has its default value.
    defaults={
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
    },
    is_unused=is_vision_tensor,
    read_window=read_window,
    read_embedding=read_embedding,
    rope_by_layer_type={FULL_LAYER: {"rope_theta": 1e6}, SLIDING_LAYER: {"rope_theta": 1e4}},
    arithmetic_keys=("final_logit_softcapping",),
    zero_centered_norms=True,
)
