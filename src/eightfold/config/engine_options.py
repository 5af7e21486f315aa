"""Engine options, declared once for Python and the command line. Names and meanings are vLLM's."""

import os
import re
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Self

from eightfold.config.checks import Checks, make_fields_plain, plain
from eightfold.config.compilation_config import FusionConfig
from eightfold.errors import EightfoldError

_check = Checks(EightfoldError)

Count = int | None  # may be given as text, such as "32k", and is an integer once checked
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}

DTYPES = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}


def _option(default: Any, meaning: str, short: str | None = None, *, hidden: bool = False) -> Any:
    return field(default=default, metadata={"help": meaning, "short": short, "hidden": hidden})


@dataclass(kw_only=True)
class EngineOptions:
    model: str
    tokenizer: str | None = _option(None, "Folder or hub name of the tokenizer, if not the model's own.")
    revision: str | None = _option(None, "Branch, tag or commit of a hub model.")
    dtype: str = _option("auto", "Activations and KV cache: auto, bfloat16, float16 or float32.")
    quantization: str | None = _option(None, "fp8 quantizes a 16-bit checkpoint as it loads.")
    load_format: str = _option(
        "auto", "auto, safetensors, or dummy for random weights from the config alone."
    )
    device: str = _option("auto", "auto, cpu, cuda or cuda:N; or one for each rank: cuda:0,cuda:2.")
    arch: str | None = _option(None, "Run an older GPU's code path, such as sm_80, with that card's limits.")
    kernel: Any = _option(None, "OP=NAME forces a kernel; its failure is then an error. May be repeated.")
    seed: int = _option(0, "Seeds dummy weights, and sampling for requests with no seed of their own.")
    max_model_len: Count = _option(None, "Most tokens in a prompt and its output. Default: the model's.")
    max_num_seqs: int = _option(256, "Most sequences in one step.")
    max_num_batched_tokens: Count = _option(None, "Most tokens in one step. Default: 8192; 2048 on a CPU.")
    gpu_memory_utilization: float = _option(0.9, "Share of the GPU's memory that the engine may take.")
    kv_cache_memory_bytes: Count = _option(None, "Size of the KV cache, in place of what is left over.")
    num_gpu_blocks_override: Count = _option(None, "Size of the KV cache, in pages of 16 tokens.")
    enable_prefix_caching: bool = _option(True, "Reuse the KV cache of prompts that start alike.")
    enforce_eager: bool = _option(False, "Use no CUDA graphs.")
    skip_tokenizer_init: bool = _option(False, "Load no tokenizer: token ids in, token ids out.")
    generation_config: str = _option("auto", "auto takes sampling defaults from the model; vllm does not.")
    hf_overrides: Any = _option(None, "JSON object whose keys replace those of config.json.")
    trust_remote_code: bool = _option(False, "Accepted and ignored: a checkpoint's code is never run.")
    kv_cache_dtype: str = _option("auto", "auto (the model's dtype) or fp8, which halves the cache.")
    tensor_parallel_size: int = _option(1, "GPUs to split the model over.", "-tp")
    enable_expert_parallel: bool = _option(False, "Give each GPU whole experts, not a slice of each.")
    nnodes: int = _option(1, "Machines that those GPUs are spread over, evenly.")
    node_rank: int = _option(0, "Which of them this is. 0 takes the requests.")
    master_addr: str = _option("127.0.0.1", "With several machines, an address of the one with node_rank 0.")
    master_port: int = _option(29501, "With several machines, a free port there.")
    distributed_timeout_seconds: float = _option(60.0, "A rank that is stuck for this long ends the engine.")
    enable_lora: bool = _option(False, "Serve LoRA adapters.")
    max_loras: int = _option(1, "Most adapters in one step. Requests for others wait their turn.")
    max_lora_rank: int = _option(16, "Highest rank of an adapter.")
    max_cpu_loras: Count = _option(None, "Idle adapters kept in host memory. Default: max_loras.")
    compilation_config: Any = _option(None, "vLLM's, as JSON or a key at a time: -cc.KEY=VALUE.", "-cc")
    optimization_level: Count = _option(None, "0 turns off CUDA graphs and the fusions that quantize.", "-O")

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        _check.keywords("engine option", keywords, cls)
        return cls(**keywords)

    def __post_init__(self) -> None:
        make_fields_plain(self)
        for name in ("model", "tokenizer", "revision", "quantization", "arch"):
            value = getattr(self, name)
            if isinstance(value, str | os.PathLike):
                setattr(self, name, os.fspath(value))
            elif value is not None or name == "model":
                raise _check.refuse(name, "a string", value)
        self.device = str(self.device)
        dtype = _check.choice("dtype", str(self.dtype).removeprefix("torch."), ["auto", *DTYPES])
        self.dtype = DTYPES.get(dtype, dtype)
        _check.choice(
            "kv_cache_dtype", self.kv_cache_dtype, ["auto", "fp8", "fp8_e4m3", "bfloat16", "float16"]
        )
        self.kv_cache_dtype = self.kv_cache_dtype.removesuffix("_e4m3")
        self.optimization_level = _count("optimization_level", self.optimization_level, 0, 3)
        self.compilation_config = FusionConfig.read(self.compilation_config, self.optimization_level)
        _check.choice("load_format", self.load_format, ["auto", "safetensors", "bitsandbytes", "dummy"])
        _check.choice("generation_config", self.generation_config, ["auto", "vllm"])
        self.seed = _check.integer("seed", self.seed or 0, -(2**62), 2**62)
        self.max_num_seqs = _check.integer("max_num_seqs", self.max_num_seqs, 1, 2**14)
        if self.max_model_len in (-1, "-1", "auto"):
            self.max_model_len = None
        self.max_model_len = _count("max_model_len", self.max_model_len, 2, 2**31)
        self.max_num_batched_tokens = _count("max_num_batched_tokens", self.max_num_batched_tokens, 1, 2**20)
        self.kv_cache_memory_bytes = _count("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1, 2**62)
        self.num_gpu_blocks_override = _count(
            "num_gpu_blocks_override", self.num_gpu_blocks_override, 1, 2**26
        )
        if self.enable_prefix_caching is None:
            self.enable_prefix_caching = True
        _check.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)
        for name in ("enable_prefix_caching", "enforce_eager", "skip_tokenizer_init", "trust_remote_code"):
            _check.flag(name, getattr(self, name))
        _check.flag("enable_lora", self.enable_lora)
        self.max_loras = _check.integer("max_loras", self.max_loras, 1, 1024)
        self.max_lora_rank = _check.integer("max_lora_rank", self.max_lora_rank, 1, 512)
        self.max_cpu_loras = _count("max_cpu_loras", self.max_cpu_loras, self.max_loras, 2**31)
        self.kernel = _forced_kernels(self.kernel)
        self.hf_overrides = _json_object("hf_overrides", self.hf_overrides)
        self._check_ranks()

    @property
    def first_device(self) -> str:
        return self.device.partition(",")[0]

    def _check_ranks(self) -> None:
        size = self.tensor_parallel_size = _check.integer(
            "tensor_parallel_size", self.tensor_parallel_size, 1, 256
        )
        self.nnodes = _check.integer("nnodes", self.nnodes, 1, 256)
        self.node_rank = _check.integer("node_rank", self.node_rank, 0, self.nnodes - 1)
        self.master_port = _check.integer("master_port", self.master_port, 1, 65_535)
        self.distributed_timeout_seconds = _check.number(
            "distributed_timeout_seconds", self.distributed_timeout_seconds, 1, 86_400
        )
        _check.flag("enable_expert_parallel", self.enable_expert_parallel)
        if not isinstance(self.master_addr, str) or not re.fullmatch(
            r"[\w:%-]{1,63}(\.[\w-]{1,63})*", self.master_addr
        ):
            raise _check.refuse("master_addr", "a host name or an address", self.master_addr)
        if self.nnodes > 1 and self.master_addr in ("0.0.0.0", "::"):
            raise _check.refuse(
                "master_addr", "an address that the other machines can reach", self.master_addr
            )
        if size % self.nnodes:
            raise _check.refuse("tensor_parallel_size", f"a multiple of nnodes, which is {self.nnodes}", size)
        if "," in self.device:
            count = size // self.nnodes
            if not re.fullmatch(rf"cuda:\d+(,cuda:\d+){{{count - 1}}}", self.device):
                raise _check.refuse(
                    "device", f"one device, or a cuda:N for each of {count} rank(s)", self.device
                )


def _count(name: str, value: Any, low: int, high: int) -> int | None:
    """As in vLLM, 1k is 1,000 and 1K is 1,024."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([kmgKMG]?)", value)):
        exact = Fraction(match[1]) * _MULTIPLES[match[2]]
        value = int(exact) if exact.denominator == 1 else value
    return None if value is None else _check.integer(name, value, low, high)


def _forced_kernels(given: Any) -> dict[str, str]:
    """From {"linear": "mine"}, "linear=mine", or a list of such strings."""
    entries = [given] if isinstance(given, str) else given or []
    if isinstance(entries, list | tuple) and all(
        isinstance(entry, str) and "=" in entry for entry in entries
    ):
        entries = dict(entry.split("=", 1) for entry in entries)
    if not isinstance(entries, dict) or not all(isinstance(name, str) for name in entries.values()):
        raise _check.refuse("kernel", "OP=NAME, such as linear=reference", given)
    return entries


def _json_object(name: str, value: Any) -> dict[str, Any]:
    value = _check.parsed(name, _plain_throughout(value))
    if value is not None and not isinstance(value, dict):
        raise _check.refuse(name, "a JSON object", value)
    return value or {}


def _plain_throughout(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain_throughout(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain_throughout(item) for item in value]
    return plain(value)
