"""The weight-streaming GEMM, alone and with the norm and the SiLU folded in."""

import random
from dataclasses import replace

import pytest
import torch

import eightfold
from eightfold.dispatch import Draw
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.trial.check import check
from eightfold.dispatch.trial.compare import mismatch, same_bits
from eightfold.kernels.common.fp8 import FP8, Quantized
from eightfold.kernels.gemm.fused import (
    GATED_LINEAR,
    GROUPED_GATED_LINEAR,
    NORM_GATED_LINEAR,
    NORM_LINEAR,
    gated_linear,
)
from eightfold.kernels.gemm.op import LINEAR, bucket_of, linear
from eightfold.kernels.gemm.sm90.stream_tiles import Form, ranked
from eightfold.kernels.moe.op import GROUPED_LINEAR, GroupedProblem
from eightfold.kernels.moe.router.fused import NORM_ROUTE, NormRouteProblem
from eightfold.kernels.moe.router.op import Routing, sort_pairs
from eightfold.kernels.rowwise.op import add_norm
from tests.support.kernels import assert_agrees, inputs, kernel_named, linear_problem
from tests.support.stored import plan_on

BF16 = torch.bfloat16
DENSE = [LINEAR, GATED_LINEAR, NORM_LINEAR, NORM_GATED_LINEAR]


def name_of(value):
    return getattr(value, "name", None)


def built(op, problem, device, kernel="stream_w8a16"):
    return kernel_named(op, kernel, problem, device).build(problem, device)


@pytest.mark.parametrize("op", DENSE, ids=name_of)
@pytest.mark.parametrize(
    ("m", "n", "k", "changes"),
    [
        (1, 16, 128, {"bias": True}),
        (4, 2128, 7168, {"constant_weight": True}),
        (3, 51_232, 384, {"block": (1, 384), "bias": True}),
        (13, 528, 2432, {"block": (24, 128)}),
        (16, 6160, 1024, {"block": (6160, 1024)}),
        (2, 4224, 2816, {"block": (1, 2816), "gate_activation": "gelu_tanh"}),
    ],
    ids=str,
)
def test_ragged_shapes(op, m, n, k, changes, card):
    assert_agrees(op, linear_problem(m, n, k, BF16, **changes), card, tokens=m, kernel="stream_w8a16")


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(1, 16, 128, BF16), (15, 2128, 7168, torch.float16), (31, 51_232, 384, BF16), (127, 528, 2432, BF16)],
    ids=str,
)
def test_ragged_shapes_with_fp8_activations(m, n, k, dtype, card):
    problem = linear_problem(m, n, k, dtype, activations="fp8", bias=True)
    arguments = inputs(LINEAR, problem, m, card)
    expected = assert_agrees(LINEAR, problem, card, arguments=arguments, kernel="stream_w8a8")
    (codes, scale), weight = arguments[:2]
    codes, weight = (torch.cat([part[:, :7], part], dim=1)[:, 7:] for part in (codes, weight))
    run = built(LINEAR, problem, card, "stream_w8a8")
    assert same_bits(run(Quantized(codes, scale.T.contiguous().T), weight, *arguments[2:]), expected)


@pytest.mark.parametrize("op", [GROUPED_LINEAR, GROUPED_GATED_LINEAR], ids=name_of)
@pytest.mark.parametrize(("tokens", "x_per_token"), [(1, True), (16, False), (63, True)])
def test_ragged_experts(op, tokens, x_per_token, card):
    shape = {
        "n": 2128,
        "k": 1152,
        "block": (128, 128),
        "experts": 37,
        "top_k": 3,
        "weighted": not x_per_token,
    }
    problem = GroupedProblem(dtype=BF16, tokens=bucket_of(tokens), x_per_token=x_per_token, **shape)
    arguments = inputs(op, problem, tokens, card)
    assert_agrees(op, problem, card, arguments=arguments, kernel="stream_w8a16")
    arguments[4:6] = sort_pairs(torch.full((3 * tokens,), 36, device=card.torch), 37)
    assert_agrees(op, problem, card, arguments=arguments, kernel="stream_w8a16")


@pytest.mark.parametrize("block", [(1, 2112), (128, 128)], ids=str)
@pytest.mark.parametrize(
    ("op", "m", "kernel"),
    [
        (LINEAR, 1, "stream_w8a16"),
        (LINEAR, 16, "stream_w8a16"),
        (GATED_LINEAR, 3, "stream_w8a16"),
        (LINEAR, 61, "stream_w8a8"),
    ],
    ids=name_of,
)
def test_half_a_last_step(op, m, kernel, block, card):
    """Gemma 4 26B-A4B's dense down projection. NaN follows the last rows of x and of the weight."""
    assert_agrees(op, linear_problem(m, 2816, 2112, BF16, block=block), card, tokens=m, kernel=kernel)


@pytest.mark.parametrize("tokens", [1, 16, 64])
def test_half_a_last_step_in_experts(tokens, card):
    shape = {"n": 2816, "k": 704, "block": (1, 704), "experts": 128, "top_k": 8}
    problem = GroupedProblem(dtype=BF16, tokens=bucket_of(tokens), x_per_token=False, weighted=True, **shape)
    assert_agrees(GROUPED_LINEAR, problem, card, tokens=tokens, kernel="stream_w8a16")


def test_experts_past_two_to_the_31(card):
    shape = {"n": 2048, "k": 4096, "block": (128, 128), "experts": 258, "top_k": 2}
    problem = GroupedProblem(dtype=BF16, tokens=bucket_of(1), x_per_token=True, weighted=False, **shape)
    run = built(GROUPED_LINEAR, problem, card)
    x, few, few_scales, block, *_ = inputs(GROUPED_LINEAR, problem, 1, card)
    weight, scale = few.new_empty(258, 2048, 4096), few_scales.new_empty(258, 16, 32)
    weight[-2:], scale[-2:] = few[:2], few_scales[:2]
    choices = torch.arange(2, device=card.torch)
    expected = run(x, few, few_scales, block, *sort_pairs(choices, len(few)))
    assert same_bits(run(x, weight, scale, block, *sort_pairs(choices + 256, 258)), expected)


@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_two_terms_hold_every_bit_of_bfloat16(size, card):
    problem, draw = linear_problem(16, 1024, 1024, BF16), Draw(0, card.torch)
    x = (size * draw.normal(16, 1024).sign() * 2 ** draw.uniform(-12, 0, 16, 1024)).to(BF16)
    identity, ones = torch.eye(1024, device=card.torch).to(FP8), torch.ones(8, 8, device=card.torch)
    assert torch.equal(built(LINEAR, problem, card)(x, identity, ones, problem.block), x)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_row_and_no_other(value, card):
    problem = linear_problem(16, 1024, 1024, BF16)
    run, arguments = built(LINEAR, problem, card), inputs(LINEAR, problem, 16, card)
    clean = run(*arguments)
    arguments[0][1:, 777] = value
    out = run(*arguments)
    assert torch.equal(out[0], clean[0]) and not out[1:].isfinite().any()


@pytest.mark.parametrize("m", [1, 16])
def test_a_chain_of_overlapping_launches_equals_one_that_waits(m, card):
    problem = linear_problem(m, 4096, 4096, BF16, constant_weight=True)
    run, (first, residual, *rest) = built(NORM_LINEAR, problem, card), inputs(NORM_LINEAR, problem, m, card)

    def chain(between):
        state = first, residual
        for _ in range(100):
            state = run(*state, *rest)
            between()
        return state

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    graph.replay()
    assert same_bits(result, expected) and result[0].isfinite().all()


@pytest.mark.parametrize("m", [1, 16])
def test_routes_that_are_read_early_are_this_layers(m, card):
    """Each layer's routes differ from the last one's, and take their memory."""
    step = {"dtype": BF16, "tokens": bucket_of(m), "experts": 32}
    router = NormRouteProblem(**step, width=2048, routing=Routing(8, normalize=True), quantizes=False)
    shared = {**step, "top_k": 8, "block": (128, 128), "constant_weight": True}
    first = GroupedProblem(**shared, n=1536, k=2048, x_per_token=True, weighted=False)
    second = GroupedProblem(**shared, n=2048, k=768, x_per_token=False, weighted=True)
    route = built(NORM_ROUTE, router, card, "cuda_sm90")
    gate_up = built(GROUPED_GATED_LINEAR, first, card)
    x, _, *router_arguments = inputs(NORM_ROUTE, router, m, card)
    residuals = Draw(0, card.torch).normal(50, m, 2048).mul_(100).to(BF16)
    first_weight = inputs(GROUPED_GATED_LINEAR, first, m, card)[1:4]
    second_weight = inputs(GROUPED_LINEAR, second, m, card)[1:4]

    def layers(down, between):
        results = []
        for residual in residuals:
            normed, _, _, routes = route(x, residual, *router_arguments)
            between()
            gated = gate_up(normed, *first_weight, routes.order, routes.starts)
            results.append(down(gated, *second_weight, routes.order, routes.starts, routes.weights))
        return torch.stack(results)

    expected = layers(built(GROUPED_LINEAR, second, card), torch.cuda.synchronize)
    early = built(GROUPED_LINEAR, replace(second, early_routes=True), card)
    assert same_bits(layers(early, torch.cuda.synchronize), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layers(early, lambda: None)
    graph.replay()
    assert same_bits(result, expected) and result.isfinite().all()


def test_only_a_second_projection_after_a_built_in_kernel_reads_routes_early(real_configs, own_kernels):
    def early_by_k():
        plan = plan_on("h100", real_configs / "qwen3-30b-a3b", hf_overrides={"num_hidden_layers": 1})
        grouped = [binding.problem for binding in plan if isinstance(binding.problem, GroupedProblem)]
        return {(problem.k, problem.early_routes) for problem in grouped}

    assert early_by_k() == {(2048, False), (768, True)}
    op = "grouped_gated_linear"
    eightfold.register_kernel(op=op, name="mine", run=eightfold.reference(op))
    assert early_by_k() == {(2048, False), (768, False)}


def test_a_weight_that_the_launch_before_writes_is_not_read_early(card):
    """Here that launch's output is the next one's scales, as bytes."""
    problem = linear_problem(1, 4096, 4096, BF16)
    run, (x, weight, scale, block, *_) = built(LINEAR, problem, card), inputs(LINEAR, problem, 1, card)

    def twice():
        return run(x, weight, run(x, weight, scale, block).view(torch.float32)[0, :1024].view(32, 32), block)

    graph = torch.cuda.CUDAGraph()
    twice()
    with torch.cuda.graph(graph):
        result = twice()
    x.neg_()
    graph.replay()
    written = run(x, weight, scale, block).view(torch.float32)[0, :1024].view(32, 32)
    assert mismatch(result, linear(x, weight, written, block), 0.016) is None


@pytest.mark.parametrize(
    "form", [Form(), Form(fp8_x=True), Form(norm=True, gated=True), Form(gated=True, experts=256)], ids=str
)
def test_every_tiling_is_one_that_the_kernel_allows(form):
    device, shapes = absent_device("h100"), random.Random(0)
    for _ in range(200):
        tokens = shapes.choice([1, 16, 32, 64, 128] if form.fp8_x else [1, 16])
        n, steps = 16 * round(2 ** shapes.uniform(0, 14)), round(2 ** shapes.uniform(0, 8))
        problem = linear_problem(tokens, n, 128 * steps, BF16)
        for tiling in ranked(problem, device, form):
            assert tiling.tokens >= tokens and tiling.rows % (16 if form.gated else 8) == 0
            assert steps % tiling.depth == 0 and steps // tiling.depth >= tiling.splits
            assert tiling.rows * tiling.depth <= 256 and tiling.stages >= 3
            assert tiling.shared_memory(form) <= tiling.launch_shared_memory(device, form) < 116_000
            assert tiling.pacing(problem, form).lead_bytes or not form.experts


@pytest.mark.parametrize(
    ("op", "gemm"), [(NORM_LINEAR, linear), (NORM_GATED_LINEAR, gated_linear)], ids=name_of
)
def test_the_references_mean_their_parts(op, gemm):
    problem = linear_problem(3, 32, 256, torch.float32, bias=True)
    arguments = op.make_inputs(problem, 3, False, Draw(0, torch.device("cpu")))

    def parts(*arguments):
        normed, total = add_norm(*arguments[:4])
        return gemm(normed, *arguments[4:]), total

    assert check(op, parts, arguments, 1e-5)[1] is None
