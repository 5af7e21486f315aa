"""Decode attention over shuffled pages, compared with the minimum time to read the KV cache.

python benchmarks/decode_attention.py

Each result is checked against the reference. Every cache is many times the size of L2.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from common import settled_plan

from eightfold.bench.roofline import find_peaks
from eightfold.bench.timing import microseconds
from eightfold.dispatch import Device, Draw
from eightfold.dispatch.hardware.cards import find_device
from eightfold.dispatch.trial.compare import mismatch
from eightfold.kernels.attention.op import ATTENTION, AttentionProblem, inputs_for
from eightfold.kernels.mla.op import MLA_ATTENTION

_ROW = "{:<44}{:>8}{:>8}{:>10}{:>9}"
BATCH = 64
CONTEXT = 8192
GQA = AttentionProblem(dtype=torch.bfloat16, heads=32, kv_heads=8, head_size=128, decode_only=True)
MLA = replace(GQA, heads=128, kv_heads=1, head_size=64, latent=512)
# Qwen3-8B, Qwen3-30B-A3B, DeepSeek-R1, and one rank of DeepSeek-R1 with tensor parallelism of 8.
SHAPES = [GQA, replace(GQA, kv_heads=4), MLA, replace(MLA, heads=16)]


def timings(
    device: Device, sequences: list[tuple[int, int]]
) -> Iterator[tuple[AttentionProblem, float, float]]:
    """Microseconds and TFLOP/s for each shape and cache, in a step of these (queries, length) pairs."""
    decode_only = all(queries == 1 for queries, _ in sequences)
    problems = [
        replace(shape, decode_only=decode_only, fp8_cache=fp8) for shape in SHAPES for fp8 in (False, True)
    ]
    cases = [(MLA_ATTENTION if problem.latent else ATTENTION, problem) for problem in problems]
    plan = settled_plan(device, lambda plan: [plan.bind(*case) for case in cases])
    scores = sum(queries * (length - (queries - 1) / 2) for queries, length in sequences)
    for op, problem in cases:
        arguments = inputs_for(problem, sequences, Draw(0, device.torch))
        call = partial(plan.bind(op, problem).run, *arguments)
        fault = mismatch(call(), op.reference(*arguments), op.tolerance(problem, False))
        if fault:
            raise SystemExit(f"wrong result: {fault}")
        time = microseconds([call] * 5)
        flops = 2 * scores * problem.heads * (problem.head_size + problem.latent + problem.value_size)
        yield problem, time, flops / time / 1e6


@torch.inference_mode()
def main() -> None:
    device = find_device("cuda")
    limit = find_peaks(device).bytes_per_second
    rows = list(timings(device, [(1, CONTEXT)] * BATCH))
    print(f"{device}, batch {BATCH}, context {CONTEXT}")
    print(_ROW.format("", "us", "GB/s", "of limit", "TFLOP/s"))
    for problem, time, teraflops in rows:
        rate = BATCH * CONTEXT * problem.bytes_per_token / time * 1e6
        figures = f"{time:.1f}", f"{rate / 1e9:,.0f}", f"{rate / limit:.0%}", f"{teraflops:.0f}"
        print(_ROW.format(problem.describe(), *figures))


if __name__ == "__main__":
    main()
