"""A problem for each way of calling DeepGEMM and FlashInfer."""

import torch

from eightfold.kernels.attention.op import ATTENTION, AttentionProblem
from eightfold.kernels.gemm.op import LINEAR, bucket_of
from eightfold.kernels.moe.op import GROUPED_LINEAR, GroupedProblem
from tests.support.kernels import linear_problem

_ALL = {"dtype": torch.bfloat16, "tokens": bucket_of(32)}
_EXPERTS = _ALL | {"n": 192, "k": 256, "block": (128, 128), "experts": 4, "top_k": 3}
_HEADS = _ALL | {"heads": 8, "kv_heads": 2, "head_size": 128, "decode_only": True}
DENSE = linear_problem(32, 192, 256, torch.bfloat16)

# The op, the kernel's name, and the problem.
CASES = {
    "deepgemm-dense": (LINEAR, "deepgemm", DENSE),
    "deepgemm-up": (GROUPED_LINEAR, "deepgemm", GroupedProblem(**_EXPERTS, x_per_token=True, weighted=False)),
    "deepgemm-down": (
        GROUPED_LINEAR,
        "deepgemm",
        GroupedProblem(**_EXPERTS, x_per_token=False, weighted=True),
    ),
    "flashinfer-dense": (LINEAR, "flashinfer", DENSE),
    "flashinfer-decode": (ATTENTION, "flashinfer", AttentionProblem(**_HEADS)),
    "flashinfer-fp8-cache": (ATTENTION, "flashinfer", AttentionProblem(**_HEADS, fp8_cache=True)),
    "flashinfer-verify": (ATTENTION, "flashinfer", AttentionProblem(**_HEADS, shared_pages=True)),
}


def build_with_fault(build, fault, problem, device):
    """A real kernel that refuses its shape, or whose result is a tenth too large."""
    run = build(problem, device)

    def faulty(*arguments):
        if fault == "refusal":
            raise RuntimeError("planted refusal")
        return run(*arguments) * 1.1

    return faulty
