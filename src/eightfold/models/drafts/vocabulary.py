"""A draft's two ends: from the target's token ids to embeddings, and from hidden states back to such ids."""

from collections.abc import Callable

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

    def declare_own(self, source: WeightSource, vocabulary: int, hidden: int) -> None:
        """If the draft stores one, or must since the target's has another width."""
        if not source.has(f"{_EMBEDDING}.weight") and hidden == self._target.config.hidden:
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


class DraftHead:
    """Makes greedy drafts. It has the target's LM head, unless it is given a `head` of `width` tokens."""

    def __init__(self, target: Decoder, head: LMHead | None = None, width: int | None = None) -> None:
        self.size = 0  # of weights that no source has counted
        if head is None:
            # Reading the head is most of a pass, and rounding it only changes a few drafts.
            head, self.size = target.lm_head.for_draft(fp8=target.device.runs_triton)
        self._head = head
        self._target = target
        self._problem = LogitsProblem(dtype=target.dtype, width=width or target.config.vocabulary)
        self._read_offsets: Callable[[], Tensor] | None = None
        self._target_ids: Tensor | None = None

    @staticmethod
    def declare(
        target: Decoder, source: WeightSource, width: int, vocabulary: int, hidden: int
    ) -> "DraftHead":
        """A head that may be stored with the draft. One of less than the `vocabulary` has a map to it."""
        fits = width == vocabulary and hidden == target.config.hidden
        if fits and not source.has(f"{_HEAD}.weight"):
            return DraftHead(target)
        head = DraftHead(target, LMHead(source, _HEAD, width, hidden, tied_to=None), width)
        if width != vocabulary or source.has(_OFFSETS):
            head._read_offsets = source.integers(_OFFSETS, width)
        return head

    def bind(self, plan: Plan, max_rows: int) -> None:
        self._head.bind(plan, buckets_up_to(max_rows))
        self._argmax = plan.bind(ARGMAX, self._problem)

    def load(self) -> None:
        self._head.load()
        self.load_token_map()

    def load_token_map(self) -> None:
        """All that is left to do if the LM head is loaded already."""
        width = self._problem.width
        vocabulary = self._target.config.vocabulary
        if self._read_offsets is None and width <= vocabulary:
            return
        ids = torch.arange(width)
        if self._read_offsets:
            ids += self._read_offsets()
            if ids.min() < 0 or ids.max() >= max(vocabulary, width):
                raise EightfoldError(
                    f"The draft's {_OFFSETS!r} gives tokens from {ids.min()} to {ids.max()}, but the model's "
                    f"vocabulary has {vocabulary}. It should hold offsets: token = index + {_OFFSETS}[index]."
                )
        ids[ids >= vocabulary] = NO_DRAFT  # the draft's padding
        # A failed argmax is -1, and so takes the last entry.
        self._target_ids = torch.cat([ids, torch.tensor([NO_DRAFT])]).int().to(self._target.device.torch)

    def __call__(self, normed: Tensor) -> Tensor:
        """int32 [rows]: each row's likeliest token, in the target's vocabulary."""
        best: Tensor = self._argmax.run(self._head(normed))
        return best if self._target_ids is None else self._target_ids[best]
