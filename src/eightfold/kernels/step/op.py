"""`prepare_step` turns the scheduler's choices into the model's inputs, from tables that stay on the device.

It is the barrier of dependent launch: the embedding, which follows it, is launched without overlap. So no
later kernel starts before it has ended, and each may read lengths and page tables before its own wait.
"""

import random
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.attention.kv_cache import PAGE_SIZE
from eightfold.kernels.common.contracts import triton_objections
from eightfold.kernels.common.fp8 import cdiv

PADDING = -1  # in place of a slot
FROM_DEVICE = -1  # in place of a start

_TRIAL_SEQUENCES = 40
_TRIAL_START = 9000
_TRIAL_DRAFTS = 2


@dataclass(frozen=True, kw_only=True)
class StepProblem(Problem):
    groups: int  # cache groups that hold tokens

    def describe(self) -> str:
        return f"{self.groups} cache group{'s' * (self.groups > 1)}"


class SlotTables(NamedTuple):
    """What the device knows of each running sequence, in the sequence's slot. All are int32."""

    lengths: Tensor  # [slots]: its tokens in the cache
    next_tokens: Tensor  # [slots, 1 + most drafts]: its latest sample, then its drafts; -1 where it has none
    pages: Tensor  # [groups, slots, most pages]: its page tables


class Schedule(NamedTuple):
    """What the host says of a step of S sequences. All are int32.

    Sequence s brings the end of its page table in group g up to date: with i = s * groups + g, the table gets
    `entries[entry_start[i] : entry_start[i + 1]]` from index `first_entries[i]` on.
    """

    query_start: Tensor  # [S + 1]: sequence s owns rows query_start[s] up to query_start[s + 1]
    slots: Tensor  # [S], or PADDING
    # [S]: the position of its first row. With FROM_DEVICE that is its slot's length, and its rows take the
    # slot's next tokens, which the host has not read.
    starts: Tensor
    token_ids: Tensor  # [tokens]
    first_entries: Tensor  # [S * groups]
    entry_start: Tensor  # [S * groups + 1]
    entries: Tensor


class StepInputs(NamedTuple):
    """All are int32. Padding has -1 for a cache slot, and 0 for all else."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    cache_slots: Tensor  # [groups, tokens]: where in the KV cache the token is written
    lengths: Tensor  # [S]: this step's tokens included
    page_start: Tensor  # [S]: where its page table begins among a group's tables

    @staticmethod
    def allocate(schedule: Schedule, groups: int) -> "StepInputs":
        tokens = len(schedule.token_ids)
        return StepInputs(
            token_ids=torch.empty_like(schedule.token_ids),
            positions=torch.empty_like(schedule.token_ids),
            cache_slots=schedule.token_ids.new_empty((groups, aligned(tokens)))[:, :tokens],
            lengths=torch.empty_like(schedule.slots),
            page_start=torch.empty_like(schedule.slots),
        )


def aligned(count: int) -> int:
    """A count of int32 values. Triton compiles another binary for a pointer that is not 16-byte aligned."""
    return cdiv(count, 4) * 4


def prepare_step(schedule: Schedule, tables: SlotTables) -> StepInputs:
    """Also stores the new lengths and page table entries in `tables`."""
    groups, _, most_pages = tables.pages.shape
    inputs = StepInputs.allocate(schedule, groups)
    for tensor in inputs:
        tensor.zero_()
    inputs.cache_slots.fill_(-1)
    first_entries = schedule.first_entries.tolist()
    entry_spans = list(pairwise(schedule.entry_start.tolist()))
    row_spans = pairwise(schedule.query_start.tolist())
    sequences = zip(schedule.slots.tolist(), schedule.starts.tolist(), row_spans, strict=True)
    for sequence, (slot, start, (first_row, stop_row)) in enumerate(sequences):
        if slot == PADDING:
            continue
        pages = tables.pages[:, slot]
        for group in range(groups):
            index = sequence * groups + group
            entries = schedule.entries[slice(*entry_spans[index])]
            pages[group, first_entries[index] : first_entries[index] + len(entries)] = entries

        rows = slice(first_row, stop_row)
        inputs.token_ids[rows] = schedule.token_ids[rows]
        if start == FROM_DEVICE:
            start = int(tables.lengths[slot])
            # A sequence whose sample failed still runs in the step that was launched meanwhile.
            inputs.token_ids[rows] = tables.next_tokens[slot, : stop_row - first_row].clamp(min=0)
        length = start + stop_row - first_row
        positions = torch.arange(start, length, device=pages.device)
        inputs.positions[rows] = positions
        inputs.cache_slots[:, rows] = pages[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        inputs.lengths[sequence] = length
        inputs.page_start[sequence] = slot * most_pages
        tables.lengths[slot] = length
    return inputs


def make_inputs(problem: StepProblem, tokens: int, _: bool, draw: Draw) -> tuple[Schedule, SlotTables]:
    """Decodes, drafts, one long prefill and, given enough tokens, padding with rows and without."""
    choose = random.Random(tokens)
    count = min(cdiv(tokens, 2), _TRIAL_SEQUENCES)
    queries = [1] * count
    drafts = min(tokens - count, _TRIAL_DRAFTS)
    queries[0] += drafts
    queries[count // 2] += tokens - count - drafts
    slots = choose.sample(range(count + 2), count)
    if count > 2:
        slots[-1] = PADDING
    queries.append(0)
    slots.append(PADDING)
    starts = [choose.choice([FROM_DEVICE, 0, choose.randrange(_TRIAL_START)]) for _ in slots]
    starts[0] = FROM_DEVICE
    if queries[count // 2] > 1 + _TRIAL_DRAFTS:
        starts[count // 2] = choose.randrange(_TRIAL_START)

    most_pages = aligned(cdiv(_TRIAL_START + tokens, PAGE_SIZE))
    first_entries = []
    entry_counts = []
    for slot in slots:
        for _group in range(problem.groups):
            first = choose.choice([0, most_pages, choose.randrange(most_pages)])
            first_entries.append(first)
            entry_counts.append(0 if slot == PADDING else most_pages - first)

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=draw.device)

    def below(limit: int, *shape: int) -> Tensor:
        return draw.uniform(0, limit - 1, *shape).int()

    next_tokens = below(50_000, count + 2, 1 + _TRIAL_DRAFTS)
    next_tokens[::3, ::2] = -1
    schedule = Schedule(
        query_start=tensor([0, *accumulate(queries)]),
        slots=tensor(slots),
        starts=tensor(starts),
        token_ids=below(50_000, tokens),
        first_entries=tensor(first_entries),
        entry_start=tensor([0, *accumulate(entry_counts)]),
        entries=below(2**20, sum(entry_counts) + 1),
    )
    pages = below(2**20, problem.groups, count + 2, most_pages)
    return schedule, SlotTables(below(_TRIAL_START, count + 2), next_tokens, pages)


PREPARE_STEP = Op(
    name="prepare_step",
    reference=prepare_step,
    make_inputs=make_inputs,
    tolerance=lambda *_: 0,
    kernels=(Kernel("triton", triton_objections, build_from("eightfold.kernels.step.triton")),),
    reference_capturable=False,
)
