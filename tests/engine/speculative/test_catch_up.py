"""A draft model does not run in steps that draft nothing, and catches up when drafting resumes.

The target is its own draft here, so a draft token is rejected only if the draft's cache is wrong.
"""

from itertools import cycle
from unittest import mock

import pytest

from eightfold.engine.speculative.policy import DraftPolicy
from tests.support.drafts import always, draft_counts, poison_caches, recorded_draft_passes
from tests.support.engines import generate, greedy, on_cpu, on_kernels, random_tokens
from tests.support.forking import forked_ranks
from tests.support.internals import preemptions, runner_of
from tests.support.tiny import write_tiny

PAGES = 20
PROMPT = random_tokens(50)


def own_draft(tiny, **rest):
    return always(2, "draft_model", model=tiny.folder, **rest)


def with_poisoned_caches(tiny, config, pages=PAGES, **options):
    llm = on_cpu(tiny.folder, speculative_config=config, num_gpu_blocks_override=pages, **options)
    poison_caches(llm, pages)
    return llm


def choosing(lengths):
    """Inside, the policy takes these lengths in turn."""
    return mock.patch.object(DraftPolicy, "choose", side_effect=cycle(lengths))


def assert_all_accepted(llm):
    counts = draft_counts(llm)
    assert counts["accepted_tokens"] == counts["draft_tokens"] > 0


def test_a_step_that_drafts_nothing_makes_no_draft_pass(tiny):
    config = own_draft(tiny, num_speculative_tokens_per_batch_size=[(1, 2, 2), (3, 9, 0)])
    llm = with_poisoned_caches(tiny, config)
    passes = recorded_draft_passes(llm)
    generate(llm, [[1, 2], [3, 4], [5, 6]], greedy(5))  # by the table
    generate(llm, [[1, 2], [3, 4]], [greedy(5, allowed_token_ids=[1, 2]), greedy(5, bad_words=["a"])])
    with choosing([0]):
        generate(llm, [[1, 2]], greedy(5))
    assert passes == [] and draft_counts(llm)["drafts"] == 0


def test_each_cached_page_is_caught_up_once(tiny):
    llm = with_poisoned_caches(tiny, own_draft(tiny))
    passes = recorded_draft_passes(llm)
    expected = tiny.greedy(PROMPT, 4)
    with choosing([0]):
        generate(llm, [PROMPT], greedy(1))

    # The three cached pages lack the draft's rows. Of two sequences, the first writes them for both.
    outputs = llm.generate([PROMPT, PROMPT], greedy(4))
    assert [(each.num_cached_tokens, each.outputs[0].token_ids) for each in outputs] == [(48, expected)] * 2
    assert passes[0] == 49 + 1
    passes.clear()
    assert generate(llm, [PROMPT], greedy(4)) == [expected]
    assert passes[0] == 1
    assert_all_accepted(llm)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "llama4_text", "deepseek_v32"])
def test_drafts_stay_right_when_drafting_stops_and_resumes(family, tmp_path):
    """With windows, chunks, preemption, reused pages, and catch-ups of several passes."""
    tiny = write_tiny(tmp_path, family, **{"sliding_window": 8} if family == "mistral" else {})
    prompts = [PROMPT[:40], PROMPT[:33], random_tokens(14, 1)]
    expected = generate(on_cpu(tiny.folder), prompts, greedy(26))
    llm = with_poisoned_caches(tiny, own_draft(tiny), pages=6, max_num_batched_tokens=13)
    with choosing([0] * 12 + [2, 2, 0, 2, 2, 0, 0, 2]):
        assert generate(llm, prompts, greedy(26)) == expected
    assert_all_accepted(llm)
    assert preemptions(llm) > 0


def assert_resumes(llm, tiny):
    prompts = [PROMPT, PROMPT[:20]]
    with choosing([0, 0, 0, 2, 2]):
        assert generate(llm, prompts, greedy(16)) == generate(on_cpu(tiny.folder), prompts, greedy(16))
    assert_all_accepted(llm)


@pytest.mark.slow
def test_on_two_ranks(tiny):
    with (
        forked_ranks(),
        on_cpu(tiny.folder, speculative_config=own_draft(tiny), tensor_parallel_size=2) as llm,
    ):
        assert_resumes(llm, tiny)


@pytest.mark.slow
def test_in_cuda_graphs(gpu, tmp_path):
    tiny = write_tiny(tmp_path, "mistral", sliding_window=8)
    llm = on_kernels(tiny.folder, gpu, dtype="float32", speculative_config=own_draft(tiny))
    assert len(runner_of(llm).drafter.catch_up_graphs) > 0
    assert_resumes(llm, tiny)


@pytest.mark.slow
def test_padded_on_the_kernels(device, tmp_path):
    tiny = write_tiny(tmp_path, "mistral", sliding_window=8, num_hidden_layers=1)
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "enforce_eager": True}
    llm = on_kernels(tiny.folder, device, dtype="float32", speculative_config=own_draft(tiny), **options)
    with choosing([0, 2, 0]):
        assert generate(llm, [PROMPT[:18]], greedy(5)) == [tiny.greedy(PROMPT[:18], 5)]
    assert_all_accepted(llm)
