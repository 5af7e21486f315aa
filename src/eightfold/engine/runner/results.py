"""A step's results, on their way from the device to the host."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.engine.logprobs import LogprobTable
from eightfold.engine.runner.sampler import PendingLogprobs
from eightfold.engine.sequence import Sequence


class Output(NamedTuple):
    """What a step yields for one sequence."""

    sequence: Sequence
    tokens: list[int]  # its accepted drafts, and then one more. A token is -1 if its logits are not finite
    logprobs: list[LogprobTable | None]  # one for each token
    proposed: int = 0  # how many drafts it had that could have been accepted


class StepResults(NamedTuple):
    outputs: list[Output]
    prompt_logprobs: list[tuple[Sequence, LogprobTable]]


@dataclass
class LaunchedStep:
    """A step whose results are being copied to the host."""

    sequences: list[Sequence]  # those that sample
    num_draft_tokens: int  # that it verifies for each
    tokens: Tensor | None = None  # these two are those of `Samples`
    draft_counts: Tensor | None = None
    logprobs: list[PendingLogprobs] = field(default_factory=list)
    prompt_logprobs: list[tuple[Sequence, PendingLogprobs]] = field(default_factory=list)
    done: torch.cuda.Event | None = None

    def read(self) -> StepResults:
        """Waits for the device to finish the step."""
        if self.done is not None:
            self.done.synchronize()
        prompt_logprobs = [(sequence, pending.to_table()) for sequence, pending in self.prompt_logprobs]
        return StepResults(self._outputs(), prompt_logprobs)

    def _outputs(self) -> list[Output]:
        tokens = [] if self.tokens is None else self.tokens.tolist()
        logprobs: list[LogprobTable | None] = [None] * len(tokens)
        for pending in self.logprobs:
            table = pending.to_table()
            for index, row in enumerate(pending.rows):
                logprobs[row] = table.row(index)
        padded_batch = len(tokens) // (1 + self.num_draft_tokens)
        proposed = accepted = [0] * padded_batch
        if self.draft_counts is not None:
            proposed, accepted = self.draft_counts.tolist()
        outputs = []
        for index, sequence in enumerate(self.sequences):
            rows = slice(index, (1 + accepted[index]) * padded_batch, padded_batch)
            outputs.append(Output(sequence, tokens[rows], logprobs[rows], proposed[index]))
        return outputs
