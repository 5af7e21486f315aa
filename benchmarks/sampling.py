"""The sampling kernels alone, in microseconds a call, for each of `eightfold bench`'s settings.

python benchmarks/sampling.py
python benchmarks/sampling.py --tiling tile=2048,warps=4,registers=96 --tiling shared_rounds=2

Each `--tiling` changes fields of `kernels/sampling/tiles.py`'s `Tiling`, and adds a column beside the
default's. Each result is checked against the reference.

Flat logits are those of dummy weights, on which top-p keeps half of the vocabulary. Peaked logits follow
Zipf's law, as a trained model's roughly do. L2 is left warm, as it is after the LM head.
"""

import argparse
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from common import settled_plan
from torch import Tensor

from eightfold import SamplingParams
from eightfold.bench.timing import microseconds
from eightfold.bench.workloads import GREEDY, SAMPLED
from eightfold.dispatch import Binding, Device, Draw
from eightfold.dispatch.hardware.cards import find_device
from eightfold.dispatch.trial.check import check
from eightfold.dispatch.trial.compare import map_tensors
from eightfold.kernels.sampling.bindings import SamplingOps
from eightfold.kernels.sampling.op import LogitsProblem
from eightfold.kernels.sampling.sample.state import PLAIN, SamplingState
from eightfold.kernels.sampling.tiles import Tiling

_STEPS = 20  # how often top-p draws again is a matter of luck, so a time is the mean over many positions


def parse_tiling(text: str) -> Tiling:
    pairs = (pair.split("=") for pair in text.split(","))
    return Tiling(**{name: int(value) for name, value in pairs})


def make_logits(kind: str, rows: int, problem: LogitsProblem, draw: Draw) -> Tensor:
    if kind == "flat":
        return draw.normal(rows, problem.width).to(problem.dtype)
    ranks = torch.stack([draw.permutation(problem.width) for _ in range(rows)]) + 1
    return (20 - 1.5 * ranks.log()).to(problem.dtype)


def device_time(binding: Binding, tiling: Tiling, steps: list[tuple[Any, ...]], device: Device) -> float:
    options = {} if binding.op.name == "argmax" else {"tiling": tiling}
    run = binding.op.kernels[-1].build(binding.problem, device, **options)
    _, fault = check(binding.op, run, map_tensors(torch.clone, steps[0]), 0)
    if fault:
        raise SystemExit(f"wrong result from {binding.op.name} with {tiling}: {fault}")
    return microseconds([partial(run, *arguments) for arguments in steps])


def measure(
    ops: SamplingOps, logits: Tensor, settings: Mapping[str, Any], tilings: list[Tiling], device: Device
) -> list[float]:
    """The time with each tiling."""
    rows, width = logits.shape
    params = SamplingParams(**settings)
    if params.logprobs is not None:
        binding = ops.logprobs
        tokens = ops.argmax.run(logits)
        steps = [(logits, tokens, torch.full_like(tokens, params.logprobs))] * _STEPS
    elif params.greedy:
        binding = ops.argmax
        steps = [(logits,)] * _STEPS
    else:
        binding = ops.sample
        slots = torch.arange(rows, dtype=torch.int32, device=device.torch)
        state = SamplingState.allocate(rows, width, device.torch)
        state.history.zero_()
        for slot in range(rows):
            row = PLAIN._replace(
                temperature=params.temperature,
                top_p=params.top_p,
                top_k=max(params.top_k, 0),
                presence_penalty=params.presence_penalty,
                seed_low=slot,
            )
            state.settings[slot] = torch.tensor(row, dtype=torch.float64)
        steps = [(logits, slots, torch.full_like(slots, step), state) for step in range(_STEPS)]
    return [device_time(binding, tiling, steps, device) for tiling in tilings]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=(1, 64, 256))
    parser.add_argument("--tiling", type=parse_tiling, action="append", default=[Tiling()])
    flags = parser.parse_args()

    device = find_device("cuda")
    problem = LogitsProblem(
        dtype=torch.bfloat16 if device.has_bf16 else torch.float16, width=flags.vocabulary
    )
    ops = SamplingOps.bind(settled_plan(device, lambda plan: SamplingOps.bind(plan, problem)), problem)
    if failed := [binding.op.name for binding in ops if binding.is_last_resort]:
        raise SystemExit(f"No kernel serves {', '.join(failed)}.")
    print(f"{device}, vocabulary {flags.vocabulary:,}")
    for index, tiling in enumerate(flags.tiling):
        print(f"tiling {index}: {tiling}")
    titles = [f"tiling {index}" for index in range(len(flags.tiling))]
    print(" " * 30 + "".join(f"{title:>10}" for title in titles))
    for rows in flags.batch_sizes:
        for kind in ("flat", "peaked"):
            logits = make_logits(kind, rows, problem, Draw(0, device.torch))
            for name, settings in {"greedy": GREEDY, **SAMPLED}.items():
                times = measure(ops, logits, settings, flags.tiling, device)
                label = f"{name}, {kind}, batch {rows}"
                print(f"{label:<30}" + "".join(f"{each:>10.1f}" for each in times), flush=True)


if __name__ == "__main__":
    main()
