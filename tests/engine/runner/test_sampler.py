import pytest
import torch

from eightfold import SamplingParams
from eightfold.engine.constraint import Constraint, mask_of
from eightfold.engine.runner.sampler import Sampler
from eightfold.engine.sequence import Sequence

PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.25, 0.2])


@pytest.fixture
def where(device):
    return device.torch


def sequence(prompt=(0,), output=(), stop_ids=(), seed=None, **params):
    made = Sequence(list(prompt), 99, SamplingParams(**params), seed, frozenset(stop_ids), pending=1)
    made.token_ids += output
    return made


def pick(where, logits, **settings):
    logits = torch.tensor([logits], device=where)
    return Sampler(0, where).sample(logits, [sequence(**{"temperature": 0} | settings)]).item()


CASES = [
    ({}, [0.05, 0.4, 0.1, 0.25, 0.2]),
    ({"temperature": 0.5}, [0.05**2, 0.4**2, 0.1**2, 0.25**2, 0.2**2]),
    ({"temperature": 1e-4}, [0, 1, 0, 0, 0]),
    ({"temperature": 2e-4}, [0, 1, 0, 0, 0]),
    ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
    ({"top_k": 99}, [0.05, 0.4, 0.1, 0.25, 0.2]),
    ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
    ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
    ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
    ({"min_p": 0.3}, [0, 0.4, 0, 0.25, 0.2]),
    ({"logit_bias": {1: -100, 0: 1.0}}, [0.05 * torch.e, 0, 0.1, 0.25, 0.2]),
]


@pytest.mark.parametrize("cases", [CASES, CASES[:5]], ids=["sorted", "top-k only"])
def test_distributions_in_one_mixed_batch(cases, where):
    draws = 4000
    sequences = [sequence(**params) for params, _ in cases] * draws
    logits = PROBABILITIES.log().repeat(len(sequences), 1).to(where)
    tokens = Sampler(0, where).sample(logits, sequences).view(draws, -1).cpu()
    for column, (params, weights) in zip(tokens.T, cases, strict=True):
        expected = torch.tensor(weights) / sum(weights)
        seen = column.bincount(minlength=5) / draws
        assert torch.equal(seen == 0, expected == 0), params
        assert (seen - expected).abs().max() < 0.03, params


def test_seeded_rows_follow_the_distribution_whatever_else_is_drawn(where):
    sequences = [sequence(seed=seed) for seed in range(2000)]
    logits = PROBABILITIES.log().repeat(2000, 1).to(where)
    tokens = Sampler(0, where).sample(logits, sequences).cpu()
    assert (tokens.bincount() / 2000 - PROBABILITIES).abs().max() < 0.04
    assert torch.equal(Sampler(7, where).sample(logits[:50], sequences[:-51:-1]).cpu(), tokens[-50:].flip(0))


def test_repetition_penalty_covers_prompt_and_output_and_both_signs(where):
    assert pick(where, [3.0, 2.9, 2.1], prompt=[0], output=[1], repetition_penalty=1.5) == 2
    assert pick(where, [-1.0, -1.4, -9.0], prompt=[0], repetition_penalty=1.5) == 1


def test_presence_and_frequency_penalties_cover_the_output_alone(where):
    assert pick(where, [3.0, 2.5], prompt=[0], presence_penalty=2, frequency_penalty=2) == 0
    assert pick(where, [3.0, 2.5], output=[0, 0], presence_penalty=0.3) == 0
    assert pick(where, [3.0, 2.5], output=[0, 0], frequency_penalty=0.3) == 1


def test_penalties_count_tokens_that_the_host_has_not_seen(where):
    sampler, only = Sampler(0, where), sequence(temperature=0, presence_penalty=2)
    logits = torch.tensor([[3.0, 2.5, 2.0]], device=where)
    assert [sampler.sample(logits, [only]).item() for _ in range(3)] == [0, 1, 2]


def test_min_tokens_bars_stop_tokens_for_that_long(where):
    picks = [pick(where, [3.0, 1.0], output=[1] * made, stop_ids=[0], min_tokens=2) for made in range(3)]
    assert picks == [1, 1, 0]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("params", [{"temperature": 0}, {"top_p": 1e-3, "presence_penalty": 1}], ids=str)
def test_a_row_that_is_not_finite_is_flagged_alone(bad, params, where):
    logits = torch.tensor([[0.0, bad, 1], [0, 9, 1]], device=where)
    assert Sampler(0, where).sample(logits, [sequence(**params), sequence(**params)]).tolist() == [-1, 1]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_constraint_masks_its_own_row_only(where, temperature):
    logits = torch.arange(21.0, device=where).mul(100).repeat(3, 1)
    sequences = [sequence(temperature=temperature) for _ in range(3)]
    sequences[0].constraint = Constraint(mask_of([3, 9, 17], 21), [[17]], None)
    sequences[2].constraint = Constraint(mask_of(None, 21), [[5, 20], [6, 19]], None)
    sequences[2].constraint.accept(5, banned=frozenset())
    assert Sampler(0, where).sample(logits, sequences).tolist() == [9, 20, 19]
