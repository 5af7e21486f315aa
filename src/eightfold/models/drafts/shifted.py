"""MTP and EAGLE-3 are shifted: at position p they take a hidden state and token p + 1, and predict p + 2.

The state is the target's wherever the target has run. Beyond that, the draft feeds back its own.

The last row of a cached page was made from the token after that page, which is not in the page's digest. So
after a prefix hit, that row may come from another continuation. This can only lower acceptance.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.dispatch.chain import Call, Node
from eightfold.kernels.fusions import bind_chain
from eightfold.kernels.gemm.op import bucket_of, buckets_up_to
from eightfold.kernels.rowwise.op import TokenIds
from eightfold.layers.attention import Attention
from eightfold.layers.mla import MLA
from eightfold.layers.norm import AddNorm
from eightfold.layers.step import Phase, Step, StepKind
from eightfold.models.block import Block
from eightfold.models.communication import AllReduce
from eightfold.models.config import RopeTables
from eightfold.models.drafts.proposer import DraftBatch, Proposer, TargetPass
from eightfold.models.drafts.vocabulary import DraftEmbedding, DraftLMHead

_INPUTS = ("token ids", "state", "step")


def join(*names: str, result: str) -> Call:
    """Puts the values side by side."""
    return Call(lambda *columns: torch.cat(columns, dim=1), names, (result,))


class ShiftedProposer(Proposer):
    """A subclass declares the rest of its weights first. `fed_back` is "normed" or "residual"."""

    _rope_tables: RopeTables  # the subclass loads them

    def __init__(
        self,
        source: WeightSource,
        hidden: int,
        embedding: DraftEmbedding,
        blocks: list[Block],
        norm: AddNorm,
        head: DraftLMHead,
        fed_back: str,
    ) -> None:
        self._dtype = source.dtype
        self._device = source.device.torch
        self._communication = AllReduce(source.group)
        self._hidden = hidden
        self._embedding = embedding
        self._blocks = blocks
        self._norm = norm
        self._head = head
        self._fed_back = fed_back
        self.mixers = [block.mixer for block in blocks]
        self.size = source.size + head.size
        self.bytes_per_token = hidden * source.dtype.itemsize

    @abstractmethod
    def _states_of(self, target: TargetPass) -> Tensor:
        """What the draft takes for the target's state, in each row."""

    @abstractmethod
    def _input_nodes(self, bucket: Bucket) -> list[Node]:
        """From "state", and the embedding in "hidden", to the first block's input in "hidden"."""

    def _before_first_mixer(self) -> list[Node]:
        return []

    def bind(self, plan: Plan, max_tokens: int, max_rows: int) -> None:
        # A pass of `propose` has a row for each sequence, and the step that verifies has at least two.
        max_sequences = max(max_rows // 2, 1)
        self._passes = {
            bucket: bind_chain(plan, self._pass_nodes(bucket), _INPUTS, "results")
            for bucket in buckets_up_to(max_sequences)
        }
        # A cache write stops before the last block's attention, and only attention depends on the phase.
        # So with one block, the chain for MIXED serves every phase.
        phases = list(Phase) if len(self._blocks) > 1 else [Phase.MIXED]
        self._cache_writes = {
            (bucket, phase): bind_chain(plan, self._cache_nodes(bucket, phase), _INPUTS, "step")
            for phase in phases
            for bucket in buckets_up_to(max_tokens if phase is Phase.MIXED else max_rows)
        }
        self._head.bind(plan, max_sequences)

    def load(self, context: int) -> None:
        for layer in (self._embedding, self._norm, self._head):
            layer.load()
        for block in self._blocks:
            block.load()

    def allocate(self, slots: int, max_tokens: int, context: int) -> None:
        self._states = torch.zeros((max_tokens, self._hidden), dtype=self._dtype, device=self._device)

    def observe(self, target: TargetPass) -> None:
        states = self._states_of(target)
        self._states[: len(states)] = states
        if target.step.phase is not Phase.DECODE:  # there, `propose` writes each sequence's only row
            self._write_cache(target.next_token_ids, states, target.step)

    def propose(self, batch: DraftBatch, count: int) -> Tensor:
        """The first pass repeats the last row that was observed, whose next token was unknown then."""
        states = self._states.index_select(0, batch.rows)
        tokens = batch.token_ids[:, None]
        if count == 0:
            token_ids, step = batch.make_step(tokens, -1)
            self._write_cache(token_ids, states, step)
            return tokens[:, :0]
        drafts = []
        for offset in range(-1, count - 1):
            token_ids, step = batch.make_step(tokens, offset)
            one_pass = self._passes[bucket_of(len(states))]
            normed, states = one_pass(token_ids, states, self._rope_tables.added_to(step))
            tokens = self._head(normed)[:, None]
            drafts.append(tokens)
        return torch.cat(drafts, dim=1)

    def _write_cache(self, token_ids: TokenIds, states: Tensor, step: Step) -> None:
        phase = step.phase if len(self._blocks) > 1 else Phase.MIXED
        self._cache_writes[bucket_of(len(states)), phase](token_ids, states, self._rope_tables.added_to(step))

    def _pass_nodes(self, bucket: Bucket) -> list[Node]:
        results = Call(lambda *both: both, ("normed", self._fed_back), ("results",))
        return [*self._through(self._blocks, bucket, Phase.DECODE), self._norm.stage(), results]

    def _cache_nodes(self, bucket: Bucket, phase: Phase) -> list[Node]:
        """A pass that stops once the last block has written its cache."""
        *earlier, last = self._blocks
        assert isinstance(last.mixer, Attention | MLA)
        return [
            *self._through(earlier, bucket, phase),
            last.mixer_norm.stage(),
            *([] if earlier else self._before_first_mixer()),
            *last.mixer.cache_nodes(bucket),
        ]

    def _through(self, blocks: list[Block], bucket: Bucket, phase: Phase) -> list[Node]:
        nodes = [*self._embedding.nodes(), *self._input_nodes(bucket)]
        for index, block in enumerate(blocks):
            before_mixer = self._before_first_mixer() if index == 0 else []
            nodes += block.nodes(StepKind(bucket, phase, bucket), self._communication, None, before_mixer)
        return nodes
