"""Prompt lookup: where a sequence's last few tokens occurred before, what followed them is the draft."""

import torch
from torch import Tensor

from eightfold.config.speculative_config import MAX_DRAFT_TOKENS
from eightfold.dispatch import Plan
from eightfold.kernels.ngram.op import FIND_NGRAM, NO_MATCH, NgramProblem
from eightfold.kernels.step.op import aligned
from eightfold.models.drafts.proposer import NO_DRAFT, DraftBatch, Proposer


class NgramProposer(Proposer):
    def __init__(self, problem: NgramProblem, device: torch.device) -> None:
        self._problem = problem
        self._device = device

    def bind(self, plan: Plan, max_tokens: int, max_rows: int) -> None:
        self._find = plan.bind(FIND_NGRAM, self._problem)

    def allocate(self, slots: int, max_tokens: int, context: int) -> None:
        # Each slot's tokens, and then its drafts. So a draft that is accepted is in its place already.
        width = aligned(context + 1 + MAX_DRAFT_TOKENS)
        self._history = torch.zeros((slots, width), dtype=torch.int32, device=self._device)

    def admit(self, slot: int, token_ids: Tensor) -> None:
        self._history[slot, : len(token_ids)].copy_(token_ids)

    def propose(self, batch: DraftBatch, count: int) -> Tensor:
        slots = batch.slots[:, None]
        newest = batch.lengths[:, None]
        self._history[slots, newest] = batch.token_ids[:, None]
        if count == 0:
            return slots[:, :0]
        sizes = self._problem.shortest, self._problem.longest
        match_ends = self._find.run(self._history, batch.slots, batch.lengths, *sizes)[:, None]
        offsets = torch.arange(count, dtype=torch.int32, device=self._device)
        # The draft is the tokens after the match. If fewer than `count` follow it, they are repeated:
        # "a b a b" is drafted as "a b a b a ...".
        tokens_after_match = newest - match_ends
        sources = match_ends + 1 + offsets % tokens_after_match
        draft = self._history[slots, sources]
        self._history[slots, newest + 1 + offsets] = draft
        return draft.masked_fill(match_ends == NO_MATCH, NO_DRAFT)
