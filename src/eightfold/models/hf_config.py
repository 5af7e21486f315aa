"""Reading a Hugging Face config.json into a `ModelConfig`."""

from typing import Any

from eightfold.errors import EightfoldError
from eightfold.layers.mla import MLAConfig
from eightfold.models.config import ModelConfig
from eightfold.models.families import FAMILIES
from eightfold.models.fields import Fields
from eightfold.models.rope import read_rope, rope_settings

_MAX_LAYERS = 4096


def _flattened(values: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config, with its language model's keys brought to the top."""
    text = Fields(Fields(values, "config.json").get("text_config", {}), "text_config").values
    inner = {key: value for key, value in text.items() if value is not None or key not in values}
    outer = {
        key: values[key] for key in ("architectures", "model_type", "quantization_config") if values.get(key)
    }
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
    if overrides.keys() & {"rope_parameters", "rope_scaling", "rope_theta"}:
        saved = rope_settings(Fields(values, "config.json"))
        given = rope_settings(Fields(overrides, "config.json"))
        if overrides.keys() & {"rope_parameters", "rope_scaling"} and given.keys() != {"rope_theta"}:
            saved = {"rope_theta": saved.get("rope_theta")}  # another scaling's keys do not carry over
        merged |= {"rope_parameters": saved | given, "rope_scaling": None}
    return merged


def read_config(values: dict[str, Any]) -> ModelConfig:
    name = _family(Fields(values, "config.json"))
    family = FAMILIES[name]
    config = Fields(
        values | {key: value for key, value in family.defaults.items() if values.get(key) is None},
        "config.json",
    )
    activation = config.get("hidden_act", "silu")
    if activation not in ("silu", "swish"):
        raise EightfoldError(f"hidden_act {activation!r} is not supported; Eightfold has silu.")
    hidden = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    count = config.count("num_hidden_layers")
    if count > _MAX_LAYERS:
        raise EightfoldError(f"num_hidden_layers is {count}, and the limit is {_MAX_LAYERS}.")
    layers = tuple(family.read_layer(config, index) for index in range(count))
    if isinstance(layers[0].attention, MLAConfig):
        latent = layers[0].attention.kv_lora_rank
        kv_heads = 1
        head_size = config.count("qk_rope_head_dim")
    else:
        latent = 0
        kv_heads = config.count("num_key_value_heads", heads)
        head_size = config.count("head_dim", hidden // heads)
    if heads % kv_heads:
        raise EightfoldError(
            f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})."
        )
    if head_size % 2:
        raise EightfoldError(f"head_dim ({head_size}) must be even, as rope turns pairs of values.")
    rope = read_rope(config, head_size)
    norm_eps = qk_norm_eps = config.number("rms_norm_eps", 1e-6)
    if any(getattr(layer.attention, "qk_norm", None) == "weightless" for layer in layers):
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
        tied=config.flag("tie_word_embeddings"),
        norm_eps=norm_eps,
        qk_norm_eps=qk_norm_eps,
        rope=rope,
        sliding_window=family.read_window(config),
        native_context=_native_context(config),
        dtype=config.get("dtype", config.get("torch_dtype")),
    )


def _family(config: Fields) -> str:
    kind = config.get("model_type")
    classes = config.get("architectures")
    for name, family in FAMILIES.items():
        if classes:
            matches = classes in ([known] for known in family.architectures)
        else:
            matches = kind in (name, f"{name}_text")
        if matches:
            return name
    supported = ", ".join(family.architectures[0] for family in FAMILIES.values())
    raise EightfoldError(
        f"Architecture {classes!r} (model_type {kind!r}) is not supported. Eightfold runs {supported}."
    )


def _native_context(config: Fields) -> int | None:
    """The context that a model with dual-chunk attention, such as Qwen2.5-1M, was trained on."""
    settings = config.get("dual_chunk_attention_config")
    if not settings:
        return None
    dual_chunk = Fields(settings, "dual_chunk_attention_config")
    return dual_chunk.count("original_max_position_embeddings", dual_chunk.get("chunk_size"))
