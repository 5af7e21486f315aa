"""Adapters on MLA's `kv_b_proj`, which is absorbed, and so has no GEMM to add them to.

They are absorbed alike: B and then A go on the queries, and A and then B on the attention's result. Each head
has its own rows of B, which a shrink cannot take. So every slot is multiplied, side by side, and a row keeps
its own slot's values. That is little, while the slots' ranks together are few beside the latent's width.
"""

from dataclasses import replace

import torch
from torch import Tensor

from eightfold.checkpoint.adapter import Adapter, plain_name
from eightfold.checkpoint.shard import Shard
from eightfold.dispatch import Plan
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.lora.op import RANK_UNIT
from eightfold.kernels.mla.op import MLA_OUTPUT, MLAProblem


class MLALora:
    """As `Lora`. `problem` has this rank's heads."""

    def __init__(self, name: str, shard: Shard, problem: MLAProblem, slots: int, rank: int) -> None:
        self.shards, self._problem = {plain_name(name): shard}, problem
        self._rank = cdiv(rank, RANK_UNIT) * RANK_UNIT
        heads, ranks, latent = problem.heads, slots * self._rank, problem.latent
        # The weights of the four products, in their order, as [heads, N, K]. All heads share A.
        self._sizes = [
            (heads, ranks, problem.qk_nope_head_dim + problem.head_size),  # zero for a query's rotary part
            (1, latent, ranks),
            (1, ranks, latent),
            (heads, problem.out_size, ranks),
        ]
        self.size = sum(torch.Size(size).numel() for size in self._sizes) * problem.dtype.itemsize

    def bind(self, plan: Plan) -> None:
        problems = (replace(self._problem, heads=heads, out_size=n, latent=k) for heads, n, k in self._sizes)
        self._bindings = [plan.bind(MLA_OUTPUT, problem) for problem in problems]

    def load(self, device: torch.device) -> None:
        self._weights = [torch.zeros(size, dtype=self._problem.dtype, device=device) for size in self._sizes]
        self._owners = torch.arange(self._sizes[0][1], dtype=torch.int32, device=device) // self._rank

    def write(self, slot: int, adapter: Adapter) -> None:
        b_keys, a_keys, a_values, b_values = self._weights
        plain, ((name, shard),) = self._problem.qk_nope_head_dim, self.shards.items()
        # Each as [heads, ranks, the other axis].
        targets = [
            weight[:, slot * self._rank :][:, : self._rank].zero_()
            for weight in (b_keys[..., :plain], a_keys.mT, a_values, b_values.mT)
        ]
        if factors := adapter.modules.get(name):
            a, b = (
                part.to(b_keys.device, non_blocking=True)
                for part in (factors.a, factors.b[shard.rows.start : shard.rows.stop])
            )
            b = b.unflatten(0, (len(b_keys), -1)).mT
            for target, values in zip(targets, (b[..., :plain], a, a, b[..., plain:]), strict=True):
                target[:, : len(a)] = values

    def on_queries(self, q: Tensor, adapters: Tensor | None) -> Tensor:
        """What they add to the latent queries, [M, heads * latent]."""
        return self._product(1, self._own(self._product(0, q), adapters))

    def on_result(self, attended: Tensor, adapters: Tensor | None) -> Tensor:
        """What they add to the heads' results, [M, heads * out size]."""
        return self._product(3, self._own(self._product(2, attended), adapters))

    def _product(self, index: int, x: Tensor) -> Tensor:
        heads, _, k = self._sizes[index]
        out: Tensor = self._bindings[index].run(x.reshape(-1, heads * k), self._weights[index])
        return out.view(len(x), -1)

    def _own(self, low: Tensor, adapters: Tensor | None) -> Tensor:
        assert adapters is not None
        others = self._owners != adapters[:, None, None]
        return low.view(len(low), self._problem.heads, -1).masked_fill(others, 0)
