"""One whole MoE layer, router included, against the time that reading its chosen experts must take.

python benchmarks/moe_layer.py [MODEL]

Tokens and routers are random and seeded, so routing is uniform. Four layers take turns, to keep L2 cold.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from timing import microseconds, settled_plan

from eightfold.bench.roofline import find_peaks
from eightfold.dispatch import Draw
from eightfold.dispatch.cards import find_device
from eightfold.engine.model_spec import read_spec
from eightfold.engine.options import EngineOptions
from eightfold.kernels.linear import BUCKETS, bucket_index
from eightfold.kernels.route import route


@torch.inference_mode()
def main(model: str = str(Path(__file__).parent / "models/qwen3-30b-a3b")) -> None:
    device = find_device("cuda")
    spec = read_spec(EngineOptions(model=model), device)
    layers = [block.mlp for block in spec.with_dummy_weights().blocks[-4:]]
    settled_plan(device, lambda plan: [layer.bind(plan, BUCKETS) for layer in layers])
    for layer in layers:
        layer.load()

    limit, routing = find_peaks(device).bytes_per_second, spec.config.layers[-1].mlp.routing
    print(f"{device}\n{'tokens':>6}{'experts':>9}{'us':>9}{'GB/s':>8}{'of limit':>10}")
    for tokens in (1, 16, 17, 32, 64, 128, 129, 256, 512, 4096):
        x = Draw(tokens, device.torch).normal(tokens, spec.config.hidden).to(spec.dtype)
        experts = sum(len(route(x, *layer.router, routing).experts.unique()) for layer in layers) / len(
            layers
        )
        time = microseconds([partial(layer, x, bucket_index(tokens)) for layer in layers * 3])
        rate = experts * layers[0].expert_bytes / time * 1e6
        print(f"{tokens:>6}{experts:>9.1f}{time:>9.1f}{rate / 1e9:>8,.0f}{rate / limit:>10.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
