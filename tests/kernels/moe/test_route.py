from dataclasses import replace
from unittest import mock

import pytest
import torch

from eightfold.dispatch.trial.check import check
from eightfold.kernels.gemm.op import BUCKETS
from eightfold.kernels.moe.router.op import ROUTE, RouteProblem, Routes, Routing, sort_pairs
from tests.support.kernels import assert_agrees, inputs

DEEPSEEK = Routing(8, sigmoid=True, normalize=True, factor=2.5, groups=8, kept_groups=4)
ROUTERS = {
    "qwen3": (128, Routing(8, normalize=True), False),
    "deepseek": (256, DEEPSEEK, True),
    "llama4": (16, Routing(1, sigmoid=True), False),
    "odd softmax": (5, Routing(3), False),
    "odd groups": (15, Routing(4, sigmoid=True, groups=3, kept_groups=2), True),
}
EVERY_ROUTER = pytest.mark.parametrize("router", ROUTERS)


def problem_for(router, dtype):
    experts, routing, bias = ROUTERS[router]
    return RouteProblem(dtype=dtype, experts=experts, width=328, routing=routing, bias=bias)


@EVERY_ROUTER
def test_any_token_count(router, device, half):
    for tokens in (1, 17, 2200) if device.is_gpu else (17,):
        assert_agrees(ROUTE, problem_for(router, half), device, tokens=tokens)


@pytest.mark.parametrize("router", ["odd softmax", "deepseek"])
def test_tall_tiles_and_more_tokens_than_the_sort_takes_at_once(router, device, half):
    problem = replace(problem_for(router, half), tokens=BUCKETS[-1])
    with mock.patch("eightfold.kernels.moe.router.triton._SORTED_BY_A_WARP", 256 if device.is_gpu else 4):
        assert_agrees(ROUTE, problem, device, tokens=140_000 if device.is_gpu else 70)


@EVERY_ROUTER
def test_a_nan_row_gets_distinct_experts_and_spoils_no_other(router, device, half):
    problem = problem_for(router, half)
    arguments = inputs(ROUTE, problem, 2, device)
    arguments[0][1] = torch.nan
    routes = assert_agrees(ROUTE, problem, device, arguments=arguments)
    assert len(set(routes.experts[1].tolist())) == problem.routing.top_k
    assert routes.weights[0].isfinite().all() and routes.weights[1].isnan().all()


@pytest.mark.parametrize("router", ["qwen3", "odd groups"])
@pytest.mark.parametrize("bucket", [BUCKETS[2], BUCKETS[-1]], ids=str)
def test_a_bias_on_the_logits(router, bucket, device, half):
    problem = replace(problem_for(router, half), tokens=bucket, logit_bias=True)
    assert_agrees(ROUTE, problem, device, tokens=17)


@pytest.mark.parametrize("bucket", [BUCKETS[2], BUCKETS[-1]], ids=str)
def test_a_scale_for_each_expert(bucket, device, half):
    assert_agrees(
        ROUTE, replace(problem_for("odd groups", half), tokens=bucket, scaled=True), device, tokens=17
    )


def test_a_bias_on_the_logits_changes_the_choice_and_the_weights():
    logits, logit_bias = torch.tensor([[1.0, 2, 3]]), torch.tensor([4.0, 0, 0])
    routes = ROUTE.reference(logits, torch.eye(3), None, Routing(2, normalize=True), logit_bias)
    assert routes.experts.tolist() == [[0, 2]]
    torch.testing.assert_close(routes.weights, torch.tensor([[5.0, 3]]).softmax(1))


def test_sigmoids_that_all_underflow_give_zero_weights(device, half):
    problem = problem_for("deepseek", half)
    x, weight, bias, routing = inputs(ROUTE, problem, 1, device)
    arguments = torch.ones_like(x), torch.full_like(weight, -1), bias, routing
    assert not assert_agrees(ROUTE, problem, device, arguments=arguments).weights.any()


def test_dropped_groups_lose_even_to_negative_scores(device, half):
    problem = problem_for("odd groups", half)
    x, weight, bias, routing = inputs(ROUTE, problem, 9, device)
    bias[5:10] = -9
    experts = assert_agrees(ROUTE, problem, device, arguments=(x, weight, bias - 2, routing)).experts
    assert not ((experts >= 5) & (experts < 10)).any()


def chooses(experts, logits, routing):
    """What the check says of a kernel that makes this choice."""
    logits = torch.tensor([logits])
    chosen, bias = torch.tensor([experts]), torch.zeros(logits.shape[1])

    def run(*_):
        return Routes(chosen.int(), logits.sigmoid().gather(1, chosen), *sort_pairs(chosen, len(bias)))

    return check(ROUTE, run, (logits, torch.eye(len(bias)), bias, routing), 1e-3)[1]


def test_a_near_tie_may_fall_either_way_but_no_other():
    plain, grouped = Routing(2, sigmoid=True), Routing(2, sigmoid=True, groups=3, kept_groups=2)
    assert chooses([2, 1], [1, 0.99999, 2, 0], plain) is None
    assert chooses([2, 1], [1, 0.98, 2, 0], plain) and chooses([0, 2], [1, 0, 2, 0], plain)
    # The last two groups nearly tie. Keeping the middle one shows only in that expert 4 is not chosen.
    assert chooses([0, 1], [3, 1, 0, -1e-5, 2, -2], grouped) is None
    assert chooses([0, 1], [3, 1, 0, -0.1, 2, -2], grouped)
