"""Where a step's time goes on the GPU, kernel by kernel, in decode and in prefill.

python benchmarks/step_profile.py MODEL [--layers 8] [--batch 1 16 64]

Launches overlap, so a kernel is charged the time from the end of the one before it to its own end.
The charges add up to the step. The weights are random, and the context must be over 4,096 tokens.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from eightfold import SamplingParams
from eightfold.config.engine_options import EngineOptions
from eightfold.engine.engine import Engine
from eightfold.errors import EightfoldError

DECODE_CONTEXT = 640  # the mean of `eightfold bench`'s decode
DECODE_STEPS = 8
PREFILL_PROMPTS = (4096, 4096)
_LONGEST_GAP = 200  # microseconds; after a longer one the GPU was waiting for the host


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    start: float  # microseconds
    end: float


def record(work: Callable[[], object]) -> list[Launch]:
    """The kernels that `work` launches, in the order in which they end."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        trace = json.loads(Path(file.name).read_bytes())
    events = [event for event in trace["traceEvents"] if event.get("cat") == "kernel"]
    launches = [
        Launch(event["name"], tuple(event["args"]["grid"]), event["ts"], event["ts"] + event["dur"])
        for event in events
    ]
    return sorted(launches, key=lambda launch: launch.end)


def add_requests(engine: Engine, prompts: list[int], new_tokens: int) -> None:
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    for request_id, length in enumerate(prompts):
        engine.add(request_id, random.choices(range(engine.spec.config.vocabulary), k=length), params)


def record_decode(engine: Engine, batch: int, context: int = DECODE_CONTEXT) -> list[Launch]:
    add_requests(engine, [context] * batch, new_tokens=200)
    prefill_steps = batch * context // engine.limits.tokens + 2
    for _ in range(prefill_steps + 4):
        engine.step()
    launches = record(lambda: [engine.step() for _ in range(DECODE_STEPS)])
    for request_id in range(batch):
        engine.abort(request_id)
    list(engine.run())
    return launches


def record_prefill(engine: Engine) -> list[Launch]:
    def prefill() -> None:
        add_requests(engine, list(PREFILL_PROMPTS), new_tokens=1)
        list(engine.run())

    prefill()  # to warm up
    return record(prefill)


def report(title: str, launches: list[Launch], steps: int) -> None:
    charges = defaultdict(list)
    for before, launch in pairwise(launches):
        waited_for_host = launch.start - before.end > _LONGEST_GAP
        since = launch.start if waited_for_host else before.end
        charges[launch.kernel, launch.grid].append(launch.end - since)
    print(f"\n{title}: {sum(map(sum, charges.values())) / steps:,.0f} µs a step")
    print(f"{'kernel':<40}{'grid':<18}{'launches':>9}{'µs each':>10}{'µs a step':>11}")
    for (kernel, grid), times in sorted(charges.items(), key=lambda item: -sum(item[1])):
        shape = "x".join(map(str, grid))
        counts = f"{len(times) / steps:>9.1f}{sum(times) / len(times):>10.1f}{sum(times) / steps:>11.1f}"
        print(f"{kernel[:38]:<40}{shape:<18}{counts}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder with its config.json")
    parser.add_argument("--layers", type=int, help="cut the model to this many")
    parser.add_argument("--batch", type=int, nargs="+", default=(1, 16, 64))
    flags = parser.parse_args()
    if min(flags.batch) < 1 or (flags.layers is not None and flags.layers < 1):
        parser.error("--batch and --layers must be at least 1")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    options = EngineOptions(
        model=flags.model,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        hf_overrides={"num_hidden_layers": flags.layers} if flags.layers else {},
    )
    engine = Engine(options)
    for batch in flags.batch:
        report(f"Decode, batch {batch}", record_decode(engine, batch), DECODE_STEPS)
    report(f"Prefill, {sum(PREFILL_PROMPTS)} tokens", record_prefill(engine), steps=1)


if __name__ == "__main__":
    try:
        main()
    except EightfoldError as error:
        sys.exit(f"error: {error}")
