"""An FFN of two branches, a dense MLP and MoE, each with norms of its own."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch.chain import Node
from eightfold.layers.mlp import GatedMLP, MLPConfig, MLPNames
from eightfold.layers.moe import MoE, MoEConfig, MoENames
from eightfold.layers.norm import Norm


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

        def norm(name: str) -> Norm:
            return Norm(source, source.norm(f"{block}.{name}", hidden), hidden, eps)

        self._mlp_output_norm = norm(names.mlp_output_norm)
        self._moe_norm = norm(names.moe_norm)
        self._moe_output_norm = norm(names.moe_output_norm)
        read_scale = source.tensor(f"{block}.{names.router_scale}", hidden, role="norm", dtype=torch.float32)
        self._router_norm = Norm(source, lambda: (read_scale() * hidden**-0.5).to(source.dtype), hidden, eps)

    def load(self) -> None:
        norms = self._mlp_output_norm, self._moe_norm, self._moe_output_norm, self._router_norm
        for layer in (self.mlp, self.moe, *norms):
            layer.load()

    def nodes(self, summed: Callable[[GatedMLP | MoE], list[Node]]) -> list[Node]:
        """`summed` gives a branch's nodes with the sum over ranks, which must come before its norm."""
        return [
            *summed(self.mlp),
            self._mlp_output_norm.stage("hidden", "mlp result"),
            self._router_norm.stage("residual", "router input"),
            self._moe_norm.stage("residual", "normed"),
            *summed(self.moe),
            self._moe_output_norm.stage("hidden", "hidden", addend="mlp result"),
        ]
