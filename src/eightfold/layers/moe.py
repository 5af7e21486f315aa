"""The mixture of experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.checkpoint.weight import LazyWeight
from eightfold.dispatch import Binding, Bucket, Op, Plan
from eightfold.kernels.common.fp8 import GROUP, Quantized
from eightfold.kernels.gemm.four_bit.op import GROUPED_LINEAR_4BIT, GroupedFourBitProblem
from eightfold.kernels.gemm.fused import GROUPED_GATED_LINEAR, GROUPED_GATED_LINEAR_QUANTIZE
from eightfold.kernels.moe.op import GROUPED_LINEAR, CombineProblem, GroupedProblem
from eightfold.kernels.moe.router.fused import NORM_ROUTE, NormRouteProblem, Routed
from eightfold.kernels.moe.router.op import ROUTE, RouteProblem, Routes, Routing
from eightfold.kernels.rowwise.op import QUANTIZE, SILU_MUL, SILU_MUL_QUANTIZE, QuantizeProblem, SiluProblem
from eightfold.layers.combine import ExpertRows
from eightfold.layers.mlp import GatedMLP, MLPConfig
from eightfold.layers.norm import AddNorm


class MoEConfig(NamedTuple):
    experts: int
    width: int
    routing: Routing
    router_name: str = "gate"
    router_bias: bool = False
    weigh_input: bool = False  # a routing weight multiplies the expert's input, and not its output
    shared_name: str = ""
    shared_width: int = 0
    input_major: bool = False  # where all experts are stored in one tensor


class _Experts:
    """One projection of `count` experts. Its problem has all the mixture's, which set each one's rows."""

    def __init__(
        self, weight: LazyWeight, dtype: torch.dtype, traits: MoEConfig, count: int, first: bool
    ) -> None:
        self._count = count
        self._lazy, self._dtype, self._traits, self._first = weight, dtype, traits, first
        # The first projection is linear, so weighing its result is weighing its input.
        self._weighted = traits.weigh_input == first
        self._bindings: dict[Bucket, Binding] = {}

    def _problem(self, bucket: Bucket) -> GroupedProblem:
        lazy, traits = self._lazy, self._traits
        return GroupedProblem(
            dtype=self._dtype,
            tokens=bucket,
            n=lazy.n // self._count,
            k=lazy.k,
            block=lazy.block,
            activations="float" if lazy.weight_only else "either",
            experts=traits.experts,
            top_k=traits.routing.top_k,
            x_per_token=self._first,
            weighted=self._weighted,
        )

    def bind(self, plan: Plan, bucket: Bucket, fusion: Op | None = None) -> Binding:
        """Binds the `fusion` if a kernel serves it, and else the GEMM alone."""
        problem = self._problem(bucket)
        if table := self._lazy.table:
            binding = plan.bind(GROUPED_LINEAR_4BIT, GroupedFourBitProblem(**vars(problem), table=table))
        else:
            binding = (fusion and plan.bind_fusion(fusion, problem)) or plan.bind(GROUPED_LINEAR, problem)
        self._bindings[bucket] = binding
        return self._bindings[bucket]

    def load(self) -> None:
        self.weight = [
            None if part is None else part.unflatten(0, (self._count, -1)) for part in self._lazy.read()
        ]

    def __call__(self, x: Tensor | Quantized, routes: Routes, bucket: Bucket) -> Tensor:
        weights = routes.weights if self._weighted else None
        run = self._bindings[bucket].run
        out: Tensor = run(
            x, *self.weight, self._lazy.coding, routes.order, routes.starts, weights, self._dtype
        )
        return out


class _Router:
    """The norm and the routing, in one kernel where there is one."""

    def __init__(self, source: WeightSource, name: str, traits: MoEConfig, norm: AddNorm) -> None:
        width, self._norm = norm.problem.width, norm
        self._problem = RouteProblem(
            dtype=source.dtype,
            experts=traits.experts,
            width=width,
            routing=traits.routing,
            bias=traits.router_bias,
        )
        self._read_weight = source.decoded(name, traits.experts, width)
        self._read_bias = None
        if traits.router_bias:
            self._read_bias = source.tensor(
                f"{name}.e_score_correction_bias", traits.experts, dtype=torch.float32
            )

    def bind(self, plan: Plan, quantizes: dict[Bucket, bool]) -> None:
        problem, self._quantizes = self._problem, quantizes
        self._fused, self._route = {}, {}
        for bucket, wanted in quantizes.items():
            fused = NormRouteProblem(**vars(replace(problem, tokens=bucket)), quantizes=wanted)
            self._fused[bucket] = plan.bind_fusion(NORM_ROUTE, fused)
            if not self._fused[bucket]:
                self._norm.bind(plan)
                self._route[bucket] = plan.bind(
                    ROUTE, problem if bucket.high else replace(problem, tokens=bucket)
                )
                if wanted:
                    self._quantize = plan.bind(
                        QUANTIZE, QuantizeProblem(dtype=problem.dtype, width=problem.width)
                    )

    def load(self) -> None:
        self._norm.load()
        self._weights = self._read_weight(), self._read_bias() if self._read_bias else None

    def __call__(self, x: Tensor, residual: Tensor, bucket: Bucket) -> Routed:
        norm, routing, quantizes = self._norm, self._problem.routing, self._quantizes[bucket]
        if fused := self._fused[bucket]:
            routed: Routed = fused.run(x, residual, norm.weight, norm.eps, *self._weights, routing, quantizes)
            return routed
        x, residual = norm(x, residual)
        quantized = self._quantize.run(x, (1, GROUP)) if quantizes else None
        return Routed(x, quantized, residual, self._route[bucket].run(x, *self._weights, routing))


class MoE:
    """A block's experts, with the norm before them.

    Every rank routes every token. It has a slice of every expert, or some `whole_experts`.
    """

    def __init__(
        self,
        source: WeightSource,
        name: str,
        hidden: int,
        traits: MoEConfig,
        norm: AddNorm,
        whole_experts: bool,
    ) -> None:
        self._dtype = source.dtype
        self.router = _Router(source, f"{name}.{traits.router_name}", traits, norm)
        self._own = source.group.share(traits.experts) if whole_experts else None
        channels = None if whole_experts else source.group.share(traits.width)
        gate_up, down = source.experts(
            f"{name}.experts", traits.experts, hidden, traits.width, self._own, channels, traits.input_major
        )
        self._width, count = down.k, len(self._own) if self._own else traits.experts
        self.experts = traits.experts
        self.expert_bytes = (gate_up.size(source.dtype) + down.size(source.dtype)) // traits.experts
        self.gate_up, self.down = (
            _Experts(gate_up, source.dtype, traits, count, True),
            _Experts(down, source.dtype, traits, count, False),
        )
        self._shared = None
        if traits.shared_width:
            self._shared = GatedMLP(
                source, f"{name}.{traits.shared_name}", hidden, MLPConfig(traits.shared_width)
            )
        self.adaptable = self._shared.adaptable if self._shared else []
        self.result = CombineProblem(
            dtype=source.dtype, width=hidden, top_k=traits.routing.top_k, shared=bool(self._shared)
        )

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        self._shared_takes_fp8 = dict.fromkeys(buckets, False)
        if self._shared:
            self._shared.bind(plan, buckets)
            self._shared_takes_fp8 = self._shared.first.takes_fp8()
        self._experts_take_fp8, self._silu = {}, {}
        for bucket in buckets:
            fp8 = self.down.bind(plan, bucket).kernel.takes_fp8
            first = self.gate_up.bind(
                plan, bucket, GROUPED_GATED_LINEAR_QUANTIZE if fp8 else GROUPED_GATED_LINEAR
            )
            if first.op in (GROUPED_LINEAR, GROUPED_LINEAR_4BIT):
                silu = SiluProblem(dtype=self._dtype, width=self._width)
                self._silu[bucket] = plan.bind(SILU_MUL_QUANTIZE if fp8 else SILU_MUL, silu)
            self._experts_take_fp8[bucket] = first.kernel.takes_fp8
        self.router.bind(plan, {b: self._experts_take_fp8[b] or self._shared_takes_fp8[b] for b in buckets})

    def load(self) -> None:
        self.router.load()
        self.gate_up.load()
        self.down.load()
        if self._shared:
            self._shared.load()

    def __call__(
        self, x: Tensor, residual: Tensor, bucket: Bucket, adapters: Tensor | None = None
    ) -> tuple[ExpertRows, Tensor]:
        """Returns the experts' rows, which the next norm sums, and `x + residual`."""
        x, quantized, residual, routes = self.router(x, residual, bucket)
        fp8, silu = quantized or x, self._silu.get(bucket)
        others = None
        if own := self._own:
            # The GEMMs leave the rows of other ranks' pairs unwritten. The copy aligns `starts`.
            others = ((routes.experts < own.start) | (routes.experts >= own.stop)).view(-1, 1)
            routes = routes._replace(starts=routes.starts[own.start : own.stop + 1].clone())
        gate_up = self.gate_up(fp8 if self._experts_take_fp8[bucket] else x, routes, bucket)
        gated = silu.run(_zeroed(gate_up, others)) if silu else gate_up
        pairs = _zeroed(self.down(gated, routes, bucket), others)
        shared = None
        if self._shared:
            shared = self._shared(fp8 if self._shared_takes_fp8[bucket] else x, bucket, adapters)
        return ExpertRows(pairs.unflatten(0, routes.experts.shape), shared), residual


def _zeroed(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.masked_fill_(rows, 0)
