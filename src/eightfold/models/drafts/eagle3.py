"""EAGLE-3: a small decoder that reads three of the target's residual streams, and has its own LM head."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.dispatch.chain import Call, Node, rename
from eightfold.kernels.fusions import bind_chain
from eightfold.kernels.gemm.op import bucket_of, buckets_up_to
from eightfold.layers.aligned import aligned_rows
from eightfold.layers.linear import Linear
from eightfold.layers.norm import AddNorm, Norm
from eightfold.models.block import Block
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import ModelConfig
from eightfold.models.decoder import Decoder
from eightfold.models.drafts.draft_config import (
    DraftConfig,
    checked_aux_layers,
    is_speculators,
    is_unused,
    layer_fields,
    read_draft_config,
    with_nested_options,
)
from eightfold.models.drafts.proposer import AuxHiddenStates, TargetPass
from eightfold.models.drafts.shifted import ShiftedProposer, join
from eightfold.models.drafts.vocabulary import DraftEmbedding, DraftLMHead
from eightfold.models.families import llama
from eightfold.models.fields import Fields

_AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"


class Eagle3Config(NamedTuple):
    draft: DraftConfig
    aux_layers: list[int]
    norm_before_fc: bool  # one norm over the joined streams
    fc_norm: bool  # a norm for each stream
    norm_before_residual: bool  # the first layer's residual is the normed state
    norm_output: bool  # the state is fed back after the last norm


def read_eagle3_config(config: Fields, target: ModelConfig, context: int) -> Eagle3Config:
    options = with_nested_options(config, "eagle_config")
    options.require("use_aux_hidden_state", True)
    layers = len(target.layers)
    qk_norm = layer_fields(config).get("model_type") == "qwen3"
    return Eagle3Config(
        draft=read_draft_config(config, target, context, qk_norm),
        aux_layers=checked_aux_layers(
            options.integers(_AUX_LAYERS_KEY) or [2, layers // 2, layers - 3], target
        ),
        norm_before_fc=options.flag("norm_before_fc"),
        fc_norm=options.flag("fc_norm"),
        norm_before_residual=options.flag("norm_before_residual", is_speculators(config)),
        norm_output=options.flag("norm_output"),
    )


class Eagle3Proposer(ShiftedProposer):
    aux_hidden_states: AuxHiddenStates

    def __init__(self, config: Eagle3Config, target: Decoder, source: WeightSource) -> None:
        self._config = config
        model = config.draft.model
        hidden = model.hidden
        stream = target.config.hidden
        self.aux_hidden_states = AuxHiddenStates(config.aux_layers, stream)

        def plain_norm(name: str, width: int) -> Norm:
            return Norm(source, source.norm(name, width), width, model.norm_eps)

        self._fc = Linear.declare(source, {"fc": Shard.of(hidden, self.aux_hidden_states.width)}, bias=False)
        self._joined_norm = (
            plain_norm("input_norm", self.aux_hidden_states.width) if config.norm_before_fc else None
        )
        normed_streams = range(len(config.aux_layers) if config.fc_norm else 0)
        self._stream_norms = [plain_norm(f"fc_norm.{index}", stream) for index in normed_streams]

        def parts_of(index: int, name: str) -> BlockParts:
            shape = model.cache_shape(model.layers[index], source.dtype, target.fp8_cache)
            return BlockParts(source, model, name, index, shape, expert_parallel=False)

        first = parts_of(0, "midlayer" if source.has("midlayer.hidden_norm.weight") else "layers.0")
        self._embedding_norm = plain_norm(f"{first.name}.input_layernorm", hidden)
        blocks = [
            Block(
                mixer_norm=first.norm("hidden_norm"),
                mixer=first.attention("self_attn", llama.ATTENTION_NAMES, input_width=2 * hidden),
                ffn_norm=first.norm("post_attention_layernorm"),
                ffn=first.ffn("mlp", llama.MLP_NAMES),
            )
        ]
        blocks += [
            llama.build_block(parts_of(index, f"layers.{index}")) for index in range(1, len(model.layers))
        ]
        norm = AddNorm(source, "norm", hidden, model.norm_eps)
        embedding = DraftEmbedding(target)
        embedding.declare_own(source, config.draft, usually_stored=config.draft.is_speculators)
        head = DraftLMHead.declare(target, source, config.draft, usually_stored=True)
        source.finish(is_unused)
        fed_back = "normed" if config.norm_output else "residual"
        super().__init__(source, hidden, embedding, blocks, norm, head, fed_back)
        self.bytes_per_token += self.aux_hidden_states.width * source.dtype.itemsize

    def bind(self, plan: Plan, max_tokens: int, max_rows: int) -> None:
        super().bind(plan, max_tokens, max_rows)
        self._merges = {
            bucket: bind_chain(plan, self._merge_nodes(bucket), ("streams",), "state")
            for bucket in buckets_up_to(max_tokens)
        }

    def load(self, context: int) -> None:
        super().load(context)
        for layer in (self._fc, self._joined_norm, *self._stream_norms, self._embedding_norm):
            if layer:
                layer.load()
        self._rope_tables = self._config.draft.model.rope_tables(context, self._device)

    def allocate(self, slots: int, max_tokens: int, context: int) -> None:
        super().allocate(slots, max_tokens, context)
        self.aux_hidden_states.allocate(max_tokens, self._dtype, self._device)

    def _states_of(self, target: TargetPass) -> Tensor:
        tokens = len(target.hidden)
        states: Tensor = self._merges[bucket_of(tokens)](self.aux_hidden_states.joined(tokens))
        return states

    def _merge_nodes(self, bucket: Bucket) -> list[Node]:
        nodes: list[Node] = [self._joined_norm.stage("streams", "streams")] if self._joined_norm else []
        if self._stream_norms:
            names = [f"stream {index}" for index in range(len(self._stream_norms))]
            for index, (name, norm) in enumerate(zip(names, self._stream_norms, strict=True)):
                nodes += [
                    Call(partial(self._one_stream, index), ("streams",), (name,)),
                    norm.stage(name, name),
                ]
            nodes.append(join(*names, result="streams"))
        return [*nodes, *self._fc.nodes(bucket, "streams", "state")]

    def _one_stream(self, index: int, streams: Tensor) -> Tensor:
        return aligned_rows(streams.chunk(len(self.aux_hidden_states.layers), dim=1)[index])

    def _input_nodes(self, bucket: Bucket) -> list[Node]:
        """The residual stream starts from the state alone."""
        return [self._embedding_norm.stage("hidden", "embedded"), rename("state", "hidden")]

    def _before_first_mixer(self) -> list[Node]:
        residual = [rename("normed", "residual")] if self._config.norm_before_residual else []
        return [*residual, join("embedded", "normed", result="normed")]
