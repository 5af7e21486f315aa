"""A model's shape, from its config.json."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from eightfold.errors import EightfoldError
from eightfold.models.fields import Fields
from eightfold.models.rope import Rope, read_rope, rope_settings


class Traits(NamedTuple):
    """Where one family's block differs from another's."""

    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    head_size: int | None = None  # if the config gives none; None means hidden size / heads


def _llama(config: Fields) -> Traits:
    bias = config.flag("attention_bias")
    return Traits(qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias"))


def _qwen2(config: Fields) -> Traits:
    return Traits(qkv_bias=True)


def _qwen3(config: Fields) -> Traits:
    bias = config.flag("attention_bias")
    return Traits(qkv_bias=bias, out_bias=bias, qk_norm=True, head_size=128)


FAMILIES: dict[str, tuple[str, Callable[[Fields], Traits]]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "qwen2": ("Qwen2ForCausalLM", _qwen2),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
}


@dataclass(frozen=True)
class ModelConfig:
    family: str
    traits: Traits
    layers: int
    hidden: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    norm_eps: float
    rope: Rope
    window: int | None  # some layers see only this many tokens back
    dtype: str | None

    @property
    def longest_context(self) -> int:
        """Sliding windows are not implemented, but change nothing in a context that fits inside one."""
        return min(self.rope.longest, self.window or self.rope.longest)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size

    @property
    def block_parameters(self) -> int:
        """Matrix entries in all the layers, without the embedding and the head."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.hidden * (attention + 3 * self.mlp_width)


def with_overrides(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Some settings have two spellings. An override in either one wins over the config's in either."""
    merged = values | overrides
    if "torch_dtype" in overrides:
        merged["dtype"] = overrides.get("dtype", overrides["torch_dtype"])
    if overrides.keys() & {"rope_parameters", "rope_scaling", "rope_theta"}:
        saved, given = (rope_settings(Fields(part, "config.json")) for part in (values, overrides))
        if overrides.keys() & {"rope_parameters", "rope_scaling"} and given.keys() != {"rope_theta"}:
            saved = {"rope_theta": saved.get("rope_theta")}  # another scaling's keys do not carry over
        merged |= {"rope_parameters": saved | given, "rope_scaling": None}
    return merged


def read_config(values: dict[str, Any]) -> ModelConfig:
    config = Fields(values, "config.json")
    family = _family(config)
    traits = FAMILIES[family][1](config)
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise EightfoldError(f"hidden_act {activation!r} is not supported; Eightfold has silu.")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, layers = config.count("num_key_value_heads", heads), config.count("num_hidden_layers")
    head_size = config.count("head_dim", traits.head_size or hidden // heads)
    if heads % kv_heads:
        raise EightfoldError(
            f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})."
        )
    if head_size % 2:
        raise EightfoldError(f"head_dim ({head_size}) must be even, as rope turns pairs of values.")
    return ModelConfig(
        family=family,
        traits=traits,
        layers=layers,
        hidden=hidden,
        mlp_width=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=config.count("vocab_size"),
        tied=config.flag("tie_word_embeddings"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=read_rope(config, head_size),
        window=_window(config, layers),
        dtype=config.get("dtype", config.get("torch_dtype")),
    )


def _family(config: Fields) -> str:
    kind, classes = config.get("model_type"), config.get("architectures")
    for family, (architecture, _) in FAMILIES.items():
        if classes == [architecture] or (not classes and kind == family):
            return family
    supported = ", ".join(architecture for architecture, _ in FAMILIES.values())
    raise EightfoldError(
        f"Architecture {classes!r} (model_type {kind!r}) is not supported. Eightfold runs {supported}."
    )


def _window(config: Fields, layers: int) -> int | None:
    if not config.flag("use_sliding_window") or config.get("sliding_window") is None:
        return None
    if kinds := config.get("layer_types"):
        slides = "sliding_attention" in str(kinds)
    else:
        slides = config.get("max_window_layers") == 0 or config.count("max_window_layers", 28) < layers
    return config.count("sliding_window") if slides else None
