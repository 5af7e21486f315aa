"""`find_ngram` in Triton, with a program for each sequence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.triton import for_any_tensor_size
from eightfold.kernels.ngram import op
from eightfold.kernels.ngram.op import NgramProblem

_NO_MATCH = tl.constexpr(op.NO_MATCH)
_BLOCK = tl.constexpr(2048)


@for_any_tensor_size
@triton.jit(do_not_specialize=["context"])
def _find_ngram(
    History: tl.tensor,
    Slots: tl.tensor,
    Newest: tl.tensor,
    Ends: tl.tensor,
    context: tl.tensor,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    Tokens = History + tl.load(Slots + sequence).to(tl.int64) * context
    newest = tl.load(Newest + sequence)
    # Each lane keeps the best match among the positions that it sees.
    best_sizes = tl.full((_BLOCK,), SHORTEST, tl.int32)
    best_ends = tl.full((_BLOCK,), _NO_MATCH, tl.int32)
    for start in range(0, newest, _BLOCK):
        ends = start + tl.arange(0, _BLOCK)
        matches = ends < newest
        sizes = tl.zeros_like(ends)
        for back in range(LONGEST):
            matches &= ends >= back
            wanted = tl.load(Tokens + tl.maximum(newest - back, 0))
            matches &= tl.load(Tokens + ends - back, mask=matches, other=0) == wanted
            sizes += matches.to(tl.int32)
        best_ends = tl.where(sizes >= best_sizes, ends, best_ends)
        best_sizes = tl.maximum(sizes, best_sizes)
    is_longest = best_sizes == tl.max(best_sizes, axis=0)
    tl.store(Ends + sequence, tl.max(tl.where(is_longest, best_ends, _NO_MATCH), axis=0))


def build(problem: NgramProblem, device: Device) -> Run:
    def run(history: Tensor, slots: Tensor, newest: Tensor, shortest: int, longest: int) -> Tensor:
        ends = torch.empty_like(slots)
        _find_ngram[(len(slots),)](
            history,
            slots,
            newest,
            ends,
            history.shape[1],
            shortest,
            longest,
            num_warps=8,
            **device.triton_options,
        )
        return ends

    return run
