"""Engine options, declared once for Python and the command line. Names and meanings are vLLM's."""

import re
from dataclasses import MISSING, dataclass, replace
from fractions import Fraction
from typing import Any, Self

from eightfold.config.compilation_config import CompilationSettings
from eightfold.config.rules import (
    BOOLEAN,
    JSON_OBJECT,
    PATH,
    TEXT,
    Rule,
    choice,
    dict_of,
    from_array,
    integer,
    invalid,
    number,
    option,
    positive_number,
    require_fields,
    validate,
)
from eightfold.config.speculative_config import SpeculativeConfig
from eightfold.config.vllm_flags import FOUR_BIT_QUANTIZATIONS, OTHER_LOADERS
from eightfold.console import notice

DTYPES = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
DEFAULT_MAX_NUM_SEQS = 256
_SIZE_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def _size(low: int, high: int) -> Rule:
    """None, or an integer that may also be written as text such as "32k"."""
    return replace(integer(low, high).before(_read_size), flag_type=str).or_none()


def _read_size(value: Any) -> Any:
    """As in vLLM, 1k is 1,000 and 1K is 1,024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", value) if isinstance(value, str) else None
    if not match:
        return value
    size = Fraction(match[1]) * _SIZE_SUFFIXES[match[2]]
    return int(size) if size.denominator == 1 else value


def _read_forced_kernels(given: Any) -> Any:
    """Accepts {"linear": "mine"}, "linear=mine", or a list of such strings."""
    entries = [given] if isinstance(given, str) else given or []
    if not isinstance(entries, list | tuple):
        return entries
    return dict(str(entry).split("=", 1) for entry in entries)  # without "=", a ValueError rejects it


def _without_other_loaders(load_format: Any) -> Any:
    if load_format not in OTHER_LOADERS:
        return load_format
    notice(
        f"--load-format {load_format} has no effect: Eightfold reads the model's safetensors files itself."
    )
    return "auto"


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_arrays(item) for item in value]
    return from_array(value)


_DTYPE = (
    choice("auto", *DTYPES)
    .before(lambda dtype: str(dtype).removeprefix("torch."))
    .after(lambda name: DTYPES.get(name, name))
)
_KV_CACHE_DTYPE = choice("auto", "fp8", "fp8_e4m3", "bfloat16", "float16").after(
    lambda name: name.removesuffix("_e4m3")
)
_LOAD_FORMAT = choice("auto", "safetensors", "bitsandbytes", "dummy").before(_without_other_loaders)
_FORCED_KERNELS = dict_of("OP=NAME, such as linear=reference", TEXT, TEXT)
_HOST = TEXT.where("a host name or an address", re.compile(r"[\w:%-]{1,63}(\.[\w-]{1,63})*").fullmatch)


@dataclass(kw_only=True)
class EngineOptions:
    model: str = option(MISSING, PATH)
    tokenizer: str | None = option(
        None, PATH.or_none(), "Folder or hub name of the tokenizer, if it is not the model's own."
    )
    revision: str | None = option(None, TEXT.or_none(), "Branch, tag or commit of a hub model.")
    dtype: str = option(
        "auto", _DTYPE, "Type of the activations and the KV cache: auto, bfloat16, float16 or float32."
    )
    quantization: str | None = option(
        None,
        TEXT.or_none(),
        "fp8 quantizes a 16-bit checkpoint as it loads. A quantized checkpoint is detected, but may be "
        f"named. For 4 bits: {', '.join(FOUR_BIT_QUANTIZATIONS)}.",
    )
    load_format: str = option(
        "auto",
        _LOAD_FORMAT,
        "auto, safetensors, or dummy for random weights from the config alone.",
    )
    device: str = option(
        "auto", TEXT.before(str), "auto, cpu, cuda or cuda:N; or a device for each rank: cuda:0,cuda:2."
    )
    arch: str | None = option(
        None, TEXT.or_none(), "Run an older GPU's code path, such as sm_80, with that GPU's limits."
    )
    kernel: dict[str, str] = option(
        None,
        _FORCED_KERNELS.before(_read_forced_kernels),
        "OP=NAME forces a kernel, and makes its failure an error. May be repeated.",
    )
    seed: int = option(
        0,
        integer(-(2**62), 2**62).before(lambda seed: seed or 0),
        "Seed for dummy weights, and for requests that have no seed of their own.",
    )
    max_model_len: int | None = option(
        None, _size(2, 2**31), "Maximum tokens in a prompt and its output. Default: the model's limit."
    )
    max_num_seqs: int | None = option(
        None,
        integer(1, 2**14).or_none(),
        f"Maximum sequences in one step. Default: {DEFAULT_MAX_NUM_SEQS}, or fewer if GPU memory is short.",
    )
    max_num_batched_tokens: int | None = option(
        None,
        _size(1, 2**20),
        "Maximum tokens in one step. Default: 8192, or fewer if GPU memory is short; 2048 on a CPU.",
    )
    scheduling_policy: str = option(
        "fcfs", choice("fcfs", "priority"), "fcfs serves in order of arrival; priority by requests' priority."
    )
    gpu_memory_utilization: float = option(
        0.9, positive_number(1), "Fraction of the GPU's memory that the engine may use."
    )
    kv_cache_memory_bytes: int | None = option(
        None, _size(1, 2**62), "Size of the KV cache in bytes. Default: the memory that is left over."
    )
    num_gpu_blocks_override: int | None = option(
        None, _size(1, 2**26), "Size of the KV cache in pages of 16 tokens."
    )
    enable_prefix_caching: bool = option(
        True,
        BOOLEAN.before(lambda enable: True if enable is None else enable),
        "Reuse the KV cache between prompts that share a prefix.",
    )
    disable_log_stats: bool = option(False, BOOLEAN, "A server does not log its load every ten seconds.")
    enforce_eager: bool = option(False, BOOLEAN, "Do not use CUDA graphs.")
    skip_tokenizer_init: bool = option(
        False, BOOLEAN, "Do not load a tokenizer. Prompts and outputs are token ids."
    )
    generation_config: str = option(
        "auto", choice("auto", "vllm"), "auto takes sampling defaults from the model; vllm ignores them."
    )
    hf_overrides: dict[str, Any] = option(
        None, JSON_OBJECT.after(_without_arrays), "JSON object whose keys replace those of config.json."
    )
    trust_remote_code: bool = option(
        False, BOOLEAN, "Accepted and ignored: a checkpoint's code is never run."
    )
    kv_cache_dtype: str = option(
        "auto", _KV_CACHE_DTYPE, "auto (the model's dtype), or fp8 to halve the KV cache's memory."
    )
    tensor_parallel_size: int = option(1, integer(1, 256), "Number of GPUs to split the model over.", "-tp")
    data_parallel_size: int = option(
        1, integer(1, 64), "Number of replicas: engines on this machine, each on its own GPUs.", "-dp"
    )
    enable_expert_parallel: bool = option(
        False, BOOLEAN, "Give each GPU whole experts instead of a slice of every expert."
    )
    nnodes: int = option(1, integer(1, 256), "Number of machines that the GPUs are spread over, evenly.")
    node_rank: int = option(0, integer(0), "Index of this machine. Machine 0 takes the requests.")
    master_addr: str = option("127.0.0.1", _HOST, "With several machines, the address of machine 0.")
    master_port: int = option(29501, integer(1, 65_535), "With several machines, a free port on machine 0.")
    distributed_timeout_seconds: float = option(
        60.0, number(1, 86_400), "Stop the engine if a rank is stuck for this long."
    )
    enable_lora: bool = option(False, BOOLEAN, "Serve LoRA adapters.")
    max_loras: int = option(
        1, integer(1, 1024), "Maximum LoRA adapters in one step. Requests for other adapters wait."
    )
    max_lora_rank: int = option(16, integer(1, 512), "Maximum rank of a LoRA adapter.")
    max_cpu_loras: int | None = option(
        None, _size(1, 2**31), "Number of idle LoRA adapters kept in host memory. Default: max_loras."
    )
    # `SpeculativeConfig.read` checks its keys.
    speculative_config: dict[str, Any] = option(
        None,
        JSON_OBJECT.after(_without_arrays),
        "Speculative decoding, as JSON or one key at a time: --speculative-config.method=mtp.",
        "-sc",
    )
    # `CompilationSettings.read` checks it, together with optimization_level.
    compilation_config: CompilationSettings = option(
        None,
        Rule("a compilation config", Any),
        "vLLM's compilation config, as JSON or one key at a time: -cc.KEY=VALUE.",
        "-cc",
    )
    optimization_level: int | None = option(
        None, _size(0, 3), "0 turns off CUDA graphs and the fusions that quantize.", "-O"
    )

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        require_fields("engine option", keywords, cls)
        return cls(**keywords)

    def __post_init__(self) -> None:
        if from_array(self.max_model_len) in (-1, "-1", "auto"):  # vLLM's ways to ask for the default
            self.max_model_len = None
        validate(self)
        self.compilation_config = CompilationSettings.read(self.compilation_config, self.optimization_level)
        if self.speculative_config:
            SpeculativeConfig.read(self.speculative_config)
        if self.max_cpu_loras is not None and self.max_cpu_loras < self.max_loras:
            raise invalid(
                "max_cpu_loras", f"at least max_loras, which is {self.max_loras}", self.max_cpu_loras
            )
        self._merge_replicas_that_share_experts()
        self._check_ranks()

    @property
    def first_device(self) -> str:
        return self.device.partition(",")[0]

    @property
    def gpu_count(self) -> int:
        """Over all replicas and machines."""
        if "," in self.device:
            return len(set(self.device.split(","))) * self.nnodes
        return self.tensor_parallel_size * self.data_parallel_size

    def utilization_of(self, replica: int) -> float:
        """Its part of gpu_memory_utilization. Replicas on one GPU divide that by their ranks on it."""
        devices = self.device.split(",")
        if len(devices) == 1:
            return self.gpu_memory_utilization
        ranks = self.tensor_parallel_size
        own = devices[replica * ranks : (replica + 1) * ranks]
        return self.gpu_memory_utilization * min(own.count(each) / devices.count(each) for each in own)

    def for_one_replica(self, devices: list[str]) -> Self:
        return replace(self, data_parallel_size=1, device=",".join(devices))

    def _merge_replicas_that_share_experts(self) -> None:
        """vLLM spreads the experts over the replicas, so such a model may fit only on all of their GPUs."""
        if not self.enable_expert_parallel or self.data_parallel_size == 1:
            return
        ranks = self.data_parallel_size * self.tensor_parallel_size
        notice(
            f"With enable_expert_parallel, data_parallel_size={self.data_parallel_size} runs as one engine "
            f"on all {ranks} GPUs, as with tensor_parallel_size={ranks}. For replicas that each hold the "
            "whole model, leave out enable_expert_parallel."
        )
        self.tensor_parallel_size = ranks
        self.data_parallel_size = 1
        validate(self)

    def _check_ranks(self) -> None:
        if self.data_parallel_size > 1 and self.nnodes > 1:
            wanted = "1 with several machines (for replicas on each, start a server on each)"
            raise invalid("data_parallel_size", wanted, self.data_parallel_size)
        if self.node_rank >= self.nnodes:
            raise invalid("node_rank", f"an integer from 0 to {self.nnodes - 1}", self.node_rank)
        if self.nnodes > 1 and self.master_addr in ("0.0.0.0", "::"):
            raise invalid("master_addr", "an address that the other machines can reach", self.master_addr)
        local_ranks, remainder = divmod(self.tensor_parallel_size, self.nnodes)
        if remainder:
            wanted = f"a multiple of nnodes, which is {self.nnodes}"
            raise invalid("tensor_parallel_size", wanted, self.tensor_parallel_size)
        devices = self.device.split(",")
        if len(devices) > 1:
            are_gpus = all(re.fullmatch(r"cuda:\d+", device) for device in devices)
            if not are_gpus or len(devices) != local_ranks * self.data_parallel_size:
                wanted = f"one device, or a cuda:N for each of {local_ranks} rank(s)"
                if self.data_parallel_size > 1:
                    wanted += f" of each of {self.data_parallel_size} replicas"
                raise invalid("device", wanted, self.device)
