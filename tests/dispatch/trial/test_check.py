"""The check that every kernel test relies on must itself catch what goes wrong."""

import pytest
import torch

from eightfold.dispatch import Draw
from eightfold.dispatch.trial.check import check
from eightfold.dispatch.trial.compare import mismatch
from eightfold.kernels.common.fp8 import FP8, quantize
from eightfold.kernels.gemm.op import LINEAR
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


def noisy_product(rows, columns, seed):
    """A right result and a kernel's, in bfloat16. The noise is that of weights rounded three times."""
    draw = Draw(seed, torch.device("cpu"))
    exact = draw.normal(rows, columns)
    return exact.bfloat16(), (exact + 0.0035 * draw.normal(rows, columns)).bfloat16()


@pytest.mark.slow
@pytest.mark.parametrize("columns", [256, 24_576, 262_144])
@pytest.mark.parametrize("rows", [1, 2, 16])
def test_a_wider_layer_is_not_judged_more_strictly(rows, columns):
    tolerance = LINEAR.tolerance(linear_problem(rows, columns, 128, torch.bfloat16), False)
    for seed in range(5):
        expected, result = noisy_product(rows, columns, seed)
        assert mismatch(result, expected, tolerance) is None
        column = int(expected[0].abs().argmax())
        result[:, column] *= 0.5
        assert "relative error" in mismatch(result, expected, tolerance)


@pytest.mark.parametrize("wrong", [slice(1234, 1235), slice(1024, 1152), slice(0, 800)])
def test_noise_does_not_hide_columns_that_are_a_little_off(wrong):
    expected, result = noisy_product(64, 4096, seed=0)
    result[:, wrong] *= 1.03
    assert "column" in mismatch(result, expected, 2**-6)
