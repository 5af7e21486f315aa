"""The ops that treat each token alone: embedding, quantization, norm, SiLU, rope and argmax."""

from functools import partial

import pytest
import torch

from eightfold.dispatch import Draw
from eightfold.kernels.attention.qk_norm.op import QK_MEAN_SQUARES, QK_NORM, QKNormProblem
from eightfold.kernels.attention.rope.op import ROPE_CACHE, RopeProblem
from eightfold.kernels.common.fp8 import dequantize, quantize
from eightfold.kernels.mla.op import MLA_CACHE, MLA_OUTPUT, MLA_QUERY, MLAProblem
from eightfold.kernels.moe.combine.op import COMBINE_NORM, COMBINE_NORM_QUANTIZE, CombineProblem
from eightfold.kernels.rowwise.op import (
    ADD_NORM,
    ADD_NORM_QUANTIZE,
    EMBED,
    NORM,
    QUANTIZE,
    SILU_MUL,
    SILU_MUL_QUANTIZE,
    SOFT_CAP,
    EmbedProblem,
    NormProblem,
    PlainNormProblem,
    QuantizeProblem,
    SiluProblem,
    SoftCapProblem,
)
from eightfold.kernels.sampling.op import ARGMAX, LogitsProblem
from tests.support.kernels import assert_agrees, inputs, kernel_named

BY_WIDTH = pytest.mark.parametrize(
    ("op", "problem_type"),
    [
        (EMBED, EmbedProblem),
        (QUANTIZE, QuantizeProblem),
        (ADD_NORM, NormProblem),
        (ADD_NORM_QUANTIZE, NormProblem),
        (SILU_MUL, SiluProblem),
        (SILU_MUL_QUANTIZE, SiluProblem),
        (ADD_NORM, partial(NormProblem, output_norm=True)),
        (ADD_NORM_QUANTIZE, partial(NormProblem, output_norm=True, scaled=True)),
        (NORM, PlainNormProblem),
        (NORM, partial(PlainNormProblem, adds=True)),
        (SILU_MUL, partial(SiluProblem, activation="gelu_tanh")),
        (SILU_MUL_QUANTIZE, partial(SiluProblem, activation="gelu_tanh")),
        (SILU_MUL, partial(SiluProblem, activation="clamped_swiglu")),
        (SILU_MUL_QUANTIZE, partial(SiluProblem, activation="clamped_swiglu")),
        (SOFT_CAP, SoftCapProblem),
    ],
    ids=lambda value: getattr(value, "name", ""),
)


def run_quantize(x, device):
    problem = QuantizeProblem(dtype=x.dtype, width=x.shape[1])
    return kernel_named(QUANTIZE, "triton", problem, device).build(problem, device)(x.to(device.torch))


@BY_WIDTH
@pytest.mark.parametrize("width", [46, 576, 1368, 4096])
def test_any_width(op, problem_type, width, device, half):
    for tokens in (1, 5):
        assert_agrees(op, problem_type(dtype=half, width=width), device, tokens=tokens)


@BY_WIDTH
def test_float32(op, problem_type, device):
    assert_agrees(op, problem_type(dtype=torch.float32, width=200), device, tokens=3)


def test_clamped_swiglu_at_its_limits(device):
    """The gate has no lower limit, and NaN is not clamped away."""
    problem = SiluProblem(dtype=torch.float32, width=5, activation="clamped_swiglu")
    gate_up = torch.tensor([[9, 9, -9, torch.nan, 1, 9, -9, 0, 1, torch.nan]], device=device.torch)
    out = assert_agrees(SILU_MUL, problem, device, arguments=problem.arguments(gate_up))
    expected = out.new_tensor([[55.99963, -41.99972, -2.003e-6, torch.nan, torch.nan]])
    torch.testing.assert_close(out, expected, rtol=1e-3, atol=0, equal_nan=True)


@BY_WIDTH
def test_more_tokens_than_grid_axis_one_holds(op, problem_type, card, half):
    assert_agrees(op, problem_type(dtype=half, width=46), card, tokens=65_600)


def test_silu_offsets_past_two_to_the_31(card, half):
    problem = SiluProblem(dtype=half, width=17_408)
    (tail,) = inputs(SILU_MUL, problem, 8, card)
    gate_up = tail.new_zeros(61_700, 34_816)
    gate_up[-8:] = tail
    out = kernel_named(SILU_MUL, "triton", problem, card).build(problem, card)(gate_up)
    assert torch.equal(out[-8:], assert_agrees(SILU_MUL, problem, card, arguments=[tail]))


def test_quantize_rounds_every_float16_as_torch_does(device):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    values = every[every.abs() <= 400]
    values = values[: len(values) // 127 * 127].view(-1, 127)
    x = torch.cat([values, torch.full((len(values), 1), 400).half()], dim=1)
    x = x[: len(x) // 8 * 8].reshape(-1, 1024)
    codes, scale = run_quantize(x, device)
    expected = quantize(x)
    assert torch.equal(scale.cpu(), expected.scale)
    assert torch.equal(codes.cpu().view(torch.uint8), expected.codes.view(torch.uint8))


def test_quantize_zero_tiny_huge_and_nan_rows(device):
    x = Draw(0, torch.device("cpu")).normal(4, 200) * torch.tensor([0, 1e-21, 1e37, 1])[:, None]
    x[3, 7] = torch.nan
    for codes, scale in (run_quantize(x, device), quantize(x)):
        back = dequantize(codes, scale).cpu()
        assert not back[0].any()
        torch.testing.assert_close(back[1:3].double(), x[1:3].double(), rtol=0.07, atol=1e-25)
        assert back[3, 7].isnan()


def test_quantize_a_column_slice(device, half):
    x = Draw(0, device.torch).activations(5, 400, half)[:, 3:303]
    assert_agrees(QUANTIZE, QuantizeProblem(dtype=half, width=300), device, arguments=[x, (1, 128)])


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(32, 8, 128), (9, 3, 64), (2, 2, 46)])
def test_rope_writes_its_slots_and_no_others(heads, kv_heads, size, qk_norm, device, half):
    problem = RopeProblem(dtype=half, heads=heads, kv_heads=kv_heads, head_size=size, qk_norm=qk_norm)
    for tokens in (1, 11):
        assert_agrees(ROPE_CACHE, problem, device, tokens=tokens)


@pytest.mark.parametrize(
    "features",
    [
        {"qk_norm": True, "rope": "interleaved", "fp8_cache": True},
        {"qk_norm": True, "value_norm": True},
        {"qk_norm": True, "value_norm": True, "projections": "qk", "fp8_cache": True},
        {"qk_norm": True, "projections": "q", "fp8_cache": True},
        {"qk_norm": False, "rope": "none", "temperature": True},
    ],
    ids=str,
)
def test_the_ropes_of_llama_4(features, device, half):
    problem = RopeProblem(dtype=half, heads=15, kv_heads=3, head_size=46, **features)
    assert_agrees(ROPE_CACHE, problem, device, tokens=19)


@pytest.mark.parametrize(
    "features",
    [
        {"head_size": 128, "rotary_size": 64, "qk_norm": True},
        {"head_size": 46, "rotary_size": 10, "qk_norm": True, "fp8_cache": True},
        {"head_size": 46, "rotary_size": 44, "qk_norm": False, "rope": "interleaved"},
        {"head_size": 64, "qk_norm": False, "temperature": True, "zero_based_temperature": True},
    ],
    ids=str,
)
def test_partial_rope_and_a_zero_based_temperature(features, device, half):
    assert_agrees(ROPE_CACHE, RopeProblem(dtype=half, heads=15, kv_heads=3, **features), device, tokens=19)


@pytest.mark.parametrize("op", [QK_MEAN_SQUARES, QK_NORM], ids=lambda op: op.name)
@pytest.mark.parametrize(("q_width", "kv_width"), [(6144, 1024), (138, 46)])
def test_the_qk_norm_across_heads(op, q_width, kv_width, device, half):
    assert_agrees(op, QKNormProblem(dtype=half, q_width=q_width, kv_width=kv_width), device, tokens=5)


@pytest.mark.parametrize("op", [MLA_CACHE, MLA_QUERY, MLA_OUTPUT], ids=lambda op: op.name)
@pytest.mark.parametrize("as_deepseek", [True, False])
def test_the_steps_around_latent_attention(op, as_deepseek, device, half):
    sizes = {"heads": 18, "kv_heads": 1, "head_size": 20, "latent": 72, "query_width": 200}
    features = {"query_norm": as_deepseek, "interleaved": as_deepseek, "fp8_cache": not as_deepseek}
    problem = MLAProblem(dtype=half, qk_nope_head_dim=40, out_size=24, **sizes, **features)
    assert_agrees(op, problem, device, tokens=19, kernel=op.kernels[0].name)


@pytest.mark.parametrize("width", [5, 4096, 13_001])
def test_argmax_takes_the_first_of_equals_and_flags_rows_that_are_not_finite(width, device, half):
    problem = LogitsProblem(dtype=half, width=width)
    for tokens in (1, 5, 600) if device.is_gpu else (5,):
        assert_agrees(ARGMAX, problem, device, tokens=tokens)
    nothing = torch.full((1, width), -torch.inf, dtype=half, device=device.torch)
    assert assert_agrees(ARGMAX, problem, device, arguments=[nothing]).item() == -1


@pytest.mark.parametrize("op", [COMBINE_NORM, COMBINE_NORM_QUANTIZE], ids=lambda op: op.name)
@pytest.mark.parametrize(("width", "top_k", "shared"), [(2048, 8, False), (328, 3, True)])
def test_the_experts_sum_inside_the_norm(op, width, top_k, shared, device, half):
    problem = CombineProblem(dtype=half, width=width, top_k=top_k, shared=shared)
    for tokens in (1, 5):
        assert_agrees(op, problem, device, tokens=tokens)
