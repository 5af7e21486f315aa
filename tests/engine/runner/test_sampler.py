import math

import pytest
import torch

from eightfold import SamplingParams
from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.device import CPU
from eightfold.engine.constraint import Constraint, mask_of
from eightfold.engine.runner.sampler import Sampler, send_logprobs
from eightfold.engine.sequence import Sequence
from eightfold.kernels.sampling.bindings import SamplingOps
from eightfold.kernels.sampling.logprobs.op import MAX_TOP, top_for_op
from eightfold.kernels.sampling.op import LogitsProblem
from eightfold.kernels.step.op import SlotTables

pytestmark = pytest.mark.slow

PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.25, 0.2])


@pytest.fixture(params=["reference", "kernels"])
def where(request, device):
    return CPU if request.param == "reference" else device


@pytest.fixture
def fast(device):
    """For thousands of rows, which are too many for the interpreter."""
    return device if device.is_gpu else CPU


class Steps:
    """A sampler, with what the step buffer and `prepare_step` would give it."""

    def __init__(self, where, vocabulary, slots=4, seed=0):
        plan = Plan(where, tuned=False)
        problem = LogitsProblem(dtype=torch.float32, width=vocabulary)
        plan.settle(lambda plan: SamplingOps.bind(plan, problem), None)
        self.device = where.torch
        self.tables = SlotTables(self.column([0] * slots), self.column([[0]] * slots), pages=None)
        self.sampler = Sampler(SamplingOps.bind(plan, problem), self.tables, vocabulary, seed)

    def column(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def run(self, logits, sequences):
        slots = self.column([each.slot for each in sequences])
        self.tables.lengths[slots] = self.column([each.length - 1 for each in sequences])
        tops = self.column([top_for_op(each.params.logprobs) for each in sequences])
        shape = self.sampler.stage(sequences, len(sequences))
        samples = self.sampler.sample(shape, torch.as_tensor(logits, device=self.device), slots, tops)
        assert torch.equal(self.tables.next_tokens[slots, 0], samples.tokens)
        return samples

    def sample(self, logits, sequences):
        return self.run(logits, sequences).tokens.tolist()


def admit(sequences):
    for slot, each in enumerate(sequences):
        each.slot, each.settings_sent = slot, False
    return sequences


def sample(where, logits, sequences, seed=0):
    steps = Steps(where, len(logits[0]), len(logits), seed)
    return steps.run(logits, admit(sequences)).tokens.cpu()


def sequence(prompt=(0,), output=(), stop_ids=(), seed=None, **params):
    made = Sequence(list(prompt), 2**20, SamplingParams(**params), seed, frozenset(stop_ids), pending=1)
    made.token_ids += output
    return made


def pick(where, logits, **settings):
    return sample(where, [logits], [sequence(**{"temperature": 0} | settings)]).item()


def assert_follows(tokens, weights):
    """Pearson's chi-square test, with a false alarm rate of one in a million."""
    expected = torch.as_tensor(weights, dtype=torch.float64)
    expected = expected / expected.sum() * len(tokens)
    seen = tokens.bincount(minlength=len(expected))
    possible = expected > 0
    assert not seen[~possible].any()
    if possible.sum() > 1:
        statistic = ((seen - expected).square() / expected)[possible].sum()
        assert torch.special.gammaincc((possible.sum() - 1).double() / 2, statistic / 2) > 1e-6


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
    ({"min_p": 1}, [0, 1, 0, 0, 0]),
    ({"min_p": 0.3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
    ({"min_p": 0.3, "temperature": 0.5}, [0, 0.4**2, 0, 0.25**2, 0]),
    ({"logit_bias": {1: -100, 0: 1.0}}, [0.05 * torch.e, 0, 0.1, 0.25, 0.2]),
]


def test_distributions_in_one_mixed_batch(fast):
    draws = 4000
    sequences = [sequence(**params) for _ in range(draws) for params, _ in CASES]
    tokens = sample(fast, PROBABILITIES.log().repeat(len(sequences), 1), sequences).view(draws, -1)
    for column, (_, weights) in zip(tokens.T, CASES, strict=True):
        assert_follows(column, weights)


def test_seeded_rows_follow_the_distribution_whatever_else_is_drawn(fast):
    sequences = [sequence(seed=seed) for seed in range(2000)]
    logits = PROBABILITIES.log().repeat(2000, 1)
    tokens = sample(fast, logits, sequences)
    assert_follows(tokens, PROBABILITIES)
    assert torch.equal(sample(fast, logits[:50], sequences[:-51:-1], seed=7), tokens[-50:].flip(0))


def test_one_seed_draws_independently_at_each_position(fast):
    sequences = [sequence(seed=3) for _ in range(20_000)]
    for position, each in enumerate(sequences):
        each.pending += position
    first, second = sample(fast, PROBABILITIES.log().repeat(20_000, 1), sequences).view(-1, 2).T
    assert_follows(5 * first + second, PROBABILITIES.outer(PROBABILITIES).flatten())


def test_a_long_tail_gets_its_exact_share_under_top_p(fast):
    """Zipf's law over 1,000 tokens, against top-p worked out in Python's floats."""
    weights = [(rank + 1) ** (-1 / 1.25) for rank in range(1000)]
    limit = 0.8 * math.fsum(weights)
    kept = [weight * (math.fsum(weights[:rank]) < limit) for rank, weight in enumerate(weights)]
    logits = -torch.arange(1.0, 1001).log().repeat(20_000, 1)
    sequences = [sequence(seed=seed, temperature=1.25, top_p=0.8) for seed in range(20_000)]
    assert_follows(sample(fast, logits, sequences), kept)


def test_every_bit_of_a_seed_counts(where):
    seeds = [0, 1, 2**31, 2**32, 2**32 + 1, 2**63, -2, 2**64 - 1]
    tokens = sample(where, torch.zeros(8, 4000), [sequence(seed=seed) for seed in seeds])
    assert len(tokens.unique()) == len(seeds)


def test_requests_without_a_seed_follow_the_engines(fast):
    first, again, other = (
        sample(fast, torch.zeros(6, 4000), [sequence() for _ in range(6)], seed).tolist()
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert len(set(first)) == 6


def test_repetition_penalty_covers_prompt_and_output_and_both_signs(where):
    assert pick(where, [3.0, 2.9, 2.1], prompt=[0], output=[1], repetition_penalty=1.5) == 2
    assert pick(where, [-1.0, -1.4, -9.0], prompt=[0], repetition_penalty=1.5) == 1


def test_presence_and_frequency_penalties_cover_the_output_alone(where):
    assert pick(where, [3.0, 2.5], prompt=[0], presence_penalty=2, frequency_penalty=2) == 0
    assert pick(where, [3.0, 2.5], output=[0, 0], presence_penalty=0.3) == 0
    assert pick(where, [3.0, 2.5], output=[0, 0], frequency_penalty=0.3) == 1


def test_penalties_count_tokens_that_the_host_has_not_seen(where):
    steps, only = Steps(where, 3), sequence(temperature=0, presence_penalty=2)
    assert [steps.sample([[3.0, 2.5, 2.0]], [only]) for _ in range(3)] == [[0], [1], [2]]


def test_min_tokens_bars_stop_tokens_for_that_long(where):
    picks = [pick(where, [3.0, 1.0], output=[1] * made, stop_ids=[0], min_tokens=2) for made in range(3)]
    assert picks == [1, 1, 0]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("params", [{"temperature": 0}, {"top_p": 1e-3, "presence_penalty": 1}], ids=str)
def test_a_row_that_is_not_finite_is_flagged_alone(bad, params, where):
    logits = torch.tensor([[0.0, bad, 1], [0, 9, 1]])
    assert sample(where, logits, [sequence(**params), sequence(**params)]).tolist() == [-1, 1]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_constraint_masks_its_own_row_only(where, temperature):
    logits = torch.arange(21.0).mul(100).repeat(3, 1)
    sequences = [sequence(temperature=temperature) for _ in range(3)]
    sequences[0].constraint = Constraint(mask_of([3, 9, 17], 21), [[17]], None)
    sequences[2].constraint = Constraint(mask_of(None, 21), [[5, 20], [6, 19]], None)
    sequences[2].constraint.accept(5, banned=frozenset())
    assert sample(where, logits, sequences).tolist() == [9, 20, 19]


def test_a_slot_keeps_nothing_of_its_last_owner(where):
    steps = Steps(where, 3, slots=2)
    logits = [[3.0, 2.5, 2.0]] * 2
    staying = sequence(temperature=0, presence_penalty=2)
    leaving = sequence(temperature=0, logit_bias={2: 9}, output=[0], frequency_penalty=2)
    leaving.constraint = Constraint(mask_of([1, 2], 3), [], None)
    assert steps.sample(logits, admit([leaving, staying])) == [2, 0]
    assert steps.sample(logits, [staying, sequence(temperature=0)]) == [1, 0]
    assert steps.sample(logits, [sequence(temperature=0, frequency_penalty=2), staying]) == [0, 2]


def test_a_preempted_sequence_is_counted_again_from_the_host(where):
    steps = Steps(where, 3, slots=1)
    logits = [[3.0, 2.7, 1.0]]
    preempted = sequence(temperature=0, frequency_penalty=0.2)
    for _ in range(3):
        preempted.token_ids += steps.sample(logits, admit([preempted]))
        steps.sample(logits, [sequence(presence_penalty=1, output=[1, 1])])
    assert preempted.token_ids[1:] == [0, 0, 1]


def test_each_row_gets_as_many_logprobs_as_it_asks_for(where):
    tops = [2, None, MAX_TOP + 1, 0, 2, 50, MAX_TOP]
    logits = torch.randn(len(tops), 50, generator=torch.Generator().manual_seed(0))
    sequences = admit([sequence(logprobs=top, logit_bias={row: 100}) for row, top in enumerate(tops)])
    pending = send_logprobs(Steps(where, 50, len(tops)).run(logits, sequences), tops)
    if where.is_gpu:
        torch.cuda.synchronize()
    tables = {row: each.to_table().row(index) for each in pending for index, row in enumerate(each.rows)}
    assert sorted(tables) == [0, 2, 3, 4, 5, 6]
    for row, table in tables.items():
        order = logits[row].argsort(descending=True).tolist()
        token_ids = [row, *order[: tops[row]]]
        assert (list(table.token_ids), list(table.ranks)) == (token_ids, [order.index(row) + 1])
        assert list(table.logprobs) == pytest.approx(logits[row].log_softmax(0)[token_ids].tolist(), abs=1e-5)
