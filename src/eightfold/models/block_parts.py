"""The parts from which a family builds a block."""

from dataclasses import dataclass

from eightfold.checkpoint.source import WeightSource
from eightfold.kernels.attention.kv_cache import AttentionShape
from eightfold.layers.attention import Attention, AttentionConfig, AttentionNames
from eightfold.layers.delta_net import DeltaNet, DeltaNetConfig, DeltaNetNames
from eightfold.layers.mla import MLA, MLAConfig, MLANames
from eightfold.layers.mlp import GatedMLP, MLPNames
from eightfold.layers.mlp_beside_moe import BranchNames, MLPBesideMoE
from eightfold.layers.moe import MoE, MoEConfig, MoENames
from eightfold.layers.norm import AddNorm, OutputNorm
from eightfold.layers.per_layer_embedding import PerLayerInput
from eightfold.models.block import FFN
from eightfold.models.config import ModelConfig


@dataclass(frozen=True)
class BlockParts:
    """Makes the layers of one block. A name that a method takes is relative to the block's."""

    source: WeightSource
    config: ModelConfig
    name: str
    index: int
    cache_shape: AttentionShape  # of the whole layer, not of one rank
    expert_parallel: bool

    def has_linear(self, module: str) -> bool:
        """Whether this block stores the module. Some families' checkpoints differ in their modules' names."""
        return self.source.has_linear(f"{self.name}.{module}")

    def norm(self, name: str) -> AddNorm:
        config = self.config
        module = f"{self.name}.{name}"
        return AddNorm(self.source, module, config.hidden, config.norm_eps, config.zero_centered_norms)

    def output_norm(self, name: str, scale_name: str | None = None) -> OutputNorm:
        """`scale_name` names a stored number that multiplies the residual stream after this sublayer."""
        config = self.config
        scale = f"{self.name}.{scale_name}" if scale_name else None
        return OutputNorm(
            self.source, f"{self.name}.{name}", config.hidden, config.zero_centered_norms, scale
        )

    def attention(self, name: str, names: AttentionNames, input_width: int | None = None) -> Attention:
        attention = self.config.layers[self.index].mixer
        assert isinstance(attention, AttentionConfig)
        rope = self.config.sliding_rope if attention.sliding_rope else self.config.rope
        assert rope is not None
        return Attention(
            self.source,
            f"{self.name}.{name}",
            names,
            self.index,
            self.config.hidden,
            self.cache_shape,
            attention,
            self.config.qk_norm_eps,
            rope.size,
            input_width,
        )

    def mla(self, name: str, names: MLANames) -> MLA:
        mla = self.config.layers[self.index].mixer
        assert isinstance(mla, MLAConfig)
        module = f"{self.name}.{name}"
        return MLA(self.source, module, names, self.index, self.config.hidden, self.cache_shape, mla)

    def delta_net(self, name: str, names: DeltaNetNames) -> DeltaNet:
        config = self.config
        delta_net = config.layers[self.index].mixer
        assert isinstance(delta_net, DeltaNetConfig)
        module = f"{self.name}.{name}"
        return DeltaNet(self.source, module, names, self.index, config.hidden, delta_net, config.norm_eps)

    def ffn(self, name: str, mlp_names: MLPNames, moe_names: MoENames | None = None) -> FFN:
        """A dense MLP or MoE, as this layer's config says."""
        ffn = self.config.layers[self.index].ffn
        module = f"{self.name}.{name}"
        if not isinstance(ffn, MoEConfig):
            return GatedMLP(self.source, module, mlp_names, self.config.hidden, ffn)
        assert moe_names is not None
        return MoE(self.source, module, moe_names, mlp_names, self.config.hidden, ffn, self.expert_parallel)

    def mlp_beside_moe(self, names: BranchNames, mlp_names: MLPNames) -> MLPBesideMoE:
        config = self.config
        moe = config.layers[self.index].ffn
        assert isinstance(moe, MoEConfig)
        return MLPBesideMoE(
            self.source,
            self.name,
            names,
            mlp_names,
            config.hidden,
            moe,
            config.norm_eps,
            self.expert_parallel,
        )

    def per_layer_input(self, gate: str, down: str) -> PerLayerInput:
        per_layer = self.config.embedding.per_layer
        assert per_layer is not None
        modules = f"{self.name}.{gate}", f"{self.name}.{down}"
        return PerLayerInput(self.source, *modules, self.index, self.config.hidden, per_layer)
