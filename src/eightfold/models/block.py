"""A decoder block: a mixer and an FFN, each after its norm."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from eightfold.dispatch.chain import Node
from eightfold.layers.linear import Linear
from eightfold.layers.lora import LoraTarget
from eightfold.layers.mlp import GatedMLP
from eightfold.layers.moe import MoE
from eightfold.layers.norm import AddNorm
from eightfold.layers.step import CacheSpec, StepKind


class Mixer(Protocol):
    """The part of a block that mixes tokens: attention or MLA."""

    qkv_proj: Linear
    o_proj: Linear
    lora_targets: list[LoraTarget]
    cache: CacheSpec
    cache_scales: Tensor | None

    def load(self) -> None: ...

    def nodes(self, kind: StepKind) -> list[Node]:
        """All that lies between its two projections: from "qkv" to "attended"."""


FFN = GatedMLP | MoE


class Communication(Protocol):
    """Puts a parallelism's collectives around the layers. Each method gives nodes of the model's chain."""

    def kind_of(self, tokens: int, decode_only: bool) -> StepKind: ...

    def after_embedding(self) -> list[Node]: ...

    def mixer(self, mixer: Mixer, kind: StepKind) -> list[Node]: ...

    def ffn(self, ffn: FFN, kind: StepKind) -> list[Node]: ...

    def after_last_norm(self) -> list[Node]: ...


@dataclass(eq=False)
class Block:
    mixer_norm: AddNorm
    mixer: Mixer
    ffn_norm: AddNorm
    ffn: FFN

    def load(self) -> None:
        for layer in (self.mixer_norm, self.mixer, self.ffn_norm, self.ffn):
            layer.load()

    def nodes(self, kind: StepKind, communication: Communication) -> list[Node]:
        return [
            self.mixer_norm.stage(),
            *communication.mixer(self.mixer, kind),
            self.ffn_norm.stage(),
            *communication.ffn(self.ffn, kind),
        ]
