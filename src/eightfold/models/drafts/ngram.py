"""Prompt lookup: where a sequence's last few tokens occurred before, what followed them is the draft."""

import torch
from torch import Tensor

from eightfold.config.speculative_config import MAX_DRAFTS
from eightfold.dispatch import Plan
from eightfold.kernels.ngram.op import FIND_NGRAM, NO_MATCH, NgramProblem
from eightfold.kernels.step.op import aligned
from eightfold.models.drafts.proposer import NO_DRAFT, Drafting, Proposer


class NgramProposer(Proposer):
    def __init__(self, problem: NgramProblem, device: torch.device) -> None:
        self._problem = problem
        self._device = device

    def bind(self, plan: Plan, max_tokens: int, max_rows: int) -> None:
        self._find = plan.bind(FIND_NGRAM, self._problem)

    def allocate(self, slots: int, max_tokens: int, context: int) -> None:
        # Each slot's tokens, and then its drafts. So a draft that is accepted is in its place already.
        width = aligned(context + 1 + MAX_DRAFTS)
        self._history = torch.zeros((slots, width), dtype=torch.int32, device=self._device)

    def admit(self, slot: int, token_ids: Tensor) -> None:
        self._history[slot, : len(token_ids)].copy_(token_ids)

    def propose(self, sequences: Drafting, count: int) -> Tensor:
        slots = sequences.slots[:, None]
        newest = sequences.lengths[:, None]
        self._history[slots, newest] = sequences.token_ids[:, None]
        if count == 0:
            return slots[:, :0]
        sizes = self._problem.shortest, self._problem.longest
        match_ends = self._find.run(self._history, sequences.slots, sequences.lengths, *sizes)[:, None]
        offsets = torch.arange(count, dtype=torch.int32, device=self._device)
        # A recent match runs into the sequence's end, and then starts over, as a loop in the text does.
        followers = self._history[slots, match_ends + 1 + offsets % (newest - match_ends)]
        self._history[slots, newest + 1 + offsets] = followers
        return followers.masked_fill(match_ends == NO_MATCH, NO_DRAFT)
