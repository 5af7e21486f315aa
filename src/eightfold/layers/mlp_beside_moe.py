"""An FFN of two branches, a dense MLP and MoE, each with norms of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch.chain import Node, Stage, rename
from eightfold.kernels.branches.op import JOIN, NORM_TWICE, BranchProblem
from eightfold.layers.mlp import GatedMLP, MLPConfig, MLPNames
from eightfold.layers.moe import MoE, MoEConfig, MoENames


class BranchNames(NamedTuple):
    """Its modules' names in a checkpoint, relative to the block's."""

    mlp: str
    mlp_output_norm: str
    moe: MoENames
    moe_norm: str
    moe_output_norm: str
    router_scale: str  # a tensor: over sqrt(hidden), it is the weight of the router's norm


class MLPBesideMoE:
    """The MLP reads "normed". The experts and their router each norm "residual" for themselves.

    The MLP's width is the config's `shared_width`.
    """

    def __init__(
        self,
        source: WeightSource,
        block: str,
        names: BranchNames,
        mlp_names: MLPNames,
        hidden: int,
        config: MoEConfig,
        eps: float,
        expert_parallel: bool,
    ) -> None:
        mlp = MLPConfig(config.shared_width, activation=config.activation)
        self.mlp = GatedMLP(source, f"{block}.{names.mlp}", mlp_names, hidden, mlp)
        routed = config._replace(shared_width=0)
        self.moe = MoE(source, block, names.moe, mlp_names, hidden, routed, expert_parallel, "router input")
        self.lora_targets = self.mlp.lora_targets
        self._problem = BranchProblem(dtype=source.dtype, width=hidden)
        self._eps = eps

        self._read_norms = [
            source.norm(f"{block}.{name}", hidden)
            for name in (names.moe_norm, names.moe_output_norm, names.mlp_output_norm)
        ]
        self._read_router_scale = source.tensor(
            f"{block}.{names.router_scale}", hidden, role="norm", dtype=torch.float32
        )

    def load(self) -> None:
        self.mlp.load()
        self.moe.load()
        self._moe_norm, self._moe_output_norm, self._mlp_output_norm = (read() for read in self._read_norms)
        router_norm = self._read_router_scale() * self._problem.width**-0.5
        self._router_norm = router_norm.to(self._problem.dtype)

    def nodes(self, summed: Callable[[GatedMLP | MoE], list[Node]]) -> list[Node]:
        """`summed` gives a branch's nodes with the sum over ranks, which must come before its norm."""
        return [
            *summed(self.mlp),
            rename("hidden", "mlp result"),
            Stage(NORM_TWICE, self._problem, ("residual",), ("normed", "router input"), self._norm_arguments),
            *summed(self.moe),
            Stage(JOIN, self._problem, ("hidden", "mlp result"), ("hidden",), self._join_arguments),
        ]

    def _norm_arguments(self, residual: Tensor) -> tuple[Any, ...]:
        return residual, self._moe_norm, self._router_norm, self._eps

    def _join_arguments(self, moe_result: Tensor, mlp_result: Tensor) -> tuple[Any, ...]:
        return moe_result, self._moe_output_norm, mlp_result, self._mlp_output_norm, self._eps
