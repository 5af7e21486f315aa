"""From logits to tokens, on the device and without ever waiting for it."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eightfold.engine.constraint import Mask
from eightfold.engine.runner.step_buffer import upload
from eightfold.engine.sequence import Sequence
from eightfold.kernels.sampling.op import argmax

_IN_PROMPT = 1 << 30  # in a table of counts, marks the prompt's tokens; the bits below count the output's
WORKING_COPIES = 12  # float32 copies of the logits that the costliest settings hold at one time


class Scores(NamedTuple):
    """Log-probabilities of one token in each row, and of the row's likeliest tokens."""

    logprobs: Tensor
    ranks: Tensor
    top_logprobs: Tensor
    top_tokens: Tensor


def score(logits: Tensor, tokens: Tensor, top: int) -> Scores:
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
    chosen = logprobs.gather(1, tokens[:, None])
    return Scores(chosen[:, 0], (logprobs > chosen).sum(dim=1) + 1, *logprobs.topk(top, dim=1))


class Sampler:
    """In vLLM's order: constraints, logit bias, min_tokens, penalties, temperature, min-p, top-k, top-p."""

    def __init__(self, seed: int, device: torch.device, argmax: Callable[[Tensor], Tensor] = argmax) -> None:
        self._device, self._argmax = device, argmax
        self._shared = torch.Generator(device).manual_seed(seed)
        self._seeded = torch.Generator(device)
        # For the penalized sequences of the last step. Only the device knows their newest token.
        self._counts: dict[Sequence, Tensor] = {}

    def sample(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """One int32 token for each row, or -1 where the logits are not finite."""
        likeliest = self._argmax(logits)
        edits = [self._edits(sequence) for sequence in sequences]
        penalized = [row for row, sequence in enumerate(sequences) if sequence.params.penalized]
        drawn = [row for row, sequence in enumerate(sequences) if not sequence.params.greedy]
        masks = {row: s.constraint.next_mask() for row, s in enumerate(sequences) if s.constraint}
        last_counts, self._counts = self._counts, {}
        altered = penalized or masks or any(edits)
        if not (altered or drawn):
            return likeliest

        tokens = likeliest.long()
        if altered:
            logits = logits.to(torch.float32, copy=True)
            if masks:
                self._restrict(logits, masks)
            self._add(logits, edits)
            if penalized:
                rows, owners = self._upload_rows(penalized), [sequences[row] for row in penalized]
                counts = torch.stack(
                    [last_counts[s] if s in last_counts else self._count(s, logits.shape[1]) for s in owners]
                )
                logits[rows] = self._penalize(logits[rows], counts, owners)
            tokens = logits.argmax(dim=1)
        if drawn:
            drawn_rows = self._upload_rows(drawn)
            tokens[drawn_rows] = self._draw(logits[drawn_rows].float(), [sequences[row] for row in drawn])
        if penalized:
            counts.scatter_add_(1, tokens[rows, None], counts.new_ones(len(rows), 1))
            self._counts = dict(zip(owners, counts, strict=True))
        return torch.where(likeliest < 0, likeliest, tokens.int())

    @staticmethod
    def _edits(sequence: Sequence) -> dict[int, float] | None:
        params = sequence.params
        # The token being sampled is counted in `length` already.
        if sequence.length - sequence.prompt_length <= params.min_tokens:
            return (params.logit_bias or {}) | dict.fromkeys(sequence.stop_ids, -np.inf)
        return params.logit_bias

    def _restrict(self, logits: Tensor, masks: dict[int, Mask]) -> None:
        rows, packed = self._upload_rows(list(masks)), upload(np.stack(list(masks.values())), self._device)
        bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=self._device) & 1
        logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def _add(self, logits: Tensor, edits: list[dict[int, float] | None]) -> None:
        width = logits.shape[1]
        flat = {
            row * width + token: bias
            for row, edit in enumerate(edits)
            for token, bias in (edit or {}).items()
        }
        if flat:
            biases = upload(np.array(list(flat.values()), dtype=np.float32), self._device)
            logits.view(-1).index_add_(0, self._upload_rows(list(flat)), biases)

    def _count(self, sequence: Sequence, vocabulary: int) -> Tensor:
        tokens = np.array(sequence.token_ids)
        counts = np.bincount(tokens[sequence.prompt_length :], minlength=vocabulary).astype(np.int32)
        counts[tokens[: sequence.prompt_length]] |= _IN_PROMPT
        return upload(counts, self._device)

    def _penalize(self, logits: Tensor, counts: Tensor, sequences: list[Sequence]) -> Tensor:
        repetition, frequency, presence = self._columns(
            [
                (s.params.repetition_penalty, s.params.frequency_penalty, s.params.presence_penalty)
                for s in sequences
            ]
        )
        factor = torch.where(counts != 0, repetition, 1.0)
        logits = torch.where(logits > 0, logits / factor, logits * factor)
        in_output = counts & (_IN_PROMPT - 1)
        return logits - frequency * in_output - presence * (in_output > 0)

    def _draw(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        vocabulary = logits.shape[1]
        params = [sequence.params for sequence in sequences]
        top_ks = [p.top_k if 0 < p.top_k < vocabulary else vocabulary for p in params]
        temperature, min_p, top_k, top_p = self._columns(
            [(p.temperature, p.min_p, k, p.top_p) for p, k in zip(params, top_ks, strict=True)]
        )
        # Weights are probabilities over the largest one, so no temperature can overflow them.
        weights = logits.sub_(logits.amax(dim=1, keepdim=True)).div_(temperature).exp_()
        if any(p.min_p for p in params):
            weights.masked_fill_(weights < min_p, 0)
        # Sorting is the costly part, so it goes only as deep as some row needs.
        if depths := [k for p, k in zip(params, top_ks, strict=True) if k < vocabulary or p.top_p < 1]:
            weights.masked_fill_(weights < _least_kept(weights, top_k, top_p, max(depths)), 0)

        # The winner of a race of exponential clocks is a sample, and a row's clocks can be its own.
        clocks = torch.empty_like(weights).exponential_(generator=self._shared)
        for row, sequence in enumerate(sequences):
            if sequence.seed is not None:
                # A function of the seed and the position: batching and preemption cannot shift it.
                digest = hashlib.sha256(f"{sequence.seed} {sequence.length}".encode()).digest()
                clocks[row].exponential_(generator=self._seeded.manual_seed(int.from_bytes(digest[:7])))
        return weights.div_(clocks.clamp_(min=1e-30)).argmax(dim=1)

    def _columns(self, rows: list[tuple[float, ...]]) -> tuple[Tensor, ...]:
        return upload(np.array(rows, dtype=np.float32), self._device)[:, :, None].unbind(1)

    def _upload_rows(self, rows: list[int]) -> Tensor:
        return upload(np.array(rows, dtype=np.int64), self._device)


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor, depth: int) -> Tensor:
    """The smallest weight in each row that top-k, and then top-p, lets through."""
    ranked = weights.topk(depth, dim=1).values
    in_top_k = torch.arange(depth, device=weights.device) < top_k
    mass = (ranked * in_top_k).cumsum(dim=1)
    kept = in_top_k & ((mass - ranked < top_p * mass[:, -1:]) | (top_p == 1))
    least = ranked.gather(1, (kept.sum(dim=1, keepdim=True) - 1).clamp_(min=0))
    return least.masked_fill_((top_k == weights.shape[1]) & (top_p == 1), 0)
