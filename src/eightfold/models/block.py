"""A decoder block: a mixer and an FFN, each after its norm."""

from dataclasses import dataclass

from eightfold.dispatch.chain import Node
from eightfold.layers.norm import AddNorm
from eightfold.layers.step import StepKind
from eightfold.models.communication import FFN, Communication, Mixer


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
