"""One stream of tokens, as the scheduler and the runner see it."""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eightfold.config.sampling_params import SamplingParams
from eightfold.engine.constraint import Constraint

NULL_STATE = -1  # the page that reads as zeros, and drops what is written to it


@dataclass(slots=True)
class PageTable:
    """A sequence's pages in one cache group. All of a sequence's tables are equally long."""

    pages: "array[int]"
    first: int = 0  # the entries before this one are the null page
    offered: int = 0  # how many entries were offered to the prefix cache
    sent: int = 0  # the entries before this one are the same in the device's table


@dataclass(slots=True)
class StateTable:
    """A sequence's pages of recurrent state."""

    source: int = NULL_STATE  # its step reads this page,
    target: int = NULL_STATE  # and writes this one
    borders: list[int] = field(default_factory=list)  # where its chunks end for a snapshot, in order
    output_snapshot: bytes = b""  # the digest of the latest snapshot within its output


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]  # the prompt, then the output as far as the host has seen it
    max_length: int
    params: SamplingParams = field(default_factory=SamplingParams)
    seed: int | None = None
    stop_ids: frozenset[int] = frozenset()
    prompt_logprobs_left: range = range(0)  # the positions that are wanted and not yet scheduled
    constraint: Constraint | None = None
    salt: bytes = b""  # only sequences with the same salt share cached pages
    adapter: Any = None  # a LoRA `Adapter`. Its type needs torch, which the scheduler must not import
    priority: int = 0  # as in vLLM, a lower value is more urgent

    prompt_length: int = field(init=False)
    # These two count every draft of a launched step as accepted, until its results are read.
    pending: int = 0  # tokens that launched steps will sample, whose ids only the device knows yet
    computed: int = 0  # tokens whose keys and values are in the cache, or will be when launched steps end
    unconfirmed: int = 0  # how many such drafts there are
    held_draft_tokens: int = 0  # that its slot holds for its next step
    draft_computed: int = 0  # a draft model's cache has at least this many of its tokens
    slot: int = 0  # while it runs: its row in the device's tables
    settings_sent: bool = False  # whether that slot has its sampling settings
    tokens_sent: bool = False  # whether the proposer of drafts has its tokens, for that slot
    cached_tokens: int | None = None  # prompt tokens that came from the prefix cache
    admitted: float | None = None  # when it first ran, by the monotonic clock
    arrival: int = 0  # how many sequences came before it
    # While it waits for a LoRA slot: the last `arrival` that may overtake it.
    last_overtaker: int | None = None
    adapter_slot: int = -1  # its LoRA slot in the latest step that it is in
    tables: list[PageTable] = field(default_factory=list)  # while it runs, one for each group of tokens
    state: StateTable | None = None  # while it runs, if the model has recurrent layers
    digests: list[bytes] = field(default_factory=list)  # hash of each full page and all pages before it

    def __post_init__(self) -> None:
        self.prompt_length = len(self.token_ids)

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.pending


class Chunk(NamedTuple):
    """One sequence's share of a step, as in chunked prefill: its tokens from `start` up to `stop`."""

    sequence: Sequence
    start: int
    stop: int
    samples: bool  # it reaches the sequence's end, so it yields a token
    prompt_logprobs: range = range(0)  # the positions whose logprobs it yields
    num_draft_tokens: int = 0  # how many of its last rows are draft tokens
    accept_limit: int = 0  # the most of those that may be accepted
    catch_up: range = range(0)  # the positions that a draft model must run before this step
