"""The scheduler against a model of the cache, under random arrivals, stops and aborts."""

import random
from collections import Counter
from itertools import count

import pytest

from eightfold.config.speculative_config import SpeculativeConfig
from eightfold.engine.kv_cache import groups
from eightfold.engine.kv_cache.manager import CacheManager
from eightfold.engine.scheduler import Scheduler
from eightfold.engine.sequence import NULL_STATE, Sequence
from eightfold.engine.speculative.policy import DraftPolicy
from eightfold.layers.cache_kind import FULL, STATE, CacheKind

PAGE = 4
LONGEST = 40
MODELS = {
    "full": [FULL],
    "window": [FULL, CacheKind("window", 6)],
    "chunk": [FULL, CacheKind("chunk", 10)],
    "only windows": [CacheKind("window", 4), CacheKind("window", 13)],
    "state": [FULL, STATE],
    "window and state": [FULL, CacheKind("window", 6), STATE],
}


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    """The sequences here are a few pages long."""
    monkeypatch.setattr(groups, "FALLBACK_PAGES", 3)
    monkeypatch.setattr(groups, "_OUTPUT_INTERVAL_PAGES", 2)
    monkeypatch.setattr(groups, "_MIN_GAIN_PAGES", 2)
    monkeypatch.setattr(groups, "_MIN_NEAR_END_GAIN_PAGES", 1)


def new_scheduler(pages, token_budget, max_sequences=4, prefix_caching=True, drafts=0):
    cache = CacheManager(pages, page_size=PAGE, token_budget=token_budget, prefix_caching=prefix_caching)
    draft_policy = None
    if drafts:
        config = SpeculativeConfig(method="ngram", num_speculative_tokens=drafts)
        largest = {length: token_budget // (1 + length) for length in config.draft_lengths}
        draft_policy = DraftPolicy(config, largest, lambda batch: batch, LONGEST, count().__next__)
    limits = {"max_sequences": max_sequences, "token_budget": token_budget}
    return Scheduler(cache, draft_policy=draft_policy, **limits)


def next_token(context):
    return hash(tuple(context)) % 3


class Simulation:
    """A slot holds the whole context of the token in it, so any wrongly shared or lost page shows."""

    def __init__(self, seed, kinds, drafts, priorities):
        self.priorities = priorities
        self.random = rng = random.Random(seed)
        self.budget, self.most = rng.randint(1, 24), rng.randint(1, 6)
        self.kinds = kinds
        pages = {kind: kind.peak_pages(LONGEST, self.budget, PAGE) + rng.randint(0, 14) for kind in kinds}
        self.scheduler = new_scheduler(pages, self.budget, self.most, rng.random() < 0.8, drafts)
        self.stems = [rng.choices(range(3), k=24) for _ in range(2)]
        self.slots, self.live, self.scored, self.launched = {}, {}, {}, {}
        self.device_tables, self.slot_owners = {}, {}
        self.reused = 0
        self.overtakes = 0

    def arrive(self):
        rng = self.random
        prompt = rng.choice(self.stems)[: rng.randint(1, 24)] + rng.choices(range(3), k=rng.randint(0, 3))
        sequence = Sequence(prompt, max_length=len(prompt) + rng.randint(1, 12))
        if rng.random() < 0.2:
            sequence.prompt_logprobs_left, self.scored[sequence] = range(1, len(prompt)), []
        if self.priorities:
            sequence.priority = rng.choice(self.priorities)
        self.live[sequence] = None
        self.scheduler.add(sequence)

    def end(self, sequence):
        del self.live[sequence]
        self.scheduler.remove(sequence)
        self.reused += sequence.cached_tokens or 0

    def step(self):
        chunks = self.schedule_in_order()
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= self.budget and len(chunks) <= self.most
        assert chunks or self.launched or not self.live, "stalled"
        last, self.launched = self.launched, self.run(chunks)
        for sequence, (drafts, tokens) in last.items():
            if drafts and sequence in self.live:
                self.scheduler.verified(sequence, drafts, drafts, len(tokens) - 1)
            for token in tokens:
                if sequence in self.live:
                    self.take(sequence, token)
        for group, pool in enumerate(self.scheduler.cache.pools):
            held = Counter(page for each in self.scheduler.running for page in self.pages_of(each, group))
            del held[pool.count], held[NULL_STATE]  # the null pages
            assert pool.ref_counts == [held[page] for page in range(pool.count)]
            assert pool.free == pool.count - len(held)

    def schedule_in_order(self):
        def rank(sequence):
            return sequence.priority, sequence.arrival

        scheduler = self.scheduler
        before = set(scheduler.running)
        chunks = scheduler.schedule()
        after = set(scheduler.running)
        waiting = list(scheduler.waiting)
        assert waiting == sorted(self.live.keys() - after, key=rank) and len(waiting) == len(
            scheduler.waiting
        )
        assert scheduler.running == sorted(after, key=rank)
        assert all(rank(admitted) < rank(other) for admitted in after - before for other in waiting)
        assert all(rank(victim) > rank(other) for victim in before - after for other in after)
        served = [chunk.sequence for chunk in chunks if chunk.sequence in before]
        assert served == sorted(served, key=rank) and {chunk.sequence for chunk in chunks} <= after
        self.overtakes += sum(
            other.arrival < admitted.arrival for admitted in after - before for other in waiting
        )
        return chunks

    def take(self, sequence, token):
        assert token == next_token(sequence.token_ids)
        self.scheduler.sampled(sequence, token)
        if len(sequence.token_ids) == sequence.max_length or self.random.random() < 0.05:
            if sequence in self.scored:
                assert self.scored[sequence] == list(range(1, sequence.prompt_length))
            self.end(sequence)

    def pages_of(self, sequence, group):
        if self.kinds[group] == STATE:
            return {sequence.state.source, sequence.state.target}
        return sequence.tables[group].pages

    def run(self, scheduled):
        """Returns each sampling sequence's count of drafts, and its new tokens."""
        tokens, chunks, accepted, results = {}, [], [], {}
        for chunk in scheduled:
            sequence = chunk.sequence
            awaited = self.launched[sequence][1] if sequence in self.launched else []
            known = sequence.token_ids + awaited
            if awaited:  # the device knows where the sequence stands, and the host only an upper bound
                assert (
                    chunk.stop - chunk.start == 1 + chunk.num_draft_tokens and chunk.start >= len(known) - 1
                )
                chunk = chunk._replace(start=len(known) - 1, stop=len(known) + chunk.num_draft_tokens)
            assert chunk.start < chunk.stop <= min(len(known) + chunk.num_draft_tokens, LONGEST)
            assert all(chunk.start < position <= chunk.stop for position in chunk.prompt_logprobs)
            self.scored.get(sequence, []).extend(chunk.prompt_logprobs)
            self.send_tables(sequence, reads_its_slot=bool(awaited or chunk.num_draft_tokens))

            right = self.random.randint(0, chunk.num_draft_tokens)
            text = list(known)
            for _ in range(right + 1):
                text.append(next_token(text))
            tokens[sequence] = text[:-1] + ["rejected"] * (chunk.num_draft_tokens - right)
            chunks.append(chunk)
            accepted.append(chunk._replace(stop=chunk.stop - chunk.num_draft_tokens + right))
            if chunk.samples:
                results[sequence] = chunk.num_draft_tokens, text[len(known) :]
                room = len(sequence.tables[0].pages) * PAGE
                assert not sequence.held_draft_tokens or len(text) + sequence.held_draft_tokens <= min(
                    room, LONGEST
                )
        assert len({chunk.sequence.slot for chunk in chunks}) == len(chunks)
        for group, kind in enumerate(self.kinds):
            if kind == STATE:
                self.recur(group, accepted, tokens)
            else:
                self.attend(group, kind, chunks, tokens)
        return results

    def send_tables(self, sequence, reads_its_slot):
        assert 0 <= sequence.slot < self.most
        assert not reads_its_slot or self.slot_owners[sequence.slot] is sequence
        self.slot_owners[sequence.slot] = sequence
        for group, table in enumerate(sequence.tables):
            on_device = self.device_tables.setdefault((group, sequence.slot), [])
            on_device[table.sent :] = table.pages[table.sent :]
            table.sent = len(table.pages)
            assert on_device == list(table.pages)

    def recur(self, group, chunks, tokens):
        """A state is the tokens that it has seen."""
        used = Counter(page for chunk in chunks for page in self.pages_of(chunk.sequence, group))
        for sequence, start, stop, *_ in chunks:
            source, target = sequence.state.source, sequence.state.target
            assert target != NULL_STATE and used[target] == 1
            assert ([] if source == NULL_STATE else self.slots[group, source]) == tokens[sequence][:start]
            self.slots[group, target] = tokens[sequence][:stop]

    def attend(self, group, kind, chunks, tokens):
        def slot(sequence, position):
            return group, sequence.tables[group].pages[position // PAGE], position % PAGE

        null_page = self.scheduler.cache.pools[group].count
        for sequence, start, stop, *_ in chunks:
            for position in range(start, stop):
                self.slots[slot(sequence, position)] = tokens[sequence][: position + 1]
        if all(chunk.stop == chunk.start + 1 for chunk in chunks):  # one kernel may write and read
            listed = Counter(page for chunk in chunks for page in chunk.sequence.tables[group].pages)
            assert all(listed[slot(chunk.sequence, chunk.start)[1]] == 1 for chunk in chunks)
        for sequence, start, stop, *_ in chunks:
            first = kind.first_visible(start)
            for position in range(first, stop):
                assert self.slots[slot(sequence, position)] == tokens[sequence][: position + 1]
            given_up = [page == null_page for page in sequence.tables[group].pages]
            kept_from = kind.first_visible(
                len(sequence.token_ids) - 1 if self.scheduler.draft_policy else start
            )
            assert not any(given_up[first // PAGE :]) and all(given_up[: min(kept_from, first) // PAGE])


def simulate(seed, kinds, drafts, priorities=()):
    simulation = Simulation(seed, kinds, drafts, priorities)
    for _ in range(120):
        if simulation.random.random() < 0.3:
            simulation.arrive()
        if simulation.live and simulation.random.random() < 0.03:
            simulation.end(simulation.random.choice(list(simulation.live)))
        simulation.step()
    while simulation.live:
        simulation.step()
    return simulation


@pytest.mark.slow
@pytest.mark.parametrize(("first_seed", "drafts"), [(0, 0), (50, 0), (100, 3), (150, 6)])
@pytest.mark.parametrize("model", MODELS)
def test_no_page_leaks_or_is_shared_wrongly(model, first_seed, drafts):
    runs = [simulate(seed, MODELS[model], drafts) for seed in range(first_seed, first_seed + 50)]
    assert all(run.scheduler.cache.usage == 0 for run in runs)
    assert sum(run.scheduler.preemptions for run in runs) > 20
    assert sum(run.reused for run in runs) > 1000
    assert not drafts or sum(run.scheduler.draft_policy.counts.num_drafts for run in runs) > 200


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("model", MODELS)
def test_priority_orders_admission_and_preemption(model, drafts):
    runs = [simulate(seed, MODELS[model], drafts, priorities=(-5, 0, 0, 1, 7)) for seed in range(25)]
    assert all(run.scheduler.cache.usage == 0 for run in runs)
    assert sum(run.scheduler.preemptions for run in runs) > 10
    assert sum(run.overtakes for run in runs) > 100


def test_a_decode_step_shares_no_page_that_it_fills():
    scheduler = new_scheduler({FULL: 20}, token_budget=PAGE - 1)
    scheduler.add(Sequence([7] * PAGE, max_length=20))
    scheduler.schedule()
    scheduler.add(Sequence([7] * PAGE + [9], max_length=20))
    assert [chunk.start for chunk in scheduler.schedule()] == [PAGE - 1, 0]


def test_equal_pages_after_different_prefixes_are_not_shared():
    scheduler = new_scheduler({FULL: 20}, token_budget=99)
    first, other, same = ([lead] * PAGE + [7] * PAGE + [9] for lead in (1, 2, 1))
    for prompt in (first, other, same):
        scheduler.add(Sequence(prompt, max_length=20))
    assert [chunk.start for chunk in scheduler.schedule()] == [0, 0, 2 * PAGE]
