"""Which problems the kernels for 4-bit weights take. Activations are never quantized."""

from typing import TYPE_CHECKING

import torch

from eightfold.dispatch import Device
from eightfold.kernels.common.contracts import triton_objections

if TYPE_CHECKING:
    from eightfold.kernels.gemm.op import LinearProblem

CUDA = "eightfold.kernels.gemm.four_bit.cuda"
TRITON = "eightfold.kernels.gemm.four_bit.triton"

_NORMED_TOKENS = 4  # every thread block repeats the norm, which only the smallest steps can afford
FEW_TOKENS = 128  # with more, decoding a weight once beats decoding it for every tile of tokens


def triton_w4a16_objections(problem: "LinearProblem", device: Device) -> list[str]:
    return triton_objections(problem, device) if problem.table else ["the weight is not 4-bit"]


def cuda_objections(problem: "LinearProblem", device: Device, max_rows: int = FEW_TOKENS) -> list[str]:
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
    if problem.rows > max_rows:
        objections.append("decodes the weight again for every 32 tokens")
    return objections


def grouped_cuda_objections(problem: "LinearProblem", device: Device) -> list[str]:
    # On sm_75 experts have no better kernel: there is no vendor GEMM for them, and no tensor cores in Triton.
    max_rows = problem.rows if device.capability == 75 else FEW_TOKENS
    return cuda_objections(problem, device, max_rows)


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
