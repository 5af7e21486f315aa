"""The check that every kernel test relies on must itself catch what goes wrong."""

import pytest
import torch

from eightfold.dispatch import Draw
from eightfold.dispatch.check import check
from eightfold.dispatch.compare import mismatch
from eightfold.kernels.fp8 import FP8, quantize
from eightfold.kernels.linear import LINEAR
from tests.support.kernels import linear_problem


def spoil_column(out, x):
    out[:, 1234] *= 1.1


def spoil_row(out, x):
    out[7] *= 1.05


def touch_zero_row(out, x):
    out[32, 0] = 1e-6


def skip_an_element(out, x):
    out[3, 3] = out.new_empty(1)


def write_past_the_end(out, x):
    scratch = out.new_empty(10)
    scratch.as_strided((11,), (1,)).fill_(0)


def overwrite_the_input(out, x):
    x.mul_(2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out, x: None, None),
        (spoil_column, "column 1234"),
        (spoil_row, "row 7"),
        (touch_zero_row, "row 32"),
        (skip_an_element, "row 3, column 3 is nan"),
        (write_past_the_end, "out of bounds, after"),
        (overwrite_the_input, "left argument 0 wrong"),
    ],
)
def test_faults_are_found_and_placed(spoil, message):
    def kernel(*arguments):
        out = LINEAR.reference(*arguments)
        spoil(out, arguments[0])
        return out

    problem = linear_problem(64, 4096, 128, torch.bfloat16)
    arguments = LINEAR.make_inputs(problem, 64, False, Draw(0, torch.device("cpu")))
    fault = check(LINEAR, kernel, arguments, LINEAR.tolerance(problem, False))[1]
    assert fault is None if message is None else message in fault


def test_fp8_codes_may_be_one_off_but_not_two_and_not_all():
    codes = quantize(Draw(0, torch.device("cpu")).uniform(0.5, 1, 4, 128)).codes
    lower = codes.view(torch.uint8).clone()
    lower[0, 0] -= 1
    assert mismatch(lower.view(FP8), codes, 0) is None
    lower[0, 0] -= 1
    assert "2 FP8 codes off" in mismatch(lower.view(FP8), codes, 0)
    assert "100%" in mismatch((codes.view(torch.uint8) - 1).view(FP8), codes, 0)
