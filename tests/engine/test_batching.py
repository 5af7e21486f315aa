"""How requests are batched, cut up, cached or preempted changes nothing that they return."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from eightfold import SamplingParams
from tests.support.engines import generate, greedy, on_cpu, prompt_table, random_tokens
from tests.support.internals import engine_of, kv_caches, preemptions, runner_of, scheduler_of

STEM = random_tokens(40)
PROMPTS = [
    STEM[:length] + random_tokens(extra, length)
    for length, extra in ((40, 9), (33, 1), (32, 0), (1, 0), (40, 30))
]
CRAMPED = {"num_gpu_blocks_override": 9, "max_num_batched_tokens": 23}


@pytest.fixture(scope="module")
def expected(tiny):
    return [tiny.greedy(prompt, 40) for prompt in PROMPTS]


def poison_cache(llm):
    with torch.inference_mode():
        for keys, values, _ in kv_caches(llm):
            keys.fill_(torch.nan), values.fill_(torch.nan)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_num_seqs": 1}, {"max_num_batched_tokens": 7}, {"enable_prefix_caching": False}, CRAMPED],
    ids=str,
)
def test_greedy_output_is_that_of_transformers(options, tiny, expected):
    llm = on_cpu(tiny.folder, **options)
    poison_cache(llm)
    for _ in range(2):
        assert generate(llm, PROMPTS, greedy(40)) == expected
    scheduler = scheduler_of(llm)
    assert (scheduler.preemptions > 0) == (options is CRAMPED)
    assert scheduler.cache.usage == 0


def test_a_prefix_is_reused_but_not_for_prompt_logprobs(tiny):
    llm = on_cpu(tiny.folder)
    prompt = {"prompt_token_ids": PROMPTS[0]}
    assert [llm.generate(prompt, greedy(1))[0].num_cached_tokens for _ in range(2)] == [0, 48]
    (scored,) = llm.generate(prompt, greedy(1, prompt_logprobs=0))
    assert scored.num_cached_tokens == 0 and len(scored.prompt_logprobs) == 49


@pytest.mark.parametrize("budget", [1, 16, 2048])
def test_prompt_logprobs_in_chunks(budget, tiny):
    tokens = random_tokens(150 if budget > 1 else 10)
    table = prompt_table(on_cpu(tiny.folder, max_num_batched_tokens=budget, max_num_seqs=2), tokens)
    torch.testing.assert_close(table, tiny.logprobs(tokens), atol=1e-3, rtol=0)


def test_seeds_penalties_and_logprobs_survive_batching_and_preemption(tiny, llm):
    params = [
        SamplingParams(
            seed=seed, max_tokens=40, ignore_eos=True, frequency_penalty=0.7 * (seed % 2), prompt_logprobs=1
        )
        for seed in range(len(PROMPTS))
    ]
    alone = [generate(llm, [prompt], own)[0] for prompt, own in zip(PROMPTS, params, strict=True)]
    cramped = on_cpu(tiny.folder, seed=5, **CRAMPED)
    outputs = cramped.generate(PROMPTS, params)
    assert [output.outputs[0].token_ids for output in outputs] == alone
    assert [len(output.prompt_logprobs) for output in outputs] == [len(prompt) for prompt in PROMPTS]
    assert preemptions(cramped) > 0


def test_a_step_is_launched_before_the_last_one_is_read(tiny):
    engine = engine_of(on_cpu(tiny.folder))
    engine.add(0, STEM, greedy(5))
    with mock.patch.object(engine.runner, "sample", wraps=engine.runner.sample) as sample:
        deltas = engine.step() + engine.step()
    assert (sample.call_count, sum(len(delta.token_ids) for delta in deltas)) == (2, 1)


def test_ctrl_c_in_mid_step_leaves_a_sound_engine(tiny, expected):
    llm = on_cpu(tiny.folder)
    poison_cache(llm)
    with mock.patch.object(runner_of(llm), "run_eagerly", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            generate(llm, PROMPTS, greedy(40))
    assert generate(llm, PROMPTS, greedy(40)) == expected


def test_threads_may_share_an_llm(llm, expected):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: generate(llm, [prompt], greedy(40))[0], PROMPTS)) == expected


def test_priority_changes_the_order_and_no_output(tiny, expected):
    llm = on_cpu(tiny.folder, scheduling_policy="priority", **CRAMPED)
    scheduler = scheduler_of(llm)
    with mock.patch.object(scheduler, "remove", wraps=scheduler.remove) as remove:
        outputs = llm.generate(PROMPTS, greedy(40), priority=[3, 2, 0, 1, -1])
    assert [output.outputs[0].token_ids for output in outputs] == expected
    ended = [call.args[0] for call in remove.call_args_list]
    assert [sequence.priority for sequence in sorted(ended, key=lambda each: each.admitted)] == [
        -1,
        0,
        1,
        2,
        3,
    ]
    with pytest.raises(ValueError, match="priority must be an integer"):
        llm.generate(PROMPTS[0], greedy(1), priority=[0.5])
