import pytest
import torch

from eightfold.kernels.step.op import (
    FROM_DEVICE,
    PADDING,
    PREPARE_STEP,
    Schedule,
    SlotTables,
    StepProblem,
    prepare_step,
)
from tests.support.kernels import assert_agrees


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def test_the_reference_on_a_step_worked_out_by_hand():
    """Slot 1 decodes its last token into a new page, and slot 0 starts after a cached page."""
    tables = SlotTables(ints([99, 16]), ints([[0], [77]]), ints([[[0, 0, 0, 0], [5, 0, 0, 0]]]))
    schedule = Schedule(
        query_start=ints([0, 1, 3, 4]),
        slots=ints([1, 0, PADDING]),
        starts=ints([FROM_DEVICE, 31, 0]),
        token_ids=ints([0, 11, 12, 0]),
        first_entries=ints([1, 0, 0]),
        entry_start=ints([0, 1, 4, 4]),
        entries=ints([8, 2, 3, 4]),
    )
    assert [tensor.tolist() for tensor in prepare_step(schedule, tables)] == [
        [77, 11, 12, 0],
        [16, 31, 32, 0],
        [[8 * 16, 3 * 16 + 15, 4 * 16, -1]],
        [17, 33, 0],
        [4, 0, 0],
    ]
    assert tables.lengths.tolist() == [33, 17]
    assert tables.pages.tolist() == [[[2, 3, 4, 0], [5, 8, 0, 0]]]


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "tokens"), [(1, 1), (1, 1100), (3, 13)])
def test_the_kernel_agrees(groups, tokens, device, half):
    assert_agrees(PREPARE_STEP, StepProblem(dtype=half, groups=groups), device, tokens=tokens)
