"""One MoE layer, from norm to norm, compared with the minimum time to read the chosen experts.

python benchmarks/moe_layer.py [MODEL]

Tokens and routers are random and seeded, so routing is uniform. Four layers take turns, to keep L2 cold.
"""

import sys
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean

import torch
from common import settled_plan
from torch import Tensor

from eightfold.bench.roofline import find_peaks
from eightfold.bench.timing import microseconds
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Binding, Bucket, Draw, Plan, Run
from eightfold.dispatch.chain import Chain
from eightfold.dispatch.hardware.cards import find_device
from eightfold.engine.startup.model_spec import read_spec
from eightfold.kernels.fusions import bind_chain
from eightfold.kernels.gemm.op import BUCKETS, bucket_of
from eightfold.kernels.moe.router.fused import NORM_ROUTE
from eightfold.kernels.moe.router.op import ROUTE
from eightfold.models.block import Block


@torch.inference_mode()
def main(model: str = str(Path(__file__).parent / "models/qwen3-30b-a3b")) -> None:
    device = find_device("cuda")
    spec = read_spec(EngineOptions(model=model), device)
    decoder = spec.with_dummy_weights()
    blocks = decoder.blocks[-4:]
    chains: dict[tuple[Block, Bucket], Chain] = {}

    def bind(plan: Plan) -> None:
        for block, bucket in product(blocks, BUCKETS):
            nodes = [block.ffn_norm.stage(), *block.ffn.nodes(bucket), decoder.norm.stage()]
            chains[block, bucket] = bind_chain(plan, nodes, ("hidden", "residual"), "normed")

    plan = settled_plan(device, bind)
    decoder.norm.load()
    for block in blocks:
        block.ffn_norm.load()
        block.ffn.load()

    def count_experts(chain: Chain, x: Tensor) -> int:
        counts = []

        def watch(binding: Binding, run: Run, *arguments: object) -> object:
            result = run(*arguments)
            if binding.op in (ROUTE, NORM_ROUTE):
                routes = result.routes if binding.op is NORM_ROUTE else result
                counts.append(len(routes.experts.unique()))
            return result

        with plan.wrapped(watch):
            chain(x, x)
        return counts[0]

    limit = find_peaks(device).bytes_per_second
    print(f"{device}\n{'tokens':>6}{'experts':>9}{'us':>9}{'GB/s':>8}{'of limit':>10}")
    for tokens in (1, 16, 17, 32, 64, 128, 129, 256, 512, 4096):
        x = Draw(tokens, device.torch).normal(tokens, spec.config.hidden).to(spec.dtype)
        layers = [chains[block, bucket_of(tokens)] for block in blocks]
        experts = mean(count_experts(layer, x) for layer in layers)
        time = microseconds([partial(layer, x, x) for layer in layers * 3])
        rate = experts * blocks[0].ffn.expert_bytes / time * 1e6
        print(f"{tokens:>6}{experts:>9.1f}{time:>9.1f}{rate / 1e9:>8,.0f}{rate / limit:>10.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
