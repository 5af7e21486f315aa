"""The `sample` op: its kernel, its noise, and what its trial lets through."""

import math
from contextlib import nullcontext

import pytest
import torch

from eightfold.dispatch import Bucket, Draw, Kernel
from eightfold.dispatch.hardware.device import CPU
from eightfold.dispatch.op import no_objections
from eightfold.dispatch.trial.check import check
from eightfold.dispatch.trial.run import Job, run_trial
from eightfold.kernels.sampling.op import LogitsProblem
from eightfold.kernels.sampling.sample.op import SAMPLE
from eightfold.kernels.sampling.sample.reference import exponential_noise, sample
from eightfold.kernels.sampling.sample.state import IN_PROMPT, OUTPUT_COUNT, PLAIN, SamplingState, Settings
from eightfold.kernels.sampling.tiles import Tiling
from tests.support.kernels import assert_agrees, inputs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:overflow encountered")]


def arguments_with(logits, **changes):
    """Every row has the same settings, and a position of its own."""
    rows, width = logits.shape
    state = SamplingState.allocate(1, width, logits.device)
    state.settings[0] = torch.tensor(PLAIN._replace(**changes), dtype=torch.float64)
    state.masks.zero_()
    state.biases.fill_(torch.nan)
    state.history.fill_(-1)
    positions = torch.arange(rows, dtype=torch.int32, device=logits.device)
    return logits, torch.zeros_like(positions), positions, state


def build(logits, device, **tiling):
    problem = LogitsProblem(dtype=logits.dtype, width=logits.shape[1])
    return SAMPLE.kernels[0].build(problem, device, tiling=Tiling(**tiling))


@pytest.mark.parametrize(("width", "rows"), [(1, 5), (5, 24), (1001, 48), (8200, 12), (151_936, 2)])
def test_kernel_agrees(width, rows, device, half):
    assert_agrees(SAMPLE, LogitsProblem(dtype=half, width=width), device, tokens=rows)


def test_a_rows_token_does_not_depend_on_the_batch_or_on_how_it_is_split(device):
    problem = LogitsProblem(dtype=torch.float32, width=700)
    logits, slots, positions, state = inputs(SAMPLE, problem, 18, device)

    def tokens(run, rows):
        own_state = state._replace(history=state.history.clone())
        return run(logits[rows].clone(), slots[rows].clone(), positions[rows].clone(), own_state).tolist()

    expected = tokens(sample, slice(None))
    assert (
        tokens(build(logits, device, tile=256, programs_per_sm=1, shared_rounds=1), slice(None)) == expected
    )
    shared = build(logits, device, tile=256, shared_rounds=3)
    assert [tokens(shared, [row])[0] for row in range(18)] == expected


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({"top_k": 2}, {3, 40, 41}),
        ({"top_k": 4}, {3, 40, 41, 0, 99}),
        ({"top_k": 99}, {3, 40, 41, 0, 99, 70}),
        ({"top_p": 0.3}, {3, 40, 41}),
        ({"top_p": 1e-300}, {3}),
        ({"min_p_margin": -0.25}, {3, 40, 41, 0, 99}),
    ],
)
def test_ties_with_the_last_token_are_kept_and_both_zeros_tie(changes, kept, device):
    logits = torch.full((24, 100), -torch.inf, device=device.torch)
    for token, value in {3: 0.25, 40: 0.125, 41: 0.125, 0: 0.0, 99: -0.0, 70: -1e-6}.items():
        logits[:, token] = value
    arguments = arguments_with(logits, **changes)
    tokens = build(logits, device)(*arguments)
    assert torch.equal(tokens, sample(*arguments))
    assert set(tokens.tolist()) == kept


@pytest.mark.parametrize("top_k", [2, 33, 1500])
def test_top_k_is_exact_where_the_likeliest_tokens_crowd_into_few_groups(top_k, device):
    """Each row's best noise belongs to the last token kept, and a better one to the first token dropped."""
    width = 3000
    logits = torch.empty(4, width, device=device.torch)
    arguments = arguments_with(logits, top_k=top_k, temperature=1e6)
    zeros = arguments[1][:, None]
    luckiest = exponential_noise(zeros, zeros, arguments[2], width).topk(2, largest=False).indices
    for row, (dropped, kept) in enumerate(luckiest.tolist()):
        order = [token for token in range(width) if token not in (dropped, kept)]
        order[top_k - 1 : top_k - 1] = [kept, dropped]
        logits[row, order] = torch.linspace(1, -1, width, device=device.torch)
    assert build(logits, device)(*arguments).tolist() == luckiest[:, 1].tolist()


def test_no_allowed_token_differs_from_no_finite_logit(device):
    logits = torch.zeros(3, 40, device=device.torch)
    logits[1] = -torch.inf
    logits[2, 7] = torch.nan
    arguments = arguments_with(logits, masked=1)
    problem = LogitsProblem(dtype=torch.float32, width=40)
    assert assert_agrees(SAMPLE, problem, device, arguments=arguments).tolist() == [0, -1, -1]


def test_noise_is_exponential_and_unrelated_between_neighbouring_keys():
    """Rows differ from the first by one in a seed's half or in the position. Each bound is 5 sigma."""
    low, high, positions = torch.tensor([[7, 8, 7, 7], [0, 0, 1, 0], [5, 5, 5, 6]], dtype=torch.int32)
    count = 2**20
    noise = exponential_noise(low[:, None], high[:, None], positions, count).double()
    for tail in (1e-4, 1e-2, 0.5, 2, 8):
        share = -math.expm1(-tail)
        assert ((noise < tail).sum(dim=1) - count * share).abs().max() < 5 * (
            count * share * (1 - share)
        ) ** 0.5
    series = torch.cat([noise, noise[:1].roll(1), noise[:1].roll(128)])
    assert (series.corrcoef() - torch.eye(6)).abs().max() < 5 / count**0.5


def with_settings(change):
    def run(logits, slots, positions, state):
        settings = state.settings.clone()
        change(Settings(*settings.unbind(1)))
        return sample(logits, slots, positions, state._replace(settings=settings))

    return run


def with_history(change):
    def run(logits, slots, positions, state):
        tokens = sample(logits, slots, positions, state._replace(history=change(state.history)))
        SAMPLE.reference_given_result(tokens, logits, slots, positions, state)  # only to count the tokens
        return tokens

    return run


def drops_the_last_token(logits, *rest):
    return sample(logits.index_fill(1, torch.tensor(logits.shape[1] - 1), -torch.inf), *rest)


FAULTS = {
    "no mask": with_settings(lambda s: s.masked.zero_()),
    "no bias": with_settings(lambda s: s.biased.zero_()),
    "min_tokens one too long": with_settings(lambda s: s.may_stop_at.add_(1)),
    "weak repetition penalty": with_settings(lambda s: s.repetition_penalty.sqrt_()),
    "weak frequency penalty": with_settings(lambda s: s.frequency_penalty.mul_(0.5)),
    "weak presence penalty": with_settings(lambda s: s.presence_penalty.mul_(0.5)),
    "temperature 5% off": with_settings(lambda s: s.temperature.mul_(1.05)),
    "min-p 10% off": with_settings(lambda s: s.min_p_margin.mul_(1.1)),
    "top-k one too many": with_settings(lambda s: s.top_k.add_(s.top_k > 0)),
    "top-k one too few": with_settings(lambda s: s.top_k.sub_(1).clamp_(min=0)),
    "top-p 5% high": with_settings(lambda s: s.top_p.mul_(1.05)),
    "top-p 5% low": with_settings(lambda s: s.top_p.mul_(torch.where(s.top_p < 1, 0.95, 1))),
    "half of the seed": with_settings(lambda s: s.seed_high.zero_()),
    "prompt not penalized": with_history(lambda history: history & ~IN_PROMPT),
    "counts stop at one": with_history(lambda h: (h & ~OUTPUT_COUNT) | (h & OUTPUT_COUNT).clamp(max=1)),
    "token not counted": lambda *a: sample(*a[:3], a[3]._replace(history=a[3].history.clone())),
    "last token dropped": drops_the_last_token,
    "NaN ignored": lambda logits, *rest: sample(logits.nan_to_num(0, torch.inf, -torch.inf), *rest),
    "int64 tokens": lambda *arguments: sample(*arguments).long(),
}


def verdict_on(run, tokens):
    problem = LogitsProblem(dtype=torch.bfloat16, width=300, tokens=tokens)
    return run_trial(Job(SAMPLE, Kernel("planted", no_objections, lambda *_: run), problem, CPU), nullcontext)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_trial_catches(fault):
    assert verdict_on(FAULTS[fault], Bucket(1, None)).fault


@pytest.mark.parametrize("error", [-1e-5, 1e-5])
def test_rounding_at_top_ps_border_is_no_fault(error):
    """The likeliest token has half of the weight, so rounding decides whether top-p 0.5 keeps the next."""
    logits = torch.tensor([0.5, 0.3, 0.2]).log().repeat(200, 1)
    arguments = arguments_with(logits, top_p=0.5)

    def off_by(error):
        return with_settings(lambda settings: settings.top_p.mul_(1 + error))

    assert not torch.equal(off_by(error)(*arguments), off_by(-error)(*arguments))
    assert check(SAMPLE, off_by(error), arguments, 0)[1] is None
    assert check(SAMPLE, off_by(0.7), arguments, 0)[1] == "integers differ"


@pytest.mark.parametrize(("gap", "fault"), [(1e-5, None), (1e-3, "integers differ")])
def test_only_a_near_tie_may_fall_either_way(gap, fault):
    logits, slots, positions, state = arguments = arguments_with(torch.empty(20, 2))
    logits.copy_(exponential_noise(slots[:, None], slots[:, None], positions, 2).log())
    logits[:, 0] += gap
    assert not sample(logits, slots, positions, state).any()
    assert check(SAMPLE, lambda *_: torch.ones_like(slots), arguments, 0)[1] == fault


def test_a_kernel_that_rounds_differently_passes_its_trial():
    def nudge(settings):
        noise = Draw(0, CPU.torch).uniform(1 - 1e-6, 1 + 1e-6, 2, len(settings.top_p))
        settings.temperature.mul_(noise[0])
        settings.top_p.mul_(noise[1].where(settings.top_p < 1, 1))

    assert verdict_on(with_settings(nudge), Bucket(1, None)).fault is None
