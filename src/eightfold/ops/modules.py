"""A linear layer and MoE experts for other people's models. Each lists the same stages as the engine's."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import get_args

import torch
from torch import Tensor

from eightfold.checkpoint.weight import LazyWeight
from eightfold.config.rules import integer
from eightfold.dispatch import Draw, Plan
from eightfold.dispatch.chain import Call, Chain, Node, Stage
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import FP8, ScaleBlock, grid_shape
from eightfold.kernels.fusions import bind_chain, waits_for_routes
from eightfold.kernels.gemm.op import BUCKETS
from eightfold.kernels.gemm.weight import Weight, WeightFormat
from eightfold.kernels.moe.combine.op import COMBINE, CombineProblem
from eightfold.kernels.moe.router.op import Routes, Routing, sort_pairs
from eightfold.kernels.rowwise.op import SILU_MUL, Activation, SiluProblem
from eightfold.layers.linear import Linear
from eightfold.layers.moe import ExpertsLinear, MoEConfig
from eightfold.ops.checks import (
    as_block,
    as_dense,
    as_grid,
    require_float,
    require_shape,
    require_tensors,
)
from eightfold.ops.prepared import PreparedModule, Sizes


class FP8Linear(PreparedModule):
    """`fp8_linear` with a fixed weight, for `x` in `dtype`. Call `prepare` before the first call.

    Without `quantize_activations`, no kernel that rounds `x` to FP8 is chosen.
    """

    weight: Tensor
    scale: Tensor
    bias: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        scale: Tensor,
        block: Sequence[int] | None = (128, 128),
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
        quantize_activations: bool = True,
    ) -> None:
        require_tensors(weight=weight, scale=scale)
        if weight.dim() != 2 or weight.numel() == 0:
            raise EightfoldError(f"weight must be [N, K], not {[*weight.shape]}.")
        n, k = weight.shape
        super().__init__(k, n, dtype)
        self.quantize_activations = quantize_activations
        grid, self.block = as_grid(scale, block, n, k)
        self._hold("weight", weight, (n, k), FP8)
        self._hold("scale", grid, grid.shape, torch.float32)
        self._hold("bias", bias, (n,))

    def forward(self, x: Tensor) -> Tensor:
        return self._call(x)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, block={self.block}, bias={self.bias is not None}"

    def bind(self, plan: Plan) -> list[Chain]:
        weight = _declared(self.weight, self.scale, self.block, self.quantize_activations)
        linear = Linear([weight], self.dtype, [] if self.bias is None else [self.bias.detach])
        linear.load()
        return [bind_chain(plan, linear.nodes(bucket, "x", "out"), ("x",), "out") for bucket in BUCKETS]

    def usual_inputs(self, tokens: int, draw: Draw) -> list[tuple[Tensor, ...]]:
        return [(draw.normal(tokens, self.in_features).to(self.dtype),)]


class FP8Experts(PreparedModule):
    """The experts of one MoE layer, without its router. Call `prepare` before the first call.

    `gate_up` is FP8 [experts, 2 * width, hidden], with the gate's rows first, and `down` is FP8
    [experts, hidden, width]. A scale has a grid for each expert. `down_block` defaults to `block`.

    `activation` is a name, or any function from rows of `gate_up`'s result to rows of `down`'s input.
    """

    gate_up: Tensor
    gate_up_scale: Tensor
    gate_up_bias: Tensor | None
    down: Tensor
    down_scale: Tensor
    down_bias: Tensor | None

    def __init__(
        self,
        gate_up: Tensor,
        gate_up_scale: Tensor,
        down: Tensor,
        down_scale: Tensor,
        *,
        top_k: int,
        block: Sequence[int] = (128, 128),
        down_block: Sequence[int] | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: Activation | Callable[[Tensor], Tensor] = "silu",
        dtype: torch.dtype = torch.bfloat16,
        quantize_activations: bool = True,
    ) -> None:
        require_tensors(gate_up=gate_up, gate_up_scale=gate_up_scale, down=down, down_scale=down_scale)
        for name, weight in (("gate_up", gate_up), ("down", down)):
            if weight.dim() != 3 or weight.numel() == 0:
                raise EightfoldError(f"{name} must be [experts, N, K], not {[*weight.shape]}.")
        experts, hidden, width = down.shape
        if not callable(activation) and activation not in get_args(Activation):
            raise EightfoldError(f"activation must be a function or one of {get_args(Activation)}.")
        rows = gate_up.shape[1] if callable(activation) else 2 * width
        require_shape("gate_up", gate_up, (experts, rows, hidden))
        super().__init__(hidden, hidden, dtype)
        self.num_experts = experts
        self.top_k: int = integer(1, experts).check("top_k", top_k)
        self.block = as_block(block)
        self.down_block = self.block if down_block is None else as_block(down_block, "down_block")
        self.activation = activation
        self.quantize_activations = quantize_activations
        self._hold_projection("gate_up", gate_up, gate_up_scale, self.block, gate_up_bias)
        self._hold_projection("down", down, down_scale, self.down_block, down_bias)

    def _hold_projection(
        self, name: str, weight: Tensor, scale: Tensor, block: ScaleBlock, bias: Tensor | None
    ) -> None:
        experts, n, k = weight.shape
        require_float(f"{name}_scale", scale.dtype)
        self._hold(name, weight, (experts, n, k), FP8)
        self._hold(f"{name}_scale", scale, (experts, *grid_shape(n, k, block)), torch.float32)
        self._hold(f"{name}_bias", bias, (experts, n))

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """For each token of `x`, the sum of its `experts`' results times `weights`. Both are [..., top_k]."""
        return self._call(x, experts, weights)

    def _checked_routing(self, leading: Sizes, experts: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        expected = (*leading, self.top_k)
        if experts.shape != expected or weights.shape != expected or experts.is_floating_point():
            raise EightfoldError(
                f"Expected integer experts and their weights, both {[*expected]}. "
                f"Got {experts.dtype} {[*experts.shape]} and {[*weights.shape]}."
            )
        if experts.device != self._device or weights.device != self._device:
            raise EightfoldError(f"experts and weights must be on {self._device}, as x is.")
        return as_dense(experts), as_dense(weights)

    def _routes(self, experts: Tensor, weights: Tensor) -> Routes:
        # `sort` starts with a memcpy, which a `Replay` cannot point elsewhere. The cast puts a kernel first.
        if experts.is_cuda:
            experts = experts.int()
        order, starts = sort_pairs(experts, self.num_experts)
        # On a GPU this check would wait for the device.
        if starts.is_cpu and starts[-1] - starts[0] != len(order):
            raise EightfoldError(f"experts must be from 0 to {self.num_experts - 1}.")
        if weights.dtype is not torch.float32:
            weights = weights.float()
        return Routes(experts, weights, order, starts)

    @property
    def runs_user_code(self) -> bool:
        return callable(self.activation)

    def extra_repr(self) -> str:
        return f"{self.top_k} of {self.num_experts}, hidden={self.in_features}, width={self.down.shape[2]}"

    def bind(self, plan: Plan) -> list[Chain]:
        gate_up = self._projection(self.gate_up, self.gate_up_scale, self.block, self.gate_up_bias, True)
        down = self._projection(self.down, self.down_scale, self.down_block, self.down_bias, False)
        activation = self._activation_node()
        problem = CombineProblem(dtype=self.dtype, width=self.out_features, top_k=self.top_k, shared=False)
        shape = -1, self.top_k, self.out_features
        by_token = Call(methodcaller("view", *shape), ("pairs",), ("pairs by token",))
        combine = Stage(COMBINE, problem, ("pairs by token",), ("out",), lambda pairs: (pairs, None))

        chains = []
        for bucket in BUCKETS:
            first = gate_up.stages(bucket, "x", "gate_up")
            second = down.stages(
                bucket, "gated", "pairs", early_routes=waits_for_routes(first[-1], plan.device)
            )
            nodes = [*first, activation, *second, by_token, combine]
            chains.append(bind_chain(plan, nodes, ("x", "routes"), "out"))
        return chains

    def _projection(
        self, values: Tensor, scale: Tensor, block: ScaleBlock, bias: Tensor | None, is_first: bool
    ) -> ExpertsLinear:
        weight = _declared(values, scale, block, self.quantize_activations)
        config = MoEConfig(self.num_experts, self.down.shape[2], Routing(self.top_k))
        read_bias = None if bias is None else bias.detach
        linear = ExpertsLinear(weight, read_bias, self.dtype, config, self.num_experts, is_first=is_first)
        linear.load()
        return linear

    def _activation_node(self) -> Node:
        width = self.down.shape[2]
        if callable(self.activation):
            return Call(partial(_activate, self.activation, width), ("gate_up",), ("gated",))
        problem = SiluProblem(dtype=self.dtype, width=width, activation=self.activation)
        return Stage(SILU_MUL, problem, ("gate_up",), ("gated",), problem.arguments)

    def usual_inputs(self, tokens: int, draw: Draw) -> list[tuple[Tensor, ...]]:
        x = draw.normal(tokens, self.in_features).to(self.dtype)
        weights, experts = draw.uniform(0, 1, tokens, self.num_experts).topk(self.top_k)
        return [(x, experts, weights.to(dtype)) for dtype in dict.fromkeys([torch.float32, self.dtype])]


def _declared(values: Tensor, scale: Tensor, block: ScaleBlock, quantize_activations: bool) -> LazyWeight:
    """A weight as the engine's layers take it, with any experts one below another."""
    n, k = values.shape[-2:]
    # The engine cuts blocks down in the same way, so both use the same verdicts and tuned winners.
    format = WeightFormat((min(block[0], n), min(block[1], k)))
    weight = Weight(format, values.view(-1, k), scale.view(-1, scale.shape[-1]))
    return LazyWeight(len(weight.values), k, format, lambda: weight, weight_only=not quantize_activations)


def _activate(activation: Callable[[Tensor], Tensor], width: int, gate_up: Tensor) -> Tensor:
    gated = activation(gate_up)
    require_shape("The activation's result", gated, (len(gate_up), width))
    return as_dense(gated.to(gate_up.dtype))
