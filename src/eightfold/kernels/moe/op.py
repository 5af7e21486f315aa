"""MoE experts: one grouped GEMM for all (token, expert) pairs."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Run, build_from, tilings_from
from eightfold.dispatch.op import TUNED_AS
from eightfold.dispatch.trial.compare import tensors_in
from eightfold.kernels.common.fp8 import Quantized, ScaleBlock, dequantize, quantize
from eightfold.kernels.gemm.four_bit import objections as four_bit
from eightfold.kernels.gemm.four_bit.alias import Coding, coded_weight, four_bit_alias
from eightfold.kernels.gemm.objections import (
    sm75_objections,
    sm90_objections,
    w8a8_objections,
    weight_only_objections,
)
from eightfold.kernels.gemm.op import (
    LinearProblem,
    gemm_tolerance,
    linear,
    sm90_w4a16_kernel,
    streaming_kernel,
)
from eightfold.kernels.gemm.weight import Weight
from eightfold.kernels.moe.router.op import sort_pairs
from eightfold.kernels.vendors.kernels import DEEPGEMM_GROUPED

GROUPED_CUDA = "eightfold.kernels.moe.cuda"
_DENSE_TRITON = "eightfold.kernels.gemm.triton"
_TRIAL_WEIGHTS = 2**27  # a trial has only as many experts as fit in this many elements, but at least three


@dataclass(frozen=True, kw_only=True)
class GroupedProblem(LinearProblem):
    experts: int
    top_k: int
    x_per_token: bool  # x has a row for each token; otherwise one for each (token, expert) pair
    weighted: bool  # the output rows are multiplied by the routing weights
    # True if a built-in grouped GEMM with the same routes runs before it. Those let no later kernel start
    # until the routes are final, so this one may read `order` and `starts` before its dependent-launch wait.
    early_routes: bool = field(default=False, metadata={TUNED_AS: lambda _: False})

    @property
    def rows(self) -> int:
        """An expert's mean rows plus two standard deviations, so that few experts need a second tile."""
        share = super().rows * self.top_k / self.experts
        return min(math.ceil(share + 2 * math.sqrt(share)), super().rows)

    @property
    def matrices(self) -> int:
        return min(self.experts, self.tokens.low * self.top_k)

    def describe(self) -> str:
        return f"{self.experts} of {super().describe()}"

    def features_besides_format(self) -> list[str]:
        return super().features_besides_format() + (["experts with biases"] if self.bias else [])


def grouped_linear(
    x: Tensor | Quantized,
    weight: Tensor | Weight,
    scale: Tensor | None,
    block: ScaleBlock | None,
    order: Tensor,
    starts: Tensor,
    row_weights: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`linear` for the P (token, expert) pairs in `route`'s `order` and `starts`. Returns [P, N], by pair.

    `weight` is contiguous [experts, N, K], and `scale` has a grid for each expert. `x` has a row for each
    pair, or one for each token. `row_weights`, float32 with P entries, multiplies the result's rows.
    Only built-in kernels get a `bias`. It is [experts, N], and is added before that multiplication.

    With expert parallelism, `starts` covers only part of `order`. Other pairs' rows may hold anything.
    """
    weight = Weight.from_arguments(weight, scale, block)
    experts, n, _ = weight.values.shape
    values = dequantize(*x) if isinstance(x, Quantized) else x
    out = values.new_empty((len(order), n), dtype=out_dtype)
    bounds = starts.tolist()
    spread = len(order) // len(values)
    for expert in range(experts):
        pairs = order[bounds[expert] : bounds[expert + 1]].long()
        if len(pairs) == 0:
            continue
        expert_bias = None if bias is None else bias[expert]
        rows = linear(values[pairs // spread], *weight.expert(expert).arguments, expert_bias, torch.float32)
        if row_weights is not None:
            rows = rows * row_weights.view(-1, 1)[pairs]
        out[pairs] = rows.to(out.dtype)
    return out


def grouped_linear_4bit(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    coding: Coding,
    order: Tensor,
    starts: Tensor,
    row_weights: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `grouped_linear`, with `linear_4bit`'s weight and scale for each expert."""
    experts = coded_weight(weight, scale, coding)
    return grouped_linear(x, experts, None, None, order, starts, row_weights, out_dtype)


def _grouped_inputs(problem: GroupedProblem, tokens: int, takes_fp8: bool, draw: Draw) -> tuple[Any, ...]:
    n = problem.n
    k = problem.k
    pairs = tokens * problem.top_k
    experts = min(problem.experts, max(_TRIAL_WEIGHTS // (n * k), 3))
    weight = problem.format.draw(n, k, problem.dtype, draw, experts).by_expert(experts)
    # Uneven routing: the first experts get most of the pairs, and expert 1 gets none.
    choices = (draw.uniform(0, 1, pairs).square() * experts).long().clamp(max=experts - 1)
    order, starts = sort_pairs(choices * (choices != 1), experts)
    x = draw.activations(tokens if problem.x_per_token else pairs, k, problem.dtype)
    row_weights = draw.uniform(0.1, 0.9, tokens, problem.top_k) if problem.weighted else None
    bias = [draw.normal(experts, n).to(problem.dtype)] if problem.bias else []
    return (
        quantize(x) if takes_fp8 else x,
        *weight.arguments,
        order,
        starts,
        row_weights,
        problem.dtype,
        *bias,
    )


def _evenly_routed_inputs(
    problem: GroupedProblem, tokens: int, takes_fp8: bool, draw: Draw
) -> tuple[Any, ...]:
    def for_all_experts(tensor: Tensor) -> Tensor:
        return tensor[:1].expand(problem.experts, *tensor.shape[1:]).contiguous()

    x, values, scale, block, _, _, row_weights, dtype, *bias = _grouped_inputs(
        problem, tokens, takes_fp8, draw
    )
    weight = Weight.from_arguments(values, scale, block).map(for_all_experts)
    choices = draw.uniform(0, 1, tokens, problem.experts).topk(problem.top_k).indices.flatten()
    order, starts = sort_pairs(choices, problem.experts)
    return x, *weight.arguments, order, starts, row_weights, dtype, *map(for_all_experts, bias)


def reference_ignoring_unlisted_rows(reference: Run, result: Any, *arguments: Any) -> Any:
    """Runs a grouped GEMM's `reference`. Rows outside `starts` may hold anything, so it copies `result`'s."""
    expected = reference(*arguments)
    order, starts = arguments[4:6]
    first, *_, last = starts.tolist()
    unlisted = torch.cat([order[:first], order[last:]]).long()
    for expected_part, actual in zip(tensors_in(expected), tensors_in(result), strict=False):
        same_type = expected_part.dtype == actual.dtype and expected_part.device == actual.device
        if same_type and expected_part.shape == actual.shape:
            expected_part.view(torch.uint8)[unlisted] = actual[unlisted].view(torch.uint8)
    return expected


def as_grouped_linear(launch: Run) -> Run:
    """Adapts a GEMM's `launch` to the arguments of `grouped_linear`."""
    return lambda x, weight, scale, block, order, starts, row_weights=None, out_dtype=None, bias=None: launch(
        x, weight, scale, bias, order, starts, row_weights
    )


def without_bias(kernel: Kernel) -> Kernel:
    """For a kernel that can add only a dense GEMM's bias."""

    def objections(problem: GroupedProblem, device: Device) -> list[str]:
        return kernel.objections(problem, device) or (["adds no bias to experts"] if problem.bias else [])

    return replace(kernel, objections=objections)


_CUDA_SM90 = Kernel("cuda_sm90", sm90_objections, build_from(GROUPED_CUDA, "build_sm90"), takes_fp8=True)
_CUDA_SM75 = Kernel("cuda_sm75", sm75_objections, build_from(GROUPED_CUDA, "build_sm75"))
_SM90_W4A16 = sm90_w4a16_kernel(grouped=True)
_CUDA_W4A16 = Kernel("cuda_w4a16", four_bit.grouped_cuda_objections, build_from(four_bit.CUDA))
_TRITON_W4A16 = Kernel(
    "triton_w4a16", four_bit.triton_w4a16_objections, build_from(four_bit.TRITON, "build_grouped")
)

GROUPED_LINEAR = Op(
    name="grouped_linear",
    reference=grouped_linear,
    make_inputs=_grouped_inputs,
    tolerance=gemm_tolerance,
    kernels=(
        without_bias(streaming_kernel(GROUPED_CUDA)),
        without_bias(_CUDA_SM90),
        DEEPGEMM_GROUPED,
        Kernel(
            "triton_w8a8",
            w8a8_objections,
            build_from("eightfold.kernels.moe.triton", "build_w8a8"),
            takes_fp8=True,
            tilings=tilings_from(_DENSE_TRITON, "tilings_w8a8"),
        ),
        without_bias(_CUDA_SM75),
        _SM90_W4A16,
        _CUDA_W4A16,
        _TRITON_W4A16,
        Kernel(
            "triton_w8a16",
            weight_only_objections,
            build_from("eightfold.kernels.moe.triton"),
            tilings=tilings_from(_DENSE_TRITON),
        ),
    ),
    reference_capturable=False,
    reference_given_result=partial(reference_ignoring_unlisted_rows, grouped_linear),
    typical_inputs=_evenly_routed_inputs,
    alias=four_bit_alias(grouped_linear_4bit, _SM90_W4A16, _CUDA_W4A16, _TRITON_W4A16),
)
