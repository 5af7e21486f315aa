"""LoRA's two GEMMs, where each row may have its own adapter: shrink (x @ A.T) and expand (y + that @ B.T).

Adapters are held in slots, zero-padded to one LoRA rank. `slots` is int32 [M]: each row's adapter slot, or -1
for no adapter. Modules that share a GEMM, such as q, k and v, also share a shrink and an expand.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Bucket, Device, Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.rowwise.op import ADD_NORM, NormProblem, silu_mul

RANK_UNIT = 16  # LoRA ranks are padded to a multiple of this, the smallest size of a matrix instruction
_DEPTH_UNIT = 512
FEW = Bucket(1, 64)
SOME = Bucket(65, 512)
MANY = Bucket(513, None)
_MAX_SPLITS = {FEW: 32, SOME: 8, MANY: 2}
_TRIAL_SLOTS = 17  # more adapters than a kernel handles in parallel
_SM90_MAX_RANK = 64


class Shrunk(NamedTuple):
    """A shrink's result. It splits K to fill the GPU, and the expand adds the parts, saving a memory pass."""

    parts: Tensor  # float32 [splits, M, modules * rank]
    # float32 [splits, M], if the norm is fused. Each row must still be divided by the root of its sum.
    squares: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class LoraProblem(Problem):
    k: int
    widths: tuple[int, ...]  # each module's N; there are up to three
    rank: int
    slots: int
    normed: bool = False  # the RMSNorm is fused into the shrink

    @property
    def ranks(self) -> int:
        return len(self.widths) * self.rank

    @property
    def padded_widths(self) -> tuple[int, ...]:
        """Exactly three widths, with 0 for a module that does not exist."""
        return (*self.widths, 0, 0)[:3]

    @property
    def depth(self) -> int:
        """The columns of x in one split."""
        return cdiv(self.k, _DEPTH_UNIT * _MAX_SPLITS[self.tokens]) * _DEPTH_UNIT

    @property
    def splits(self) -> int:
        return cdiv(self.k, self.depth)

    def describe(self) -> str:
        shape = f"{'+'.join(map(str, self.widths))}x{self.k}"
        return f"{shape}, {self.slots} of rank {self.rank}" + (", normed" if self.normed else "")


def lora_bucket(tokens: int) -> Bucket:
    return next(bucket for bucket in (FEW, SOME, MANY) if bucket.high is None or tokens <= bucket.high)


def _rows_by_slot(slots: Tensor) -> Iterator[tuple[int, Tensor]]:
    for slot in slots.unique().tolist():
        if slot >= 0:
            yield slot, (slots == slot).nonzero()[:, 0]


def _in_splits(matrix: Tensor, depth: int) -> Tensor:
    """As float32 [splits, rows, depth]."""
    padded = F.pad(matrix.float(), (0, -matrix.shape[1] % depth))
    return padded.reshape(len(matrix), -1, depth).transpose(0, 1)


def lora_shrink(x: Tensor, a: Tensor, slots: Tensor, depth: int) -> Shrunk:
    """`x` is [M, K] with any row stride, and `a` is contiguous [slots, modules * rank, K].

    Each part is the product over `depth` columns of K. It is zero in rows that have no adapter.
    """
    parts = x.new_zeros((cdiv(x.shape[1], depth), len(x), a.shape[1]), dtype=torch.float32)
    for slot, rows in _rows_by_slot(slots):
        parts[:, rows] = _in_splits(x[rows], depth) @ _in_splits(a[slot], depth).mT
    return Shrunk(parts)


def norm_lora_shrink(
    x: Tensor, residual: Tensor, norm: Tensor, eps: float, a: Tensor, slots: Tensor, depth: int
) -> Shrunk:
    """`lora_shrink` on `norm_linear`'s input. No split sees a whole row, so the expand applies the RMS."""
    total = x + residual
    squares = _in_splits(total, depth).square().sum(-1).where(slots >= 0, 0) / x.shape[1]
    parts = lora_shrink(total * norm, a, slots, depth).parts
    return Shrunk(parts, squares + eps / len(squares))


def lora_expand(y: Tensor, shrunk: Shrunk, b: Tensor, slots: Tensor, widths: tuple[int, ...]) -> Tensor:
    """`y` is contiguous [M, N], and `b` is contiguous [slots, N, rank]. Returns y plus each row's product.

    N is the sum of `widths`. Each module's columns use that module's part of `shrunk`, rounded to y's dtype.
    """
    low_rank = shrunk.parts.sum(0)
    if shrunk.squares is not None:
        low_rank = low_rank * shrunk.squares.sum(0).rsqrt()[:, None]
    low_rank = low_rank.to(y.dtype).float()
    out = y.clone()
    for slot, rows in _rows_by_slot(slots):
        inputs = low_rank[rows].chunk(len(widths), dim=1)
        weights = b[slot].float().split(widths)
        products = [F.linear(x, weight) for x, weight in zip(inputs, weights, strict=True)]
        out[rows] = (y[rows] + torch.cat(products, dim=1)).to(y.dtype)
    return out


def lora_expand_gated(*arguments: Any) -> Tensor:
    return silu_mul(lora_expand(*arguments))


def _draw_slots(problem: LoraProblem, tokens: int, draw: Draw) -> Tensor:
    """Mixed adapters as in decode, then a long run of one as in prefill. The first row has an adapter."""
    count = min(problem.slots, _TRIAL_SLOTS)
    slots = draw.uniform(0, count + 0.99, tokens).int() - 1
    slots[:1] = 0
    slots[max(tokens * 2 // 3, 1) :] = count - 1
    return slots


def _draw_adapters(problem: LoraProblem, rows: int, columns: int, draw: Draw) -> Tensor:
    return draw.normal(min(problem.slots, _TRIAL_SLOTS), rows, columns).mul_(columns**-0.5).to(problem.dtype)


def _shrink_inputs(problem: LoraProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    first: tuple[Any, ...] = (draw.activations(tokens, problem.k, problem.dtype),)
    if problem.normed:
        first = ADD_NORM.make_inputs(NormProblem(dtype=problem.dtype, width=problem.k), tokens, False, draw)
    a = _draw_adapters(problem, problem.ranks, problem.k, draw)
    return *first, a, _draw_slots(problem, tokens, draw), problem.depth


def _expand_inputs(problem: LoraProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    n = sum(problem.widths)
    splits = problem.splits
    shrunk = Shrunk(
        draw.normal(splits, tokens, problem.ranks) * splits**-0.5,
        draw.uniform(0.1, 5, splits, tokens) / splits if problem.normed else None,
    )
    y = draw.normal(tokens, n).to(problem.dtype)
    b = _draw_adapters(problem, n, problem.rank, draw)
    return y, shrunk, b, _draw_slots(problem, tokens, draw), problem.widths


def _sm90_objections(problem: LoraProblem, device: Device) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    if problem.tokens != FEW:
        return ["for few tokens only"]
    objections = []
    if problem.dtype == torch.float32:
        objections.append("takes 16-bit values only")
    if any(size % 8 for size in (problem.k, *problem.widths)):
        objections.append("needs rows of whole 16-byte pieces")
    if problem.rank > _SM90_MAX_RANK:
        objections.append(f"has registers for a rank of {_SM90_MAX_RANK}")
    return objections


def _kernels(build: str) -> tuple[Kernel, ...]:
    return (
        Kernel("cuda_sm90", _sm90_objections, build_from("eightfold.kernels.lora.sm90.launch", build)),
        Kernel("triton", triton_objections, build_from("eightfold.kernels.lora.triton", build)),
    )


LORA_SHRINK = Op(
    name="lora_shrink",
    reference=lora_shrink,
    make_inputs=_shrink_inputs,
    tolerance=rounding_tolerance(1),
    kernels=_kernels("build_shrink"),
    reference_capturable=False,
)

LORA_EXPAND = Op(
    name="lora_expand",
    reference=lora_expand,
    make_inputs=_expand_inputs,
    tolerance=rounding_tolerance(2),
    kernels=_kernels("build_expand"),
    reference_capturable=False,
)

# This op runs beside `norm_linear`, which only Hopper has. So it needs only the Hopper kernel.
NORM_LORA_SHRINK = replace(
    LORA_SHRINK,
    name="norm_lora_shrink",
    reference=norm_lora_shrink,
    kernels=LORA_SHRINK.kernels[:1],
)

LORA_EXPAND_GATED = replace(
    LORA_EXPAND,
    name="lora_expand_gated",
    reference=lora_expand_gated,
    tolerance=rounding_tolerance(4),
    kernels=_kernels("build_gated"),
)
