"""vLLM's `compilation_config`. Eightfold has no torch.compile, but honours the keys that switch fusions."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from eightfold.config.rules import BOOLEAN, choice, invalid, parse_json
from eightfold.errors import EightfoldError, did_you_mean

NORM_FUSIONS = (
    "add_norm_quantize",
    "combine_norm_quantize",
    "norm_route",
    "norm_twice_quantize",
    "combine_join_norm_quantize",
)
ACTIVATION_FUSIONS = ("silu_mul_quantize", "gated_linear_quantize", "grouped_gated_linear_quantize")
ATTENTION_FUSIONS = ("attention_quantize", "rope_attention")
# The fused ops that each key turns on or off.
# The older spellings come first, so that the newer ones override them.
_FUSIONS = {
    "enable_fusion": NORM_FUSIONS + ACTIVATION_FUSIONS,
    "enable_attn_fusion": ATTENTION_FUSIONS,
    "fuse_norm_quant": NORM_FUSIONS,
    "fuse_act_quant": ACTIVATION_FUSIONS,
    "fuse_attn_quant": ATTENTION_FUSIONS,
}
_SEQUENCE_KEYS = ("enable_sequence_parallelism", "enable_sp")
_OVERLAP_KEYS = ("enable_async_tp", "fuse_gemm_comms")
_OTHER_PASS_KEYS = (
    *("eliminate_noops", "enable_noop", "enable_qk_norm_rope_fusion", "fuse_act_padding"),
    *("fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache", "rope_kvcache_fusion_max_token_num"),
    *("fuse_rope_kvcache_cat_mla", "fuse_mla_dual_rms_norm"),
    *("sp_min_token_num", "fuse_allreduce_rms", "enable_fi_allreduce_fusion"),
    *("fi_allreduce_fusion_max_size_mb", "fi_allreduce_fusion_max_token_num"),
)
_PASS_KEYS = (*_FUSIONS, *_SEQUENCE_KEYS, *_OVERLAP_KEYS, *_OTHER_PASS_KEYS)
_COMPILER_KEYS = (
    *("mode", "level", "backend", "custom_ops", "splitting_ops"),
    *("ir_enable_torch_wrap", "fast_moe_cold_start"),
    *("cache_dir", "debug_dump_path", "compile_cache_save_format", "dynamic_shapes_config"),
    *("compile_sizes", "compile_ranges_endpoints", "compile_ranges_split_points"),
    *("use_inductor", "inductor_compile_config", "inductor_passes"),
    *("use_inductor_partition", "use_inductor_graph_partition"),
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size", "max_capture_size", "full_cuda_graph"),
    *("cudagraph_num_of_warmups", "cudagraph_copy_inputs", "cudagraph_specialize_lora"),
    *("cudagraph_decoder_replay", "decoder_replay_cudagraph_capture_sizes", "decoder_replay_trim_threshold"),
    *("compile_mm_encoder", "cudagraph_mm_encoder", "encoder_cudagraph_token_budgets"),
    *("encoder_cudagraph_max_vision_items_per_batch", "encoder_cudagraph_max_frames_per_batch"),
    *("encoder_cudagraph_max_token_budget", "use_breakable_cudagraph"),
    *("prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"),
    *("decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"),
    "max_decode_cudagraph_capture_tokens",
)
_GRAPH_MODES = ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
_GRAPH_MODE = choice(*_GRAPH_MODES)
_TOP_LEVEL_KEYS = (*_COMPILER_KEYS, *_PASS_KEYS, "pass_config", "cudagraph_mode", "use_cudagraph")
_LEVEL_0 = {"enable_fusion": False, "enable_attn_fusion": False, "cudagraph_mode": "NONE"}


class PassConfig(SimpleNamespace):
    """Takes the keywords of vLLM's class. A CompilationConfig checks them."""


class CompilationConfig(SimpleNamespace):
    """Takes the keywords of vLLM's class. The keys of `pass_config` may also be given directly."""

    def __init__(self, /, **settings: Any) -> None:
        settings["pass_config"] = PassConfig(**_as_dict("pass_config", settings.get("pass_config")))
        super().__init__(**settings)
        CompilationSettings.read(self)  # raise any error here, where the mistake is made


class CompilationSettings(NamedTuple):
    """What a compilation config means to Eightfold."""

    unfused: frozenset[str]  # the fused ops that it turns off
    graphs: bool
    ignored: tuple[str, ...]  # its keys that have no effect here
    sequence_parallel: bool
    async_tp: bool

    @classmethod
    def read(cls, given: Any, level: int | None = None) -> Self:
        """`given` is a CompilationConfig, a dict, a mode's number, or JSON. Its keys override `level`."""
        if isinstance(given, cls):
            return given
        settings = _flatten(given)
        if level == 0:
            settings = _LEVEL_0 | settings
        ignored = [key for key in settings if key in _COMPILER_KEYS + _OTHER_PASS_KEYS]
        if level:
            ignored.append("optimization_level")

        is_fused: dict[str, bool] = {}
        for key, ops in _FUSIONS.items():
            if key in settings:
                is_fused |= dict.fromkeys(ops, _boolean(key, settings[key]))
        graph_mode = _graph_mode(settings.get("cudagraph_mode", "FULL"))
        return cls(
            unfused=frozenset(op for op, fused in is_fused.items() if not fused),
            graphs=_boolean("use_cudagraph", settings.get("use_cudagraph", True)) and graph_mode != "NONE",
            ignored=tuple(ignored),
            sequence_parallel=_is_enabled(settings, _SEQUENCE_KEYS),
            async_tp=_is_enabled(settings, _OVERLAP_KEYS),
        )


def _flatten(given: Any) -> dict[str, Any]:
    """The top-level keys and those of `pass_config` in one dict, without the ones that are None."""
    given = parse_json("compilation_config", given)
    if isinstance(given, int):
        given = {"mode": given}
    top_level = _as_dict("compilation_config", given)
    passes = _as_dict("pass_config", top_level.pop("pass_config", None))
    _require_known(top_level, "", _TOP_LEVEL_KEYS)
    _require_known(passes, "pass_config.", _PASS_KEYS)
    return {key: value for key, value in (top_level | passes).items() if value is not None}


def _graph_mode(given: Any) -> str:
    """`given` is a name, a member of vLLM's CUDAGraphMode, or that member's number."""
    if given in (0, 1, 2):
        return _GRAPH_MODES[int(given)]
    name = str(given).upper().rpartition(".")[2]
    return str(_GRAPH_MODE.check("cudagraph_mode", name))


def _boolean(key: str, value: Any) -> bool:
    if isinstance(value, str):  # vLLM also takes these as text
        value = {"true": True, "false": False}.get(value.lower(), value)
    return bool(BOOLEAN.check(key, value))


def _is_enabled(settings: Mapping[str, Any], spellings: tuple[str, ...]) -> bool:
    """If several spellings of one key are given, the last in `spellings` decides."""
    values = [_boolean(key, settings[key]) for key in spellings if key in settings]
    return values[-1] if values else False


def _as_dict(name: str, given: Any) -> dict[str, Any]:
    if isinstance(given, SimpleNamespace):
        given = vars(given)
    if not isinstance(given, Mapping | None):
        raise invalid(name, "a dict", given)
    return {str(key): value for key, value in (given or {}).items()}


def _require_known(given: Mapping[str, Any], prefix: str, known: tuple[str, ...]) -> None:
    for key in given:
        if key not in known:
            raise EightfoldError(f"compilation_config has no key {prefix + key!r}.{did_you_mean(key, known)}")
