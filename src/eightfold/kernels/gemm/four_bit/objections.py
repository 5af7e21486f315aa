"""Which problems the kernels for 4-bit weights take. Activations are never quantized."""

from typing import TYPE_CHECKING

import torch

from eightfold.dispatch import Device
from eightfold.kernels.common.contracts import triton_objections

if TYPE_CHECKING:
    from eightfold.kernels.gemm.op import LinearProblem

CUDA = "eightfold.kernels.gemm.four_bit.cuda"
SM90 = "eightfold.kernels.gemm.four_bit.sm90"
TRITON = "eightfold.kernels.gemm.four_bit.triton"

_NORMED_TOKENS = 4  # every thread block repeats the norm, which only the smallest steps can afford
FEW_TOKENS = 128  # with more, decoding a weight once beats decoding it for every tile of tokens
# On Hopper, steps of up to so many tokens go to `w4a16_gemm.cu`, which starts sooner than the wgmma kernel.
_STREAMED_TOKENS = 16
_STREAMED_TOKENS_WITH_EXPERTS = 4


def triton_w4a16_objections(problem: "LinearProblem", device: Device) -> list[str]:
    return triton_objections(problem, device) if problem.table else ["the weight is not 4-bit"]


def _decoder_objections(problem: "LinearProblem", device: Device) -> list[str]:
    """What both CUDA kernels need."""
    if not problem.table:
        return ["the weight is not 4-bit"]
    if device.vendor != "nvidia":
        return ["for NVIDIA GPUs only"]
    objections = []
    if problem.dtype == torch.float32 or (problem.dtype == torch.bfloat16 and not device.has_bf16):
        objections.append("takes the card's 16-bit activations only")
    group = problem.format.group
    if problem.k % 32 or (group % 32 and group != 16):
        objections.append("needs rows that are a multiple of 32 wide, in groups of 16 or of a multiple of 32")
    return objections


def cuda_objections(problem: "LinearProblem", device: Device) -> list[str]:
    objections = _decoder_objections(problem, device)
    if problem.table and problem.rows > FEW_TOKENS:
        objections.append("decodes the weight again for every 32 tokens")
    return objections


def grouped_cuda_objections(problem: "LinearProblem", device: Device) -> list[str]:
    # On sm_75 experts have no better kernel: there is no vendor GEMM for them, and no tensor cores in Triton.
    return (_decoder_objections if device.capability == 75 else cuda_objections)(problem, device)


def fused_objections(problem: "LinearProblem", device: Device, norm: bool) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    objections = cuda_objections(problem, device)
    if objections or not norm:
        return objections
    if problem.rows > _NORMED_TOKENS:
        return ["for few tokens only"]
    if problem.dtype != torch.bfloat16:
        return ["takes bfloat16 activations only"]  # in float16, x might overflow before it is normed
    return []


def sm90_objections(problem: "LinearProblem", device: Device, gated: bool, grouped: bool) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    if objections := _decoder_objections(problem, device):
        return objections
    if problem.n % (8 if gated else 4):
        objections.append("needs results that are a multiple of 4 wide")
    if problem.format.group == 16 and problem.scale_dtype == torch.float32:
        objections.append("needs 8-bit or 16-bit scales for groups of 16")
    if problem.tokens.low <= (_STREAMED_TOKENS_WITH_EXPERTS if grouped else _STREAMED_TOKENS):
        objections.append("too few tokens to pay for its longer start")
    if problem.tokens.high is None and not (gated or grouped):
        objections.append("with so many tokens, the vendor's GEMM on decoded weights is faster")
    return objections
