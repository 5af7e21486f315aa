"""Transformers' `generate` on Eightfold's kernels, beside the same model in bfloat16.

    python benchmarks/transformers_generate.py [FP8_MODEL BF16_MODEL] [--arch sm_86] [--static-cache]

With --static-cache, Transformers compiles each decode step and replays it as a CUDA graph.
"""

import argparse
import gc
import statistics
import time
from typing import Any
from unittest import mock

import torch
import transformers

from eightfold.dispatch import Device
from eightfold.dispatch.hardware.cards import find_device
from eightfold.integrations.transformers import enable

BATCHES = (1, 16, 64)
PROMPT_TOKENS = 128
NEW_TOKENS = 64
ROUNDS = 3


def seconds(model: Any, prompts: torch.Tensor, static_cache: bool) -> float:
    start = time.perf_counter()
    tokens = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=False,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        cache_implementation="static" if static_cache else None,
    )
    tokens.cpu()  # waits for the device
    return time.perf_counter() - start


def measure(name: str, device: Device, static_cache: bool) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device.torch)
    print(f"{name}: {model.get_memory_footprint() / 2**30:.2f} GiB of weights")
    for batch in BATCHES:
        shape = batch, PROMPT_TOKENS
        prompts = torch.randint(model.config.get_text_config().vocab_size, shape, device=device.torch)
        _warm_up, *rounds = (seconds(model, prompts, static_cache) for _ in range(1 + ROUNDS))
        print(f"  batch {batch:2}: {batch * NEW_TOKENS / statistics.median(rounds):7.1f} new tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["Qwen/Qwen3-8B-FP8", "Qwen/Qwen3-8B"])
    parser.add_argument("--arch", help="run on an older GPU's code path")
    parser.add_argument("--static-cache", action="store_true")
    options = parser.parse_args()
    device = find_device(arch=options.arch)
    print(f"{device}, Transformers {transformers.__version__}")

    def find(name: str) -> Device:
        return device if name == str(device.torch) else find_device(name)

    enable()
    # The public ops take no --arch.
    with mock.patch("eightfold.dispatch.on_demand.find_device", find):
        for name in options.models:
            measure(name, device, options.static_cache)
            torch.compiler.reset()
            gc.collect()


if __name__ == "__main__":
    main()
