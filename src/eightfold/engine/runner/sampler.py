"""Samples tokens from logits, on the device and without ever waiting for it."""

import hashlib
from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eightfold.engine.constraint import Mask
from eightfold.engine.logprobs import LogprobTable
from eightfold.engine.runner.step_buffer import upload
from eightfold.engine.sequence import Sequence
from eightfold.kernels.sampling.op import argmax

# In a sequence's token counts, this bit marks the prompt's tokens. The bits below it count the output's.
_IN_PROMPT = 1 << 30
WORKING_COPIES = 12  # float32 copies of the logits that the costliest settings hold at one time


class LogprobTensors(NamedTuple):
    """The columns of a `LogprobTable`, as tensors."""

    token_ids: Tensor  # int32 [rows, width]
    logprobs: Tensor  # float32 [rows, width]
    ranks: Tensor  # int32 [rows]

    def to_host(self) -> "LogprobTensors":
        """Starts the copies, and does not wait for them."""
        return LogprobTensors(*(tensor.to("cpu", non_blocking=True) for tensor in self))

    def to_table(self) -> LogprobTable:
        return LogprobTable(
            width=self.token_ids.shape[1],
            token_ids=array("i", self.token_ids.numpy().tobytes()),
            logprobs=array("f", self.logprobs.numpy().tobytes()),
            ranks=array("i", self.ranks.numpy().tobytes()),
        )


def compute_logprobs(logits: Tensor, tokens: Tensor, top: int) -> LogprobTensors:
    """For each row: the logprob of its entry in `tokens`, and those of its `top` likeliest tokens."""
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
    own_tokens = tokens[:, None]
    own_logprobs = logprobs.gather(1, own_tokens)
    ranks = (logprobs > own_logprobs).sum(dim=1, dtype=torch.int32) + 1
    top_logprobs, top_tokens = logprobs.topk(top, dim=1)
    return LogprobTensors(
        token_ids=torch.cat([own_tokens, top_tokens], dim=1).int(),
        logprobs=torch.cat([own_logprobs, top_logprobs], dim=1),
        ranks=ranks,
    )


class Sampler:
    """In vLLM's order: constraints, logit bias, min_tokens, penalties, temperature, min-p, top-k, top-p."""

    def __init__(self, seed: int, device: torch.device, argmax: Callable[[Tensor], Tensor] = argmax) -> None:
        self._device = device
        self._argmax = argmax
        self._shared_generator = torch.Generator(device).manual_seed(seed)
        self._seeded_generator = torch.Generator(device)  # seeded anew for each row that has a seed
        # Token counts of the last step's penalized sequences. They stay on the device, because only the
        # device knows the newest token.
        self._counts: dict[Sequence, Tensor] = {}

    def sample(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """One int32 token for each row, or -1 where the logits are not finite."""
        likeliest = self._argmax(logits)
        biases = [self._biases(sequence) for sequence in sequences]
        penalized = [row for row, sequence in enumerate(sequences) if sequence.params.penalized]
        drawn = [row for row, sequence in enumerate(sequences) if not sequence.params.greedy]
        masks = {row: s.constraint.next_mask() for row, s in enumerate(sequences) if s.constraint}
        last_counts = self._counts
        self._counts = {}
        altered = penalized or masks or any(biases)
        if not (altered or drawn):
            return likeliest

        tokens = likeliest.long()
        if altered:
            logits = logits.to(torch.float32, copy=True)
            if masks:
                self._restrict(logits, masks)
            self._add_biases(logits, biases)
            if penalized:
                rows = self._upload_rows(penalized)
                owners = [sequences[row] for row in penalized]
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
    def _biases(sequence: Sequence) -> dict[int, float] | None:
        """The logit bias, with -inf for the stop tokens until min_tokens is reached."""
        params = sequence.params
        # The token being sampled is counted in `length` already.
        if sequence.length - sequence.prompt_length <= params.min_tokens:
            return (params.logit_bias or {}) | dict.fromkeys(sequence.stop_ids, -np.inf)
        return params.logit_bias

    def _restrict(self, logits: Tensor, masks: dict[int, Mask]) -> None:
        rows = self._upload_rows(list(masks))
        packed = upload(np.stack(list(masks.values())), self._device)
        shifts = torch.arange(8, dtype=torch.uint8, device=self._device)
        bits = (packed[:, :, None] >> shifts) & 1
        forbidden = bits.flatten(1)[:, : logits.shape[1]] == 0
        logits[rows] = logits[rows].masked_fill_(forbidden, -torch.inf)

    def _add_biases(self, logits: Tensor, biases: list[dict[int, float] | None]) -> None:
        vocabulary = logits.shape[1]
        by_offset = {}
        for row, row_biases in enumerate(biases):
            for token, bias in (row_biases or {}).items():
                by_offset[row * vocabulary + token] = bias
        if by_offset:
            values = upload(np.array(list(by_offset.values()), dtype=np.float32), self._device)
            logits.view(-1).index_add_(0, self._upload_rows(list(by_offset)), values)

    def _count(self, sequence: Sequence, vocabulary: int) -> Tensor:
        tokens = np.array(sequence.token_ids)
        counts = np.bincount(tokens[sequence.prompt_length :], minlength=vocabulary).astype(np.int32)
        counts[tokens[: sequence.prompt_length]] |= _IN_PROMPT
        return upload(counts, self._device)

    def _penalize(self, logits: Tensor, counts: Tensor, sequences: list[Sequence]) -> Tensor:
        params = [sequence.params for sequence in sequences]
        repetition, frequency, presence = self._upload_columns(
            [(p.repetition_penalty, p.frequency_penalty, p.presence_penalty) for p in params]
        )
        factor = torch.where(counts != 0, repetition, 1.0)
        logits = torch.where(logits > 0, logits / factor, logits * factor)
        in_output = counts & (_IN_PROMPT - 1)
        return logits - frequency * in_output - presence * (in_output > 0)

    def _draw(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        vocabulary = logits.shape[1]
        params = [sequence.params for sequence in sequences]
        top_ks = [p.top_k if 0 < p.top_k < vocabulary else vocabulary for p in params]
        temperature, min_p, top_k, top_p = self._upload_columns(
            [(p.temperature, p.min_p, k, p.top_p) for p, k in zip(params, top_ks, strict=True)]
        )
        # Weights are probabilities divided by the largest one, so no temperature can overflow them.
        weights = logits.sub_(logits.amax(dim=1, keepdim=True)).div_(temperature).exp_()
        if any(p.min_p for p in params):
            weights.masked_fill_(weights < min_p, 0)
        # Sorting is the costly part, so it goes only as deep as some row needs.
        depths = [k for p, k in zip(params, top_ks, strict=True) if k < vocabulary or p.top_p < 1]
        if depths:
            weights.masked_fill_(weights < _smallest_kept_weight(weights, top_k, top_p, max(depths)), 0)

        # Gumbel-max: argmax(p / Exp(1)) samples from p. It lets each row have its own seed.
        noise = torch.empty_like(weights).exponential_(generator=self._shared_generator)
        for row, sequence in enumerate(sequences):
            if sequence.seed is not None:
                # The noise depends only on seed and position, so batching and preemption cannot change it.
                digest = hashlib.sha256(f"{sequence.seed} {sequence.length}".encode()).digest()
                self._seeded_generator.manual_seed(int.from_bytes(digest[:7]))
                noise[row].exponential_(generator=self._seeded_generator)
        return weights.div_(noise.clamp_(min=1e-30)).argmax(dim=1)

    def _upload_columns(self, rows: list[tuple[float, ...]]) -> tuple[Tensor, ...]:
        return upload(np.array(rows, dtype=np.float32), self._device)[:, :, None].unbind(1)

    def _upload_rows(self, rows: list[int]) -> Tensor:
        return upload(np.array(rows, dtype=np.int64), self._device)


def _smallest_kept_weight(weights: Tensor, top_k: Tensor, top_p: Tensor, depth: int) -> Tensor:
    """The smallest weight in each row that top-k, and then top-p, lets through."""
    ranked = weights.topk(depth, dim=1).values
    in_top_k = torch.arange(depth, device=weights.device) < top_k
    mass = (ranked * in_top_k).cumsum(dim=1)
    in_top_p = (mass - ranked < top_p * mass[:, -1:]) | (top_p == 1)
    kept_count = (in_top_k & in_top_p).sum(dim=1, keepdim=True)
    smallest = ranked.gather(1, (kept_count - 1).clamp_(min=0))
    keeps_all = (top_k == weights.shape[1]) & (top_p == 1)
    return smallest.masked_fill_(keeps_all, 0)
