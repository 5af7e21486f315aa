"""The gated MLP."""

from typing import NamedTuple

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket
from eightfold.dispatch.chain import Node, Stage
from eightfold.kernels.rowwise.op import SILU_MUL, Activation, SiluProblem
from eightfold.layers.linear import Linear
from eightfold.layers.lora import LoraTarget


class MLPConfig(NamedTuple):
    width: int
    bias: bool = False
    activation: Activation = "silu"


class MLPNames(NamedTuple):
    """Its modules' names in a checkpoint."""

    gate: str
    up: str
    down: str


class GatedMLP:
    """Each rank has a slice of the width, so its result is one term of a sum over ranks."""

    def __init__(
        self, source: WeightSource, name: str, names: MLPNames, hidden: int, config: MLPConfig
    ) -> None:
        channels = source.group.share(config.width)
        up = Shard.of(config.width, hidden, rows=channels)
        down = Shard.of(hidden, config.width, columns=channels)
        self.gate_up = Linear.declare(
            source, {f"{name}.{names.gate}": up, f"{name}.{names.up}": up}, config.bias
        )
        self.down = Linear.declare(source, {f"{name}.{names.down}": down}, config.bias)
        self.lora_targets: list[LoraTarget] = [self.gate_up, self.down]
        self._activation = SiluProblem(dtype=source.dtype, width=len(channels), activation=config.activation)

    def load(self) -> None:
        self.gate_up.load()
        self.down.load()

    def nodes(self, bucket: Bucket, result: str = "hidden") -> list[Node]:
        return [
            *self.gate_up.nodes(bucket, "normed", "gate_up"),
            Stage(SILU_MUL, self._activation, ("gate_up",), ("gated",), self._activation.arguments),
            *self.down.nodes(bucket, "gated", result),
        ]
