"""The ops that turn a model's logits into tokens, each with its kernel."""

from typing import NamedTuple

from torch import Tensor

from eightfold.dispatch import Binding, Draw, Plan
from eightfold.kernels.sampling.logprobs import op as logprobs_op
from eightfold.kernels.sampling.op import ARGMAX, LogitsProblem
from eightfold.kernels.sampling.sample import op as sample_op

_EXERCISED_ROWS = 8


class SamplingOps(NamedTuple):
    argmax: Binding
    sample: Binding
    logprobs: Binding

    @staticmethod
    def bind(plan: Plan, problem: LogitsProblem) -> "SamplingOps":
        return SamplingOps(
            *(plan.bind(op, problem) for op in (ARGMAX, sample_op.SAMPLE, logprobs_op.LOGPROBS))
        )

    def exercise(self, logits: Tensor) -> None:
        """Runs each kernel on these logits with made-up settings, for the warm-up and for the canary."""
        self.argmax.run(logits)
        draw = Draw(0, logits.device)
        self.sample.run(*sample_op.arguments_for(logits[:_EXERCISED_ROWS], draw))
        self.logprobs.run(*logprobs_op.arguments_for(logits[:_EXERCISED_ROWS], draw))
