"""The residual add and RMS norm."""

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch.chain import Stage
from eightfold.kernels.rowwise.op import ADD_NORM, NormProblem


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

    def stage(self) -> Stage:
        return Stage(
            ADD_NORM,
            self._problem,
            inputs=("hidden", "residual"),
            outputs=("normed", "residual"),
            arguments=lambda hidden, residual: (hidden, residual, self._weight, self._eps),
        )
