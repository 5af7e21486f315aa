"""The flags of `vllm serve` that Eightfold does not have, and whether each is ignored or rejected."""

from eightfold.console import notice
from eightfold.errors import EightfoldError


def _names(text: str) -> tuple[str, ...]:
    return tuple(f"--{name}" for name in text.split())


# The values of --quantization that name a 4-bit checkpoint, and the `quant_method`s that each is for.
FOUR_BIT_QUANTIZATIONS = {
    "awq": ("awq",),
    "auto_awq": ("awq",),
    "awq_marlin": ("awq",),
    "gptq": ("gptq",),
    "auto_gptq": ("gptq",),
    "gptq_marlin": ("gptq",),
    "moe_wna16": ("awq", "gptq"),
    "compressed-tensors": ("compressed-tensors",),
    "modelopt": ("modelopt",),
    "modelopt_fp4": ("modelopt",),
    "modelopt_mixed": ("modelopt",),
    "mxfp4": ("mxfp4",),
    "gpt_oss_mxfp4": ("mxfp4",),
    "bitsandbytes": ("bitsandbytes",),
}

OTHER_SPELLINGS = {
    "-q": "--quantization",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-pp": "--pipeline-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-asc": "--api-server-count",
    "--tensor-parallel": "--tensor-parallel-size",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--speculative-model": "--speculative-config.model",
    "--num-speculative-tokens": "--speculative-config.num_speculative_tokens",
    "--ngram-prompt-lookup-min": "--speculative-config.prompt_lookup_min",
    "--ngram-prompt-lookup-max": "--speculative-config.prompt_lookup_max",
}

# These configure parts of vLLM that Eightfold does not need, or things that it always does.
NO_EFFECT_SWITCHES = _names("""
    enable-chunked-prefill async-scheduling enable-reasoning disable-custom-all-reduce disable-cascade-attn
    disable-hybrid-kv-cache-manager disable-sliding-window disable-async-output-proc use-v2-block-manager
    disable-frontend-multiprocessing enable-flashinfer-autotune fully-sharded-loras specialize-active-lora
    disable-log-requests enable-request-id-headers disable-fastapi-docs log-error-stack use-tqdm-on-load
    allow-deprecated-quantization language-model-only skip-mm-profiling disable-mm-preprocessor-cache headless
    interleave-mm-strings enable-mm-embeds disable-chunked-mm-input enable-dbo enable-layerwise-nvtx-tracing
""")
NO_EFFECT_SETTINGS = _names("""
    max-seq-len-to-capture max-cudagraph-capture-size block-size swap-space num-scheduler-steps
    stream-interval preemption-mode performance-mode long-prefill-token-threshold max-num-partial-prefills
    max-long-partial-prefills prefix-caching-hash-algo attention-backend attention-config moe-backend
    linear-backend all2all-backend kernel-config guided-decoding-backend structured-outputs-config model-impl
    code-revision safetensors-load-strategy max-parallel-loading-workers model-loader-extra-config lora-dtype
    lora-extra-vocab-size chat-template-content-format api-server-count renderer-num-workers max-log-len
    log-level limit-mm-per-prompt mm-processor-kwargs mm-processor-cache-gb mm-processor-cache-type
    mm-encoder-tp-mode mm-encoder-attn-backend mm-shm-cache-max-object-size-mb media-io-kwargs
    video-pruning-rate allowed-local-media-path mamba-ssm-cache-dtype mamba-cache-dtype mamba-cache-mode
    mamba-block-size mamba-backend gdn-prefill-backend
""")
NO_EFFECT_LISTS = _names("cudagraph-capture-sizes cuda-graph-sizes ignore-patterns allowed-media-domains")
# Values of --load-format that name another reader of the same weights.
OTHER_LOADERS = ("fastsafetensors", "runai_streamer", "instanttensor", "hf", "mistral")

# Other values of these ask for a feature that Eightfold lacks.
ONLY_AT = {
    "--pipeline-parallel-size": ("1",),
    "--data-parallel-backend": ("mp",),
    **dict.fromkeys(_names("decode-context-parallel-size prefill-context-parallel-size"), ("1",)),
    "--distributed-executor-backend": ("mp", "uni", "ray"),
    "--cpu-offload-gb": ("0", "0.0"),
    "--logprobs-mode": ("raw_logprobs",),
    "--tokenizer-mode": ("auto", "hf", "slow", "mistral", "deepseek_v32"),
    "--config-format": ("auto", "hf", "mistral"),
    **dict.fromkeys(_names("task runner"), ("auto", "generate")),
    "--convert": ("auto", "none"),
    "--response-role": ("assistant",),
}
# The flags of each feature that Eightfold lacks.
LACKING = {
    "replicas across machines": _names(
        "data-parallel-size-local data-parallel-address data-parallel-rank data-parallel-rpc-port "
        "data-parallel-start-rank data-parallel-hybrid-lb data-parallel-external-lb"
    ),
    "expert load balancing": _names("enable-eplb eplb-config"),
    "moving the KV cache elsewhere": _names(
        "kv-transfer-config kv-events-config kv-offloading-size kv-offloading-backend"
    ),
    "calibrating KV scales": _names("calculate-kv-scales"),
    "sleep mode": _names("enable-sleep-mode"),
    "input other than text": _names("enable-prompt-embeds"),
    "pooling": _names("pooler-config"),
    "vLLM's plug-ins": _names(
        "middleware logits-processors tool-parser-plugin reasoning-parser-plugin tool-server worker-cls "
        "worker-extension-cls scheduler-cls"
    ),
    "tracing and request logs": _names(
        "otlp-traces-endpoint collect-detailed-traces enable-log-requests enable-log-outputs"
    ),
    "other transports": _names("uds grpc-port"),
    "client certificates and TLS tuning": _names("ssl-ca-certs ssl-cert-reqs ssl-ciphers enable-ssl-refresh"),
    "CORS settings other than origins": _names("allow-credentials allowed-methods allowed-headers"),
    "files from a second place": _names("hf-config-path tokenizer-revision"),
}
# What to do about a refused flag, where there is more to say than to leave it out.
_REMEDIES = {
    "--pipeline-parallel-size": "Multiply --tensor-parallel-size by it instead",
    "--cpu-offload-gb": "Use more GPUs (--tensor-parallel-size) instead",
    "--reasoning-parser-plugin": "Leave it out, and try --reasoning-parser auto",
    "--tool-parser-plugin": "Leave it out, and try --tool-call-parser auto",
    "--hf-config-path": "Use --hf-overrides instead",
    "--uds": "Use --host and --port instead",
}
_FEATURE_OF = {flag: feature for feature, flags in LACKING.items() for flag in flags}
ALL = {*_FEATURE_OF, *ONLY_AT, *NO_EFFECT_SWITCHES, *NO_EFFECT_SETTINGS, *NO_EFFECT_LISTS}


def standard_spelling(name: str) -> str:
    name = name.replace("_", "-")
    return OTHER_SPELLINGS.get(name, name)


def is_vllm_only(flag: str) -> bool:
    return _base_name(flag) in ALL


def warn_or_reject(flag: str, values: list[str]) -> None:
    """For a flag that only vLLM has. It is rejected if it asks for a feature that Eightfold lacks."""
    name = _base_name(flag)
    remedy = _REMEDIES.get(name, "Leave it out")
    if name in _FEATURE_OF and not flag.startswith("--no-"):
        raise EightfoldError(f"{name} is not supported: Eightfold lacks {_FEATURE_OF[name]}. {remedy}.")
    if name in ONLY_AT and (len(values) != 1 or values[0] not in ONLY_AT[name]):
        raise EightfoldError(f"{name} is supported only as {' or '.join(ONLY_AT[name])}. {remedy}.")
    if name in ONLY_AT and values == ["mistral"]:
        notice(f"{flag} mistral has no effect: Eightfold reads config.json and tokenizer.json instead.")
    else:
        notice(f"{flag} has no effect in Eightfold.")


def _base_name(flag: str) -> str:
    """Without a dotted path or a --no- prefix."""
    return flag.partition(".")[0].replace("--no-", "--", 1)
