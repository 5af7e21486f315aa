"""LoRA on MLA's `kv_b_proj`, which is absorbed, and so has no GEMM to add an adapter to.

Adapters are absorbed in the same way: B and then A go on the queries, and A and then B on attention's result.
Each head has its own rows of B, which the shrink op cannot take. So every row is multiplied by all slots side
by side, and keeps only its own slot's values. That is cheap while slots x LoRA rank is well below the
latent's width.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from eightfold.checkpoint.adapter import Adapter, plain_name
from eightfold.checkpoint.shard import Shard
from eightfold.dispatch.chain import Call, Node, Stage
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.lora.op import RANK_UNIT
from eightfold.kernels.mla.op import MLA_OUTPUT, MLAProblem
from eightfold.layers.step import Step


class MLALora:
    """`problem` has this rank's heads."""

    def __init__(self, name: str, shard: Shard, problem: MLAProblem, slots: int, rank: int) -> None:
        self.shards = {plain_name(name): shard}
        self._problem = problem
        self._rank = cdiv(rank, RANK_UNIT) * RANK_UNIT
        self._all_ranks = slots * self._rank
        # The weights of the four products, as [heads, N, K]. All heads share A.
        self._shapes = {
            # Zero for a query's rotary part.
            "keys B": (problem.heads, self._all_ranks, problem.qk_nope_head_dim + problem.head_size),
            "keys A": (1, problem.latent, self._all_ranks),
            "values A": (1, self._all_ranks, problem.latent),
            "values B": (problem.heads, problem.out_size, self._all_ranks),
        }
        self.size = sum(map(math.prod, self._shapes.values())) * problem.dtype.itemsize

    def load(self, device: torch.device) -> None:
        dtype = self._problem.dtype
        self._weights = {
            product: torch.zeros(shape, dtype=dtype, device=device) for product, shape in self._shapes.items()
        }
        self._slot_of_column = torch.arange(self._all_ranks, dtype=torch.int32, device=device) // self._rank

    def write(self, slot: int, adapter: Adapter) -> None:
        key_rows = self._problem.qk_nope_head_dim
        # Each as [heads, slots x LoRA rank, the other axis].
        views = (
            self._weights["keys B"][..., :key_rows],
            self._weights["keys A"].mT,
            self._weights["values A"],
            self._weights["values B"].mT,
        )
        targets = [view[:, slot * self._rank : (slot + 1) * self._rank].zero_() for view in views]
        ((name, shard),) = self.shards.items()
        factors = adapter.modules.get(name)
        if factors is None:
            return
        device = targets[0].device
        a = factors.a.to(device, non_blocking=True)
        b = factors.b[shard.rows.start : shard.rows.stop].to(device, non_blocking=True)
        b = b.unflatten(0, (self._problem.heads, -1)).mT
        for target, values in zip(targets, (b[..., :key_rows], a, a, b[..., key_rows:]), strict=True):
            target[:, : len(a)] = values

    def on_queries(self, q: str, q_latent: str) -> list[Node]:
        """Adds the adapters' share to the latent queries."""
        return self._add_products("keys B", "keys A", q, q_latent)

    def on_result(self, latents: str, attended: str) -> list[Node]:
        """Adds the adapters' share to the heads' results."""
        return self._add_products("values A", "values B", latents, attended)

    def _add_products(self, first: str, second: str, source: str, target: str) -> list[Node]:
        return [
            self._product(first, source, "shrunk"),
            Call(self._keep_own_slot, ("shrunk", "step"), ("shrunk",)),
            self._product(second, "shrunk", "expanded"),
            Call(lambda base, addend: base + addend.view_as(base), (target, "expanded"), (target,)),
        ]

    def _product(self, product: str, source: str, result: str) -> Stage:
        """MLA's output op is a GEMM with a weight for each head, which is what each product needs."""
        heads, n, k = self._shapes[product]
        problem = replace(self._problem, heads=heads, out_size=n, latent=k)
        return Stage(MLA_OUTPUT, problem, (source,), (result,), partial(self._product_arguments, product))

    def _product_arguments(self, product: str, x: Tensor) -> tuple[Tensor, Tensor]:
        heads, _, k = self._shapes[product]
        return x.reshape(-1, heads * k), self._weights[product]

    def _keep_own_slot(self, shrunk: Tensor, step: Step) -> Tensor:
        assert step.adapters is not None
        other_slots = self._slot_of_column != step.adapters[:, None, None]
        return shrunk.view(-1, self._problem.heads, self._all_ranks).masked_fill(other_slots, 0)
