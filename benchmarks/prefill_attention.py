"""Causal attention over two new prompts, on a 16-bit cache and on an FP8 one.

python benchmarks/prefill_attention.py

Each result is checked against the reference. The rate counts only the scores that are not masked.
"""

import torch
from decode_attention import timings

from eightfold.dispatch.hardware.cards import find_device

PROMPTS = 2
LENGTH = 4096


@torch.inference_mode()
def main() -> None:
    device = find_device("cuda")
    rows = list(timings(device, [(LENGTH, LENGTH)] * PROMPTS))
    print(f"{device}, {PROMPTS} prompts of {LENGTH} tokens\n{'us':>52}{'TFLOP/s':>9}")
    for problem, time, teraflops in rows:
        print(f"{problem.describe():<44}{time:>8.1f}{teraflops:>9.0f}")


if __name__ == "__main__":
    main()
