"""What the engine asks of a speculative method.

In every step, `observe` follows the target's forward pass, and `propose` follows sampling. Both are captured
in CUDA graphs and run on every rank, so neither may read a tensor on the host. Whatever the first leaves for
the second must be in a buffer from `allocate`.

On Hopper, a kernel may start before the one ahead of it has ended (programmatic dependent launch), and read
lengths and page tables at once. The embedding is launched without that overlap. So every pass of a draft must
begin with the embedding, or a kernel could read those inputs while `make_step` is still writing them.

A *draft token* is one guessed token, and a *draft* is those of one sequence in one step.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from eightfold.dispatch import Plan
from eightfold.kernels.rowwise.op import TokenIds
from eightfold.layers.step import Step
from eightfold.models.block import Mixer

NO_DRAFT = -1  # is never accepted


class TargetPass(NamedTuple):
    """A step that the target has just run, with its rows of padding and of drafts that may be rejected.

    Unless its phase is MIXED, every sequence in it samples.
    """

    token_ids: TokenIds
    next_token_ids: TokenIds  # each row's successor. For a row that samples, it is an arbitrary token
    hidden: Tensor  # the target's result, after its last norm
    step: Step  # with the draft's caches, and no adapters


class MakeStep(Protocol):
    def __call__(self, token_ids: Tensor, offset: int, causal: bool = True) -> tuple[TokenIds, Step]:
        """The inputs of a pass over `token_ids` [sequences, n], at the positions from `lengths + offset` on.

        `offset` is at least -1, and `offset + n` at most the draft's length plus 1. With n of 1 the phase
        is DECODE, and otherwise VERIFY. Unless it is `causal`, each row sees all n.
        """


class DraftBatch(NamedTuple):
    """The sequences that have just sampled, and then padding. Each tensor is int32 [sequences]."""

    slots: Tensor  # all padding shares a spare one
    token_ids: Tensor  # the newest token, which the target has not run yet
    lengths: Tensor  # that token's position; 0 for padding
    rows: Tensor  # the row of the `TargetPass` that it was sampled from, which is at the position before
    make_step: MakeStep


class AuxHiddenStates:
    """The target's hidden states that a draft reads: its residual stream at the input of each of `layers`.

    In a model of L layers, the index L stands for the output of the last layer, before the final norm.
    """

    def __init__(self, layers: Sequence[int], hidden: int) -> None:
        self.layers = layers
        self.width = len(layers) * hidden

    def allocate(self, max_tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self._joined = torch.zeros((max_tokens, self.width), dtype=dtype, device=device)

    def keep(self, layer: int, stream: Tensor) -> Tensor:
        """The target calls this during its forward pass."""
        columns = self.joined(len(stream)).chunk(len(self.layers), dim=1)
        for aux_layer, own_columns in zip(self.layers, columns, strict=True):
            if aux_layer == layer:
                own_columns.copy_(stream)
        return stream

    def joined(self, tokens: int) -> Tensor:
        """The streams of the last forward pass, side by side."""
        return self._joined[:tokens]


class Proposer(ABC):
    """Making one declares its weights, and reads none."""

    size = 0  # of its own weights, in bytes
    bytes_per_token = 0  # of the buffers that have a row for each token of a step
    mixers: Sequence[Mixer] = ()  # their caches share the target's page tables
    aux_hidden_states: AuxHiddenStates | None = None

    @abstractmethod
    def bind(self, plan: Plan, max_tokens: int, max_rows: int) -> None:
        """`observe` gets up to `max_tokens` rows, and a pass of `propose` up to `max_rows`."""

    def load(self, context: int) -> None:  # noqa: B027
        """Reads the weights. The target's are loaded already."""

    def allocate(self, slots: int, max_tokens: int, context: int) -> None:  # noqa: B027
        """Makes the buffers that last from call to call."""

    def admit(self, slot: int, token_ids: Tensor) -> None:  # noqa: B027
        """Gives all the tokens of a sequence before its first `propose` in a slot. Only rank 0 gets this."""

    def observe(self, target: TargetPass) -> None:  # noqa: B027
        """Brings the draft's caches up to date. Tokens from the prefix cache are never observed again."""

    def catch_up(self, token_ids: TokenIds, step: Step) -> None:  # noqa: B027
        """Writes the draft's caches for a MIXED step of tokens that it has skipped.

        Only a method that `SpeculativeConfig.draft_falls_behind` gets this, before a step that drafts.
        """

    @abstractmethod
    def propose(self, batch: DraftBatch, count: int) -> Tensor:
        """int32 [sequences, count]: target token ids, or NO_DRAFT. It is called with a count of 0 too."""
