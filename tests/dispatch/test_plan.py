from dataclasses import replace

import pytest
import torch

from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.hardware.device import CPU
from eightfold.kernels.gemm.op import BUCKETS, LINEAR, LinearProblem, bucket_index
from tests.support.engines import unwrapped
from tests.support.stored import plan_on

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
    lines = [" ".join(line.split()) for line in plan_for(H100)[0].table(verbose=True).splitlines()]
    assert lines == [
        "Kernels on h100 (sm_90): none failed.",
        "op and problem tokens kernel check",
        "linear",
        "512x256 FP8 128x128, float16 1-16 triton_w8a16 -",
        "triton_gemv: the weight is quantized",
        "torch: the weight is quantized",
        "stream_w8a16: takes bfloat16 activations only",
        "stream_w8a8: so few tokens keep 16-bit activations",
        "cuda_sm90: so few tokens keep 16-bit activations",
        "cublaslt: so few tokens keep 16-bit activations",
        "triton_w8a8: so few tokens keep 16-bit activations",
        "cuda_sm75: for sm_75 only",
        "sm90_w4a16: the weight is not 4-bit",
        "cuda_w4a16: the weight is not 4-bit",
        "decode_blas: too few tokens to pay for decoding",
        "triton_w4a16: the weight is not 4-bit",
        "triton_narrow: the weight is quantized",
        "17-128 stream_w8a8 -",
        "triton_gemv: the weight is quantized",
        "torch: the weight is quantized",
        "stream_w8a16: for few tokens only",
        "129+ cuda_sm90 -",
        "triton_gemv: the weight is quantized",
        "torch: the weight is quantized",
        "stream_w8a16: for few tokens only",
        "stream_w8a8: for few tokens only",
    ]


def test_by_default_the_table_has_only_what_serves_and_what_failed():
    plan = Plan(A100)
    plan.ban(Plan(A100).bind(LINEAR, replace(PROBLEM, tokens=BUCKETS[-1])), "canary: gave NaN")
    for bucket in BUCKETS:
        plan.bind(LINEAR, replace(PROBLEM, tokens=bucket))
    assert str(plan).splitlines() == [
        "Kernels on a100 (sm_80): 1 failed (decode_blas for linear).",
        "op and problem                  tokens  kernel        check",
        "linear",
        "  512x256 FP8 128x128, float16  1-512   triton_w8a16  -",
        "                                513+    triton_w8a16  -",
        "      FAILED decode_blas: canary: gave NaN",
    ]


@pytest.mark.parametrize(("card", "model"), [("h100", "deepseek-v3.2"), ("t4", "gemma-4-26b-a4b")])
def test_the_table_fits_100_columns(card, model, real_configs):
    plan = plan_on(card, real_configs / model, hf_overrides={"num_hidden_layers": 6})
    for text in (str(plan), plan.table(verbose=True)):
        assert max(map(len, text.splitlines())) <= 100
        assert all(row.problem in unwrapped(text) for row in plan.rows())


def test_every_token_count_has_its_bucket():
    for tokens in range(1, 2000):
        low, high = BUCKETS[bucket_index(tokens)]
        assert low <= tokens <= (high or tokens)
