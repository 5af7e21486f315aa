"""One op for everything before the MoE experts: residual add, RMSNorm, routing and quantization."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Residual, build_from
from eightfold.kernels.common.contracts import rounding_tolerance
from eightfold.kernels.common.fp8 import GROUP, Quantized, cdiv, quantize
from eightfold.kernels.moe.router.op import (
    ROUTE,
    RouteProblem,
    Routes,
    Routing,
    route_given_result,
    route_objections,
)
from eightfold.kernels.moe.router.sm90.layout import Layout
from eightfold.kernels.rowwise.op import ADD_NORM, NormProblem, add_norm

_MAX_ROUTER_BYTES = 4 * 2**20  # one cluster reads it all


class Routed(NamedTuple):
    normed: Tensor
    quantized: Quantized | None
    residual: Tensor
    routes: Routes


@dataclass(frozen=True, kw_only=True)
class NormRouteProblem(RouteProblem):
    quantizes: bool = False

    def describe(self) -> str:
        return f"width {self.width}, {super().describe()}" + (", quantizing" if self.quantizes else "")


def norm_route(
    x: Tensor,
    residual: Tensor,
    norm: Tensor,
    eps: float,
    router: Tensor,
    bias: Tensor | None,
    routing: Routing,
    quantizes: bool,
    logit_bias: Tensor | None = None,
) -> Routed:
    """`add_norm`, then `route` on its rounded result, which is also quantized if asked."""
    return _norm_route_given_result(
        None, x, residual, norm, eps, router, bias, routing, quantizes, logit_bias
    )


def _norm_route_given_result(
    result: object,
    x: Tensor,
    residual: Tensor,
    norm: Tensor,
    eps: float,
    router: Tensor,
    bias: Tensor | None,
    routing: Routing,
    quantizes: bool,
    logit_bias: Tensor | None = None,
) -> Routed:
    """Checks a kernel's routes against its own normed x, as one different rounding can change them."""
    normed, residual = add_norm(x, residual, norm, eps)
    if isinstance(result, Routed) and result.normed.shape == normed.shape:
        routes = route_given_result(result.routes, result.normed, router, bias, routing, logit_bias)
    else:
        routes = route_given_result(None, normed, router, bias, routing, logit_bias)
    return Routed(normed, quantize(normed) if quantizes else None, residual, routes)


def make_inputs(problem: NormRouteProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    norm_problem = NormProblem(dtype=problem.dtype, width=problem.width)
    norm_inputs = ADD_NORM.make_inputs(norm_problem, tokens, False, draw)
    _x, router, bias, routing, *private = ROUTE.make_inputs(problem, tokens, False, draw)
    return *norm_inputs, router, bias, routing, problem.quantizes, *private


def _sm90_objections(problem: NormRouteProblem, device: Device) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    if problem.tokens.high is None:
        return ["one block sorts all the pairs"]
    if problem.dtype == torch.float32 or problem.width % GROUP:
        return [f"needs 16-bit rows of whole groups of {GROUP}"]
    if problem.experts > 256 or problem.routing.top_k > 32:
        return ["one warp chooses, which limits it to 32 of 256 experts"]
    objections = ["adds no bias to the logits"] if problem.logit_bias else []
    layout = Layout.of(problem)
    groups = problem.routing.groups
    lanes, remainder = divmod(problem.experts // groups, cdiv(problem.experts, 32))
    if groups > 1 and (remainder or lanes.bit_count() != 1):
        objections.append("needs each group of experts to fill a power of two of a warp's lanes")
    if layout.cluster == 1:
        objections.append("the width does not split among the blocks of a cluster")
    too_large = 2 * problem.experts * problem.width > _MAX_ROUTER_BYTES or layout.slice > 8 * GROUP
    if too_large or layout.shared_memory > device.shared_memory:
        objections.append("the router is too large for one cluster")
    return objections


def _triton_objections(problem: NormRouteProblem, device: Device) -> list[str]:
    objections = route_objections(problem, device)
    if not problem.quantizes or problem.tokens.high is not None:
        objections.append("saves only a large step's pass that quantizes")
    return objections


NORM_ROUTE = Op(
    name="norm_route",
    reference=norm_route,
    make_inputs=make_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(
        Kernel("cuda_sm90", _sm90_objections, build_from("eightfold.kernels.moe.router.sm90.launch")),
        Kernel(
            "triton",
            _triton_objections,
            build_from("eightfold.kernels.moe.router.triton", "build_norm_route"),
        ),
    ),
    reference_given_result=_norm_route_given_result,
    residual=Residual(argument=1, result=2),
)
