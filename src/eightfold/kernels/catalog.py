"""Every operation, by name."""

from eightfold.kernels.attention import ATTENTION
from eightfold.kernels.linear import LINEAR
from eightfold.kernels.norm import ADD_NORM, ADD_NORM_QUANTIZE
from eightfold.kernels.quantize import QUANTIZE
from eightfold.kernels.rope import ROPE_CACHE
from eightfold.kernels.silu import SILU_MUL, SILU_MUL_QUANTIZE

OPS = {
    op.name: op
    for op in (
        LINEAR,
        QUANTIZE,
        ADD_NORM,
        ADD_NORM_QUANTIZE,
        SILU_MUL,
        SILU_MUL_QUANTIZE,
        ROPE_CACHE,
        ATTENTION,
    )
}
