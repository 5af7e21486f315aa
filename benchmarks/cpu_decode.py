"""Decode speed on the CPU at batch 1, beside Transformers in the same process.

python benchmarks/cpu_decode.py [MODEL]
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers

from eightfold import LLM, SamplingParams

PROMPT = list(range(1000, 1064))
NEW_TOKENS = 64


def ours(llm: LLM, count: int) -> None:
    llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=count, ignore_eos=True))


def theirs(model: transformers.PreTrainedModel, count: int) -> None:
    prompt = torch.tensor([PROMPT])
    lengths = {"max_new_tokens": count, "min_new_tokens": count}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths)


def tokens_per_second(generate: Callable[[int], None]) -> float:
    seconds = []
    for count in (1, NEW_TOKENS + 1):
        start = time.perf_counter()
        generate(count)
        seconds.append(time.perf_counter() - start)
    return NEW_TOKENS / (seconds[1] - seconds[0])


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    for dtype in ("bfloat16", "float32"):
        load = partial(LLM, name, device="cpu", dtype=dtype, enable_prefix_caching=False)
        reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        engines = {
            "Transformers": partial(theirs, reference),
            "Eightfold": partial(ours, load()),
            "Eightfold, FP8": partial(ours, load(quantization="fp8")),
        }
        for generate in engines.values():  # warm-up
            tokens_per_second(generate)
        # The engines take turns, so that changes in the machine's speed affect them all equally.
        results = {engine: [] for engine in engines}
        for _ in range(5):
            for engine, generate in engines.items():
                results[engine].append(tokens_per_second(generate))
        for engine, speeds in results.items():
            print(f"{dtype:<10}{engine:<16}{statistics.median(speeds):6.1f} tokens/s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
