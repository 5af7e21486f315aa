"""The decoder that every family shares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from eightfold.checkpoint.files import ModelFiles
from eightfold.checkpoint.formats import Scheme
from eightfold.checkpoint.source import WeightSource
from eightfold.config.speculative_config import SpeculativeConfig
from eightfold.dispatch import Plan
from eightfold.dispatch.chain import Call, Chain, Link, Node
from eightfold.errors import EightfoldError
from eightfold.kernels.delta_net.state import StateBatch
from eightfold.kernels.fusions import bind_chain
from eightfold.kernels.gemm.op import buckets_up_to
from eightfold.kernels.rowwise.op import TokenIds
from eightfold.kernels.sampling.bindings import SamplingOps
from eightfold.kernels.sampling.op import LogitsProblem
from eightfold.kernels.step.op import PREPARE_STEP, StepProblem
from eightfold.layers.cache_kind import STATE, CacheKind
from eightfold.layers.delta_net import DeltaNet
from eightfold.layers.embedding import Embedding, LMHead
from eightfold.layers.norm import AddNorm
from eightfold.layers.per_layer_embedding import PerLayerEmbedding
from eightfold.layers.step import LayerCache, Phase, Step, StepKind
from eightfold.models.block import Communication
from eightfold.models.block_parts import BlockParts
from eightfold.models.caches import cache_groups, new_caches
from eightfold.models.communication import AllReduce, GatherScatter
from eightfold.models.config import ModelConfig
from eightfold.models.drafts.proposer import Proposer
from eightfold.models.families import FAMILIES
from eightfold.models.lora_slots import LoraSlots
from eightfold.models.parallel_config import ParallelConfig, require_even_split

_TENSOR_PARALLEL_ONLY = ParallelConfig()
_TOKENS_OF_LAST_KIND = 4096  # all larger steps are of the same kind


class DraftCheckpoint(NamedTuple):
    files: ModelFiles  # the target's own, for MTP
    scheme: Scheme
    config: ModelConfig


class Draft(NamedTuple):
    """A speculative method, before its weights are declared."""

    config: SpeculativeConfig  # with its method and its count of draft tokens filled in
    declare: Callable[["Decoder", WeightSource], Proposer]  # from the target, and the draft's weights
    checkpoint: DraftCheckpoint | None = None  # if it has weights


class Decoder:
    """Making one declares its weights and checks them against the source. It reads none until `load`.

    It holds one rank's share. All ranks call it with the same inputs, and get the same result.
    """

    def __init__(
        self,
        config: ModelConfig,
        source: WeightSource,
        fp8_cache: bool,
        parallel: ParallelConfig = _TENSOR_PARALLEL_ONLY,
        draft: Draft | None = None,
        draft_source: WeightSource | None = None,
    ) -> None:
        if not config.causal:
            raise EightfoldError(
                "is_causal False in config.json is not supported; Eightfold has no bidirectional attention."
            )
        require_even_split(config, source.group.size, parallel)
        self.config = config
        self.dtype = source.dtype
        self.fp8_cache = fp8_cache
        self.device = source.device
        self.group = source.group
        self.parallel = _TENSOR_PARALLEL_ONLY
        if self.group.communicates:
            self.parallel = parallel._replace(sequence=parallel.sequence or parallel.overlap)
        self._communication: Communication = AllReduce(self.group)
        if self.parallel.sequence:
            self._communication = GatherScatter(self.group, self.parallel.overlap)

        self._family = FAMILIES[config.family]
        names = self._family.names.as_stored(source)
        if config.tied and source.has(f"{names.head}.weight") and not source.has(f"{names.embedding}.weight"):
            names = names._replace(embedding=names.head)  # a writer may keep either name of a tied tensor
        self.embedding = Embedding(
            source, names.embedding, config.vocabulary, config.hidden, config.embedding.scale
        )
        tied_to = self.embedding if config.tied else None
        self.lm_head = LMHead(
            source, names.head, config.vocabulary, config.hidden, tied_to, config.embedding.logit_cap
        )
        self.per_layer_embedding = None
        if per_layer := config.embedding.per_layer:
            assert self._family.per_layer_names is not None
            prefix = names.layers.rpartition(".")[0]
            self.per_layer_embedding = PerLayerEmbedding(
                source,
                prefix,
                self._family.per_layer_names,
                config.hidden,
                len(config.layers),
                per_layer,
                config.norm_eps,
            )

        self.blocks = []
        for index, layer in enumerate(config.layers):
            shape = config.cache_shape(layer, self.dtype, fp8_cache)
            parts = BlockParts(source, config, f"{names.layers}.{index}", index, shape, self.parallel.experts)
            self.blocks.append(self._family.build_block(parts))
        self.norm = AddNorm(source, names.norm, config.hidden, config.norm_eps, config.zero_centered_norms)
        self.speculation = draft.config if draft else None
        self.proposer = draft.declare(self, draft_source or source) if draft else None
        self._mixers = [block.mixer for block in self.blocks]
        self._draft_mixers = self.proposer.mixers if self.proposer else ()
        self.cache_groups = cache_groups(self._mixers, self._draft_mixers)
        self._recurrent_layers = [mixer for mixer in self._mixers if isinstance(mixer, DeltaNet)]
        source.finish(self._is_unused)
        self.size = source.size + (self.proposer.size if self.proposer else 0)
        self.adapters: LoraSlots | None = None

    def add_lora(self, slots: int, rank: int) -> None:
        """Declares room for adapters on every projection but those of routed experts."""
        targets = [target for block in self.blocks for target in block.lora_targets]
        if self.per_layer_embedding:
            targets += self.per_layer_embedding.lora_targets
        self.adapters = LoraSlots(targets, slots, rank, self.dtype, self._is_unused)
        self.size += self.adapters.size

    def bind(self, plan: Plan, max_tokens: int, max_logit_rows: int) -> None:
        self.bind_passes(plan, max_tokens, max_logit_rows if self.proposer else 0)
        if self.proposer:
            self.proposer.bind(plan, max_tokens, max_logit_rows)
            for layer in self._recurrent_layers:
                layer.bind_rollback(plan)
        groups = sum(group.kind != STATE for group in self.cache_groups)
        self.prepare_step = plan.bind(PREPARE_STEP, StepProblem(dtype=self.dtype, groups=groups))
        self.lm_head.bind(plan, buckets_up_to(max_logit_rows))
        self.sampling = SamplingOps.bind(plan, LogitsProblem(dtype=self.dtype, width=self.config.vocabulary))

    def bind_passes(self, plan: Plan, max_tokens: int, max_verified_rows: int) -> None:
        """Gives the model a chain of kernels for each kind of step."""
        kinds = dict.fromkeys(
            self._communication.kind_of(tokens, phase)
            for tokens in range(1, min(max_tokens, _TOKENS_OF_LAST_KIND) + 1)
            for phase in (Phase.DECODE, Phase.MIXED)
        )
        verified = range(2, max_verified_rows + 1)
        kinds |= dict.fromkeys(self._communication.kind_of(tokens, Phase.VERIFY) for tokens in verified)
        self._chains: dict[StepKind, Chain] = {
            kind: bind_chain(plan, self._nodes(kind), ("token ids", "step"), "normed") for kind in kinds
        }

    def load(self, context: int, advance: Callable[[int], None]) -> None:
        """Reads the weights a block at a time, calling `advance(1)` after each and once for the rest."""
        self.embedding.load()
        self.lm_head.load()
        self.norm.load()
        if self.per_layer_embedding:
            self.per_layer_embedding.load()
        if self.adapters:
            self.adapters.load(self.device.torch)
        self.rope_tables = self.config.rope_tables(context, self.device.torch)
        advance(1)
        for block in self.blocks:
            block.load()
            advance(1)
        if self.proposer:
            self.proposer.load(context)

    def __call__(self, token_ids: TokenIds, step: Step, caches: Sequence[LayerCache]) -> Tensor:
        """The normed hidden state of every row, [tokens, hidden]."""
        chain = self._chain_for(len(step.positions), step.phase)
        normed: Tensor = chain(token_ids, self.rope_tables.added_to(step._replace(caches=caches)))
        return normed

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent_layers)

    def rollback_size(self, tokens: int) -> int:
        """The bytes that `allocate_rollback` takes."""
        return tokens * sum(layer.rollback_row_bytes for layer in self._recurrent_layers)

    def allocate_rollback(self, tokens: int) -> None:
        """Room for recurrent layers to keep their inputs in a verify step of up to `tokens` rows."""
        for layer in self._recurrent_layers:
            layer.allocate_rollback(tokens, self.device.torch)

    def roll_back(self, tokens: int, states: StateBatch, caches: Sequence[LayerCache]) -> None:
        """Runs the recurrences of the last verify step again, on these states."""
        for layer in self._recurrent_layers:
            layer.roll_back(tokens, states, caches)

    def links(self, tokens: int, phase: Phase) -> Iterator[Link]:
        """What such a step runs, in order."""
        return self._chain_for(tokens, phase).links()

    def new_caches(self, pages: Mapping[CacheKind, int]) -> list[LayerCache]:
        """One for each layer, and then for each of a draft's."""
        device = self.device.torch
        return new_caches(self._mixers, pages, device) + new_caches(self._draft_mixers, pages, device)

    def _nodes(self, kind: StepKind) -> list[Node]:
        """The whole forward pass is one chain, so a fusion can reach from one block into the next."""
        nodes = [*self.embedding.nodes(), *self._communication.after_embedding()]
        if self.per_layer_embedding:
            nodes += self._communication.all_tokens("hidden", "embedded")
            nodes += self.per_layer_embedding.nodes(kind.bucket)
        pending_norm = None
        for index, block in enumerate(self.blocks):
            nodes += block.nodes(kind, self._communication, pending_norm, after_mixer=self._aux_nodes(index))
            pending_norm = block.last_output_norm
        nodes += [self.norm.stage(pending_norm), *self._aux_nodes(len(self.blocks))]
        return [*nodes, *self._communication.after_last_norm()]

    def _aux_nodes(self, layer: int) -> list[Node]:
        """Gives the draft the residual stream as this layer gets it, if the draft reads that."""
        aux = self.proposer.aux_hidden_states if self.proposer else None
        if aux is None or layer not in aux.layers:
            return []
        keep = Call(partial(aux.keep, layer), ("aux",), ("aux",))
        return [*self._communication.all_tokens("residual", "aux"), keep]

    def _chain_for(self, tokens: int, phase: Phase) -> Chain:
        return self._chains[self._communication.kind_of(tokens, phase)]

    def _is_unused(self, tensor_name: str) -> bool:
        return self._family.is_unused(self.config, tensor_name)
