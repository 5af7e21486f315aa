"""Linear layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import WeightSource
from eightfold.checkpoint.weight import LazyWeight, alike, fuse, share_input_order, unquantized
from eightfold.dispatch import Bucket
from eightfold.dispatch.chain import Call, Node, Stage
from eightfold.kernels.common.fp8 import Quantized
from eightfold.kernels.gemm.four_bit.gather import GATHER_COLUMNS, GatherProblem
from eightfold.kernels.gemm.op import LINEAR, LinearProblem
from eightfold.kernels.gemm.weight import Weight
from eightfold.layers.lora import LinearLora


class Linear:
    """Checkpoint modules that share an input, such as q, k and v, stacked along N for one GEMM."""

    @classmethod
    def declare(
        cls,
        source: WeightSource,
        modules: Mapping[str, Shard | list[Shard]],
        bias: bool,
        quantizable: bool = True,
    ) -> Self:
        """`modules` maps each module's name to this rank's shard of its weight.

        Several shards of one module are stacked in their order. They must have the same columns.
        """
        listed = {name: own if isinstance(own, list) else [own] for name, own in modules.items()}
        weights = [
            fuse([source.linear(name, *shard, quantizable) for shard in shards])
            for name, shards in listed.items()
        ]
        read_biases = [_declare_bias(source, name, shards) for name, shards in listed.items()] if bias else []
        linear = cls(weights, source.dtype, read_biases)
        linear._modules = listed
        return linear

    @classmethod
    def declare_dequantized(cls, source: WeightSource, module: str, n: int, k: int) -> Self:
        """One whole module, which is held in the model's dtype however it is stored."""
        read = source.dequantized(module, n, k)
        linear = cls([unquantized(n, k, read)], source.dtype)
        linear._modules = {module: [Shard.of(n, k)]}
        return linear

    def __init__(
        self, weights: list[LazyWeight], dtype: torch.dtype, read_biases: Sequence[Callable[[], Tensor]] = ()
    ) -> None:
        self._dtype = dtype
        self._read_biases = read_biases
        # A checkpoint may leave one of q, k and v unquantized. Then each gets a GEMM of its own.
        self._lazy_weights = [fuse(weights)] if alike(weights) and share_input_order(weights) else weights
        self.weights: list[Weight] = []
        self._input_orders: dict[int, Tensor] = {}  # on the device, by the weight's index
        self._biases: Sequence[Tensor | None] = [None] * len(self._lazy_weights)
        self._modules: dict[str, list[Shard]] = {}
        self._lora: LinearLora | None = None

    def add_lora(self, slots: int, rank: int) -> LinearLora:
        self._lora = LinearLora(self._modules, self._dtype, slots, rank)
        return self._lora

    def load(self) -> None:
        self.weights = [weight.read() for weight in self._lazy_weights]
        for index, weight in enumerate(self._lazy_weights):
            if weight.input_order:
                device = self.weights[index].values.device
                self._input_orders[index] = weight.input_order.columns[None].to(device)
        if self._read_biases:
            biases = [read() for read in self._read_biases]
            # A lone bias is not copied, because the graphs of `eightfold.ops` look for its address.
            is_one_for_each = len(biases) == len(self.weights)
            self._biases = biases if is_one_for_each else [torch.cat(biases)]

    def nodes(self, bucket: Bucket, source: str, result: str) -> list[Node]:
        """From the value named `source` to the value named `result`."""
        if len(self._lazy_weights) == 1:
            gemms = self._gemm(0, bucket, source, result)
        else:
            parts = tuple(f"{result} {index}" for index in range(len(self._lazy_weights)))
            gemms = []
            for index, part in enumerate(parts):
                gemms += self._gemm(index, bucket, source, part)
            gemms.append(Call(lambda *columns: torch.cat(columns, dim=1), parts, (result,)))
        if self._lora is None:
            return gemms
        return [self._lora.shrink(bucket, source), *gemms, self._lora.expand(bucket, result)]

    def _gemm(self, index: int, bucket: Bucket, source: str, result: str) -> list[Node]:
        weight = self._lazy_weights[index]
        keeps_float = weight.weight_only or len(self._lazy_weights) > 1
        problem = LinearProblem(
            dtype=self._dtype,
            tokens=bucket,
            n=weight.n,
            k=weight.k,
            **vars(weight.format),
            bias=bool(self._read_biases),
            activations="float" if keeps_float else "either",
            constant_weight=True,
        )
        gemm = Stage(LINEAR, problem, (source,), (result,), partial(self._arguments, index))
        if weight.input_order is None:
            return [gemm]
        gathered = (f"input of {result}",)
        gather = GatherProblem(dtype=self._dtype, width=weight.input_order.width, k=weight.k)
        arguments = partial(self._gather_arguments, index)
        return [Stage(GATHER_COLUMNS, gather, (source,), gathered, arguments), replace(gemm, inputs=gathered)]

    def _gather_arguments(self, index: int, x: Tensor) -> tuple[Any, ...]:
        return x, self._input_orders[index], None

    def _arguments(self, index: int, x: Tensor | Quantized) -> tuple[Any, ...]:
        return x, *self.weights[index].arguments, self._biases[index], self._dtype


def _declare_bias(source: WeightSource, module: str, shards: list[Shard]) -> Callable[[], Tensor]:
    parts = [source.tensor(f"{module}.bias", shard.n, rows=shard.rows) for shard in shards]

    def read() -> Tensor:
        return torch.cat([read_part() for read_part in parts])

    if shards[0].columns.start == 0:
        return read
    # The ranks' results are summed, so only the first adds the bias. Zeros give the others the same problem.
    return lambda: read().zero_()
