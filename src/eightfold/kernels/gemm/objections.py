"""Which problems each GEMM kernel takes. The kernels for 4-bit weights alone are in `four_bit/`."""

import math
from typing import TYPE_CHECKING

import torch

from eightfold.dispatch import Device
from eightfold.kernels.common.contracts import triton_objections
from eightfold.kernels.common.fp8 import GROUP, cdiv
from eightfold.kernels.gemm.four_bit import objections as four_bit

if TYPE_CHECKING:
    from eightfold.kernels.gemm.op import LinearProblem

_SM75_TOKENS = 128
_FP8_DOT_DEPTH = 32  # the K of one FP8 matrix instruction
_LM_HEAD_ELEMENTS = 2**28  # only an LM head has a weight this large
_NARROW_ROWS = 128
_NARROW_WIDTHS = range(1024, 8192 + 1)  # a row fills a thread block, and fits in its registers
_GEMV_TOKENS = 4
_GEMV_ROWS = range(2048, 8192 + 1)  # enough to fill the SMs; a larger weight hides cuBLAS's launch time
_GEMV_WIDTHS = range(2048, 4096 + 1)  # four rows fit in a thread block's registers


def streams_lm_head(problem: "LinearProblem", device: Device) -> bool:
    """Whether this is a 16-bit LM head on Hopper, with so few tokens that reading it takes all the time."""
    is_16_bit = problem.block is None and problem.dtype != torch.float32
    is_lm_head = problem.n * problem.k >= _LM_HEAD_ELEMENTS
    return device.capability == 90 and is_16_bit and is_lm_head and problem.rows <= 64


def torch_objections(problem: "LinearProblem", device: Device) -> list[str]:
    if not narrow_objections(problem, device):
        return ["it would not overlap the launches around so short a GEMM"]
    if problem.block is not None:
        return ["the weight is quantized"]
    if not device.is_gpu and problem.dtype != torch.float32 and problem.tokens.low > 1:
        return ["most CPUs multiply this many tokens faster in float32"]
    if streams_lm_head(problem, device):
        return ["Triton reads so large a weight faster"]
    return []


def _hopper_16_bit_objections(problem: "LinearProblem", device: Device, fits: bool, scope: str) -> list[str]:
    """For the kernels that read a model's 16-bit weight early. `scope` describes the shapes that fit."""
    if problem.block is not None:
        return ["the weight is quantized"]
    if device.capability != 90:
        return ["for sm_90 only"]
    return [] if fits and problem.constant_weight and problem.dtype != torch.float32 else [scope]


def narrow_objections(problem: "LinearProblem", device: Device) -> list[str]:
    is_narrow = problem.n <= _NARROW_ROWS and problem.k in _NARROW_WIDTHS
    fits = is_narrow and not problem.bias and problem.is_memory_bound
    scope = "for few tokens, and a model's narrow 16-bit weight without a bias"
    return _hopper_16_bit_objections(problem, device, fits, scope)


def gemv_objections(problem: "LinearProblem", device: Device) -> list[str]:
    fits = problem.n in _GEMV_ROWS and problem.k in _GEMV_WIDTHS and problem.rows <= _GEMV_TOKENS
    scope = f"for up to {_GEMV_TOKENS} tokens, and a model's 16-bit weight of middling size"
    return _hopper_16_bit_objections(problem, device, fits, scope)


def w8a8_objections(problem: "LinearProblem", device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if device.runs_triton and device.fp8 is None:
        objections.append(f"{device.arch} has no FP8 matrix instruction")
    return objections + _fp8_dot_objections(problem)


def _fp8_dot_objections(problem: "LinearProblem") -> list[str]:
    objections = []
    if problem.block is None or problem.table:
        objections.append("the weight is not FP8")
    elif problem.block[1] < problem.k and math.gcd(problem.block[1], GROUP) < _FP8_DOT_DEPTH:
        objections.append(f"scale blocks of {problem.block[1]} are too fine for the FP8 matrix instruction")
    elif problem.activations == "float":
        objections.append("the checkpoint is weight-only")
    elif problem.activations == "either":
        if problem.dtype == torch.float32:
            objections.append("float32 keeps activations unquantized")
        elif problem.is_memory_bound:
            objections.append("so few tokens keep 16-bit activations")
    return objections


def sm90_objections(problem: "LinearProblem", device: Device) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    objections = _fp8_dot_objections(problem)
    if objections or problem.block is None:
        return objections
    rows, columns = problem.block
    in_blocks = (rows % 16 == 0 or rows >= problem.n) and (columns == GROUP or columns >= problem.k)
    per_row = rows == 1 and columns >= problem.k
    if not in_blocks and not per_row:
        objections.append(f"needs a scale for each row, or for blocks of 16n rows by {GROUP} or all columns")
    if problem.k % 16 or problem.n % 8:
        objections.append("TMA needs rows of whole 16-byte pieces")
    if problem.dtype == torch.float32:
        objections.append("writes 16-bit results only")
    max_tiles = problem.matrices * cdiv(problem.rows, 128) * cdiv(problem.n, 16)
    if max_tiles < device.sm_count and problem.k > 4096:
        objections.append("does not split K, which so few tiles need")
    return objections


def cublaslt_objections(problem: "LinearProblem", device: Device) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    objections = _fp8_dot_objections(problem)
    if objections or problem.block is None:
        return objections
    if problem.block[1] < problem.k or 1 < problem.block[0] < problem.n:
        objections.append("for one scale in all or one for each row")
    if problem.n % GROUP or problem.k % GROUP:
        objections.append(f"needs a weight of whole {GROUP}x{GROUP} blocks")
    if problem.bias or problem.dtype == torch.float32:
        objections.append("writes 16-bit results with no bias only")
    if problem.tokens.high is not None:
        objections.append("too few tokens to pay for rearranging the scales")
    return objections


def _streaming_objections(problem: "LinearProblem", device: Device, max_rows: int) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    if problem.block is None or problem.table:
        return ["the weight is not FP8"]
    if problem.rows > max_rows:
        return ["for few tokens only"]
    objections = []
    if problem.block[1] < problem.k and (problem.block[0] % 8 or problem.block[1] != GROUP):
        objections.append(f"needs a scale for whole rows, or for blocks of 8n rows by {GROUP} columns")
    if problem.k % 64 or problem.k < GROUP or problem.n % 16:
        objections.append(f"needs a weight of whole 16x64 pieces, at least {GROUP} wide")
    return objections


def stream_w8a16_objections(problem: "LinearProblem", device: Device) -> list[str]:
    objections = _streaming_objections(problem, device, max_rows=16)
    if objections:
        return objections
    if problem.dtype != torch.bfloat16 or problem.activations == "fp8":
        return ["takes bfloat16 activations only"]
    return []


def norm_stream_objections(problem: "LinearProblem", device: Device) -> list[str]:
    objections = stream_w8a16_objections(problem, device)
    if not objections and problem.k % GROUP:
        return [f"norms whole groups of {GROUP} only"]
    return objections


def stream_w8a8_objections(problem: "LinearProblem", device: Device) -> list[str]:
    # With many tokens, x leaves little room for weights in the ring buffer. But a small N needs split-K,
    # which cuda_sm90 lacks, so there this kernel takes more tokens.
    rows_per_sm = problem.n / device.sm_count
    if rows_per_sm <= 8:
        max_rows = 128
    elif rows_per_sm <= 32:
        max_rows = 64
    else:
        max_rows = 32
    objections = _streaming_objections(problem, device, max_rows) or _fp8_dot_objections(problem)
    if not objections and problem.dtype == torch.float32:
        return ["writes 16-bit results only"]
    return objections


def weight_only_objections(problem: "LinearProblem", device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if problem.table:
        objections.append("the weight is 4-bit")
    if problem.activations == "fp8":
        objections.append("the activations are already FP8")
    return objections


def sm75_objections(problem: "LinearProblem", device: Device) -> list[str]:
    if device.capability != 75:
        return ["for sm_75 only"]
    if problem.table:
        return ["the weight is 4-bit"]
    if problem.dtype != torch.float16 or problem.activations == "fp8":
        return ["takes float16 activations only"]
    if problem.block and problem.block[1] < problem.k and problem.block[1] % 64:
        return ["needs scale blocks that are a multiple of 64 wide"]
    return []


def dense_sm75_objections(problem: "LinearProblem", device: Device) -> list[str]:
    objections = sm75_objections(problem, device)
    if not objections and problem.tokens.low > _SM75_TOKENS:
        return ["rereads the weight for every 32 tokens"]
    return objections


def decode_blas_objections(problem: "LinearProblem", device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if problem.activations == "fp8":
        objections.append("the activations are already FP8")
    is_large_step = problem.rows > four_bit.FEW_TOKENS if problem.table else problem.tokens.high is None
    if problem.block is None:
        objections.append("the weight is not quantized")
    # On sm_75 the next candidate, Triton, has no tensor cores. So this kernel wins there at any size.
    elif not is_large_step and device.capability != 75:
        objections.append("too few tokens to pay for decoding")
    return objections
