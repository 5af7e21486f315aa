"""The MoE router: each token's top-k experts, and each expert's list of rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.common.contracts import triton_objections
from eightfold.kernels.common.fp8 import next_power_of_two

LOWEST_SCORE = -1e38  # a NaN ranks here: below every number, and above the experts that are ruled out
_NEAR_TIE = 2e-4
_MAX_EXPERTS = 1024


class Routing(NamedTuple):
    """How a router chooses. Experts rank by logit, or with a bias by activated logit plus bias.

    The bias only affects the choice, never the routing weights.
    """

    top_k: int
    sigmoid: bool = False  # otherwise a softmax over all experts
    normalize: bool = False  # the chosen weights sum to 1
    factor: float = 1.0  # multiplies the weights, after any normalization
    groups: int = 1  # groups of adjacent experts; a group's score is the sum of its best two
    kept_groups: int = 1


class Routes(NamedTuple):
    """Token t's choice j is pair `t * top_k + j`. Everything but `weights` is int32."""

    experts: Tensor  # [M, top_k], best first
    weights: Tensor  # float32 [M, top_k]
    order: Tensor  # [M * top_k]: the pairs, sorted by expert and then by pair index
    starts: Tensor  # [experts + 1]: expert e has order[starts[e] : starts[e + 1]]

    @staticmethod
    def empty(x: Tensor, problem: "RouteProblem") -> "Routes":
        top_k = problem.routing.top_k
        shape = (len(x), top_k)
        return Routes(
            x.new_empty(shape, dtype=torch.int32),
            x.new_empty(shape, dtype=torch.float32),
            x.new_empty(len(x) * top_k, dtype=torch.int32),
            x.new_empty(problem.experts + 1, dtype=torch.int32),
        )


@dataclass(frozen=True, kw_only=True)
class RouteProblem(Problem):
    experts: int
    width: int
    routing: Routing
    bias: bool = False
    logit_bias: bool = False
    scaled: bool = False  # each expert has a factor on its routing weight

    def describe(self) -> str:
        routing = self.routing
        groups = f" in {routing.kept_groups} of {routing.groups} groups" if routing.groups > 1 else ""
        activation = "sigmoid" if routing.sigmoid else "softmax"
        logit_bias = ", biased logits" if self.logit_bias else ""
        scaled = ", scaled" if self.scaled else ""
        return f"{routing.top_k} of {self.experts} by {activation}{groups}{logit_bias}{scaled}"

    def private_features(self) -> list[str]:
        features = ["a bias on the router's logits"] if self.logit_bias else []
        return features + (["a scale for each expert"] if self.scaled else [])

    def private_arguments(
        self, logit_bias: Tensor | None, scales: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """The op's last arguments. A registered kernel does not take them, so defaults are not passed."""
        if self.scaled:
            return logit_bias, scales
        return (logit_bias,) if self.logit_bias else ()


def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    logit_bias: Tensor | None = None,
    scales: Tensor | None = None,
) -> Routes:
    """`x` is contiguous [M, K], `weight` is [experts, K] and `bias` is float32 [experts]. Logits are float32.

    `logit_bias`, also float32 [experts], is part of the logits. So unlike `bias`, it changes the weights too.
    `scales`, likewise, multiplies an expert's final weight.
    A token's experts are distinct, even if its row is NaN.
    """
    return route_given_result(None, x, weight, bias, routing, logit_bias, scales)


def route_given_result(
    chosen: object,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    logit_bias: Tensor | None = None,
    scales: Tensor | None = None,
) -> Routes:
    """`route`, with near ties broken as in `chosen`, if that is a kernel's result.

    Otherwise an exact tie goes to the expert with the lower index.
    """
    logits = F.linear(x.float(), weight.float(), logit_bias)
    activated = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    scores = logits if bias is None else activated + bias
    scores = scores.nan_to_num(nan=LOWEST_SCORE, posinf=1e38, neginf=LOWEST_SCORE)
    tie_bonus = torch.zeros_like(scores)
    if isinstance(chosen, Routes) and chosen.experts.shape == (len(x), routing.top_k):
        by_rank = torch.arange(routing.top_k, 0, -1, device=x.device) * _NEAR_TIE
        size = scores.abs().amax(1, keepdim=True).clamp(1, 1e30)
        tie_bonus.scatter_(1, chosen.experts.long().clamp(0, len(weight) - 1), by_rank * size)
    if routing.groups > 1:
        scores = _within_best_groups(scores, tie_bonus, routing)
    experts = _best(scores + tie_bonus, routing.top_k)
    weights = activated.gather(1, experts)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)  # every chosen sigmoid may underflow
    if scales is not None:
        weights = weights * scales[experts]
    return Routes(experts.int(), weights * routing.factor, *sort_pairs(experts, len(weight)))


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].contiguous()


def _within_best_groups(scores: Tensor, tie_bonus: Tensor, routing: Routing) -> Tensor:
    grouped = scores.view(len(scores), routing.groups, -1)
    best_two = grouped.topk(2).values
    # Infer the kernel's expert groups. It kept those that its experts came from. It must have dropped any
    # other group that has an expert better than its weakest choice.
    weakest = scores.masked_fill(tie_bonus == 0, torch.inf).amin(1, keepdim=True)
    kept = tie_bonus.view_as(grouped).any(2)
    dropped = best_two[..., 0] > weakest
    nudge = torch.where(kept, _NEAR_TIE, -_NEAR_TIE * dropped)
    best_groups = _best(best_two.sum(2) + nudge, routing.kept_groups)
    ruled_out: Tensor = torch.ones_like(kept).scatter_(1, best_groups, False)
    return grouped.masked_fill(ruled_out[..., None], -torch.inf).flatten(1)


def sort_pairs(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `order` and `starts` of Routes."""
    ascending, order = experts.flatten().sort(stable=True)
    starts = torch.searchsorted(ascending, torch.arange(count + 1, device=order.device), out_int32=True)
    return order.int(), starts


def make_inputs(problem: RouteProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    return (
        draw.activations(tokens, problem.width, problem.dtype),
        draw.normal(problem.experts, problem.width).mul_(0.4 * problem.width**-0.5).to(problem.dtype),
        # A negative bias exposes a kernel that gives the masked experts a score of 0.
        draw.uniform(-1.2, -0.8, problem.experts) if problem.bias else None,
        problem.routing,
        *problem.private_arguments(
            draw.normal(problem.experts) if problem.logit_bias else None,
            draw.uniform(0.5, 1.5, problem.experts) if problem.scaled else None,
        ),
    )


def route_objections(problem: RouteProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    groups = problem.routing.groups
    if next_power_of_two(groups) * next_power_of_two(problem.experts // groups) > _MAX_EXPERTS:
        objections.append("so many experts do not fit in registers")
    return objections


ROUTE = Op(
    name="route",
    reference=route,
    make_inputs=make_inputs,
    tolerance=lambda *_: 1e-3,  # the weights' relative error equals the logits' absolute error
    kernels=(Kernel("triton", route_objections, build_from("eightfold.kernels.moe.router.triton")),),
    reference_given_result=route_given_result,
)
