"""RMS norms, and the residual add."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch.chain import Stage
from eightfold.kernels.rowwise.op import ADD_NORM, NORM, NormProblem, PlainNormProblem


class Norm:
    """A norm that leaves the residual stream alone. `read_weight` comes from the `WeightSource`."""

    def __init__(
        self, source: WeightSource, read_weight: Callable[[], Tensor], width: int, eps: float
    ) -> None:
        self._read_weight = read_weight
        self._problem = PlainNormProblem(dtype=source.dtype, width=width)
        self._eps = eps

    def load(self) -> None:
        self._weight = self._read_weight()

    def stage(self, source: str, result: str, addend: str | None = None) -> Stage:
        """The value named `addend`, if there is one, is added after the norm."""
        return Stage(
            NORM,
            replace(self._problem, adds=addend is not None),
            inputs=(source, addend) if addend else (source,),
            outputs=(result,),
            arguments=lambda x, other=None: (x, self._weight, self._eps, other),
        )


class OutputNorm:
    """The norm of a mixer's or an FFN's result. The `AddNorm` after it computes it, with its own epsilon.

    `scale_name` names a stored number that multiplies the residual stream once the result is added.
    """

    def __init__(
        self, source: WeightSource, name: str, width: int, zero_centered: bool, scale_name: str | None
    ) -> None:
        self._read_weight = source.norm(name, width, zero_centered)
        self._read_scale = source.tensor(scale_name, 1, role="norm") if scale_name else None
        self.is_scaled = scale_name is not None

    def load(self) -> None:
        self.weight = self._read_weight()
        self.scale = self._read_scale() if self._read_scale else None


class AddNorm:
    """Adds "hidden" to "residual", and gives the norm of the sum as "normed"."""

    def __init__(
        self, source: WeightSource, name: str, width: int, eps: float, zero_centered: bool = False
    ) -> None:
        self._read_weight = source.norm(name, width, zero_centered)
        self._problem = NormProblem(dtype=source.dtype, width=width)
        self._eps = eps

    def load(self) -> None:
        self._weight = self._read_weight()

    def stage(self, output_norm: OutputNorm | None = None) -> Stage:
        """`output_norm` is that of the layer that made "hidden"."""
        problem = self._problem
        if output_norm:
            problem = replace(problem, output_norm=True, scaled=output_norm.is_scaled)

        def arguments(hidden: Tensor, residual: Tensor) -> tuple[Any, ...]:
            usual = hidden, residual, self._weight, self._eps
            return (*usual, output_norm.weight, output_norm.scale) if output_norm else usual

        return Stage(ADD_NORM, problem, ("hidden", "residual"), ("normed", "residual"), arguments)
