"""The mixture of experts (MoE)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.shard import ExpertsShard
from eightfold.checkpoint.source import Role, WeightSource
from eightfold.checkpoint.weight import LazyWeight
from eightfold.dispatch import Bucket
from eightfold.dispatch.chain import Call, Node, Stage
from eightfold.kernels.common.fp8 import Quantized
from eightfold.kernels.fusions import waits_for_routes
from eightfold.kernels.gemm.four_bit.gather import GATHER_COLUMNS, GatherProblem
from eightfold.kernels.moe.combine.op import COMBINE, CombineProblem, Gated
from eightfold.kernels.moe.op import GROUPED_LINEAR, GroupedProblem
from eightfold.kernels.moe.router.op import ROUTE, RouteProblem, Routes, Routing
from eightfold.kernels.rowwise.op import SILU_MUL, Activation, SiluProblem
from eightfold.layers.mlp import GatedMLP, MLPConfig, MLPNames


class MoEConfig(NamedTuple):
    experts: int
    width: int  # of one expert
    routing: Routing
    weigh_input: bool = False  # a routing weight multiplies the expert's input, and not its output
    shared_width: int = 0  # of the shared experts together
    activation: Activation = "silu"
    bias: bool = False  # the experts' projections have biases


class MoENames(NamedTuple):
    """Its modules' names in a checkpoint."""

    router: str
    experts: str
    router_bias: str | None = None  # the tensor that is added to the scores, if there is one
    shared_experts: str | None = None
    shared_gate: str | None = None  # the module whose sigmoid multiplies the shared experts' result
    input_major: bool = False  # where one tensor holds all experts, each is stored as [K, N]
    expert_scales: str | None = None  # the tensor that multiplies each expert's routing weight, if any
    interleaved: bool = False  # where one tensor holds all experts, the rows of gate and up alternate
    logit_bias: str | None = None  # the tensor that is added to the router's logits, if there is one


class Router:
    """Chooses each token's experts, as "routes"."""

    def __init__(
        self, source: WeightSource, name: str, names: MoENames, hidden: int, config: MoEConfig
    ) -> None:
        self._problem = RouteProblem(
            dtype=source.dtype,
            experts=config.experts,
            width=hidden,
            routing=config.routing,
            bias=names.router_bias is not None,
            logit_bias=names.logit_bias is not None,
            scaled=names.expert_scales is not None,
        )
        self._read_weight = source.dequantized(f"{name}.{names.router}", config.experts, hidden)

        def per_expert(tensor: str | None, role: Role = "other") -> Callable[[], Tensor] | None:
            if tensor is None:
                return None
            return source.tensor(f"{name}.{tensor}", config.experts, role=role, dtype=torch.float32)

        self._read_bias = per_expert(names.router_bias)
        self._read_logit_bias = per_expert(names.logit_bias)
        self._read_scales = per_expert(names.expert_scales, role="norm")

    def load(self) -> None:
        self._weight = self._read_weight()
        self._bias = self._read_bias() if self._read_bias else None
        self._logit_bias = self._read_logit_bias() if self._read_logit_bias else None
        self._scales = self._read_scales() if self._read_scales else None

    def stage(self, bucket: Bucket, source: str) -> Stage:
        # All buckets with an upper limit share one problem, so the kernel is compiled once for them.
        # The largest steps get their own problem, for which it uses taller tiles and sorts with more warps.
        problem = self._problem if bucket.high else replace(self._problem, tokens=bucket)
        return Stage(
            ROUTE, problem, inputs=(source,), outputs=("routes",), arguments=self._arguments, bucket=bucket
        )

    def _arguments(self, x: Tensor) -> tuple[Any, ...]:
        problem = self._problem
        private = problem.private_arguments(self._logit_bias, self._scales)
        return x, self._weight, self._bias, problem.routing, *private


class ExpertsLinear:
    """One projection of this rank's experts, as a grouped GEMM with a row for each (token, expert) pair."""

    def __init__(
        self,
        weight: LazyWeight,
        read_bias: Callable[[], Tensor] | None,
        dtype: torch.dtype,
        config: MoEConfig,
        local_experts: int,
        *,
        is_first: bool,
    ) -> None:
        self._lazy_weight = weight
        self._read_bias = read_bias
        self._local_experts = local_experts
        top_k = config.routing.top_k
        self._gather = None
        if weight.input_order:
            width = weight.input_order.width
            self._gather = GatherProblem(
                dtype=dtype, width=width, k=weight.k, top_k=top_k, x_per_token=is_first
            )
        self._problem = GroupedProblem(
            dtype=dtype,
            n=weight.n // local_experts,
            k=weight.k,
            **vars(weight.format),
            bias=read_bias is not None,
            activations="float" if weight.weight_only else "either",
            experts=config.experts,  # all ranks' experts, since their count sets how many rows each gets
            top_k=top_k,
            x_per_token=is_first and not self._gather,
            # The first projection is linear, so weighing its result is the same as weighing its input.
            weighted=is_first if config.weigh_input else not is_first,
            constant_weight=True,
        )

    def load(self) -> None:
        self.weight = self._lazy_weight.read().by_expert(self._local_experts)
        # A registered kernel takes no bias, so the argument is passed only if there is one.
        self._bias_arguments = [self._read_bias()] if self._read_bias else []
        if self._lazy_weight.input_order:
            self._input_orders = self._lazy_weight.input_order.columns.to(self.weight.values.device)

    def stages(self, bucket: Bucket, source: str, result: str, early_routes: bool = False) -> list[Stage]:
        """The grouped GEMM, after a gather of x's columns if the weight has activation order."""
        problem = replace(self._problem, tokens=bucket, early_routes=early_routes)
        if self._gather is None:
            return [Stage(GROUPED_LINEAR, problem, (source, "routes"), (result,), self._arguments)]
        gathered = f"input of {result}"
        return [
            Stage(GATHER_COLUMNS, self._gather, (source, "routes"), (gathered,), self._gather_arguments),
            Stage(GROUPED_LINEAR, problem, (gathered, "routes"), (result,), self._arguments),
        ]

    def _gather_arguments(self, x: Tensor, routes: Routes) -> tuple[Any, ...]:
        return x, self._input_orders, routes.experts

    def _arguments(self, x: Tensor | Quantized, routes: Routes) -> tuple[Any, ...]:
        row_weights = routes.weights if self._problem.weighted else None
        pairs = routes.order, routes.starts, row_weights
        return x, *self.weight.arguments, *pairs, self._problem.dtype, *self._bias_arguments


class MoE:
    """Every rank routes every token.

    A rank has a slice of every expert, or with expert parallelism some whole experts. Either way its result
    is one term of a sum over ranks.
    """

    def __init__(
        self,
        source: WeightSource,
        name: str,
        names: MoENames,
        mlp_names: MLPNames,
        hidden: int,
        config: MoEConfig,
        expert_parallel: bool,
        router_input: str = "normed",
    ) -> None:
        self._device = source.device
        self._router_input = router_input
        self.inputs = tuple(dict.fromkeys(("normed", router_input)))
        self.router = Router(source, name, names, hidden, config)
        self._own_experts = source.group.share(config.experts) if expert_parallel else None
        shard = ExpertsShard(
            total=config.experts,
            hidden=hidden,
            width=config.width,
            experts=range(config.experts) if self._own_experts is None else self._own_experts,
            channels=range(config.width) if expert_parallel else source.group.share(config.width),
        )
        experts_name = f"{name}.{names.experts}"
        gate_up, down = source.experts(
            experts_name,
            shard,
            projections=mlp_names,
            input_major=names.input_major,
            interleaved=names.interleaved,
        )
        gate_up_bias = down_bias = None
        if config.bias:
            gate_up_bias, down_bias = source.expert_biases(experts_name, shard, interleaved=names.interleaved)
        self.experts = config.experts
        self.expert_bytes = (gate_up.size(source.dtype) + down.size(source.dtype)) // config.experts
        local_experts = len(shard.experts)
        self.gate_up = ExpertsLinear(
            gate_up, gate_up_bias, source.dtype, config, local_experts, is_first=True
        )
        self.down = ExpertsLinear(down, down_bias, source.dtype, config, local_experts, is_first=False)
        width = len(shard.channels)
        self._activation = SiluProblem(dtype=source.dtype, width=width, activation=config.activation)

        self._shared = None
        if config.shared_width:
            shared_name = f"{name}.{names.shared_experts}"
            shared = MLPConfig(config.shared_width, activation=config.activation)
            self._shared = GatedMLP(source, shared_name, mlp_names, hidden, shared)
        self._read_shared_gate = None
        if config.shared_width and names.shared_gate:
            self._read_shared_gate = source.dequantized(f"{name}.{names.shared_gate}", 1, hidden)
        self.lora_targets = self._shared.lora_targets if self._shared else []
        self._combine = CombineProblem(
            dtype=source.dtype,
            width=hidden,
            top_k=config.routing.top_k,
            shared=bool(self._shared),
            gated=bool(self._read_shared_gate),
        )

    def load(self) -> None:
        self.router.load()
        self.gate_up.load()
        self.down.load()
        if self._shared:
            self._shared.load()
        if self._read_shared_gate:
            self._shared_gate = self._read_shared_gate()

    def nodes(self, bucket: Bucket) -> list[Node]:
        shared = self._shared.nodes(bucket, "shared") if self._shared else []
        combined = ["pairs", "other ranks"]
        if self._shared:
            combined += ["shared", "normed"] if self._combine.gated else ["shared"]
        gate_up = self.gate_up.stages(bucket, "normed", "gate_up")
        return [
            self.router.stage(bucket, self._router_input),
            Call(self._keep_own_experts, ("routes",), ("routes", "other ranks")),
            *gate_up,
            Stage(
                SILU_MUL, self._activation, ("gate_up", "other ranks"), ("gated",), self._activation_arguments
            ),
            *self.down.stages(
                bucket, "gated", "pairs", early_routes=waits_for_routes(gate_up[-1], self._device)
            ),
            *shared,
            Stage(COMBINE, self._combine, tuple(combined), ("hidden",), self._combine_arguments),
        ]

    def _keep_own_experts(self, routes: Routes) -> tuple[Routes, Tensor | None]:
        """With expert parallelism, also returns a mask of the pairs that go to other ranks' experts."""
        own = self._own_experts
        if own is None:
            return routes, None
        other_ranks = (routes.experts < own.start) | (routes.experts >= own.stop)
        starts = routes.starts[own.start : own.stop + 1].clone()  # the copy is aligned, as kernels need
        return routes._replace(starts=starts), other_ranks.view(-1, 1)

    def _combine_arguments(
        self,
        pairs: Tensor,
        other_ranks: Tensor | None,
        shared: Tensor | None = None,
        normed: Tensor | None = None,
    ) -> tuple[Any, ...]:
        by_token = _zero_rows(pairs, other_ranks).unflatten(0, (-1, self._combine.top_k))
        if shared is None or normed is None:
            return by_token, shared
        return by_token, Gated(shared, normed, self._shared_gate)

    def _activation_arguments(self, gate_up: Tensor, other_ranks: Tensor | None) -> tuple[Any, ...]:
        return self._activation.arguments(_zero_rows(gate_up, other_ranks))


def _zero_rows(pairs: Tensor, other_ranks: Tensor | None) -> Tensor:
    """A grouped GEMM leaves the rows of other ranks' pairs unwritten."""
    return pairs if other_ranks is None else pairs.masked_fill_(other_ranks, 0)
