"""The choice of draft lengths, against a clock that the test moves."""

import random
from collections import Counter

import pytest

from eightfold.config.speculative_config import SpeculativeConfig
from eightfold.engine.speculative.policy import DraftPolicy
from tests.support.drafts import draft_counts
from tests.support.engines import generate, greedy, on_cpu


class Traffic:
    def __init__(self, **config):
        self.now, self.held, self.random = 0.0, 0, random.Random(0)
        self.skipped = 0
        config = SpeculativeConfig.read({"method": "mtp", "num_speculative_tokens": 3} | config)
        largest = {length: 512 // (length + 1) for length in config.draft_lengths}
        self.policy = DraftPolicy(config, largest, lambda batch: batch, 4096, lambda: self.now)

    def run(self, steps, batch, acceptance, cost_of_a_draft, cost_of_catching_up=0):
        """Returns the speed over that of no speculation, and how often each length was used."""
        start, tokens, used = self.now, 0, Counter()
        for _ in range(steps):
            verified, self.held = self.held, self.policy.choose(batch)
            self.policy.record_step(batch, verified, self.held, catches_up=bool(self.held and self.skipped))
            self.now += cost_of_catching_up * self.skipped if self.held else 0
            # A request ends after 300 steps, and the draft never runs the tokens that it skipped there.
            self.skipped = 0 if self.held else self.skipped % 300 + 1
            self.now += (1 + cost_of_a_draft * (verified + self.held) / 2) * self.random.uniform(0.98, 1.02)
            used[verified] += 1
            for _ in range(batch):
                accepted = 0
                while accepted < verified and self.random.random() < acceptance:
                    accepted += 1
                tokens += 1 + accepted
                if verified:
                    self.policy.record_result(verified, verified, accepted)
        return tokens / batch / (self.now - start), used


def best_speed(acceptance, cost):
    return max(
        sum(acceptance**each for each in range(length + 1)) / (1 + cost * length) for length in range(4)
    )


@pytest.mark.parametrize(
    ("batch", "acceptance", "cost"),
    [(1, 0.85, 0.1), (1, 0, 0.1), (4, 0.5, 0.3), (1, 0.4, 0.2), (64, 0.7, 0.9)],
)
def test_it_comes_close_to_the_best_length(batch, acceptance, cost):
    speed, _ = Traffic().run(2000, batch, acceptance, cost)
    assert speed > 0.96 * best_speed(acceptance, cost)


def test_it_stops_on_hard_text_and_starts_again_on_easy_text():
    traffic = Traffic()
    for acceptance, best in ((0.9, 3), (0.02, 0), (0.9, 3)):
        traffic.run(300, 1, acceptance, 0.15)
        _, used = traffic.run(300, 1, acceptance, 0.15)
        assert used[best] > 250


def test_probes_that_must_catch_up_are_rarer_and_still_find_easy_text():
    traffic = Traffic(method="draft_model")
    costs = {"cost_of_a_draft": 0.3, "cost_of_catching_up": 0.2}
    speed, _ = traffic.run(30_000, 1, 0.02, **costs)
    assert speed > 0.98
    traffic.run(15_000, 1, 0.95, **costs)
    assert traffic.run(300, 1, 0.95, **costs)[1][0] < 30


def test_each_batch_size_has_costs_of_its_own():
    traffic = Traffic()
    for _ in range(2):
        assert traffic.run(200, 2, 0.7, 0.05)[1][3] > 150
        assert traffic.run(200, 100, 0.7, 1)[1][0] > 150


def test_fixed_lengths_go_by_the_batch_and_by_what_a_step_holds():
    policy = Traffic(num_speculative_tokens_per_batch_size=[[9, 200, 1], [1, 4, 7], [400, 500, 0]]).policy
    assert [policy.choose(batch) for batch in (1, 4, 5, 9, 256, 257, 999)] == [3, 3, 3, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("acceptance", "method", "notices"), [(0.01, "mtp", 1), (0.3, "mtp", 0), (0, "ngram", 0)]
)
def test_acceptance_near_zero_gets_one_notice(acceptance, method, notices, caplog):
    Traffic(method=method).run(500, 16, acceptance, 0.1)
    assert caplog.text.count("may not fit this model") == notices


@pytest.mark.parametrize(
    "forced", [{"synthetic_acceptance_length": 2.5}, {"synthetic_acceptance_rates": [0.8, 0.5, 0.2]}]
)
def test_synthetic_acceptance_has_the_length_that_is_asked_for(forced, tiny, caplog):
    lengths = {"num_speculative_tokens": 3, "num_speculative_tokens_per_batch_size": [[1, 99, 3]]}
    config = {"method": "ngram", "rejection_sample_method": "synthetic"} | lengths | forced
    llm = on_cpu(tiny.folder, speculative_config=config)
    assert [len(tokens) for tokens in generate(llm, [[1, 2]] * 16, greedy(50))] == [50] * 16
    counts = draft_counts(llm)
    assert 1 + counts["accepted_tokens"] / counts["drafts"] == pytest.approx(2.5, abs=0.15)
    assert "the text is not the model's" in caplog.text
