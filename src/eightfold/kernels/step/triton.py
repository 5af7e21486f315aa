"""`prepare_step` in Triton, with a program for each sequence."""

import triton
import triton.language as tl

from eightfold.dispatch import Device, Run
from eightfold.kernels.attention import kv_cache
from eightfold.kernels.common.triton import for_any_tensor_size
from eightfold.kernels.step import op
from eightfold.kernels.step.op import Schedule, SlotTables, StepInputs, StepProblem

_PAGE_SIZE = tl.constexpr(kv_cache.PAGE_SIZE)
_PADDING = tl.constexpr(op.PADDING)
_FROM_DEVICE = tl.constexpr(op.FROM_DEVICE)
_BLOCK = tl.constexpr(512)


@for_any_tensor_size
@triton.jit(do_not_specialize=["slot_count", "next_tokens_stride", "most_pages", "cache_slots_stride"])
def _prepare_step(
    QueryStart: tl.tensor,
    Slots: tl.tensor,
    Starts: tl.tensor,
    HostTokens: tl.tensor,
    FirstEntries: tl.tensor,
    EntryStart: tl.tensor,
    Entries: tl.tensor,
    SlotLengths: tl.tensor,
    NextTokens: tl.tensor,
    Pages: tl.tensor,
    TokenIds: tl.tensor,
    Positions: tl.tensor,
    CacheSlots: tl.tensor,
    Lengths: tl.tensor,
    PageStart: tl.tensor,
    slot_count: tl.tensor,
    next_tokens_stride: tl.tensor,
    most_pages: tl.tensor,
    cache_slots_stride: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    first_row = tl.load(QueryStart + sequence)
    queries = tl.load(QueryStart + sequence + 1) - first_row
    slot = tl.load(Slots + sequence)
    is_real = slot != _PADDING
    slot = tl.maximum(slot, 0)
    start = tl.load(Starts + sequence)
    from_device = is_real & (start == _FROM_DEVICE)
    start = tl.where(from_device, tl.load(SlotLengths + slot), start)

    for group in tl.static_range(GROUPS):
        index = sequence * GROUPS + group
        Table = Pages + (group * slot_count + slot).to(tl.int64) * most_pages
        first_entry = tl.load(FirstEntries + index)
        entry_start = tl.load(EntryStart + index)
        entry_count = tl.load(EntryStart + index + 1) - entry_start
        for done in range(0, entry_count, _BLOCK):
            places = done + tl.arange(0, _BLOCK)
            entries = tl.load(Entries + entry_start + places, mask=places < entry_count)
            tl.store(Table + first_entry + places, entries, mask=places < entry_count)
    # All threads must have stored their entries, and read the slot's length, before any goes on.
    tl.debug_barrier()

    for done in range(0, queries, _BLOCK):
        offsets = done + tl.arange(0, _BLOCK)
        rows = first_row + offsets
        is_row = offsets < queries
        is_token = is_row & is_real
        host_ids = tl.load(HostTokens + rows, mask=is_token, other=0)
        device_ids = tl.load(
            NextTokens + slot * next_tokens_stride + offsets, mask=is_row & from_device, other=0
        )
        tl.store(TokenIds + rows, tl.where(from_device, tl.maximum(device_ids, 0), host_ids), mask=is_row)
        positions = tl.where(is_token, start + offsets, 0)
        tl.store(Positions + rows, positions, mask=is_row)
        for group in tl.static_range(GROUPS):
            Table = Pages + (group * slot_count + slot).to(tl.int64) * most_pages
            pages = tl.load(Table + positions // _PAGE_SIZE, mask=is_token, other=0)
            cache_slots = tl.where(is_token, pages * _PAGE_SIZE + positions % _PAGE_SIZE, -1)
            tl.store(CacheSlots + group * cache_slots_stride + rows, cache_slots, mask=is_row)

    length = tl.where(is_real, start + queries, 0)
    tl.store(Lengths + sequence, length)
    tl.store(PageStart + sequence, slot * most_pages)
    tl.store(SlotLengths + slot, length, mask=is_real)


def build(problem: StepProblem, device: Device) -> Run:
    def run(schedule: Schedule, tables: SlotTables) -> StepInputs:
        inputs = StepInputs.allocate(schedule, problem.groups)
        _, slot_count, most_pages = tables.pages.shape
        _prepare_step[(len(schedule.slots),)](
            *schedule,
            *tables,
            *inputs,
            slot_count,
            tables.next_tokens.stride(0),
            most_pages,
            inputs.cache_slots.stride(0),
            problem.groups,
            **device.triton_options,
        )
        return inputs

    return run
