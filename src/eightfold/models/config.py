"""A model's shape, from its config.json."""

from dataclasses import dataclass
from typing import Any

import torch

from eightfold.errors import EightfoldError
from eightfold.kernels.attention.kv_cache import HeadsProblem
from eightfold.layers.attention import AttentionConfig
from eightfold.layers.mla import MLAConfig
from eightfold.layers.moe import MoEConfig
from eightfold.models.families import FAMILIES, LayerConfig
from eightfold.models.fields import Fields
from eightfold.models.rope import Rope, read_rope, rope_settings

_MOST_LAYERS = 4096


@dataclass(frozen=True)
class ModelConfig:
    family: str
    layers: tuple[LayerConfig, ...]
    hidden: int
    heads: int
    kv_heads: int
    head_size: int  # of the rotary part alone, if there is a latent
    latent: int
    vocabulary: int
    tied: bool
    norm_eps: float
    qk_norm_eps: float
    rope: Rope
    window: int | None  # some layers see only this many tokens back
    native_context: int | None  # beyond it, the model needs dual-chunk attention
    dtype: str | None

    @property
    def longest_context(self) -> int:
        """Sliding-window and dual-chunk attention are not implemented. A shorter context needs neither."""
        limits = (self.rope.longest, self.window, self.native_context)
        return min(limit for limit in limits if limit is not None)

    @property
    def missing_feature(self) -> str | None:
        """The kind of attention that Eightfold would need for the whole context that the config gives."""
        if self.longest_context == self.rope.longest:
            return None
        return "Sliding-window attention" if self.longest_context == self.window else "Dual-chunk attention"

    @property
    def chunks(self) -> list[int | None]:
        """For each layer, the size of the chunks that its attention stays within."""
        return [
            layer.attention.chunk if isinstance(layer.attention, AttentionConfig) else None
            for layer in self.layers
        ]

    def cache_shape(self, dtype: torch.dtype, fp8: bool) -> HeadsProblem:
        sizes = {name: getattr(self, name) for name in ("heads", "kv_heads", "head_size", "latent")}
        return HeadsProblem(dtype=dtype, fp8_cache=fp8, **sizes)

    def block_parameters(self, *, active: bool) -> int:
        """Matrix entries in the layers, without embedding and head: all, or those that one token meets."""
        return sum(
            self._attention_parameters(layer) + 3 * self.hidden * _mlp_width(layer, active)
            for layer in self.layers
        )

    @property
    def widest_step(self) -> int:
        """About the most values that a token has in flight: in an MLP, or as MLA's queries and results."""
        mlps = (
            3 * _mlp_width(layer, True)
            + self.hidden * (layer.mlp.routing.top_k if isinstance(layer.mlp, MoEConfig) else 0)
            for layer in self.layers
        )
        return max(*mlps, 3 * self.heads * self.latent) + 4 * self.hidden

    def _attention_parameters(self, layer: LayerConfig) -> int:
        if not isinstance(traits := layer.attention, MLAConfig):
            return 2 * self.hidden * (self.heads + self.kv_heads) * self.head_size
        q_width = self.heads * (traits.qk_nope_head_dim + self.head_size)
        queries = traits.query_rank * (self.hidden + q_width) if traits.query_rank else self.hidden * q_width
        absorbed = self.heads * self.latent * (traits.qk_nope_head_dim + traits.out_size)
        return (
            queries + absorbed + self.hidden * (self.latent + self.head_size + self.heads * traits.out_size)
        )


def _mlp_width(layer: LayerConfig, active: bool) -> int:
    if not isinstance(mlp := layer.mlp, MoEConfig):
        return mlp.width
    return mlp.width * (mlp.routing.top_k if active else mlp.experts) + mlp.shared_width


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
    values, overrides = _flattened(values), _flattened(overrides)
    merged = values | overrides
    if "num_local_experts" in overrides:
        merged["num_experts"] = overrides.get("num_experts", overrides["num_local_experts"])
    if "torch_dtype" in overrides:
        merged["dtype"] = overrides.get("dtype", overrides["torch_dtype"])
    if overrides.keys() & {"rope_parameters", "rope_scaling", "rope_theta"}:
        saved, given = (rope_settings(Fields(part, "config.json")) for part in (values, overrides))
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
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise EightfoldError(f"hidden_act {activation!r} is not supported; Eightfold has silu.")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if (count := config.count("num_hidden_layers")) > _MOST_LAYERS:
        raise EightfoldError(f"num_hidden_layers is {count}, and the limit is {_MOST_LAYERS}.")
    layers = tuple(family.layer(config, index) for index in range(count))
    if latent := (layers[0].attention.latent if isinstance(layers[0].attention, MLAConfig) else 0):
        kv_heads, head_size = 1, config.count("qk_rope_head_dim")
    else:
        kv_heads, head_size = (
            config.count("num_key_value_heads", heads),
            config.count("head_dim", hidden // heads),
        )
    if heads % kv_heads:
        raise EightfoldError(
            f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})."
        )
    if head_size % 2:
        raise EightfoldError(f"head_dim ({head_size}) must be even, as rope turns pairs of values.")
    rope = read_rope(config, head_size)
    norm_eps = qk_norm_eps = config.number("rms_norm_eps", 1e-6)
    if any(getattr(layer.attention, "qk_norm", None) == "weightless" for layer in layers):
        # That norm truly comes after rope, and leaves of rope's gain only its effect on eps.
        rope, qk_norm_eps = rope._replace(gain=1.0), norm_eps * rope.gain**-2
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
        window=_window(config, count),
        native_context=_native_context(config),
        dtype=config.get("dtype", config.get("torch_dtype")),
    )


def _family(config: Fields) -> str:
    kind, classes = config.get("model_type"), config.get("architectures")
    for name, family in FAMILIES.items():
        if classes in ([known] for known in family.architectures) or (
            not classes and kind in (name, f"{name}_text")
        ):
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


def _window(config: Fields, layers: int) -> int | None:
    if not config.flag("use_sliding_window") or config.get("sliding_window") is None:
        return None
    if config.get("moe_intermediate_size"):  # Qwen3-MoE slides in every layer
        slides = True
    elif kinds := config.get("layer_types"):
        slides = "sliding_attention" in str(kinds)
    else:
        slides = config.get("max_window_layers") == 0 or config.count("max_window_layers", 28) < layers
    return config.count("sliding_window") if slides else None
