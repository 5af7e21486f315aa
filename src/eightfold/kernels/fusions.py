"""Every fusion: which run of ops it covers, and how its arguments follow from theirs.

Layers name no fused op. `bind_chain` puts these in wherever a kernel serves; see `dispatch/chain.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from eightfold.dispatch import Device, Op, Plan, Problem
from eightfold.dispatch.chain import Chain, Fusion, Names, Node, Rules, Stage
from eightfold.dispatch.registry import candidates
from eightfold.kernels.attention.fused import ROPE_ATTENTION, RopeAttentionProblem
from eightfold.kernels.attention.op import ATTENTION, ATTENTION_QUANTIZE, AttentionProblem
from eightfold.kernels.attention.rope.op import ROPE_CACHE, RopeProblem
from eightfold.kernels.branches.op import (
    COMBINE_JOIN_NORM,
    COMBINE_JOIN_NORM_QUANTIZE,
    JOIN,
    NORM_TWICE,
    NORM_TWICE_QUANTIZE,
    CombineJoinProblem,
)
from eightfold.kernels.common.fp8 import GROUP
from eightfold.kernels.delta_net.fused import DELTA_STEP, DELTA_STEP_QUANTIZE
from eightfold.kernels.delta_net.op import CAUSAL_CONV, DELTA_RULE, DeltaProblem
from eightfold.kernels.gates.op import GATED_NORM, GATED_NORM_QUANTIZE, SIGMOID_MUL, SIGMOID_MUL_QUANTIZE
from eightfold.kernels.gemm.fused import (
    GATED_LINEAR,
    GATED_LINEAR_QUANTIZE,
    GROUPED_GATED_LINEAR,
    GROUPED_GATED_LINEAR_QUANTIZE,
    NORM_GATED_LINEAR,
    NORM_LINEAR,
)
from eightfold.kernels.gemm.op import LINEAR, LinearProblem
from eightfold.kernels.lora.op import (
    LORA_EXPAND,
    LORA_EXPAND_GATED,
    LORA_SHRINK,
    NORM_LORA_SHRINK,
    LoraProblem,
)
from eightfold.kernels.moe.combine.op import COMBINE, COMBINE_NORM, COMBINE_NORM_QUANTIZE, CombineProblem
from eightfold.kernels.moe.op import GROUPED_LINEAR
from eightfold.kernels.moe.router.fused import NORM_ROUTE, NormRouteProblem
from eightfold.kernels.moe.router.op import ROUTE, RouteProblem
from eightfold.kernels.rowwise.op import (
    ADD_NORM,
    ADD_NORM_QUANTIZE,
    QUANTIZE,
    SILU_MUL,
    SILU_MUL_QUANTIZE,
    NormProblem,
    QuantizeProblem,
    SiluProblem,
    named_unless_silu,
)

Arguments = tuple[Any, ...]

_WITHOUT_WEIGHTS = (QUANTIZE, SILU_MUL)  # inside a fusion, these add no arguments


def _quantize_for(gemm: Stage) -> Stage:
    assert isinstance(gemm.problem, LinearProblem)
    problem = QuantizeProblem(dtype=gemm.problem.dtype, width=gemm.problem.k)
    source = gemm.inputs[0]
    return Stage(QUANTIZE, problem, (source,), (f"{source} in FP8",), lambda x: (x, (1, GROUP)))


def _fuse(
    op: Op,
    problem: Problem,
    parts: Sequence[Stage],
    *,
    outputs: Names | None = None,
    rearrange: Callable[[Arguments], Arguments] | None = None,
) -> Stage:
    """One stage in place of `parts`.

    Its arguments are the first part's, then each later part's without the activations. Its outputs are the
    last part's activations, then the parts' other outputs, such as the new residual.
    """
    first, *later = parts
    inputs = first.inputs
    contributors: list[tuple[Stage, slice]] = []  # each with the place of its other inputs among `inputs`
    for part in later:
        start = len(inputs)
        inputs += part.inputs[1:]
        if part.op not in _WITHOUT_WEIGHTS:
            contributors.append((part, slice(start, len(inputs))))

    def arguments(*values: Any) -> Arguments:
        joined = first.arguments(*values[: len(first.inputs)])
        for part, place in contributors:
            joined += part.arguments(None, *values[place])[1:]
        return rearrange(joined) if rearrange else joined

    other_outputs = [name for part in parts for name in part.outputs[1:]]
    outputs = outputs or (parts[-1].outputs[0], *other_outputs)
    return Stage(op, problem, inputs, outputs, arguments, parts=tuple(parts))


def _plain(op: Op, *ops: Op, problem_of: int = 0, not_after: Op | None = None) -> Fusion:
    """A fusion whose problem is that of one of its stages. It cannot state the others' private features."""

    def fuse(*parts: Stage) -> list[Stage]:
        others = [part for index, part in enumerate(parts) if index != problem_of]
        if any(part.problem.private_features() for part in others):
            return []
        return [_fuse(op, parts[problem_of].problem, parts)]

    return Fusion(ops, fuse, not_after)


def _gated(op: Op, *ops: Op, not_after: Op | None = None) -> Fusion:
    """A fusion of a GEMM with the `silu_mul` after it. The GEMM's problem takes on the activation."""

    def fuse(*parts: Stage) -> list[Stage]:
        *norm, gemm, silu = parts[: ops.index(SILU_MUL) + 1]
        assert isinstance(gemm.problem, LinearProblem) and isinstance(silu.problem, SiluProblem)
        if any(part.problem.private_features() for part in norm):
            return []
        problem = replace(gemm.problem, gate_activation=silu.problem.activation)
        last = named_unless_silu(problem.gate_activation)
        return [_fuse(op, problem, parts, rearrange=lambda arguments: (*arguments, *last))]

    return Fusion(ops, fuse, not_after)


def _rope_attention(rope: Stage, attention: Stage, *quantize: Stage) -> list[Stage]:
    assert isinstance(attention.problem, AttentionProblem)
    assert isinstance(rope.problem, RopeProblem)
    if not attention.problem.decode_only or rope.problem.projections != "qkv":
        return []
    quantizes = bool(quantize)
    chunk = attention.problem.chunk
    problem = RopeAttentionProblem(
        **vars(rope.problem),
        chunk=chunk,
        window=attention.problem.window,
        sinks=attention.problem.sinks,
        quantizes=quantizes,
    )

    def rearrange(arguments: Arguments) -> Arguments:
        # In decode, positions and slots follow from the batch.
        qkv, rotation, _positions, _slots, cache, norm, temperature, *rest = arguments
        _cache, batch, scale, *last = rest[len(problem.value_arguments) :]
        sinks = last[-1] if problem.sinks else None
        return (
            qkv,
            rotation,
            norm,
            cache,
            batch,
            scale,
            temperature,
            chunk,
            quantizes,
            *problem.private_arguments(sinks),
        )

    return [_fuse(ROPE_ATTENTION, problem, (rope, attention, *quantize), rearrange=rearrange)]


def _delta_step(conv: Stage, rule: Stage, norm: Stage, *quantize: Stage) -> list[Stage]:
    assert isinstance(rule.problem, DeltaProblem)
    if rule.problem.phase == "mixed":
        return []

    def rearrange(arguments: Arguments) -> Arguments:
        *conv_arguments, ba, decay, matrices, _batch, _key_size, _projected, norm_weight, eps = arguments
        return *conv_arguments, ba, decay, matrices, norm_weight, eps

    op = DELTA_STEP_QUANTIZE if quantize else DELTA_STEP
    return [_fuse(op, rule.problem, (conv, rule, norm, *quantize), rearrange=rearrange)]


def _norm_route(*parts: Stage) -> list[Stage]:
    norm, *quantize, route = parts
    assert isinstance(route.problem, RouteProblem)
    if norm.problem.private_features() or route.problem.scaled:
        return []
    quantizes = bool(quantize)
    problem = NormRouteProblem(**vars(replace(route.problem, tokens=route.bucket)), quantizes=quantizes)
    normed, residual = norm.outputs
    normed_in_fp8 = quantize[0].outputs[0] if quantizes else "unused"
    outputs = normed, normed_in_fp8, residual, *route.outputs

    def rearrange(arguments: Arguments) -> Arguments:
        x, old_residual, weight, eps, router, bias, routing, *private = arguments
        return x, old_residual, weight, eps, router, bias, routing, quantizes, *private

    return [_fuse(NORM_ROUTE, problem, parts, outputs=outputs, rearrange=rearrange)]


def _combine_join_norm(combine: Stage, join: Stage, norm: Stage, *quantize: Stage) -> list[Stage]:
    assert isinstance(combine.problem, CombineProblem) and isinstance(norm.problem, NormProblem)
    if combine.problem.shared or not norm.problem.output_norm:
        return []
    problem = CombineJoinProblem(
        dtype=norm.problem.dtype,
        width=norm.problem.width,
        top_k=combine.problem.top_k,
        scaled=norm.problem.scaled,
    )
    op = COMBINE_JOIN_NORM_QUANTIZE if quantize else COMBINE_JOIN_NORM

    def without_shared(arguments: Arguments) -> Arguments:
        pairs, _shared, *rest = arguments
        return pairs, *rest

    return [_fuse(op, problem, (combine, join, norm, *quantize), rearrange=without_shared)]


def _norm_with_lora(norm: Stage, shrink: Stage, gemm: Stage, expand: Stage) -> list[Stage]:
    """The shrink and the GEMM each repeat the norm, so its result is never stored."""
    assert isinstance(shrink.problem, LoraProblem)
    if norm.problem.private_features():
        return []
    problem = replace(shrink.problem, normed=True)
    return [
        _fuse(NORM_LORA_SHRINK, problem, (norm, shrink), outputs=shrink.outputs),
        _fuse(NORM_LINEAR, gemm.problem, (norm, gemm)),
        replace(expand, problem=problem),
    ]


# The longest come first. After MoE experts, no GEMM takes the norm: `combine_norm` needs no more launches,
# and never stores the sum.
FUSIONS = (
    Fusion((ADD_NORM, LORA_SHRINK, LINEAR, LORA_EXPAND), _norm_with_lora, not_after=COMBINE),
    Fusion((ADD_NORM, LORA_SHRINK, LINEAR, LORA_EXPAND_GATED), _norm_with_lora, not_after=COMBINE),
    Fusion((COMBINE, JOIN, ADD_NORM, QUANTIZE), _combine_join_norm),
    Fusion((CAUSAL_CONV, DELTA_RULE, GATED_NORM, QUANTIZE), _delta_step),
    Fusion((CAUSAL_CONV, DELTA_RULE, GATED_NORM), _delta_step),
    Fusion((COMBINE, JOIN, ADD_NORM), _combine_join_norm),
    _gated(NORM_GATED_LINEAR, ADD_NORM, LINEAR, SILU_MUL, not_after=COMBINE),
    _gated(GATED_LINEAR_QUANTIZE, LINEAR, SILU_MUL, QUANTIZE),
    _gated(GROUPED_GATED_LINEAR_QUANTIZE, GROUPED_LINEAR, SILU_MUL, QUANTIZE),
    _plain(COMBINE_NORM_QUANTIZE, COMBINE, ADD_NORM, QUANTIZE),
    Fusion((ROPE_CACHE, ATTENTION, QUANTIZE), _rope_attention),
    Fusion((ADD_NORM, QUANTIZE, ROUTE), _norm_route),
    _plain(NORM_LINEAR, ADD_NORM, LINEAR, problem_of=1, not_after=COMBINE),
    _gated(GATED_LINEAR, LINEAR, SILU_MUL),
    _gated(GROUPED_GATED_LINEAR, GROUPED_LINEAR, SILU_MUL),
    _plain(LORA_EXPAND_GATED, LORA_EXPAND, SILU_MUL),
    _plain(COMBINE_NORM, COMBINE, ADD_NORM),
    _plain(ADD_NORM_QUANTIZE, ADD_NORM, QUANTIZE),
    _plain(NORM_TWICE_QUANTIZE, NORM_TWICE, QUANTIZE),
    _plain(SILU_MUL_QUANTIZE, SILU_MUL, QUANTIZE),
    _plain(GATED_NORM_QUANTIZE, GATED_NORM, QUANTIZE),
    _plain(SIGMOID_MUL_QUANTIZE, SIGMOID_MUL, QUANTIZE),
    _plain(ATTENTION_QUANTIZE, ATTENTION, QUANTIZE),
    Fusion((ROPE_CACHE, ATTENTION), _rope_attention),
    Fusion((ADD_NORM, ROUTE), _norm_route),
)


def waits_for_routes(gate_up: Stage, device: Device) -> bool:
    """Whether the routes are sure to be final before any kernel after this grouped GEMM starts.

    Every built-in kernel sees to that, alone or fused. A registered kernel makes no such promise.
    """
    ops = GROUPED_LINEAR, GROUPED_GATED_LINEAR, GROUPED_GATED_LINEAR_QUANTIZE
    offered = [kernel for op in ops for kernel in candidates(op.named_for(gate_up.problem))]
    registered = [kernel for kernel in offered if kernel.third_party]
    return gate_up.op in ops and all(kernel.objections(gate_up.problem, device) for kernel in registered)


def bind_chain(plan: Plan, nodes: Sequence[Node], inputs: Names, output: str) -> Chain:
    return Chain(plan, Rules(FUSIONS, _quantize_for), nodes, inputs, output)
