"""Accepts drafts, on the device.

The target samples at each position as it would without drafts, with that position's own noise. A draft is
accepted if it equals that sample, and so did all before it. So the output is the target's, even for a seed.
For a greedy draft this accepts as often as rejection sampling does.
"""

import torch
from torch import Tensor

from eightfold.engine.runner.sampler import Sampler, Samples
from eightfold.engine.runner.shapes import HeadShape
from eightfold.engine.runner.step_buffer import SampledRows
from eightfold.kernels.step.op import SlotTables
from eightfold.layers.aligned import aligned_rows


class Verifier:
    """With `forced`, for benchmarks, each sequence accepts its `accept_limits` drafts whatever they are."""

    def __init__(self, sampler: Sampler, tables: SlotTables, spare_slot: int, forced: bool) -> None:
        self._sampler = sampler
        self._tables = tables
        self._spare_slot = spare_slot
        self._forced = forced

    def sample(self, shape: HeadShape, logits: Tensor, sampled: SampledRows[Tensor]) -> Samples:
        """`logits` and the result have every sequence's first row, then every sequence's second, and so on.

        Each slot is left as if only its accepted tokens had run, and `sampled.rows` names the last of those.
        """
        slots = sampled.slots
        num_draft_tokens = shape.query_len - 1
        drafts = self._tables.next_tokens.index_select(0, slots)[:, 1 : 1 + num_draft_tokens].T
        lengths = self._tables.lengths.index_select(0, slots)
        first_positions = (lengths - num_draft_tokens).clamp(min=0)  # padding has a length of 0
        may_accept = torch.arange(num_draft_tokens, device=slots.device)[:, None] < sampled.accept_limits
        if shape.argmax:
            tokens = self._sampler.argmax(logits).view(shape.query_len, -1)
        else:
            tokens = self._draw_in_turn(logits, slots, first_positions, drafts, may_accept)
        accepted = (
            self._agrees(tokens[:num_draft_tokens], drafts, may_accept).cumprod(0).sum(0, dtype=torch.int32)
        )
        if self._forced:  # the cache holds the drafts, so they must be the output
            tokens[:num_draft_tokens] = torch.where(
                may_accept, drafts.clamp(min=0), tokens[:num_draft_tokens]
            )

        self._tables.next_tokens[:, 0].scatter_(0, slots, tokens.gather(0, accepted[None].long())[0])
        self._tables.lengths.scatter_(0, slots, first_positions + accepted)
        first_rows = torch.arange(0, len(logits), shape.query_len, dtype=torch.int32, device=slots.device)
        torch.add(first_rows, accepted, out=sampled.rows)

        proposed = (((drafts >= 0) & may_accept) | self._forced).sum(0, dtype=torch.int32)
        tokens = tokens.flatten()
        logprobs = None
        if shape.logprobs:
            logprobs = self._sampler.logprobs(logits, tokens, sampled.tops.repeat(shape.query_len))
        return Samples(tokens, logprobs, logits, torch.stack([proposed, accepted]))

    def _draw_in_turn(
        self, logits: Tensor, slots: Tensor, first_positions: Tensor, drafts: Tensor, may_accept: Tensor
    ) -> Tensor:
        """A position at a time, since a penalty counts the tokens before it."""
        tokens = []
        for index, rows in enumerate(logits.split(len(slots))):
            tokens.append(self._sampler.draw(aligned_rows(rows), slots, first_positions + index))
            if index < len(drafts):  # after a rejection, the spare slot keeps a sample out of the penalties
                goes_on = self._agrees(tokens[-1], drafts[index], may_accept[index])
                slots = torch.where(goes_on, slots, self._spare_slot)
        return torch.stack(tokens)

    def _agrees(self, tokens: Tensor, drafts: Tensor, may_accept: Tensor) -> Tensor:
        if self._forced:
            return may_accept
        return may_accept & (tokens == drafts) & (drafts >= 0)  # a failed sample is -1, and so is no draft
