"""Copies a step's page tables into the rectangle that FlashInfer reads."""

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, PagedBatch
from eightfold.kernels.common.triton import for_any_tensor_size

_PAGES_AT_ONCE = 512
# The canary repeats a page, so its sequences are longer than its small cache. From this width on, XQA also
# splits a sequence in the same way whatever the cache's size.
_LEAST_WIDTH = 4096


@for_any_tensor_size
@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["Lengths", "PageStart", "Pages"])
def _copy_tables(
    Table: tl.tensor,
    NewLengths: tl.tensor,
    Lengths: tl.tensor,
    PageStart: tl.tensor,
    Pages: tl.tensor,
    width: int,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(Lengths + sequence), width * PAGE)
    count = (length + PAGE - 1) // PAGE
    source = Pages + tl.load(PageStart + sequence)
    tl.store(NewLengths + sequence, tl.maximum(length, 1))
    for first in range(0, tl.maximum(count, 1), BLOCK):
        columns = first + tl.arange(0, BLOCK)
        numbers = tl.load(source + columns, columns < count, other=0)
        tl.store(Table + sequence * width + columns, numbers, columns < width)


def page_table(batch: PagedBatch, sequences: int, cache_pages: int, device: Device) -> tuple[Tensor, Tensor]:
    """A table with a row for each sequence, and the lengths as [sequences, 1].

    The host knows no length, so a row could hold the whole cache. Only its start is written.
    A padding sequence gets one token of page 0, so that no softmax is empty.
    """
    width = min(len(batch.pages), max(cache_pages, _LEAST_WIDTH))
    table = batch.pages.new_empty((sequences, width))
    lengths = batch.lengths.new_empty((sequences, 1))
    _copy_tables[(sequences,)](
        table,
        lengths,
        batch.lengths,
        batch.page_start,
        batch.pages,
        width,
        PAGE_SIZE,
        _PAGES_AT_ONCE,
        **device.triton_options,
    )
    return table, lengths
