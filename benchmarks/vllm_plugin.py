"""vLLM's decode speed without Eightfold's plug-in and with it, each in a process of its own.

    python benchmarks/vllm_plugin.py [MODEL] [--load-format dummy]
    python benchmarks/vllm_plugin.py benchmarks/models/qwen3-8b --load-format dummy

It needs vLLM, and Eightfold must be installed, so that vLLM finds the plug-in.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import entry_points
from typing import Any

BATCHES = (1, 64)
PROMPT_TOKENS = 128
SHORT_OUTPUT = 16
LONG_OUTPUT = 144
ROUNDS = 3
KV_CACHE_BYTES = 3 * 2**30  # holds the largest batch of Qwen3-8B


def seconds(llm: Any, batch: int, new_tokens: int) -> float:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": list(range(start, start + PROMPT_TOKENS))} for start in range(batch)]
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    llm.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - start


def decode_speed(llm: Any, batch: int) -> float:
    """Tokens/s. Taking a short run's time from a long run's leaves the prefill out."""
    rounds = [seconds(llm, batch, LONG_OUTPUT) - seconds(llm, batch, SHORT_OUTPUT) for _ in range(ROUNDS)]
    return batch * (LONG_OUTPUT - SHORT_OUTPUT) / statistics.median(rounds)


def engine_options(model: str, load_format: str) -> dict[str, Any]:
    """The same on both sides. They leave out the graphs and warm-ups of shapes that are not timed."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    # Our configs name no architecture, and vLLM would take them for embedding models.
    config = AutoConfig.from_pretrained(model)
    architectures = config.architectures or [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    return {
        "hf_overrides": {"architectures": architectures},
        "load_format": load_format,
        "skip_tokenizer_init": True,
        "max_model_len": PROMPT_TOKENS + LONG_OUTPUT,
        "max_num_seqs": max(BATCHES),
        "max_num_batched_tokens": max(BATCHES) * PROMPT_TOKENS,
        "enable_prefix_caching": False,
        "gpu_memory_utilization": 0.15,  # with a fixed cache size, only a check that so much is free
        "kv_cache_memory_bytes": KV_CACHE_BYTES,
        "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
        "kernel_config": {"enable_flashinfer_autotune": False, "enable_jit_warmup": False},
    }


def start_engine(model: str, load_format: str, plugged_in: bool) -> Any:
    os.environ["EIGHTFOLD_IN_VLLM"] = str(int(plugged_in))
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the model's layers can be seen from here
    os.environ["VLLM_DEEP_GEMM_WARMUP"] = "skip"
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    from vllm import LLM

    llm = LLM(model, **engine_options(model, load_format))
    [served] = llm.apply_model(is_served_by_eightfold)
    if plugged_in and not served:
        raise RuntimeError("The plug-in serves no layer. Is the model block-FP8?")
    for batch in BATCHES:
        seconds(llm, batch, SHORT_OUTPUT)
    return llm


def measure(model: str, load_format: str, plugged_in: bool) -> list[float]:
    llm = start_engine(model, load_format, plugged_in)
    return [decode_speed(llm, batch) for batch in BATCHES]


def is_served_by_eightfold(model: Any) -> bool:
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    return any(type(method).__module__.startswith("eightfold.") for method in methods)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="Qwen/Qwen3-8B-FP8")
    parser.add_argument("--load-format", default="auto", help="dummy needs only the model's config.json")
    options = parser.parse_args()
    if not entry_points(group="vllm.general_plugins", name="eightfold"):
        parser.error("Eightfold is not installed, so vLLM would not find the plug-in")
    speeds = []
    for plugged_in in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            speeds.append(process.submit(measure, options.model, options.load_format, plugged_in).result())
    print(f"{options.model}: decode, in tokens/s")
    for batch, theirs, ours in zip(BATCHES, *speeds, strict=True):
        print(f"  batch {batch:2}: vLLM {theirs:8.1f}, with the plug-in {ours:8.1f} ({ours / theirs:.2f}x)")


if __name__ == "__main__":
    main()
