"""The canary's check of the code between kernels.

A kernel and its reference get the same arguments, so comparing them cannot show that a layer passed the wrong
ones. Two things can: the residual stream must be unbroken, and a block must give about the same result with
its fusions as without them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Binding, Kernel, Op, Plan, Problem, Run
from eightfold.dispatch.op import no_objections
from eightfold.dispatch.plan import REFERENCE
from eightfold.dispatch.trial.compare import same_bits
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.step_buffer import Shape
from eightfold.engine.startup.canary.findings import Findings
from eightfold.errors import EightfoldError
from eightfold.kernels.gemm.op import BUCKETS, bucket_index, bucket_of
from eightfold.layers.attention import Step
from eightfold.layers.combine import ExpertRows
from eightfold.layers.moe import MoE
from eightfold.models.block import Block
from eightfold.models.decoder import Decoder

# Of what attention or the MLP adds to a row. Only the fused side has FP8 activations, which move it by a few
# hundredths. A wrong argument moves it by about its own size.
_TOLERANCE = 0.3
# Rounding can send one token to other experts, but not each of this many.
_FEWEST_ROUTED_TOKENS = 4


class _UnfusedPlan(Plan):
    """Binds every op to its reference, and no fusion."""

    def bind(self, op: Op, problem: Problem) -> Binding:
        binding = Binding(op, problem, Kernel(REFERENCE, no_objections, lambda *_: op.reference), {})
        binding.run = op.reference
        return binding

    def bind_fusion(self, op: Op, problem: Problem) -> None:
        return None


@dataclass
class _BlockCall:
    block: Block
    arguments: tuple[Any, ...]
    result: tuple[Tensor | ExpertRows, Tensor]
    fusions: list[Binding] = field(default_factory=list)  # those that ran inside it


class WiringCheck:
    def __init__(
        self,
        model: Decoder,
        plan: Plan,
        limits: Limits,
        findings: Findings,
        forward: Callable[[Shape], Tensor],
    ) -> None:
        self._model, self._plan, self._findings, self._forward = model, plan, findings, forward
        self._buckets = BUCKETS[: bucket_index(limits.tokens) + 1]
        self._paths_checked: set[object] = set()

    def run(self, shape: Shape, tokens: int) -> None:
        """Checks the step that the buffer holds, whose rows after the first `tokens` are padding."""
        path = bucket_of(shape.tokens), shape.decode_only, tokens >= _FEWEST_ROUTED_TOKENS
        if path in self._paths_checked:
            return
        self._paths_checked.add(path)
        for call in self._trace(shape):
            # Blocks hold collectives, so all ranks run one again or none does.
            if not any(self._findings.control.exchange(bool(call.fusions))):
                continue
            part = _differing_part(call, self._run_unfused(call), tokens)
            if part and call.fusions:
                self._findings.report(
                    call.fusions[0], f"is in a block whose {part} gives another result without fusions."
                )

    def _trace(self, shape: Shape) -> list[_BlockCall]:
        """Runs the step while following its residual stream. Returns the call of one block of each kind."""
        calls: list[_BlockCall] = []
        fusions: list[Binding] = []
        newest: tuple[Binding, Tensor] | None = None  # the residual, and the kernel that gave it

        def follow(binding: Binding, run: Run, *arguments: Any) -> Any:
            nonlocal newest
            if _is_fusion(binding):
                fusions.append(binding)
            # With sequence parallelism, some additions to the residual are no kernel's.
            if binding.op.residual is None or self._model.split.sequence:
                return run(*arguments)
            if newest and not same_bits(arguments[binding.op.residual.argument], newest[1]):
                self._report_dropped_residual(newest[0])
            result = run(*arguments)
            newest = binding, result[binding.op.residual.result]
            return result

        def recording(block: Block) -> Any:
            def call(*arguments: Any) -> Any:
                fusions.clear()
                result = block(*arguments)
                calls.append(_BlockCall(block, arguments, result, list(fusions)))
                return result

            return call

        blocks, chosen = self._model.blocks, _first_of_each_kind(self._model)
        self._model.blocks = [recording(block) if block in chosen else block for block in blocks]
        try:
            with self._plan.wrapped(follow):
                self._forward(shape)
        finally:
            self._model.blocks = blocks
        return calls

    def _report_dropped_residual(self, source: Binding) -> None:
        if not _is_fusion(source):
            raise EightfoldError(
                f"Refusing to start: the model drops the residual that {source.op.name} gives. "
                "This is a fault in Eightfold. Please report it with the output of `eightfold doctor`."
            )
        self._findings.report(source, "gives a residual that the model drops.")

    def _run_unfused(self, call: _BlockCall) -> tuple[Tensor | ExpertRows, Tensor]:
        call.block.bind(_UnfusedPlan(self._plan.device, tuned=False), self._buckets)
        try:
            return call.block(*call.arguments)
        finally:
            call.block.bind(self._plan, self._buckets)


def _is_fusion(binding: Binding) -> bool:
    """Whether a layer takes another path when this kernel is set aside."""
    return bool(binding.op.parts) and not binding.op.unfused and not binding.is_last_resort


def _first_of_each_kind(model: Decoder) -> list[Block]:
    """Blocks run the same code if they have the same traits, and follow the same kind of MLP."""
    first: dict[object, Block] = {}
    mlp_before = None
    for block, traits in zip(model.blocks, model.config.layers, strict=True):
        first.setdefault((traits, mlp_before), block)
        mlp_before = traits.mlp
    return list(first.values())


def _differing_part(call: _BlockCall, unfused: tuple[Tensor | ExpertRows, Tensor], tokens: int) -> str | None:
    """A wrong argument spoils every row, so a part differs only if all of its rows do."""
    x, residual, step, *_ = call.arguments
    block_input = _rows(x, step, tokens) + _rows(residual, step, tokens)
    fused_mlp, fused_residual = (_rows(part, step, tokens) for part in call.result)
    plain_mlp, plain_residual = (_rows(part, step, tokens) for part in unfused)

    rounding = 4 * torch.finfo(residual.dtype).eps * plain_residual.norm(dim=1)
    allowed = _TOLERANCE * (plain_residual - block_input).norm(dim=1) + rounding
    if ((fused_residual - plain_residual).norm(dim=1) > allowed).all():
        return "attention"
    if isinstance(call.block.mlp, MoE) and tokens < _FEWEST_ROUTED_TOKENS:
        return None
    if ((fused_mlp - plain_mlp).norm(dim=1) > _TOLERANCE * plain_mlp.norm(dim=1)).all():
        return "MLP"
    return None


def _rows(hidden: Tensor | ExpertRows, step: Step, tokens: int) -> Tensor:
    """A hidden state as float32 [tokens, hidden], whatever form it travels in."""
    if isinstance(hidden, ExpertRows):
        routed = hidden.pairs.float().sum(dim=1)
        hidden = routed if hidden.shared is None else routed + hidden.shared
    if step.pieces:
        hidden = step.pieces.gather(hidden)
    return hidden[:tokens].float()
