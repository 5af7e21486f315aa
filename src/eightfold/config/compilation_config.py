"""vLLM's `compilation_config`. Nothing is compiled that way here, but its fusions are ops of ours."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from eightfold.config.checks import Checks
from eightfold.errors import EightfoldError, did_you_mean

_check = Checks(EightfoldError)

# The older spellings come first, so that the newer win.
_FUSIONS = {
    "enable_fusion": ("add_norm_quantize", "silu_mul_quantize"),
    "enable_attn_fusion": ("attention_quantize",),
    "fuse_norm_quant": ("add_norm_quantize",),
    "fuse_act_quant": ("silu_mul_quantize",),
    "fuse_attn_quant": ("attention_quantize",),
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
    *(
        "mode",
        "level",
        "backend",
        "custom_ops",
        "splitting_ops",
        "ir_enable_torch_wrap",
        "fast_moe_cold_start",
    ),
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
_LEVEL_0 = {"enable_fusion": False, "enable_attn_fusion": False, "cudagraph_mode": "NONE"}


class PassConfig(SimpleNamespace):
    """Takes the keywords of vLLM's class. A CompilationConfig checks them."""


class CompilationConfig(SimpleNamespace):
    """Takes the keywords of vLLM's class. The keys of `pass_config` may also be given directly."""

    def __init__(self, /, **settings: Any) -> None:
        super().__init__(
            **settings | {"pass_config": PassConfig(**_as_dict("pass_config", settings.get("pass_config")))}
        )
        FusionConfig.read(self)  # a mistake is named where it is made


class FusionConfig(NamedTuple):
    """What a compilation config comes to."""

    unfused: frozenset[str]  # the ops that it turns off
    graphs: bool
    ignored: tuple[str, ...]  # its keys that mean nothing here
    sequence_parallel: bool
    async_tp: bool

    @classmethod
    def read(cls, given: Any, level: int | None = None) -> Self:
        """From a CompilationConfig, a dict, a mode's number, or JSON. Its keys win over `level`."""
        if isinstance(given, cls):
            return given
        given = _check.parsed("compilation_config", given)
        top = _as_dict("compilation_config", {"mode": given} if isinstance(given, int) else given)
        passes = _as_dict("pass_config", top.pop("pass_config", None))
        _require_known(
            top, "", (*_COMPILER_KEYS, *_PASS_KEYS, "pass_config", "cudagraph_mode", "use_cudagraph")
        )
        _require_known(passes, "pass_config.", _PASS_KEYS)
        settings = {key: value for key, value in (top | passes).items() if value is not None}
        if level == 0:
            settings = _LEVEL_0 | settings
        ignored = [key for key in settings if key in _COMPILER_KEYS + _OTHER_PASS_KEYS]

        fused = {op: _flag(key, settings[key]) for key in _FUSIONS if key in settings for op in _FUSIONS[key]}
        mode = settings.get("cudagraph_mode", "FULL")
        mode = _GRAPH_MODES[int(mode)] if mode in (0, 1, 2) else str(mode).upper().rpartition(".")[2]
        graphs = _check.choice("cudagraph_mode", mode, _GRAPH_MODES) != "NONE"
        return cls(
            frozenset(op for op, wanted in fused.items() if not wanted),
            _flag("use_cudagraph", settings.get("use_cudagraph", True)) and graphs,
            (*ignored, "optimization_level") if level else tuple(ignored),
            _last_given(settings, _SEQUENCE_KEYS),
            _last_given(settings, _OVERLAP_KEYS),
        )


def _flag(key: str, value: Any) -> bool:
    words = {"true": True, "false": False}  # vLLM takes them as text too
    return _check.flag(key, words.get(value.lower(), value) if isinstance(value, str) else value)


def _last_given(settings: Mapping[str, Any], spellings: tuple[str, ...]) -> bool:
    return [False, *(_flag(key, settings[key]) for key in spellings if key in settings)][-1]


def _as_dict(name: str, given: Any) -> dict[str, Any]:
    if isinstance(given, SimpleNamespace):
        given = vars(given)
    if not isinstance(given, Mapping | None):
        raise _check.refuse(name, "a dict", given)
    return {str(key): value for key, value in (given or {}).items()}


def _require_known(given: Mapping[str, Any], within: str, known: tuple[str, ...]) -> None:
    for key in given:
        if key not in known:
            raise EightfoldError(
                f"compilation_config has no key {within + str(key)!r}.{did_you_mean(str(key), known)}"
            )
