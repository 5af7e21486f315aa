"""The canary's check of the code between kernels.

A kernel and its reference get the same arguments, so comparing them cannot show that those were the wrong
ones. Two things can: the residual stream must be unbroken, and each fusion must give about the same result
as the stages that it replaces.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from eightfold.dispatch import Binding, Plan, Run
from eightfold.dispatch.chain import Link, Stage, store
from eightfold.dispatch.trial.compare import same_bits
from eightfold.engine.runner.shapes import Shape
from eightfold.engine.startup.canary.findings import Findings
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import Quantized, dequantize
from eightfold.models.decoder import Decoder

# Of a row's norm. Rounding to FP8 moves a row by a few hundredths, and a wrong argument by far more.
_TOLERANCE = 0.3


class WiringCheck:
    def __init__(
        self, model: Decoder, plan: Plan, findings: Findings, forward: Callable[[Shape], Tensor]
    ) -> None:
        self._model = model
        self._plan = plan
        self._findings = findings
        self._forward = forward
        self._checked: set[Binding] = set()
        self._newest_residual: Tensor | None = None

    def run(self, shape: Shape) -> None:
        """Runs the step that the buffer holds, if it has a kernel that no earlier step had."""
        links = [link for link in self._model.links(shape.tokens, shape.phase) if link.binding]
        checked_here = all(link.binding in self._checked for link in links)
        # A step holds collectives, so either all ranks run it or none does.
        checked_on_each_rank = self._findings.control.exchange(checked_here)
        if all(checked_on_each_rank):
            return
        fusions = {link: link.run for link in links if link.stage and link.stage.parts}
        for link, run in fusions.items():
            link.run = partial(self._compare_with_parts, link, run)
        self._newest_residual = None
        try:
            with self._plan.wrapped(partial(self._follow_residual, {link.binding for link in fusions})):
                self._forward(shape)
        finally:
            for link, run in fusions.items():
                link.run = run
        self._checked.update(link.binding for link in links if link.binding)

    def _follow_residual(
        self, fusions: set[Binding | None], binding: Binding, run: Run, *arguments: Any
    ) -> Any:
        place = binding.op.residual
        if place is None:
            return run(*arguments)
        if self._newest_residual is not None and not same_bits(
            arguments[place.argument], self._newest_residual
        ):
            if binding not in fusions or binding.is_last_resort:
                raise EightfoldError(
                    f"Refusing to start: the model gives {binding.op.name} a stale residual. This is a fault "
                    "in Eightfold. Please report it with the output of `eightfold doctor`."
                )
            self._findings.report(binding, "is given a stale residual.")
        result = run(*arguments)
        self._newest_residual = result[place.result]
        return result

    def _compare_with_parts(self, link: Link, run: Run, *inputs: Any) -> Any:
        """Each fusion is compared once, in the first layer that has it."""
        result = run(*inputs)
        assert link.binding is not None and link.stage is not None
        if link.binding in self._checked or link.binding.is_last_resort:
            return result
        self._checked.add(link.binding)
        fused: dict[str, Any] = {}
        store(fused, link.outputs, result)
        unfused = _run_parts(link.stage, inputs)
        for name in link.outputs:
            if name in unfused and _differs(fused[name], unfused[name]):
                self._findings.report(link.binding, f'computes "{name}" differently from the unfused ops.')
        return result


def _run_parts(fusion: Stage, inputs: tuple[Any, ...]) -> dict[str, Any]:
    """The values after each of its parts has run on its reference."""
    values = dict(zip(fusion.inputs, inputs, strict=True))
    for part in fusion.parts:
        arguments = part.arguments(*[values[name] for name in part.inputs])
        store(values, part.outputs, part.op.reference(*arguments))
    return values


def _differs(fused: Any, unfused: Any) -> bool:
    """Whether most rows are far apart, as a wrong argument leaves them. Only activations are compared."""
    if isinstance(unfused, Quantized):
        return _differs(dequantize(*fused), dequantize(*unfused))
    if not isinstance(unfused, Tensor):
        return False
    sizes = unfused.float().norm(dim=1)
    errors = (fused.float() - unfused.float()).norm(dim=1)
    in_use = sizes > 0  # the rows of padding, and of other ranks' experts, are zero
    far_apart = in_use & (errors > _TOLERANCE * sizes)
    return int(far_apart.sum()) > int(in_use.sum()) / 2
