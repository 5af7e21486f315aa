"""vLLM's decode speed without Eightfold's plug-in and with it, each in a process of its own.

    python benchmarks/vllm_plugin.py [MODEL] [--load-format dummy]

It needs vLLM, and Eightfold must be installed, so that vLLM finds the plug-in.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

BATCHES = (1, 64)
PROMPT_TOKENS = 128
SHORT_OUTPUT = 16
LONG_OUTPUT = 272
ROUNDS = 5


def seconds(llm: Any, batch: int, new_tokens: int) -> float:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": list(range(start, start + PROMPT_TOKENS))} for start in range(batch)]
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    llm.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - start


def decode_speed(llm: Any, batch: int) -> float:
    """Tokens/s. Taking a short run's time from a long run's leaves the prefill out."""
    _warm_up, *rounds = (
        seconds(llm, batch, LONG_OUTPUT) - seconds(llm, batch, SHORT_OUTPUT) for _ in range(1 + ROUNDS)
    )
    return batch * (LONG_OUTPUT - SHORT_OUTPUT) / statistics.median(rounds)


def measure(model: str, load_format: str, plugged_in: bool) -> list[float]:
    os.environ["EIGHTFOLD_IN_VLLM"] = str(int(plugged_in))
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the model's layers can be seen from here
    from vllm import LLM

    llm = LLM(
        model,
        load_format=load_format,
        skip_tokenizer_init=True,
        max_model_len=PROMPT_TOKENS + LONG_OUTPUT,
        max_num_seqs=max(BATCHES),
        enable_prefix_caching=False,
    )
    [served] = llm.apply_model(is_served_by_eightfold)
    if plugged_in and not served:
        raise RuntimeError("The plug-in serves no layer. Is Eightfold installed, and the model block-FP8?")
    return [decode_speed(llm, batch) for batch in BATCHES]


def is_served_by_eightfold(model: Any) -> bool:
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    return any(type(method).__module__.startswith("eightfold.") for method in methods)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="Qwen/Qwen3-8B-FP8")
    parser.add_argument("--load-format", default="auto", help="dummy needs only the model's config.json")
    options = parser.parse_args()
    speeds = []
    for plugged_in in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            speeds.append(process.submit(measure, options.model, options.load_format, plugged_in).result())
    print(f"{options.model}: decode, in tokens/s")
    for batch, theirs, ours in zip(BATCHES, *speeds, strict=True):
        print(f"  batch {batch:2}: vLLM {theirs:8.1f}, with the plug-in {ours:8.1f} ({ours / theirs:.2f}x)")


if __name__ == "__main__":
    main()
