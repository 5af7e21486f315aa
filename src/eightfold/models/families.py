"""What each family's config says beyond the sizes that all share."""

from collections.abc import Callable, Container
from typing import NamedTuple

from eightfold.errors import EightfoldError
from eightfold.kernels.attention.rope.op import Temperature
from eightfold.kernels.moe.router.op import Routing
from eightfold.layers.attention import AttentionConfig
from eightfold.layers.mla import MLAConfig
from eightfold.layers.mlp import MLPConfig
from eightfold.layers.moe import MoEConfig
from eightfold.models.fields import Fields
from eightfold.models.rope import softmax_gain


class LayerConfig(NamedTuple):
    attention: AttentionConfig | MLAConfig
    mlp: MLPConfig | MoEConfig


class Family(NamedTuple):
    architectures: tuple[str, ...]
    layer: Callable[[Fields, int], LayerConfig]
    defaults: dict[str, float]  # for keys that a config may leave out, where they are the family's own
    mlp_name: str = "mlp"


def _llama(config: Fields, index: int) -> LayerConfig:
    bias = config.flag("attention_bias")
    return LayerConfig(
        AttentionConfig(bias, bias), MLPConfig(config.count("intermediate_size"), config.flag("mlp_bias"))
    )


def _qwen2(config: Fields, index: int) -> LayerConfig:
    return LayerConfig(AttentionConfig(qkv_bias=True), MLPConfig(config.count("intermediate_size")))


def _qwen3_attention(config: Fields) -> AttentionConfig:
    bias = config.flag("attention_bias")
    return AttentionConfig(bias, bias, qk_norm="learned")


def _qwen3(config: Fields, index: int) -> LayerConfig:
    return LayerConfig(_qwen3_attention(config), MLPConfig(config.count("intermediate_size")))


def _qwen3_moe(config: Fields, index: int) -> LayerConfig:
    if index in config.integers("mlp_only_layers") or (index + 1) % config.count("decoder_sparse_step", 1):
        return _qwen3(config, index)
    if not (experts := config.count("num_experts", config.get("num_local_experts"), least=0)):
        return _qwen3(config, index)
    routing = Routing(_top_k(config, experts), normalize=config.flag("norm_topk_prob"))
    return LayerConfig(
        _qwen3_attention(config), MoEConfig(experts, config.count("moe_intermediate_size"), routing)
    )


def _deepseek(config: Fields, index: int) -> LayerConfig:
    config.require("attention_bias", False)
    qk_nope_head_dim = config.count("qk_nope_head_dim")
    attention = MLAConfig(
        # Here a null differs from an absent key: it means that there is no such projection.
        query_rank=config.count("q_lora_rank", 1536) if config.values.get("q_lora_rank", True) else None,
        latent=config.count("kv_lora_rank"),
        qk_nope_head_dim=qk_nope_head_dim,
        out_size=config.count("v_head_dim"),
        interleaved=config.flag("rope_interleave", "rope_interleave" not in config.values),
        scale=softmax_gain(config) * (qk_nope_head_dim + config.count("qk_rope_head_dim")) ** -0.5,
    )
    if index < config.count("first_k_dense_replace", 3, least=0) or index % config.count("moe_layer_freq", 1):
        return LayerConfig(attention, MLPConfig(config.count("intermediate_size")))

    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    experts, width = config.count("n_routed_experts"), config.count("moe_intermediate_size")
    groups, kept = config.count("n_group", 8), config.count("topk_group", 4)
    if experts % groups or kept > groups or (groups > 1 and experts == groups):
        raise EightfoldError(
            f"n_group ({groups}) must cut n_routed_experts ({experts}) into equal groups of two or more, "
            f"and be at least topk_group ({kept})."
        )
    routing = Routing(
        _top_k(config, experts // groups * kept),
        sigmoid=True,
        normalize=config.flag("norm_topk_prob", "norm_topk_prob" not in config.values),
        factor=config.number("routed_scaling_factor", 2.5),
        groups=groups,
        kept_groups=kept,
    )
    shared = width * config.count("n_shared_experts", int("n_shared_experts" not in config.values), least=0)
    mixture = MoEConfig(
        experts, width, routing, router_bias=True, shared_name="shared_experts", shared_width=shared
    )
    return LayerConfig(attention, mixture)


def _llama4(config: Fields, index: int) -> LayerConfig:
    bias = config.flag("attention_bias")
    # Despite its name, 1 in this list means that the layer has rope.
    has_rope = config.entry("no_rope_layers", index, (index + 1) % config.count("no_rope_layer_interval", 4))
    if has_rope:
        # Its norm comes after rope, which keeps lengths, so a norm with no weights may as well come before.
        qk_norm = config.flag("use_qk_norm", True)
        attention = AttentionConfig(bias, bias, "weightless" if qk_norm else None, "interleaved")
    else:
        # Early configs have the integer 4.
        tuned = config.get("attn_temperature_tuning") == 4 or config.flag("attn_temperature_tuning", True)
        tuning = None
        if tuned and config.get("attn_scale") != 0:
            tuning = Temperature(config.number("attn_scale", 0.1), config.count("floor_scale", 8192))
        attention = AttentionConfig(bias, bias, rope="none", temperature=tuning)
    kind = config.entry("layer_types", index, "chunked_attention" if has_rope else "full_attention")
    if kind not in ("chunked_attention", "full_attention"):
        raise EightfoldError(f"layer_types has {kind!r}; Eightfold has chunked_attention and full_attention.")
    if kind == "chunked_attention" and config.values.get("attention_chunk_size", True):
        attention = attention._replace(chunk=config.count("attention_chunk_size", 8192))

    step = config.count("interleave_moe_layer_step", 1)
    sparse: Container[int] = range(step - 1, index + 1, step)
    if index not in (sparse if config.get("moe_layers") is None else config.integers("moe_layers")):
        return LayerConfig(attention, MLPConfig(config.count("intermediate_size_mlp")))
    experts, width = config.count("num_local_experts"), config.count("intermediate_size")
    routing = Routing(_top_k(config, experts), sigmoid=True)
    mixture = MoEConfig(
        experts,
        width,
        routing,
        "router",
        weigh_input=True,
        shared_name="shared_expert",
        shared_width=width,
        input_major=True,
    )
    return LayerConfig(attention, mixture)


def _top_k(config: Fields, candidates: int) -> int:
    if (top_k := config.count("num_experts_per_tok")) > candidates:
        raise EightfoldError(
            f"num_experts_per_tok is {top_k}, but there are only {candidates} to choose from."
        )
    return top_k


FAMILIES = {
    "llama": Family(("LlamaForCausalLM",), _llama, {}),
    "qwen2": Family(("Qwen2ForCausalLM",), _qwen2, {}),
    "qwen3": Family(("Qwen3ForCausalLM",), _qwen3, {"head_dim": 128}),
    "qwen3_moe": Family(("Qwen3MoeForCausalLM",), _qwen3_moe, {}),
    "deepseek_v3": Family(("DeepseekV3ForCausalLM",), _deepseek, {}),
    "llama4": Family(
        ("Llama4ForConditionalGeneration", "Llama4ForCausalLM"),
        _llama4,
        {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 500_000},
        "feed_forward",
    ),
}
