"""A draft's two ends: from the target's token ids to embeddings, and from hidden states back to such ids."""

from typing import Self

import torch
from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Plan
from eightfold.dispatch.chain import Call, Node
from eightfold.errors import EightfoldError
from eightfold.kernels.gemm.op import buckets_up_to
from eightfold.kernels.rowwise.op import TokenIds
from eightfold.kernels.sampling.op import ARGMAX, LogitsProblem
from eightfold.layers.embedding import Embedding, LMHead
from eightfold.models.communication import AllReduce
from eightfold.models.decoder import Decoder
from eightfold.models.drafts.draft_config import DraftConfig
from eightfold.models.drafts.proposer import NO_DRAFT

_EMBEDDING = "embed_tokens"
_HEAD = "lm_head"
_OFFSETS = "d2t"


def within(vocabulary: int, token_ids: TokenIds) -> TokenIds:
    """For a draft whose vocabulary has less padding than its target's. Any row will do for such a token."""
    return token_ids._replace(pool=token_ids.pool.clamp(max=vocabulary - 1))


class DraftEmbedding:
    """The target's, unless `declare_own` finds another."""

    def __init__(self, target: Decoder) -> None:
        self._target = target
        self._own: Embedding | None = None
        self._group = target.group
        self._narrowing: list[Node] = []

    def declare_own(self, source: WeightSource, config: DraftConfig, usually_stored: bool) -> None:
        """If the draft stores one, or must since the target's has another width."""
        vocabulary = config.model.vocabulary
        hidden = config.model.hidden
        if hidden == self._target.config.hidden and not source.has(f"{_EMBEDDING}.weight", usually_stored):
            return
        self._own = Embedding(source, _EMBEDDING, vocabulary, hidden)
        self._group = source.group
        if vocabulary < self._target.config.vocabulary:
            self._narrowing = [Call(lambda ids: within(vocabulary, ids), ("token ids",), ("token ids",))]

    def load(self) -> None:
        if self._own:
            self._own.load()

    def nodes(self, scaled: bool = True) -> list[Node]:
        """From "token ids" to "hidden", and a "residual" of zeros. Every pass must begin with these."""
        lookup = (self._own or self._target.embedding).nodes(scaled=scaled)
        return [*self._narrowing, *lookup, *AllReduce(self._group).after_embedding()]


class DraftLMHead:
    """Makes greedy drafts. `size` is that of weights which no source has counted."""

    def __init__(self, target: Decoder, head: LMHead, token_ids: Tensor, size: int = 0) -> None:
        """`token_ids`, on the host, has the token that each of the head's logits stands for."""
        self.size = size
        self._head = head
        self._device = target.device.torch
        self._problem = LogitsProblem(dtype=target.dtype, width=len(token_ids))
        in_target = token_ids.masked_fill(token_ids >= target.config.vocabulary, NO_DRAFT)
        self._token_map = None
        if not torch.equal(in_target, torch.arange(len(token_ids))):
            # A failed argmax is -1, and so takes the last entry.
            self._token_map = torch.cat([in_target, torch.tensor([NO_DRAFT])]).int()

    @classmethod
    def borrowed(cls, target: Decoder) -> Self:
        """Reading the head is most of a pass, so on a GPU it gets an FP8 copy. That changes few drafts."""
        head, size = target.lm_head.for_draft(fp8=target.device.runs_triton)
        return cls(target, head, torch.arange(target.config.vocabulary), size)

    @classmethod
    def declare(
        cls, target: Decoder, source: WeightSource, config: DraftConfig, usually_stored: bool
    ) -> Self:
        """The draft's own if it stores one, or must since the target's has another shape."""
        width = config.draft_vocab_size
        vocabulary = config.model.vocabulary
        hidden = config.model.hidden
        could_borrow = width == vocabulary and hidden == target.config.hidden
        if could_borrow and not source.has_linear(_HEAD, usually_stored):
            return cls.borrowed(target)
        head = LMHead(source, _HEAD, width, hidden, tied_to=None)
        token_ids = torch.arange(width)
        if width < vocabulary or source.has(_OFFSETS):
            token_ids += source.integers(_OFFSETS, width)
        if token_ids.min() < 0 or token_ids.max() >= vocabulary:
            raise EightfoldError(
                f"{_OFFSETS!r} gives tokens from {token_ids.min()} to {token_ids.max()}, but the vocabulary "
                f"has {vocabulary}. It should hold offsets: token = index + {_OFFSETS}[index]."
            )
        return cls(target, head, token_ids)

    def bind(self, plan: Plan, max_rows: int) -> None:
        self._head.bind(plan, buckets_up_to(max_rows))
        self._argmax = plan.bind(ARGMAX, self._problem)

    def load(self) -> None:
        self._head.load()
        if self._token_map is not None:
            self._token_map = self._token_map.to(self._device)

    def __call__(self, normed: Tensor) -> Tensor:
        """int32 [rows]: each row's likeliest token, in the target's vocabulary."""
        best: Tensor = self._argmax.run(self._head(normed))
        return best if self._token_map is None else self._token_map[best]
