"""Hopper's fused norm and router."""

from contextlib import nullcontext

import pytest
import torch

from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.trial.compare import mismatch, same_bits
from eightfold.dispatch.trial.run import Job, compile_only, run_trial
from eightfold.kernels.common.fp8 import quantize
from eightfold.kernels.gemm.op import BUCKETS, bucket_index
from eightfold.kernels.moe.router.fused import NORM_ROUTE, NormRouteProblem
from eightfold.kernels.moe.router.op import ROUTE, Routing
from tests.support.kernels import assert_agrees, assert_takes, inputs, kernel_named

H100 = absent_device("h100")
KERNEL = NORM_ROUTE.kernels[0]
DEEPSEEK = Routing(8, sigmoid=True, normalize=True, factor=2.5, groups=8, kept_groups=4)
ROUTERS = {
    "qwen3": {"experts": 128, "width": 2048, "routing": Routing(8, normalize=True)},
    "deepseek": {"experts": 256, "width": 7168, "routing": DEEPSEEK, "bias": True},
    "llama4": {"experts": 16, "width": 5120, "routing": Routing(1, sigmoid=True)},
    "three blocks": {"experts": 5, "width": 384, "routing": Routing(3), "dtype": torch.float16},
    "two blocks": {"experts": 48, "width": 256, "routing": Routing(4, groups=3, kept_groups=2), "bias": True},
}
EVERY_ROUTER = pytest.mark.parametrize("router", ROUTERS)


def problem_for(router, count, **changes):
    settings = {"dtype": torch.bfloat16, "tokens": BUCKETS[bucket_index(count)], "quantizes": count > 16}
    return NormRouteProblem(**settings | ROUTERS[router] | changes)


def routed(problem, arguments, card):
    """The op's tolerance is the norm's, so the routes are held to the router's own as well."""
    result = assert_agrees(NORM_ROUTE, problem, card, arguments=arguments, kernel=KERNEL.name)
    expected = ROUTE.reference_given_result(result.routes, result.normed, *arguments[4:7])
    assert mismatch(result.routes, expected, ROUTE.tolerance(problem, False)) is None
    return result


@pytest.mark.parametrize(("router", "count"), [("qwen3", 1), ("deepseek", 512), ("three blocks", 16)])
def test_it_compiles(router, count):
    problem = problem_for(router, count)
    assert KERNEL.objections(problem, H100) == []
    verdict = compile_only(Job(NORM_ROUTE, KERNEL, problem, H100))
    assert verdict.fault is None and "mma.sync" in verdict.matrix_instructions


@pytest.mark.parametrize(
    ("changes", "objection"),
    [
        ({"tokens": BUCKETS[-1]}, "one block sorts"),
        ({"width": 328}, "whole groups"),
        ({"experts": 384}, "256 experts"),
        ({"experts": 96, "routing": DEEPSEEK._replace(groups=3)}, "power of two"),
        ({"logit_bias": True}, "no bias"),
        ({"width": 128}, "does not split"),
        ({"width": 72 * 128}, "too large"),
    ],
)
def test_objections(changes, objection):
    assert objection in " ".join(KERNEL.objections(problem_for("qwen3", 1, **changes), H100))


@EVERY_ROUTER
def test_one_token_one_cluster_and_many(router, card):
    counts = (1, 2, 4, 5, 9, 16, 33, 64, 257, 511)
    for count in counts:
        assert_takes(NORM_ROUTE, KERNEL.name, problem_for(router, count))
    for count in counts:
        problem = problem_for(router, count)
        result = routed(problem, inputs(NORM_ROUTE, problem, count, card), card)
        assert not problem.quantizes or same_bits(result.quantized, quantize(result.normed))


@EVERY_ROUTER
@pytest.mark.parametrize("count", [1, 2])
def test_a_nan_row_gets_distinct_experts_and_spoils_no_other(router, count, card):
    problem = problem_for(router, count)
    arguments = inputs(NORM_ROUTE, problem, count, card)
    arguments[0][-1] = torch.nan
    routes = routed(problem, arguments, card).routes
    assert len(set(routes.experts[-1].tolist())) == problem.routing.top_k
    assert routes.weights[:-1].isfinite().all() and routes.weights[-1].isnan().all()


@pytest.mark.parametrize("logit_bias", [False, True])
def test_a_large_step_is_quantized_by_its_norm_in_triton(logit_bias, device, half):
    problem = problem_for("two blocks", 513, dtype=half, width=328, logit_bias=logit_bias)
    result = assert_agrees(NORM_ROUTE, problem, device, tokens=2200 if device.is_gpu else 9)
    assert same_bits(result.quantized, quantize(result.normed))


def test_equal_experts_are_chosen_in_order(card):
    problem = problem_for("qwen3", 64)
    arguments = inputs(NORM_ROUTE, problem, 64, card)
    arguments[4][1:] = arguments[4][0].clone()
    assert routed(problem, arguments, card).routes.experts.tolist() == [[*range(8)]] * 64


@pytest.mark.parametrize("count", [1, 16, 64])
def test_its_trial(count, card):
    problem = problem_for("qwen3", count)
    kernel = kernel_named(NORM_ROUTE, KERNEL.name, problem, card)
    verdict = run_trial(Job(NORM_ROUTE, kernel, problem, card), nullcontext)
    assert verdict.fault is None and verdict.capturable
