"""`find_ngram`: where a sequence's last few tokens occurred before."""

from dataclasses import dataclass

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.common.contracts import triton_objections

NO_MATCH = -1

_TRIAL_SLOTS = 8
_TRIAL_CONTEXT = 2500


@dataclass(frozen=True, kw_only=True)
class NgramProblem(Problem):
    shortest: int
    longest: int

    def describe(self) -> str:
        return f"matches of {self.shortest} to {self.longest} tokens"


def find_ngram(history: Tensor, slots: Tensor, newest: Tensor, shortest: int, longest: int) -> Tensor:
    """For each sequence, the position at which its longest match ends, or NO_MATCH. A tie goes to the latest.

    `history` is contiguous int32 [slots, context]. `slots` and `newest` are int32 [sequences]: the sequence's
    row of it, and the position of its last token.
    """
    ends = torch.full_like(slots, NO_MATCH)
    for index, (slot, last) in enumerate(zip(slots.tolist(), newest.tolist(), strict=True)):
        tokens = history[slot, : last + 1]
        matches = torch.ones(last, dtype=torch.bool, device=history.device)  # by where they end
        for back in range(min(longest, last)):
            matches[:back] = False
            matches[back:] &= tokens[: last - back] == tokens[last - back]
            if back + 1 >= shortest and matches.any():
                ends[index] = matches.nonzero()[-1, 0]
    return ends


def make_inputs(problem: NgramProblem, tokens: int, _: bool, draw: Draw) -> tuple[object, ...]:
    """Each slot has one more distinct token than the last, so there are matches of many lengths."""
    vocabularies = torch.arange(1, _TRIAL_SLOTS + 1, device=draw.device)[:, None]
    history = (draw.uniform(0, 1, _TRIAL_SLOTS, _TRIAL_CONTEXT) * vocabularies).int()
    sequences = min(tokens, 4 * _TRIAL_SLOTS)
    newest = draw.uniform(0, _TRIAL_CONTEXT - 1, sequences).int()
    newest[1::3] %= 2 * problem.longest
    return history, draw.permutation(sequences) % _TRIAL_SLOTS, newest, problem.shortest, problem.longest


FIND_NGRAM = Op(
    name="find_ngram",
    reference=find_ngram,
    make_inputs=make_inputs,
    tolerance=lambda *_: 0,
    kernels=(Kernel("triton", triton_objections, build_from("eightfold.kernels.ngram.triton")),),
    reference_capturable=False,
)
