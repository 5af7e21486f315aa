"""One MoE layer, from norm to norm, against the time that reading its chosen experts must take.

python benchmarks/moe_layer.py [MODEL]

Tokens and routers are random and seeded, so routing is uniform. Four layers take turns, to keep L2 cold.
"""

import sys
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from timing import microseconds, settled_plan
from torch import Tensor

from eightfold.bench.roofline import find_peaks
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Draw
from eightfold.dispatch.hardware.cards import find_device
from eightfold.engine.startup.model_spec import read_spec
from eightfold.kernels.gemm.op import BUCKETS, bucket_of
from eightfold.layers.moe import MoE


@torch.inference_mode()
def main(model: str = str(Path(__file__).parent / "models/qwen3-30b-a3b")) -> None:
    device = find_device("cuda")
    spec = read_spec(EngineOptions(model=model), device)
    decoder = spec.with_dummy_weights()
    layers, norm = [block.mlp for block in decoder.blocks[-4:]], decoder.norm
    settled_plan(device, lambda plan: [norm.bind(plan), *(layer.bind(plan, BUCKETS) for layer in layers)])
    for layer in (norm, *layers):
        layer.load()

    def run(layer: MoE, x: Tensor) -> None:
        norm(*layer(x, x, bucket_of(len(x))))

    limit = find_peaks(device).bytes_per_second
    print(f"{device}\n{'tokens':>6}{'experts':>9}{'us':>9}{'GB/s':>8}{'of limit':>10}")
    for tokens in (1, 16, 17, 32, 64, 128, 129, 256, 512, 4096):
        x = Draw(tokens, device.torch).normal(tokens, spec.config.hidden).to(spec.dtype)
        experts = mean(len(layer.router(x, x, bucket_of(tokens)).routes.experts.unique()) for layer in layers)
        time = microseconds([partial(run, layer, x) for layer in layers * 3])
        rate = experts * layers[0].expert_bytes / time * 1e6
        print(f"{tokens:>6}{experts:>9.1f}{time:>9.1f}{rate / 1e9:>8,.0f}{rate / limit:>10.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
