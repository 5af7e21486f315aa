"""Every operation, by name."""

from collections.abc import Mapping

from eightfold.dispatch import Alias, Op
from eightfold.dispatch.plan import REFERENCE
from eightfold.dispatch.registry import candidates
from eightfold.errors import EightfoldError, did_you_mean
from eightfold.kernels.attention.fused import ROPE_ATTENTION
from eightfold.kernels.attention.op import ATTENTION, ATTENTION_QUANTIZE
from eightfold.kernels.attention.qk_norm.op import QK_MEAN_SQUARES, QK_NORM
from eightfold.kernels.attention.rope.op import ROPE_CACHE
from eightfold.kernels.branches.op import (
    COMBINE_JOIN_NORM,
    COMBINE_JOIN_NORM_QUANTIZE,
    JOIN,
    NORM_TWICE,
    NORM_TWICE_QUANTIZE,
)
from eightfold.kernels.delta_net.fused import DELTA_STEP, DELTA_STEP_QUANTIZE
from eightfold.kernels.delta_net.op import CAUSAL_CONV, DELTA_RULE
from eightfold.kernels.gates.op import (
    GATED_NORM,
    GATED_NORM_QUANTIZE,
    SIGMOID_MUL,
    SIGMOID_MUL_QUANTIZE,
)
from eightfold.kernels.gemm.four_bit.gather import GATHER_COLUMNS
from eightfold.kernels.gemm.fused import (
    GATED_LINEAR,
    GATED_LINEAR_QUANTIZE,
    GROUPED_GATED_LINEAR,
    GROUPED_GATED_LINEAR_QUANTIZE,
    NORM_GATED_LINEAR,
    NORM_LINEAR,
)
from eightfold.kernels.gemm.op import LINEAR
from eightfold.kernels.indexer.op import INDEX_CACHE, INDEX_TOP_K
from eightfold.kernels.lora.op import LORA_EXPAND, LORA_EXPAND_GATED, LORA_SHRINK, NORM_LORA_SHRINK
from eightfold.kernels.mla.op import MLA_ATTENTION, MLA_CACHE, MLA_OUTPUT, MLA_QUERY, SPARSE_MLA_ATTENTION
from eightfold.kernels.moe.combine.op import COMBINE, COMBINE_NORM, COMBINE_NORM_QUANTIZE
from eightfold.kernels.moe.op import GROUPED_LINEAR
from eightfold.kernels.moe.router.fused import NORM_ROUTE
from eightfold.kernels.moe.router.op import ROUTE
from eightfold.kernels.ngram.op import FIND_NGRAM
from eightfold.kernels.rowwise.op import (
    ADD_NORM,
    ADD_NORM_QUANTIZE,
    EMBED,
    NORM,
    QUANTIZE,
    SILU_MUL,
    SILU_MUL_QUANTIZE,
    SOFT_CAP,
)
from eightfold.kernels.sampling.logprobs.op import LOGPROBS
from eightfold.kernels.sampling.op import ARGMAX
from eightfold.kernels.sampling.sample.op import SAMPLE
from eightfold.kernels.step.op import PREPARE_STEP

OPS = {
    op.name: op
    for op in (
        LINEAR,
        GATHER_COLUMNS,
        QUANTIZE,
        NORM,
        ADD_NORM,
        ADD_NORM_QUANTIZE,
        SILU_MUL,
        SILU_MUL_QUANTIZE,
        QK_MEAN_SQUARES,
        QK_NORM,
        ROPE_CACHE,
        ATTENTION,
        ATTENTION_QUANTIZE,
        ROPE_ATTENTION,
        MLA_CACHE,
        MLA_QUERY,
        MLA_ATTENTION,
        MLA_OUTPUT,
        INDEX_CACHE,
        INDEX_TOP_K,
        SPARSE_MLA_ATTENTION,
        CAUSAL_CONV,
        DELTA_RULE,
        DELTA_STEP,
        DELTA_STEP_QUANTIZE,
        GATED_NORM,
        GATED_NORM_QUANTIZE,
        SIGMOID_MUL,
        SIGMOID_MUL_QUANTIZE,
        ROUTE,
        NORM_ROUTE,
        GROUPED_LINEAR,
        COMBINE,
        COMBINE_NORM,
        COMBINE_NORM_QUANTIZE,
        NORM_TWICE,
        NORM_TWICE_QUANTIZE,
        JOIN,
        COMBINE_JOIN_NORM,
        COMBINE_JOIN_NORM_QUANTIZE,
        PREPARE_STEP,
        EMBED,
        SOFT_CAP,
        ARGMAX,
        SAMPLE,
        LOGPROBS,
        FIND_NGRAM,
        NORM_LINEAR,
        NORM_GATED_LINEAR,
        GATED_LINEAR,
        GATED_LINEAR_QUANTIZE,
        GROUPED_GATED_LINEAR,
        GROUPED_GATED_LINEAR_QUANTIZE,
        LORA_SHRINK,
        NORM_LORA_SHRINK,
        LORA_EXPAND,
        LORA_EXPAND_GATED,
    )
}
_NAMED: dict[str, Op | Alias] = {**OPS, **{op.alias.name: op.alias for op in OPS.values() if op.alias}}


def op_named(name: str) -> Op | Alias:
    if not isinstance(name, str) or name not in _NAMED:
        raise EightfoldError(
            f"Unknown op {name!r}.{did_you_mean(str(name), _NAMED)} The ops are {', '.join(_NAMED)}."
        )
    return _NAMED[name]


def require_kernels(forced: Mapping[str, str]) -> None:
    """Raises if `forced`, which maps op names to kernel names, has an unknown op or kernel."""
    for op, name in forced.items():
        known = [kernel.name for kernel in candidates(op_named(op))]
        known.append(REFERENCE)
        if name not in known:
            raise EightfoldError(
                f"{op} has no kernel {name!r}.{did_you_mean(name, known)} It has {', '.join(known)}."
            )
