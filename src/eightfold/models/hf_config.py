"""Reading a Hugging Face config.json into a `ModelConfig`."""

from typing import Any

from eightfold.errors import EightfoldError
from eightfold.layers.attention import AttentionConfig
from eightfold.layers.mla import MLAConfig
from eightfold.models.config import LayerConfig, ModelConfig
from eightfold.models.families import FAMILIES
from eightfold.models.family import Family, layer_overrides
from eightfold.models.fields import Fields
from eightfold.models.rope import SLIDING_LAYER, Rope, overridden_rope, read_rope, split_by_layer_type

_MAX_LAYERS = 4096
# In a multimodal config, these win over the keys of `text_config` if they are set.
_OF_THE_WHOLE_MODEL = ("architectures", "model_type", "quantization_config", "tie_word_embeddings")
_TEXT_MODEL_TYPE = "text_config.model_type"  # the key that keeps it once the config is flattened
# A null here is a setting and takes no default: one KV head for each query head, and no window.
_NULLABLE_KEYS = ("num_key_value_heads", "sliding_window")
# Keys that turn on arithmetic which most families lack, each with the value that leaves it off.
_OPTIONAL_ARITHMETIC = {
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "swiglu_limit": 0,
    "swiglu_alpha": 1,
    "llama_4_scaling": None,
    "use_bidirectional_attention": False,
}


def _flattened(values: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config, with its language model's keys brought to the top."""
    text = Fields(Fields(values, "config.json").get("text_config", {}), "text_config").values
    inner = {key: value for key, value in text.items() if value is not None or key not in values}
    if text.get("model_type"):
        inner[_TEXT_MODEL_TYPE] = text["model_type"]
    outer = {key: values[key] for key in _OF_THE_WHOLE_MODEL if values.get(key)}
    return {key: value for key, value in (values | inner | outer).items() if key != "text_config"}


def with_overrides(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Some settings have two spellings. An override in either one wins over the config's in either."""
    values = _flattened(values)
    overrides = _flattened(overrides)
    merged = values | overrides
    if "num_local_experts" in overrides:
        merged["num_experts"] = overrides.get("num_experts", overrides["num_local_experts"])
    if "torch_dtype" in overrides:
        merged["dtype"] = overrides.get("dtype", overrides["torch_dtype"])
    rope = overridden_rope(Fields(values, "config.json"), Fields(overrides, "config.json"))
    if rope is not None:
        merged |= {"rope_parameters": rope, "rope_scaling": None}
    return merged


def with_defaults(values: dict[str, Any], family: Family) -> Fields:
    given = {key for key, value in values.items() if value is not None or key in _NULLABLE_KEYS}
    defaults = {key: value for key, value in family.defaults.items() if key not in given}
    return Fields(values | defaults, "config.json")


def read_config(values: dict[str, Any]) -> ModelConfig:
    name = _family(Fields(values, "config.json"))
    family = FAMILIES[name]
    config = with_defaults(values, family)
    hidden = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    count = config.count("num_hidden_layers")
    if count > _MAX_LAYERS:
        raise EightfoldError(f"num_hidden_layers is {count}, and the limit is {_MAX_LAYERS}.")
    _check_layer_overrides(config, family, count)
    _refuse_unread_arithmetic(config, family)
    config.require_entries("layer_types", family.layer_types)
    layers = tuple(_read_layer(config, family, index) for index in range(count))
    activation = config.get("hidden_act", "silu")
    if layers[0].ffn.activation == "silu" and activation not in ("silu", "swish"):
        raise EightfoldError(f"hidden_act {activation!r} is not supported; this architecture has silu.")
    if isinstance(layers[0].mixer, MLAConfig):
        latent = layers[0].mixer.kv_lora_rank
        kv_heads = 1
        head_size = config.count("qk_rope_head_dim")
    else:
        latent = 0
        kv_heads = config.count("num_key_value_heads", heads)
        head_size = config.count("head_dim", hidden // heads)
    attentions = [layer.mixer for layer in layers if isinstance(layer.mixer, AttentionConfig)]
    _check_heads(heads, kv_heads, head_size)
    for attention in attentions:
        _check_heads(heads, attention.kv_heads or kv_heads, attention.head_size or head_size)
    rope, sliding_rope = _read_ropes(config, family, attentions, head_size)
    norm_eps = qk_norm_eps = config.number("rms_norm_eps", 1e-6)
    if any(getattr(layer.mixer, "qk_norm", None) == "weightless" for layer in layers):
        # Such a model normalizes q and k after rope. That cancels YaRN's gain, which then only shrinks eps.
        qk_norm_eps = norm_eps * rope.gain**-2
        rope = rope._replace(gain=1.0)
    return ModelConfig(
        family=name,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        latent=latent,
        vocabulary=config.count("vocab_size"),
        causal=config.flag("is_causal", True),
        tied=config.flag("tie_word_embeddings"),
        embedding=family.read_embedding(config),
        norm_eps=norm_eps,
        zero_centered_norms=family.zero_centered_norms,
        qk_norm_eps=qk_norm_eps,
        rope=rope,
        sliding_rope=sliding_rope,
        unplaced_window=_unplaced_window(config),
        native_context=_native_context(config),
        dtype=config.get("dtype", config.get("torch_dtype")),
    )


def _read_layer(config: Fields, family: Family, index: int) -> LayerConfig:
    layer = family.read_layer(config, index)
    if SLIDING_LAYER not in family.layer_types:
        return layer
    return layer.with_window(family.read_window(config, index))


def _refuse_unread_arithmetic(config: Fields, family: Family) -> None:
    for key, off in _OPTIONAL_ARITHMETIC.items():
        if key not in family.arithmetic_keys and config.get(key) != off:
            config.require(key, None)


def _check_layer_overrides(config: Fields, family: Family, layers: int) -> None:
    for index in range(layers):
        overrides = layer_overrides(config, index)
        for key in overrides.values:
            if key not in family.per_layer_keys:
                overrides.require(key, config.get(key))


def _check_heads(heads: int, kv_heads: int, head_size: int) -> None:
    if heads % kv_heads:
        raise EightfoldError(
            f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})."
        )
    if head_size % 2:
        raise EightfoldError(f"head_dim ({head_size}) must be even, as rope turns pairs of values.")


def _read_ropes(
    config: Fields, family: Family, attentions: list[AttentionConfig], head_size: int
) -> tuple[Rope, Rope | None]:
    """The model's rope, and that of its sliding layers if they have their own."""
    if family.rope_by_layer_type is None:
        return read_rope(config, head_size, family.rope_keys), None

    def read(own_config: Fields, sliding: bool) -> Rope:
        shapes = {(each.head_size, each.kv_heads) for each in attentions if each.sliding_rope == sliding}
        if len(shapes) > 1:
            raise EightfoldError(
                "per_layer_config gives layers of one type different heads, which is not supported."
            )
        own_size = shapes.pop()[0] if shapes else None
        return read_rope(own_config, own_size or head_size, family.rope_keys)

    full, sliding = split_by_layer_type(config, family.rope_by_layer_type)
    return read(full, sliding=False), read(sliding, sliding=True)


def _family(config: Fields) -> str:
    kind = config.get("model_type")
    classes = config.get("architectures")
    matching = []
    for name, family in FAMILIES.items():
        if classes:
            matches = classes in ([known] for known in family.architectures)
        else:
            matches = kind in (name, f"{name}_text", *family.other_model_types)
        if matches:
            matching.append(name)
    if not matching:
        supported = dict.fromkeys(known for family in FAMILIES.values() for known in family.architectures)
        raise EightfoldError(
            f"Architecture {classes!r} (model_type {kind!r}) is not supported. "
            f"Eightfold runs {', '.join(supported)}."
        )
    if len(matching) == 1:
        return matching[0]
    # A multimodal architecture that can hold several kinds of text model.
    text_kind = config.get(_TEXT_MODEL_TYPE, matching[0])
    if text_kind not in matching:
        raise EightfoldError(
            f"{_TEXT_MODEL_TYPE} {text_kind!r} is not supported. "
            f"In this architecture, Eightfold runs {' and '.join(matching)}."
        )
    return str(text_kind)


def _unplaced_window(config: Fields) -> int | None:
    if config.get("interleaved_sliding_window") is None or config.get("layer_types"):
        return None
    return config.count("interleaved_sliding_window")


def _native_context(config: Fields) -> int | None:
    """The context that a model with dual-chunk attention, such as Qwen2.5-1M, was trained on."""
    settings = config.get("dual_chunk_attention_config")
    if not settings:
        return None
    dual_chunk = Fields(settings, "dual_chunk_attention_config")
    return dual_chunk.count("original_max_position_embeddings", dual_chunk.get("chunk_size"))
