"""Linear layers, and the binding of whatever feeds one."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import WeightSource
from eightfold.checkpoint.weight import LazyWeight, Weight, alike, fuse
from eightfold.dispatch import Binding, Bucket, Op, Plan, Problem
from eightfold.kernels.common.fp8 import GROUP, Quantized
from eightfold.kernels.gemm.four_bit.op import LINEAR_4BIT, FourBitProblem
from eightfold.kernels.gemm.fused import NORM_LINEAR
from eightfold.kernels.gemm.op import LINEAR, LinearProblem
from eightfold.kernels.lora.op import LORA_EXPAND
from eightfold.kernels.rowwise.op import QUANTIZE, QuantizeProblem
from eightfold.layers.lora import Lora


def _declare_bias(source: WeightSource, module: str, shard: Shard) -> Callable[[], Tensor]:
    read = source.tensor(f"{module}.bias", shard.n, rows=shard.rows)
    # Where results are summed, one rank has the bias. The others add zeros, so that all bind one problem.
    return read if shard.columns.start == 0 else lambda: read().zero_()


class Linear:
    """Checkpoint modules that share an input, stacked along N so that one GEMM serves them all."""

    quantizes = False  # its producer cannot, so it does that itself where its kernel wants it
    expand = LORA_EXPAND

    @classmethod
    def declare(cls, source: WeightSource, modules: dict[str, Shard], bias: bool) -> Self:
        """`modules` maps each module's name to this rank's area of its weight."""
        parts = [source.linear(name, *shard) for name, shard in modules.items()]
        linear = cls(
            parts, source.dtype, [_declare_bias(source, *module) for module in modules.items() if bias]
        )
        linear._modules = modules
        return linear

    def __init__(
        self, parts: list[LazyWeight], dtype: torch.dtype, read_biases: Sequence[Callable[[], Tensor]] = ()
    ) -> None:
        self.k, self.dtype, self._read_biases = parts[0].k, dtype, read_biases
        # A checkpoint may leave one of q, k and v unquantized. Then each gets a GEMM of its own.
        self._lazy = [fuse(parts)] if alike(parts) else parts
        self._bindings: dict[Bucket, list[Binding]] = {}
        self._quantizers: dict[Bucket, Binding] = {}
        self.weights: list[Weight] = []
        self._biases: Sequence[Tensor | None] = [None] * len(self._lazy)
        self._modules: dict[str, Shard] = {}
        self.lora: Lora | None = None

    def adapt(self, slots: int, rank: int) -> Lora:
        """An adapter takes unquantized activations, so the producer must leave them so."""
        self.lora, self.quantizes = Lora(self._modules, self.dtype, slots, rank, self.expand), True
        return self.lora

    def problem(self, bucket: Bucket, part: int = 0) -> LinearProblem:
        weight, keep_float = self._lazy[part], len(self._lazy) > 1 or self._lazy[0].weight_only
        problem = LinearProblem(
            dtype=self.dtype,
            tokens=bucket,
            n=weight.n,
            k=weight.k,
            block=weight.block,
            bias=bool(self._read_biases),
            activations="float" if keep_float else "either",
            constant_weight=True,
        )
        return FourBitProblem(**vars(problem), table=weight.table) if weight.table else problem

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        ops = [LINEAR_4BIT if weight.table else LINEAR for weight in self._lazy]
        self._bindings = {
            bucket: [plan.bind(op, self.problem(bucket, part)) for part, op in enumerate(ops)]
            for bucket in buckets
        }
        self._quantizers = {
            bucket: plan.bind(QUANTIZE, QuantizeProblem(dtype=self.dtype, width=self.k))
            for bucket in buckets
            if self.quantizes and self._bindings[bucket][0].kernel.takes_fp8
        }
        if self.lora:
            self.lora.bind(plan, buckets)

    def bind_fusion(self, plan: Plan, op: Op, bucket: Bucket) -> Binding | None:
        """An op that holds this GEMM, and ends with its `arguments`."""
        fusable = len(self._lazy) == 1 and not self._lazy[0].table
        return plan.bind_fusion(op, self.problem(bucket)) if fusable else None

    def bind_with_norm(self, plan: Plan, bucket: Bucket) -> Binding | None:
        fused = self.bind_fusion(plan, NORM_LINEAR, bucket)
        return None if fused and self.lora and not self.lora.bind_with_norm(plan, bucket) else fused

    def takes_fp8(self) -> dict[Bucket, bool]:
        """Whether its input must arrive quantized."""
        return {
            bucket: bindings[0].kernel.takes_fp8 and not self.quantizes
            for bucket, bindings in self._bindings.items()
        }

    def bind_producer(self, plan: Plan, plain: Op, quantizing: Op, problem: Problem) -> dict[Bucket, Binding]:
        """Whichever of two ops leaves its result in the form that this layer takes."""
        return {
            bucket: plan.bind(quantizing if fp8 else plain, problem)
            for bucket, fp8 in self.takes_fp8().items()
        }

    def load(self) -> None:
        self.weights = [weight.read() for weight in self._lazy]
        if self._read_biases:
            biases = [read() for read in self._read_biases]
            self._biases = biases if len(self._lazy) > 1 else [torch.cat(biases)]

    def arguments(self, part: int = 0) -> tuple[Any, ...]:
        """Those of the linear op, after x."""
        return *self.weights[part], self._lazy[part].coding, self._biases[part], self.dtype

    def after_norm(
        self, fused: Binding, inputs: tuple[Any, ...], bucket: Bucket, adapters: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Runs what `bind_with_norm` gave on the norm's `inputs`. Returns the result and the new residual."""
        shrunk = self.lora.shrink(inputs, bucket, adapters) if self.lora else None
        out, residual = fused.run(*inputs, *self.arguments())
        return self.lora.expand(out, shrunk, bucket, adapters) if self.lora and shrunk else out, residual

    def __call__(self, x: Tensor | Quantized, bucket: Bucket, adapters: Tensor | None = None) -> Tensor:
        shrunk = self.lora.shrink((x,), bucket, adapters) if self.lora else None
        if quantizer := self._quantizers.get(bucket):
            x = quantizer.run(x, (1, GROUP))
        outputs: list[Tensor] = [
            binding.run(x, *self.arguments(part)) for part, binding in enumerate(self._bindings[bucket])
        ]
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        return self.lora.expand(out, shrunk, bucket, adapters) if self.lora and shrunk else out


class QuantizingLinear(Linear):
    quantizes = True
