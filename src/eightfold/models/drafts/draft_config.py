"""What the configs of EAGLE-3 and DFlash share, in their authors' layouts and in that of `speculators`."""

from dataclasses import replace
from typing import NamedTuple

from eightfold.errors import EightfoldError
from eightfold.models.config import ModelConfig
from eightfold.models.family import layer_slides
from eightfold.models.fields import Fields
from eightfold.models.hf_config import read_config
from eightfold.models.rope import FULL_LAYER, SLIDING_LAYER

SPECULATORS_KEY = "speculators_model_type"
_MAX_AUX_LAYERS = 64


class DraftConfig(NamedTuple):
    """Of a draft that reads the target's hidden states."""

    model: ModelConfig
    draft_vocab_size: int  # the tokens that it can draft
    sliding: tuple[bool, ...]  # for each layer, even if the context is too short to fill its window
    default_draft_tokens: int | None
    is_speculators: bool


def is_speculators(config: Fields) -> bool:
    return config.get(SPECULATORS_KEY) is not None


def layer_fields(config: Fields) -> Fields:
    """The part of the config that has the layers' shapes."""
    key = "transformer_layer_config"
    return Fields(config.get(key), key) if is_speculators(config) else config


def with_nested_options(config: Fields, key: str) -> Fields:
    """Some trainers keep a method's options in an object under `key`. Those win over the top level's."""
    nested = Fields(config.get(key, {}), key)
    return Fields(config.values | nested.values, config.where)


def read_draft_config(config: Fields, target: ModelConfig, context: int, qk_norm: bool) -> DraftConfig:
    """The layers are Qwen3's with `qk_norm`, and else Llama's, whatever architecture the config names."""
    layers = layer_fields(config)
    values = layers.values | {"architectures": ["Qwen3ForCausalLM" if qk_norm else "LlamaForCausalLM"]}
    values["max_position_embeddings"] = layers.get("max_position_embeddings", context)
    if layers.get("head_dim") is None and layers.get("model_type") != "qwen3":
        values["head_dim"] = layers.count("hidden_size") // layers.count("num_attention_heads")
    values["layer_types"] = None  # a head's layers may slide even if they are Llama's; see below
    values["final_logit_softcapping"] = None  # drafts are greedy, and a cap keeps the logits' order
    model = read_config(values)
    layers.require_entries("layer_types", (FULL_LAYER, SLIDING_LAYER))
    sliding = tuple(layer_slides(layers, index, default=False) for index in range(len(model.layers)))
    window = layers.count("sliding_window") if any(sliding) else None
    windowed = tuple(
        layer.with_window(window if slides else None)
        for layer, slides in zip(model.layers, sliding, strict=True)
    )
    target_hidden = config.count("target_hidden_size", model.hidden)
    if target_hidden != target.hidden:
        raise EightfoldError(
            f"It was made for a hidden size of {target_hidden}, and the model's is {target.hidden}."
        )
    draft_vocab_size = config.count("draft_vocab_size", model.vocabulary)
    if draft_vocab_size > model.vocabulary:
        raise EightfoldError(
            f"draft_vocab_size ({draft_vocab_size}) exceeds vocab_size ({model.vocabulary})."
        )
    model = replace(model, layers=windowed).for_context(context)
    return DraftConfig(
        model, draft_vocab_size, sliding, _default_draft_tokens(config), is_speculators(config)
    )


def checked_aux_layers(aux_layers: list[int], target: ModelConfig) -> list[int]:
    """`aux_layers` are the layers whose inputs the draft reads, as in `AuxHiddenStates`."""
    if len(aux_layers) > _MAX_AUX_LAYERS:
        raise EightfoldError(
            f"It reads {len(aux_layers)} of the model's layers, and the limit is {_MAX_AUX_LAYERS}."
        )
    if not aux_layers or min(aux_layers) < 0 or max(aux_layers) > len(target.layers):
        raise EightfoldError(
            f"It reads the inputs of layers {aux_layers}, but the model has {len(target.layers)} layers."
        )
    return aux_layers


def is_unused(tensor_name: str) -> bool:
    """What only training needs."""
    return tensor_name == "t2d" or tensor_name.startswith("verifier_")


def _default_draft_tokens(config: Fields) -> int | None:
    methods = Fields(config.get("speculators_config", {}), "speculators_config").get("proposal_methods")
    if not isinstance(methods, list) or not methods:
        return None
    first = Fields(methods[0], "proposal_methods")
    return first.count("speculative_tokens", 0, least=0) or None
