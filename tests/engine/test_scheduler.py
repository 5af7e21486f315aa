"""The scheduler against a model of the cache, under random arrivals, stops and aborts."""

import random
from collections import Counter

import pytest

from eightfold.engine.scheduler import Scheduler
from eightfold.engine.sequence import Sequence

PAGE = 4


def next_token(context):
    return hash(tuple(context)) % 3


class Simulation:
    """A slot holds the whole context of the token in it, so any wrongly shared or lost page shows."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.budget, self.most = rng.randint(1, 24), rng.randint(1, 6)
        self.scheduler = Scheduler(
            pages=rng.randint(10, 24),
            page_size=PAGE,
            max_sequences=self.most,
            token_budget=self.budget,
            prefix_caching=rng.random() < 0.8,
        )
        self.stems = [rng.choices(range(3), k=24) for _ in range(2)]
        self.slots, self.live, self.scored, self.launched = {}, {}, {}, {}
        self.reused = 0

    def arrive(self):
        rng = self.random
        prompt = rng.choice(self.stems)[: rng.randint(1, 24)] + rng.choices(range(3), k=rng.randint(0, 3))
        sequence = Sequence(prompt, max_length=len(prompt) + rng.randint(1, 12))
        if rng.random() < 0.2:
            sequence.prompt_logprobs_left, self.scored[sequence] = range(1, len(prompt)), []
        self.live[sequence] = None
        self.scheduler.add(sequence)

    def end(self, sequence):
        del self.live[sequence]
        self.scheduler.remove(sequence)
        self.reused += sequence.cached_tokens or 0

    def step(self):
        chunks = self.scheduler.schedule()
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= self.budget and len(chunks) <= self.most
        assert chunks or self.launched or not self.live, "stalled"
        last, self.launched = self.launched, self.run(chunks)
        for sequence, token in last.items():
            if sequence in self.live:
                self.scheduler.sampled(sequence, token)
                if len(sequence.token_ids) == sequence.max_length or self.random.random() < 0.05:
                    if sequence in self.scored:
                        assert self.scored[sequence] == list(range(1, sequence.prompt_length))
                    self.end(sequence)
        held = Counter(page for sequence in self.live for page in sequence.pages)
        pool = self.scheduler.pool
        assert pool.ref_counts == [held[page] for page in range(pool.count)]
        assert pool.free == pool.count - len(held)

    def run(self, chunks):
        def slot(sequence, position):
            return sequence.pages[position // PAGE], position % PAGE

        tokens = {}
        for sequence, start, stop, _, scores in chunks:
            awaited = [self.launched[sequence]] if sequence in self.launched else []
            tokens[sequence] = sequence.token_ids + awaited
            assert start < stop <= len(tokens[sequence]) and stop < sequence.max_length
            assert all(start < position <= stop for position in scores)
            self.scored.get(sequence, []).extend(scores)
            for position in range(start, stop):
                self.slots[slot(sequence, position)] = tokens[sequence][: position + 1]
        if all(chunk.stop == chunk.start + 1 for chunk in chunks):  # one kernel may write and read
            listed = Counter(page for chunk in chunks for page in chunk.sequence.pages)
            assert all(listed[slot(chunk.sequence, chunk.start)[0]] == 1 for chunk in chunks)
        for sequence, _, stop, *_ in chunks:
            for position in range(stop):
                assert self.slots[slot(sequence, position)] == tokens[sequence][: position + 1]
        return {chunk.sequence: next_token(tokens[chunk.sequence]) for chunk in chunks if chunk.samples}


def simulate(seed):
    simulation = Simulation(seed)
    for _ in range(120):
        if simulation.random.random() < 0.3:
            simulation.arrive()
        if simulation.live and simulation.random.random() < 0.03:
            simulation.end(simulation.random.choice(list(simulation.live)))
        simulation.step()
    while simulation.live:
        simulation.step()
    return simulation


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_no_page_leaks_or_is_shared_wrongly(first_seed):
    runs = [simulate(seed) for seed in range(first_seed, first_seed + 50)]
    assert all(run.scheduler.pool.free == run.scheduler.pool.count for run in runs)
    assert sum(run.scheduler.preemptions for run in runs) > 20
    assert sum(run.reused for run in runs) > 1000


def test_a_decode_step_shares_no_page_that_it_fills():
    scheduler = Scheduler(
        pages=20, page_size=PAGE, max_sequences=4, token_budget=PAGE - 1, prefix_caching=True
    )
    scheduler.add(Sequence([7] * PAGE, max_length=20))
    scheduler.schedule()
    scheduler.add(Sequence([7] * PAGE + [9], max_length=20))
    assert [chunk.start for chunk in scheduler.schedule()] == [PAGE - 1, 0]


def test_equal_pages_after_different_prefixes_are_not_shared():
    scheduler = Scheduler(pages=20, page_size=PAGE, max_sequences=4, token_budget=99, prefix_caching=True)
    first, other, same = ([lead] * PAGE + [7] * PAGE + [9] for lead in (1, 2, 1))
    for prompt in (first, other, same):
        scheduler.add(Sequence(prompt, max_length=20))
    assert [chunk.start for chunk in scheduler.schedule()] == [0, 0, 2 * PAGE]
