"""Per-layer embeddings: a token has a small vector for each layer, which that layer gates and adds."""

from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket
from eightfold.dispatch.chain import Call, Node, Stage
from eightfold.kernels.rowwise.op import SILU_MUL, Activation, SiluProblem
from eightfold.layers.embedding import Embedding
from eightfold.layers.linear import Linear
from eightfold.layers.lora import LoraTarget
from eightfold.layers.norm import Norm


class PerLayerConfig(NamedTuple):
    width: int  # of one layer's vector
    vocabulary: int
    activation: Activation  # of each layer's gate


class PerLayerNames(NamedTuple):
    """Its modules' names in a checkpoint, beside the token embedding's."""

    table: str
    projection: str
    norm: str


class PerLayerEmbedding:
    """From "token ids" and their "embedded" rows to "layer inputs", [tokens, layers * width].

    It mixes a table's rows with a projection of the token embedding. Every rank gets all of the result.
    """

    def __init__(
        self,
        source: WeightSource,
        prefix: str,
        names: PerLayerNames,
        hidden: int,
        layers: int,
        config: PerLayerConfig,
        eps: float,
    ) -> None:
        self._group = source.group
        self._width = config.width
        self._all_widths = layers * config.width
        self.embedding = Embedding(
            source, f"{prefix}.{names.table}", config.vocabulary, self._all_widths, config.width**0.5
        )
        projection = {f"{prefix}.{names.projection}": Shard.of(self._all_widths, hidden)}
        self._projection = Linear.declare(source, projection, bias=False)
        self.lora_targets: list[LoraTarget] = [self._projection]
        # The projection is divided by sqrt(hidden) before its norm, which is the same as a larger epsilon.
        self._norm = Norm(
            source, source.norm(f"{prefix}.{names.norm}", config.width), config.width, eps * hidden
        )

    def load(self) -> None:
        for layer in (self.embedding, self._projection, self._norm):
            layer.load()

    def nodes(self, bucket: Bucket) -> list[Node]:
        both = "projected", "looked up"
        all_reduce = Call(lambda own: self._group.all_reduce(own), ("looked up",), ("looked up",))
        return [
            *self.embedding.nodes("looked up", zeros="unused"),
            *([all_reduce] if self._group.communicates else []),
            *self._projection.nodes(bucket, "embedded", "projected"),
            Call(lambda *values: [value.view(-1, self._width) for value in values], both, both),
            self._norm.stage("projected", "layer inputs", addend="looked up"),
            Call(
                lambda total: total.view(-1, self._all_widths) * 0.5**0.5,
                ("layer inputs",),
                ("layer inputs",),
            ),
        ]


class PerLayerInput:
    """One layer's use of its vector: a gated MLP that has the vector in place of its up projection.

    Each rank has a slice of the width, so its result is one term of a sum over ranks.
    """

    inputs = ("gate input",)

    def __init__(
        self, source: WeightSource, gate: str, down: str, layer: int, hidden: int, config: PerLayerConfig
    ) -> None:
        channels = source.group.share(config.width)
        self._columns = slice(layer * config.width + channels.start, layer * config.width + channels.stop)
        self._gate = Linear.declare(source, {gate: Shard.of(config.width, hidden, rows=channels)}, bias=False)
        self._down = Linear.declare(
            source, {down: Shard.of(hidden, config.width, columns=channels)}, bias=False
        )
        self.lora_targets: list[LoraTarget] = [self._gate, self._down]
        self._activation = SiluProblem(dtype=source.dtype, width=len(channels), activation=config.activation)

    def load(self) -> None:
        self._gate.load()
        self._down.load()

    def nodes(self, bucket: Bucket) -> list[Node]:
        return [
            *self._gate.nodes(bucket, "gate input", "gate"),
            Call(self._beside_own_vector, ("gate", "layer inputs"), ("gate_up",)),
            Stage(SILU_MUL, self._activation, ("gate_up",), ("gated",), self._activation.arguments),
            *self._down.nodes(bucket, "gated", "hidden"),
        ]

    def _beside_own_vector(self, gate: Tensor, layer_inputs: Tensor) -> Tensor:
        return torch.cat([gate, layer_inputs[:, self._columns]], dim=1)
