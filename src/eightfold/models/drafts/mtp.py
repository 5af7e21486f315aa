"""Multi-token prediction (MTP): one more decoder layer, which the model's own checkpoint holds."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket
from eightfold.dispatch.chain import Node
from eightfold.errors import EightfoldError
from eightfold.layers.linear import Linear
from eightfold.layers.norm import AddNorm, Norm
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import ModelConfig
from eightfold.models.decoder import Decoder
from eightfold.models.drafts.proposer import TargetPass
from eightfold.models.drafts.shifted import ShiftedProposer, join
from eightfold.models.drafts.vocabulary import DraftEmbedding, DraftLMHead
from eightfold.models.families import FAMILIES
from eightfold.models.fields import Fields
from eightfold.models.hf_config import with_defaults


def count_mtp_layers(values: dict[str, Any], target: ModelConfig) -> int:
    """`values` is the target's config.json. Some that have the layer do not mention it."""
    layout = FAMILIES[target.family].mtp
    return Fields(values, "config.json").count(layout.count_key, 1, least=0) if layout else 0


def read_mtp_config(values: dict[str, Any], target: ModelConfig) -> ModelConfig:
    """The target's config, with the MTP layer as its only one."""
    family = FAMILIES[target.family]
    layout = family.mtp
    if layout is None:
        families = [name for name, each in FAMILIES.items() if each.mtp]
        raise EightfoldError(
            f"Eightfold runs no MTP layer for {target.family} models, only for {', '.join(families)}."
        )
    if count_mtp_layers(values, target) == 0:
        raise EightfoldError(f"This model has no MTP layer: {layout.count_key} is 0 in its config.json.")
    layer = family.read_layer(with_defaults({**values, **layout.settings}, family), len(target.layers))
    return replace(target, layers=(layer,))


class MTPProposer(ShiftedProposer):
    """If the checkpoint has several such layers, the first serves every step."""

    def __init__(self, config: ModelConfig, target: Decoder, source: WeightSource) -> None:
        family = FAMILIES[config.family]
        layout = family.mtp
        assert layout is not None
        prefix = layout.prefix.format(layers=len(target.blocks))
        hidden = config.hidden
        self._target = target
        projection = f"{prefix}.{layout.projection}"
        try:
            self._projection = Linear.declare_dequantized(source, projection, hidden, 2 * hidden)
        except EightfoldError as error:
            if source.has_linear(projection):
                raise
            raise EightfoldError(
                f"This checkpoint was saved without its MTP layer: it has no {projection}.weight. "
                "Use another method, or a checkpoint that kept the layer."
            ) from error

        def input_norm(name: str) -> Norm:
            read_weight = source.norm(f"{prefix}.{name}", hidden, config.zero_centered_norms)
            return Norm(source, read_weight, hidden, config.norm_eps)

        self._embedding_norm = input_norm(layout.embedding_norm)
        self._hidden_norm = input_norm(layout.hidden_norm)
        shape = config.cache_shape(config.layers[0], source.dtype, target.fp8_cache)
        block_name = f"{prefix}.{layout.block}".removesuffix(".")
        block = family.build_block(BlockParts(source, config, block_name, 0, shape, target.parallel.experts))
        norm = AddNorm(source, f"{prefix}.{layout.norm}", hidden, config.norm_eps, config.zero_centered_norms)
        needed = re.compile(rf"{re.escape(prefix)}\.(?!{'|'.join(layout.unused)})")
        source.finish(lambda name: not needed.match(name))
        head = DraftLMHead.borrowed(target)
        super().__init__(source, hidden, DraftEmbedding(target), [block], norm, head, "normed")

    def load(self, context: int) -> None:
        super().load(context)
        for layer in (self._embedding_norm, self._hidden_norm, self._projection):
            layer.load()
        self._rope_tables = self._target.rope_tables

    def _states_of(self, target: TargetPass) -> Tensor:
        return target.hidden

    def _input_nodes(self, bucket: Bucket) -> list[Node]:
        return [
            self._embedding_norm.stage("hidden", "embedded"),
            self._hidden_norm.stage("state", "state"),
            join("embedded", "state", result="joined"),
            *self._projection.nodes(bucket, "joined", "hidden"),
        ]
