"""The flags of `vllm serve` that Eightfold does not have, and what becomes of each."""

from eightfold.console import notice
from eightfold.errors import EightfoldError


def _names(text: str) -> tuple[str, ...]:
    return tuple(f"--{name}" for name in text.split())


OTHER_SPELLINGS = {
    "-q": "--quantization",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-asc": "--api-server-count",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
}

# These steer parts of vLLM that Eightfold has no need of, or things that it always does.
NO_EFFECT_SWITCHES = _names("""
    enable-chunked-prefill async-scheduling enable-reasoning disable-custom-all-reduce disable-cascade-attn
    disable-hybrid-kv-cache-manager disable-sliding-window disable-async-output-proc use-v2-block-manager
    disable-frontend-multiprocessing enable-flashinfer-autotune fully-sharded-loras specialize-active-lora
    disable-log-requests disable-log-stats disable-fastapi-docs log-error-stack use-tqdm-on-load
    allow-deprecated-quantization language-model-only skip-mm-profiling disable-mm-preprocessor-cache headless
""")
NO_EFFECT_SETTINGS = _names("""
    max-seq-len-to-capture max-cudagraph-capture-size block-size swap-space num-scheduler-steps
    stream-interval preemption-mode performance-mode long-prefill-token-threshold max-num-partial-prefills
    max-long-partial-prefills prefix-caching-hash-algo attention-backend attention-config moe-backend
    linear-backend all2all-backend kernel-config guided-decoding-backend structured-outputs-config model-impl
    code-revision safetensors-load-strategy max-parallel-loading-workers model-loader-extra-config lora-dtype
    lora-extra-vocab-size chat-template-content-format api-server-count renderer-num-workers max-log-len
    log-level limit-mm-per-prompt mm-processor-kwargs mm-processor-cache-gb
""")
NO_EFFECT_LISTS = _names("cudagraph-capture-sizes cuda-graph-sizes ignore-patterns")

# Other values of these ask for a feature that Eightfold lacks.
ONLY_AT = {
    **dict.fromkeys(_names("pipeline-parallel-size data-parallel-size"), ("1",)),
    **dict.fromkeys(_names("decode-context-parallel-size prefill-context-parallel-size"), ("1",)),
    "--distributed-executor-backend": ("mp", "uni"),
    "--cpu-offload-gb": ("0", "0.0"),
    "--scheduling-policy": ("fcfs",),
    "--logprobs-mode": ("raw_logprobs",),
    "--tokenizer-mode": ("auto", "hf", "slow"),
    "--config-format": ("auto", "hf"),
    **dict.fromkeys(_names("task runner"), ("auto", "generate")),
    "--convert": ("auto", "none"),
    "--response-role": ("assistant",),
}
LACKING = {
    "speculative decoding": _names(
        "speculative-config speculative-model num-speculative-tokens spec-method spec-model spec-tokens"
    ),
    "data parallelism": _names(
        "data-parallel-size-local data-parallel-address data-parallel-rank data-parallel-rpc-port "
        "data-parallel-backend"
    ),
    "expert load balancing": _names("enable-eplb eplb-config"),
    "moving the KV cache elsewhere": _names(
        "kv-transfer-config kv-events-config kv-offloading-size kv-offloading-backend"
    ),
    "calibrating KV scales": _names("calculate-kv-scales"),
    "sleep mode": _names("enable-sleep-mode"),
    "input other than text": _names("enable-prompt-embeds allowed-local-media-path allowed-media-domains"),
    "pooling": _names("pooler-config"),
    "vLLM's plug-ins": _names(
        "middleware logits-processors tool-parser-plugin reasoning-parser-plugin tool-server worker-cls "
        "worker-extension-cls scheduler-cls"
    ),
    "tracing and request logs": _names(
        "otlp-traces-endpoint collect-detailed-traces enable-log-requests enable-log-outputs "
        "enable-request-id-headers"
    ),
    "other transports": _names("uds grpc-port"),
    "client certificates and TLS tuning": _names("ssl-ca-certs ssl-cert-reqs ssl-ciphers enable-ssl-refresh"),
    "CORS settings other than origins": _names("allow-credentials allowed-methods allowed-headers"),
    "files from a second place": _names("hf-config-path tokenizer-revision"),
}


def judge(flag: str, values: list[str]) -> bool:
    """Whether the flag is one of these. It then gets its notice or its refusal."""
    plain = flag.partition(".")[0].replace("--no-", "--", 1)
    feature = next((feature for feature, flags in LACKING.items() if plain in flags), None)
    if feature and not flag.startswith("--no-"):
        raise EightfoldError(f"{plain} is not supported: Eightfold lacks {feature}.")
    if plain in ONLY_AT and (len(values) != 1 or values[0] not in ONLY_AT[plain]):
        raise EightfoldError(f"{plain} is supported only as {' or '.join(ONLY_AT[plain])}.")
    known = bool(feature) or plain in (*ONLY_AT, *NO_EFFECT_SWITCHES, *NO_EFFECT_SETTINGS, *NO_EFFECT_LISTS)
    if known:
        notice(f"{flag} has no effect in Eightfold.")
    return known
