"""Shrink and expand against their references, and the references against plain matrices."""

import pytest
import torch

from eightfold.dispatch.hardware.device import CPU
from eightfold.kernels.lora.op import (
    LORA_EXPAND,
    LORA_EXPAND_GATED,
    LORA_SHRINK,
    NORM_LORA_SHRINK,
    LoraProblem,
    lora_bucket,
    lora_expand,
    norm_lora_shrink,
)
from eightfold.kernels.rowwise.op import add_norm
from tests.support.kernels import assert_agrees, assert_takes, inputs

KERNELS = pytest.mark.parametrize("kernel", ["cuda_sm90", "triton"])


def lora_problem(tokens, dtype, k, widths, rank=16, slots=3, normed=False):
    sizes = {"k": k, "widths": widths, "rank": rank, "slots": slots}
    return LoraProblem(dtype=dtype, tokens=lora_bucket(tokens), normed=normed, **sizes)


def test_the_references_are_the_norm_and_then_each_rows_own_adapter():
    problem = lora_problem(9, torch.float32, 1100, (24, 8, 8), normed=True)
    *normed, a, slots, depth = inputs(NORM_LORA_SHRINK, problem, 9, CPU)
    y, _, b, _, widths = inputs(LORA_EXPAND, problem, 9, CPU)
    slots[:] = torch.tensor([0, 2, -1, 1, 0, 2, 2, -1, 1])
    merged = torch.stack([torch.block_diag(*own.split(widths)) for own in b]) @ a
    expected = y + (merged[slots] @ add_norm(*normed)[0][:, :, None])[..., 0] * (slots >= 0)[:, None]
    actual = lora_expand(y, norm_lora_shrink(*normed, a, slots, depth), b, slots, widths)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


# cuda_sm90 takes up to 64 tokens, and sizes that are multiples of 8.
FOR_BOTH = [
    (LORA_SHRINK, 19, (1368, (8, 8, 8))),
    (LORA_SHRINK, 33, (200, (8,), 32, 17)),
    (LORA_EXPAND, 19, (1368, (264, 40, 40), 16, 3, True)),
    (LORA_EXPAND, 33, (200, (72,), 32, 17)),
    (LORA_EXPAND_GATED, 13, (1368, (280, 280), 32, 3, True)),
]
FOR_TRITON = [
    (LORA_SHRINK, 1, (46, (8,))),
    (LORA_SHRINK, 70, (520, (8,))),
    (LORA_SHRINK, 515, (136, (8,), 32, 2)),
    (LORA_EXPAND, 1, (46, (46, 23))),
    (LORA_EXPAND, 515, (520, (72,), 32, 2)),
    (LORA_EXPAND_GATED, 70, (200, (72, 72))),
]


@pytest.mark.parametrize(
    ("kernel", "op", "tokens", "shape"),
    [("cuda_sm90", *case) for case in FOR_BOTH] + [("triton", *case) for case in FOR_BOTH + FOR_TRITON],
    ids=lambda value: getattr(value, "name", None),
)
def test_any_shape(op, tokens, shape, kernel, device, half):
    assert_agrees(op, lora_problem(tokens, half, *shape), device, tokens=tokens, kernel=kernel)


def test_the_norm_folded_into_the_shrink(card, half):
    problem = lora_problem(13, half, 1368, (8, 8), normed=True)
    assert_agrees(NORM_LORA_SHRINK, problem, card, tokens=13, kernel="cuda_sm90")


@KERNELS
def test_unused_slots_and_other_rows_may_hold_nan(kernel, device, half):
    problem = lora_problem(5, half, 200, (72,))
    assert_takes(LORA_EXPAND, kernel, problem)
    x, a, slots, depth = inputs(LORA_SHRINK, problem, 5, device)
    y, _, b, _, widths = inputs(LORA_EXPAND, problem, 5, device)
    slots[:] = torch.tensor([2, -1, 0, 0, -1])
    x[1], a[1], b[1] = torch.nan, torch.nan, torch.nan
    wider = torch.cat([x, x], dim=1)[:, :200]
    shrunk = assert_agrees(LORA_SHRINK, problem, device, arguments=[wider, a, slots, depth], kernel=kernel)
    out = assert_agrees(LORA_EXPAND, problem, device, arguments=[y, shrunk, b, slots, widths], kernel=kernel)
    assert out.isfinite().all() and torch.equal(out[1], y[1])
