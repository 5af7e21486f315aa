"""DFlash: drafts a whole block in one pass, over the newest token and a mask token for each draft.

Its layers never run over the context. Each caches its keys and values of one merged state of the target.
"""

from operator import itemgetter
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.dispatch.chain import Call, Node
from eightfold.errors import EightfoldError
from eightfold.kernels.fusions import bind_chain
from eightfold.kernels.gemm.op import bucket_of, buckets_up_to
from eightfold.layers.aligned import aligned_rows
from eightfold.layers.attention import Attention
from eightfold.layers.linear import Linear
from eightfold.layers.norm import AddNorm, Norm
from eightfold.layers.step import Phase, StepKind
from eightfold.models.block_parts import BlockParts
from eightfold.models.communication import AllReduce
from eightfold.models.config import ModelConfig
from eightfold.models.decoder import Decoder
from eightfold.models.drafts.draft_config import (
    DraftConfig,
    checked_aux_layers,
    is_speculators,
    is_unused,
    read_draft_config,
    with_nested_options,
)
from eightfold.models.drafts.proposer import AuxHiddenStates, DraftBatch, Proposer, TargetPass
from eightfold.models.drafts.vocabulary import DraftEmbedding, DraftLMHead
from eightfold.models.families import llama
from eightfold.models.fields import Fields


class DFlashConfig(NamedTuple):
    draft: DraftConfig
    aux_layers: list[int]
    mask_token: int
    causal: tuple[bool, ...]  # for each layer: a row of the block does not see the rows after it
    sample_from_anchor: bool  # a row predicts the next position, and not its own


def read_dflash_config(config: Fields, target: ModelConfig, context: int) -> DFlashConfig:
    draft = read_draft_config(config, target, context, qk_norm=True)
    options = with_nested_options(config, "dflash_config")
    layers = len(target.layers)
    made_for = options.count("num_target_layers", layers)
    if made_for != layers:
        raise EightfoldError(f"It was made for a model of {made_for} layers, and this one has {layers}.")
    if is_speculators(config):
        aux_layers = options.integers("aux_hidden_state_layer_ids")
    else:
        outputs = options.integers("target_layer_ids") or _spread_over(layers, len(draft.model.layers))
        aux_layers = [layer + 1 for layer in outputs]
    mask_token = options.count("mask_token_id", least=0)
    vocabulary = min(draft.model.vocabulary, target.vocabulary)
    if mask_token >= vocabulary:
        raise EightfoldError(f"mask_token_id is {mask_token}, but the vocabulary has {vocabulary} tokens.")
    sliding_is_causal = not options.flag("sliding_window_non_causal")
    causal = tuple(options.flag("causal", slides and sliding_is_causal) for slides in draft.sliding)
    sample_from_anchor = options.flag("sample_from_anchor")
    if draft.default_draft_tokens is None and options.get("block_size") is not None:
        block = options.count("block_size")
        draft = draft._replace(default_draft_tokens=block if sample_from_anchor else block - 1)
    aux_layers = checked_aux_layers(aux_layers, target)
    return DFlashConfig(draft, aux_layers, mask_token, causal, sample_from_anchor)


def _spread_over(target_layers: int, count: int) -> list[int]:
    """The authors' default: one layer for each of the draft's, evenly from the second to the third last."""
    if count == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)]


class DFlashProposer(Proposer):
    aux_hidden_states: AuxHiddenStates

    def __init__(self, config: DFlashConfig, target: Decoder, source: WeightSource) -> None:
        self._config = config
        self._dtype = source.dtype
        self._device = source.device.torch
        self._communication = AllReduce(source.group)
        model = config.draft.model
        hidden = model.hidden
        self.aux_hidden_states = AuxHiddenStates(config.aux_layers, target.config.hidden)
        self._fc = Linear.declare(source, {"fc": Shard.of(hidden, self.aux_hidden_states.width)}, bias=False)
        self._hidden_norm = Norm(source, source.norm("hidden_norm", hidden), hidden, model.norm_eps)
        self._blocks = []
        for index, layer in enumerate(model.layers):
            shape = model.cache_shape(layer, source.dtype, target.fp8_cache)
            parts = BlockParts(source, model, f"layers.{index}", index, shape, expert_parallel=False)
            self._blocks.append(llama.build_block(parts))
        self._norm = AddNorm(source, "norm", hidden, model.norm_eps)
        self._embedding = DraftEmbedding(target)
        self._embedding.declare_own(source, config.draft, usually_stored=False)
        self._head = DraftLMHead.declare(target, source, config.draft, usually_stored=False)
        source.finish(is_unused)
        self.mixers = [block.mixer for block in self._blocks]
        self.size = source.size + self._head.size
        self.bytes_per_token = self.aux_hidden_states.width * source.dtype.itemsize

    def bind(self, plan: Plan, max_tokens: int, max_rows: int) -> None:
        self._cache_writes = {  # they have no result
            bucket: bind_chain(plan, self._cache_nodes(bucket), ("streams", "step"), "step")
            for bucket in buckets_up_to(max_tokens)
        }
        # A block of one row has the phase DECODE, which the chain for VERIFY also serves.
        self._passes = {
            bucket: bind_chain(plan, self._pass_nodes(bucket), ("token ids", "steps"), "normed")
            for bucket in buckets_up_to(max_rows)
        }
        self._head.bind(plan, max_rows)

    def load(self, context: int) -> None:
        for layer in (self._fc, self._hidden_norm, self._embedding, self._norm, self._head):
            layer.load()
        for block in self._blocks:
            block.load()
        self._rope_tables = self._config.draft.model.rope_tables(context, self._device)

    def allocate(self, slots: int, max_tokens: int, context: int) -> None:
        self.aux_hidden_states.allocate(max_tokens, self._dtype, self._device)

    def observe(self, target: TargetPass) -> None:
        tokens = len(target.hidden)
        step = self._rope_tables.added_to(target.step)
        self._cache_writes[bucket_of(tokens)](self.aux_hidden_states.joined(tokens), step)

    def propose(self, batch: DraftBatch, count: int) -> Tensor:
        """The block's own keys go to the cache too, where `observe` later writes over them."""
        newest = batch.token_ids[:, None]
        if count == 0:
            return newest[:, :0]
        config = self._config
        masks = count - 1 if config.sample_from_anchor else count
        block = F.pad(newest, (0, masks), value=config.mask_token)
        steps = {}
        for causal in dict.fromkeys(config.causal):
            token_ids, step = batch.make_step(block, 0, causal)
            steps[causal] = self._rope_tables.added_to(step)
        normed = self._passes[bucket_of(block.numel())](token_ids, steps)
        predicting = normed.unflatten(0, block.shape)[:, -count:].flatten(0, 1)
        return self._head(aligned_rows(predicting)).view(-1, count)

    def _cache_nodes(self, bucket: Bucket) -> list[Node]:
        nodes = [*self._fc.nodes(bucket, "streams", "merged"), self._hidden_norm.stage("merged", "normed")]
        for mixer in self.mixers:
            assert isinstance(mixer, Attention)
            nodes += mixer.cache_nodes(bucket)
        return nodes

    def _pass_nodes(self, bucket: Bucket) -> list[Node]:
        """The value "steps" has a step with a causal mask under True, and one without under False."""
        # `speculators` trains on the embedding's rows, without the scale that Gemma gives them.
        nodes = self._embedding.nodes(scaled=not self._config.draft.is_speculators)
        for block, causal in zip(self._blocks, self._config.causal, strict=True):
            nodes.append(Call(itemgetter(causal), ("steps",), ("step",)))
            nodes += block.nodes(StepKind(bucket, Phase.VERIFY, bucket), self._communication)
        return [*nodes, self._norm.stage()]
