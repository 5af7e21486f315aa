"""A decoder block: a mixer and an FFN, each after its norm, and in some families before another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from eightfold.dispatch.chain import Node, rename
from eightfold.layers.linear import Linear
from eightfold.layers.lora import LoraTarget
from eightfold.layers.mlp import GatedMLP
from eightfold.layers.mlp_beside_moe import MLPBesideMoE
from eightfold.layers.moe import MoE
from eightfold.layers.norm import AddNorm, OutputNorm
from eightfold.layers.per_layer_embedding import PerLayerInput
from eightfold.layers.step import CacheSpec, Phase, StepKind


class Mixer(Protocol):
    """The part of a block that mixes tokens: attention, MLA or Gated DeltaNet."""

    qkv_proj: Linear
    side_projections: dict[str, Linear]  # others that read "normed", by the name of their result
    o_proj: Linear
    lora_targets: list[LoraTarget]
    cache: CacheSpec
    cache_scales: Tensor | None

    def load(self) -> None: ...

    def nodes(self, kind: StepKind) -> list[Node]:
        """All that lies between its projections: from "qkv", and any side results, to "attended"."""


# Each rank computes one term of its result.
FFN = GatedMLP | MoE | PerLayerInput


class Communication(Protocol):
    """Puts a parallelism's collectives around the layers. Each method gives nodes of the model's chain."""

    def kind_of(self, tokens: int, phase: Phase) -> StepKind: ...

    def after_embedding(self) -> list[Node]: ...

    def all_tokens(self, source: str, result: str) -> list[Node]:
        """Gives every token's rows of a value that lies as the residual stream does."""

    def mixer(self, mixer: Mixer, kind: StepKind) -> list[Node]: ...

    def ffn(self, ffn: FFN, kind: StepKind) -> list[Node]: ...

    def after_last_norm(self) -> list[Node]: ...


@dataclass(eq=False)
class Block:
    mixer_norm: AddNorm
    mixer: Mixer
    ffn_norm: AddNorm
    ffn: FFN | MLPBesideMoE
    mixer_output_norm: OutputNorm | None = None
    ffn_output_norm: OutputNorm | None = None
    # A third sublayer, which reads the residual stream without a norm.
    per_layer_input: PerLayerInput | None = None
    per_layer_output_norm: OutputNorm | None = None

    @property
    def last_output_norm(self) -> OutputNorm | None:
        """The block leaves its last result in "hidden", so the norm after the block applies this."""
        return self.per_layer_output_norm if self.per_layer_input else self.ffn_output_norm

    @property
    def lora_targets(self) -> list[LoraTarget]:
        layers = self.mixer, self.ffn, self.per_layer_input
        return [target for layer in layers if layer for target in layer.lora_targets]

    @property
    def moe(self) -> MoE | None:
        if isinstance(self.ffn, MLPBesideMoE):
            return self.ffn.moe
        return self.ffn if isinstance(self.ffn, MoE) else None

    def load(self) -> None:
        for layer in vars(self).values():
            if layer:
                layer.load()

    def nodes(
        self,
        kind: StepKind,
        communication: Communication,
        pending: OutputNorm | None = None,
        before_mixer: Sequence[Node] = (),
        after_mixer: Sequence[Node] = (),
    ) -> list[Node]:
        """`pending` is the `last_output_norm` of the block before.

        `before_mixer` runs after the first norm. `after_mixer` runs where it breaks no fusion, and there
        "residual" still holds the block's input.
        """
        nodes = [
            self.mixer_norm.stage(pending),
            *before_mixer,
            *communication.mixer(self.mixer, kind),
            *after_mixer,
            self.ffn_norm.stage(self.mixer_output_norm),
        ]
        if isinstance(self.ffn, MLPBesideMoE):
            nodes += self.ffn.nodes(lambda branch: communication.ffn(branch, kind))
        else:
            nodes += communication.ffn(self.ffn, kind)
        if self.per_layer_input:
            nodes += [
                self.ffn_norm.stage(self.ffn_output_norm),  # for the sum alone: "normed" goes unused
                rename("residual", *self.per_layer_input.inputs),
                *communication.ffn(self.per_layer_input, kind),
            ]
        return nodes
