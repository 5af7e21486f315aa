"""The `logprobs` op: its kernel, and what its trial lets through."""

from contextlib import nullcontext

import pytest
import torch

from eightfold.dispatch import Bucket, Kernel
from eightfold.dispatch.hardware.device import CPU
from eightfold.dispatch.op import no_objections
from eightfold.dispatch.trial.run import Job, run_trial
from eightfold.kernels.sampling.logprobs.op import LOGPROBS, logprobs
from eightfold.kernels.sampling.op import LogitsProblem
from tests.support.kernels import assert_agrees

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("width", "rows"), [(1, 3), (5, 9), (1001, 18), (8200, 9), (151_936, 2)])
def test_kernel_agrees(width, rows, device, half):
    assert_agrees(LOGPROBS, LogitsProblem(dtype=half, width=width), device, tokens=rows)


def test_equal_logits_come_lowest_id_first_and_share_a_rank(device):
    logits = torch.full((1, 100), -torch.inf, device=device.torch)
    logits[0, [90, 5, 6, 40]] = 2
    tokens, tops = torch.tensor([[40], [6]], dtype=torch.int32, device=device.torch)
    problem = LogitsProblem(dtype=torch.float32, width=100)
    result = assert_agrees(LOGPROBS, problem, device, arguments=[logits, tokens, tops])
    assert result.token_ids[0, :8].tolist() == [40, 5, 6, 40, 90, 0, 1, 0]
    assert result.logprobs[0, :8].exp().tolist() == pytest.approx([0.25] * 5 + [0, 0, 1])
    assert result.ranks.tolist() == [1]


def fault_of(change):
    def run(*arguments):
        result = logprobs(*arguments)
        change(result, *arguments)
        return result

    problem = LogitsProblem(dtype=torch.bfloat16, width=300, tokens=Bucket(1, 64))
    job = Job(LOGPROBS, Kernel("planted", no_objections, lambda *_: run), problem, CPU)
    return run_trial(job, nullcontext).fault


def on_ties(first, second):
    """Where a row's two likeliest tokens tie, writes the ids of these columns in their places."""

    def change(result, logits, tokens, tops):
        rows = (tops >= 2) & (result.logprobs[:, 1] == result.logprobs[:, 2])
        result.token_ids[rows, 1:3] = result.token_ids[rows][:, [first, second]]

    return change


FAULTS = {
    "sum 0.1% off": lambda result, *_: result.logprobs.sub_((result.logprobs != 0) * 1e-3),
    "rank from 0": lambda result, *_: result.ranks.sub_(1).clamp_(min=0),
    "wrong last token": lambda result, *_: result.token_ids[:, -1].zero_(),
    "NaN hidden": lambda result, *_: result.logprobs.nan_to_num_(0, neginf=-torch.inf),
    "a tied token twice": on_ties(1, 1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_trial_catches(fault):
    assert fault_of(FAULTS[fault])


def test_rounding_and_the_order_of_ties_are_no_faults():
    assert fault_of(lambda result, *_: result.logprobs.sub_(3e-6)) is None
    assert fault_of(on_ties(2, 1)) is None
