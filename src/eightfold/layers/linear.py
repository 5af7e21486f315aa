"""Linear layers, and the binding of whatever feeds one."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.checkpoint.weight import LazyWeight, Weight, fuse
from eightfold.dispatch import Binding, Bucket, Op, Plan, Problem
from eightfold.kernels.fp8 import GROUP, Quantized
from eightfold.kernels.linear import LINEAR, LinearProblem
from eightfold.kernels.quantize import QUANTIZE, QuantizeProblem


class Linear:
    """Checkpoint modules that share an input, stacked along N so that one GEMM serves them all."""

    @classmethod
    def declare(cls, source: WeightSource, modules: dict[str, int], k: int, bias: bool) -> Self:
        """`modules` maps each module's name to its N."""
        parts = [source.linear(name, n, k) for name, n in modules.items()]
        return cls(
            parts, source.dtype, [source.tensor(f"{name}.bias", n) for name, n in modules.items() if bias]
        )

    def __init__(
        self, parts: list[LazyWeight], dtype: torch.dtype, read_biases: Sequence[Callable[[], Tensor]] = ()
    ) -> None:
        self.k, self.dtype, self._read_biases = parts[0].k, dtype, read_biases
        # A checkpoint may leave one of q, k and v unquantized. Then each gets a GEMM of its own.
        self._lazy = [fuse(parts)] if len({part.block is None for part in parts}) == 1 else parts
        self._bindings: list[list[Binding]] = []
        self.weights: list[Weight] = []
        self._biases: Sequence[Tensor | None] = [None] * len(self._lazy)

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        keep_float = len(self._lazy) > 1 or self._lazy[0].weight_only
        self._bindings = [
            [
                plan.bind(
                    LINEAR,
                    LinearProblem(
                        dtype=self.dtype,
                        tokens=bucket,
                        n=weight.n,
                        k=weight.k,
                        block=weight.block,
                        bias=bool(self._read_biases),
                        activations="float" if keep_float else "either",
                    ),
                )
                for weight in self._lazy
            ]
            for bucket in buckets
        ]

    def takes_fp8(self) -> list[bool]:
        """For each bucket, whether the bound kernel wants its input quantized."""
        return [bindings[0].kernel.takes_fp8 for bindings in self._bindings]

    def bind_producer(self, plan: Plan, plain: Op, quantizing: Op, problem: Problem) -> list[Binding]:
        """For each bucket, whichever of two ops leaves its result in the form that this layer takes."""
        return [plan.bind(quantizing if fp8 else plain, problem) for fp8 in self.takes_fp8()]

    def load(self) -> None:
        self.weights = [weight.read() for weight in self._lazy]
        if self._read_biases:
            biases = [read() for read in self._read_biases]
            self._biases = biases if len(self._lazy) > 1 else [torch.cat(biases)]

    def __call__(self, x: Tensor | Quantized, bucket: int) -> Tensor:
        outputs: list[Tensor] = [
            binding.run(x, *weight, lazy.block, bias, self.dtype)
            for binding, lazy, weight, bias in zip(
                self._bindings[bucket], self._lazy, self.weights, self._biases, strict=True
            )
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


class QuantizingLinear(Linear):
    """A linear layer whose producer cannot quantize, so it does that itself where its kernel wants it."""

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        super().bind(plan, buckets)
        problem = QuantizeProblem(dtype=self.dtype, width=self.k)
        self._quantizers = [plan.bind(QUANTIZE, problem) if fp8 else None for fp8 in self.takes_fp8()]

    def __call__(self, x: Tensor | Quantized, bucket: int) -> Tensor:
        quantizer = self._quantizers[bucket]
        return super().__call__(x if quantizer is None else quantizer.run(x, (1, GROUP)), bucket)
