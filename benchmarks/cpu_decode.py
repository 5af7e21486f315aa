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
        engines = {
            "Transformers": partial(
                theirs, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
            ),
            "Eightfold": partial(ours, load()),
            "Eightfold, FP8": partial(ours, load(quantization="fp8")),
        }
        # Taking turns spreads the machine's moods evenly. The first round is the warm-up.
        rounds = [[tokens_per_second(generate) for generate in engines.values()] for _ in range(6)][1:]
        for engine, speeds in zip(engines, zip(*rounds, strict=True), strict=True):
            print(f"{dtype:<10}{engine:<16}{statistics.median(speeds):6.1f} tokens/s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
