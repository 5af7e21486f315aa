"""How each peer is called. None is a dependency: one that does not load leaves its column empty.

A GEMM peer takes the operands, and returns a function of the weight with that weight in its own layout.
Whatever depends on the weight or the step alone is done beforehand, as an engine would do it.
"""

import importlib
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from eightfold.kernels.attention.kv_cache import PAGE_SIZE, KVCache, PagedBatch
from eightfold.kernels.common.fp8 import FP8_MAX, GROUP, Quantized
from eightfold.kernels.gemm.weight import Weight

Prepared = tuple[Callable[..., Tensor], tuple[Tensor, ...]]  # a call, and the arguments that must be cold


class Absent(Exception):
    """The peer is not installed, or does not take this shape."""


@cache
def _load(library: str) -> None:
    found = (Path(folder, library) for folder in sys.path if Path(folder, library).is_file())
    if (path := next(found, None)) is None:
        raise Absent(f"{library} is not in --peers")
    torch.ops.load_library(path)


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise Absent(str(error)) from error


def _vllm() -> ModuleType:
    _load("_C_stable_libtorch.abi3.so")
    return torch.ops._C


class Gemm(NamedTuple):
    x: Tensor
    quantized: Quantized
    weight: Tensor
    scale: Tensor


def _by_columns(scale: Tensor, multiple: int) -> Tensor:
    """Column-major, with columns that start at a multiple of so many entries."""
    rows, columns = scale.shape
    return scale.new_zeros(columns, rows + -rows % multiple).T[:rows].copy_(scale)


def _activations(gemm: Gemm, quantizes: bool, multiple: int = 1) -> Callable[[], tuple[Tensor, Tensor]]:
    """Gives x's codes and scales. vLLM's kernel writes them straight into the layout that the peer wants."""
    codes, scale = gemm.quantized.codes.clone(), _by_columns(gemm.quantized.scale, multiple)
    if not quantizes:
        return lambda: (codes, scale)
    quantize = _vllm().per_token_group_fp8_quant
    scale.zero_()

    def run() -> tuple[Tensor, Tensor]:
        quantize(gemm.x, codes, scale, GROUP, 1e-10, -FP8_MAX, FP8_MAX, False, True, multiple > 1)
        return codes, scale

    return run


def as_peers_quantize(gemm: Gemm) -> Quantized:
    """Their quantizer rounds some ties the other way."""
    codes, scale = _activations(gemm, quantizes=True)()
    return Quantized(codes, scale.contiguous())


def deepgemm(gemm: Gemm, quantizes: bool, overlaps: bool = False) -> Prepared:
    library, x = _import("deep_gemm"), _activations(gemm, quantizes, multiple=4)
    out = gemm.x.new_empty((len(gemm.x), len(gemm.weight)))

    def call(weight: Tensor) -> Tensor:
        library.set_pdl(overlaps)
        library.fp8_gemm_nt(x(), (weight, gemm.scale), out)
        return out

    return call, (gemm.weight,)


def cutlass(gemm: Gemm, quantizes: bool) -> Prepared:
    multiply, x = _vllm().cutlass_scaled_mm, _activations(gemm, quantizes)
    out = gemm.x.new_empty((len(gemm.x), len(gemm.weight)))

    def call(weight: Tensor) -> Tensor:
        codes, scale = x()
        multiply(out, codes, weight.T, scale, gemm.scale.T, None)
        return out

    return call, (gemm.weight,)


def cublaslt(gemm: Gemm, quantizes: bool) -> Prepared:
    if len(gemm.x) % 4:
        raise Absent("takes only multiples of 4 rows")
    x, weight_scale = _activations(gemm, quantizes), F.pad(gemm.scale, (0, -gemm.scale.shape[1] % 4)).T
    by_group, by_block = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128

    def call(weight: Tensor) -> Tensor:
        codes, scale = x()
        return F.scaled_mm(
            codes, weight.T, scale, by_group, weight_scale, by_block, output_dtype=gemm.x.dtype
        )

    return call, (gemm.weight,)


def marlin(gemm: Gemm, quantizes: bool) -> Prepared:
    """It is weight-only, so it gets 16-bit activations either way."""
    x, library, kind = gemm.x, _vllm(), _import("scalar_type").scalar_types.float8_e4m3fn.id
    n, k = gemm.weight.shape
    packed = library.gptq_marlin_repack(gemm.weight.view(torch.int32).T.contiguous(), k, n, 8)
    # Its decoder leaves the exponent bias to the scales. It shuffles them too, but only within a block.
    bias = 2.0 ** (120 if x.dtype == torch.bfloat16 else 8)
    scales = (gemm.scale.T.repeat_interleave(GROUP, dim=1)[:, :n] * bias).to(x.dtype).contiguous()
    return _marlin_call(x, packed, scales, kind)


def marlin_int4(x: Tensor, weight: Weight) -> Prepared:
    """For symmetric INT4 in several groups a row. It repacks GPTQ's layout, whose low nibble comes first."""
    library, kind = _vllm(), _import("scalar_type").scalar_types.uint4b8.id
    n, k = len(weight.values), x.shape[1]
    low_first = weight.values << 4 | weight.values >> 4
    packed = library.gptq_marlin_repack(low_first.view(torch.int32).T.contiguous(), k, n, 4)
    # It wants each run of 64 scales transposed, as a square of 8 x 8.
    scales = weight.scale.T.reshape(-1, 8, 8).mT.reshape(-1, n)
    return _marlin_call(x, packed, scales.to(x.dtype).contiguous(), kind)


def _marlin_call(x: Tensor, packed: Tensor, scales: Tensor, kind: int) -> Prepared:
    (m, k), n = x.shape, scales.shape[1]
    locks = torch.zeros(1024, dtype=torch.int32, device=x.device)
    rest = None, scales, None, None, locks, kind, m, n, k, False, True, False
    multiply = _vllm().marlin_gemm
    return lambda weight: multiply(x, None, weight, *rest), (packed,)


GEMM_PEERS = {
    "DeepGEMM": deepgemm,
    "CUTLASS": cutlass,
    "cuBLASLt": cublaslt,
    "Marlin": marlin,
    "DeepGEMM+PDL": partial(deepgemm, overlaps=True),  # dependent launch, which is off by default
}


class Attention(NamedTuple):
    """Sequences of one length, each with as many queries."""

    q: Tensor
    cache: KVCache
    batch: PagedBatch
    scale: float
    queries: int
    length: int

    @property
    def page_table(self) -> Tensor:
        sequences = len(self.batch.lengths)
        return self.batch.pages[: sequences * self.length // PAGE_SIZE].view(sequences, -1)


def flash_attention_3(step: Attention) -> Prepared:
    """On our very pages. Its schedule is made once, as vLLM makes it once for all the layers of a step."""
    _load("_vllm_fa3_C.abi3.so")
    library, table, (_, heads, size) = torch.ops._vllm_fa3_C, step.page_table, step.q.shape
    shared = {
        "cu_seqlens_q": step.batch.query_start,
        "seqused_k": step.batch.lengths,
        "max_seqlen_q": step.queries,
        "max_seqlen_k": step.length,
        "is_causal": True,
        "window_size_left": -1,
        "window_size_right": -1,
        "num_splits": 0,  # its own choice
        "sm_margin": 0,
    }
    shape = {"num_heads": heads, "num_heads_k": step.cache.keys.shape[2], "headdim": size, "headdim_v": size}
    schedule = _with_the_rest_none(library.get_scheduler_metadata)(
        **shared | shape,
        batch_size=len(table),
        qkv_dtype=step.q.dtype,
        page_size=PAGE_SIZE,
        max_seqlen_k_new=0,
        has_softcap=False,
    )
    attend = partial(
        _with_the_rest_none(library.fwd),
        **shared,
        q=step.q,
        page_table=table,
        scheduler_metadata=schedule,
        softmax_scale=step.scale,
        softcap=0.0,
        is_rotary_interleaved=True,
        cp_world_size=1,
        cp_rank=0,
    )
    return lambda keys, values: attend(k=keys, v=values)[0].flatten(1), step.cache[:2]


def _with_the_rest_none(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return partial(op, **dict.fromkeys(argument.name for argument in op.default._schema.arguments))


def cudnn(step: Attention) -> Prepared:
    """PyTorch gives it no pages, so it reads a contiguous copy of the cache: an easier task."""
    table = step.page_table
    keys, values = (part[table].flatten(1, 2) for part in step.cache[:2])
    q = step.q.unflatten(0, (len(table), step.queries)).transpose(1, 2)

    def call(keys: Tensor, values: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = F.scaled_dot_product_attention(
                *(q, keys.transpose(1, 2), values.transpose(1, 2)),
                is_causal=step.queries > 1,
                scale=step.scale,
                enable_gqa=True,
            )
        return out.transpose(1, 2).reshape(len(step.q), -1)

    return call, (keys, values)


ATTENTION_PEERS = {"FlashAttention-3": flash_attention_3, "cuDNN": cudnn}
