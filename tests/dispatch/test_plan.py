from dataclasses import replace

import torch

from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.hardware.device import CPU
from eightfold.kernels.gemm.op import BUCKETS, LINEAR, LinearProblem, bucket_index

H100, A100, T4 = map(absent_device, ("h100", "a100", "t4"))
PROBLEM = LinearProblem(dtype=torch.float16, n=512, k=256, block=(128, 128))


def plan_for(device):
    plan = Plan(device)
    return plan, [plan.bind(LINEAR, replace(PROBLEM, tokens=bucket)).kernel.name for bucket in BUCKETS]


def test_the_first_kernel_without_objections_serves():
    assert plan_for(H100)[1] == ["triton_w8a16"] * 2 + ["stream_w8a8"] * 3 + ["cuda_sm90"] * 3
    assert plan_for(absent_device("rtx4090"))[1] == ["triton_w8a16"] * 2 + ["triton_w8a8"] * 6
    assert plan_for(A100)[1] == ["triton_w8a16"] * 7 + ["decode_blas"]
    assert plan_for(T4)[1] == ["cuda_sm75"] * 5 + ["decode_blas"] * 3
    assert plan_for(CPU)[1] == ["reference"] * 8


def test_the_table_gives_every_reason_and_merges_like_buckets():
    lines = [" ".join(line.split()) for line in str(plan_for(H100)[0]).splitlines()]
    assert lines == [
        "Kernels on h100 (sm_90)",
        "op problem tokens kernel check set aside",
        "linear 512x256 FP8 128x128, float16 1-16 triton_w8a16 - torch: the weight is FP8",
        "stream_w8a16: takes bfloat16 activations only",
        "stream_w8a8: so few tokens keep 16-bit activations",
        "cuda_sm90: so few tokens keep 16-bit activations",
        "cublaslt: so few tokens keep 16-bit activations",
        "triton_w8a8: so few tokens keep 16-bit activations",
        "cuda_sm75: for sm_75 only",
        "decode_blas: too few tokens to pay for decoding",
        "linear 512x256 FP8 128x128, float16 17-128 stream_w8a8 - torch: the weight is FP8",
        "stream_w8a16: for few tokens only",
        "linear 512x256 FP8 128x128, float16 129+ cuda_sm90 - torch: the weight is FP8",
        "stream_w8a16: for few tokens only",
        "stream_w8a8: for few tokens only",
    ]


def test_every_token_count_has_its_bucket():
    for tokens in range(1, 2000):
        low, high = BUCKETS[bucket_index(tokens)]
        assert low <= tokens <= (high or tokens)
