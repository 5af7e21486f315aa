"""With drafts of which many are accepted and many rejected, the output is still the target's."""

from unittest import mock

import pytest
import torch

from eightfold import SamplingParams, StructuredOutputsParams
from tests.support.adapters import write_adapter
from tests.support.drafts import always, draft_counts, oracle, poison_caches
from tests.support.engines import generate, greedy, on_cpu, on_kernels, random_tokens
from tests.support.forking import forked_ranks
from tests.support.internals import graph_count, model_of, pages_in_use, preemptions
from tests.support.tiny import EOS, write_tiny

STEM = random_tokens(60)
PROMPTS = [STEM[:length] + random_tokens(3, length) for length in (60, 45, 32, 17, 1, 0)]
PARAMS = [
    greedy(40, logprobs=2),
    SamplingParams(seed=1, top_p=0.9, max_tokens=37, ignore_eos=True),
    SamplingParams(seed=2, frequency_penalty=1.5, repetition_penalty=1.3, max_tokens=40, logprobs=40),
    greedy(33, presence_penalty=2),
    SamplingParams(seed=3, top_k=9, min_tokens=21, logit_bias={EOS: 30}, max_tokens=40),
    greedy(2),
]
CRAMPED = {"num_gpu_blocks_override": 10, "max_num_batched_tokens": 23}
NGRAM = always(2, prompt_lookup_min=1, prompt_lookup_max=3)  # the real proposer, where no oracle replaces it


def letters(llm, text):
    """A logit_bias that allows only these."""
    return {llm.get_tokenizer().encode(letter)[-1]: 100 for letter in text}


def answers(llm, params=PARAMS, lora=None):
    return [output.outputs[0] for output in llm.generate(PROMPTS, params, lora_request=lora)]


def knowing(expected):
    return oracle([prompt + answer.token_ids for prompt, answer in zip(PROMPTS, expected, strict=True)])


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
        assert (ours.finish_reason, ours.stop_reason) == (theirs.finish_reason, theirs.stop_reason)
        for row, wanted in zip(ours.logprobs or (), theirs.logprobs or (), strict=True):
            assert next(iter(row)) == next(iter(wanted)) and len(row) == len(wanted)
            assert [each.logprob for each in row.values()] == pytest.approx(
                [each.logprob for each in wanted.values()], abs=1e-3
            )


def assert_some_accepted_and_some_not(llm):
    counts = draft_counts(llm)
    assert 0.2 < counts["accepted_tokens"] / counts["draft_tokens"] < 0.8


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "llama4_text", "mistral", "qwen3_5_text", "deepseek_v32"])
def test_with_batching_prefix_reuse_and_preemption(family, tmp_path):
    tiny = write_tiny(tmp_path, family, **{"sliding_window": 20} if family == "mistral" else {})
    expected = answers(on_cpu(tiny.folder))
    for options in ({"num_gpu_blocks_override": 60}, CRAMPED):
        with knowing(expected):
            llm = on_cpu(tiny.folder, speculative_config=always(3), **options)
        poison_caches(llm, options["num_gpu_blocks_override"])
        for _ in range(2):
            assert_same(answers(llm), expected)
        assert_some_accepted_and_some_not(llm)
        assert (preemptions(llm) > 0) == (options is CRAMPED) and pages_in_use(llm) == 0


def test_ngram_with_seeds_prefix_reuse_and_preemption(tiny, llm):
    """The text has few letters, so that it repeats itself."""
    params = [
        SamplingParams(seed=seed, temperature=2, max_tokens=40, logit_bias=letters(llm, "ab"), **rest)
        for seed, rest in enumerate([{}, {"top_p": 0.9}, {"logprobs": 2}, {"frequency_penalty": 0.2}, {}, {}])
    ]
    expected = answers(llm, params)
    drafting = on_cpu(tiny.folder, speculative_config=NGRAM, **CRAMPED)
    poison_caches(drafting, CRAMPED["num_gpu_blocks_override"])
    outputs = drafting.generate(PROMPTS, params)
    assert_same([output.outputs[0] for output in outputs], expected)
    assert_some_accepted_and_some_not(drafting)
    assert preemptions(drafting) > 0 and any(output.num_cached_tokens for output in outputs)


def test_ngram_with_stops_and_a_schema(tiny, llm):
    schema = StructuredOutputsParams(json={"type": "array", "items": {"type": "boolean"}, "minItems": 5})
    stopping = {"stop": ["aab", "bba"], "min_tokens": 15, "max_tokens": 60, "logit_bias": letters(llm, "ab")}
    params = [SamplingParams(seed=seed, temperature=2, **stopping) for seed in range(5)]
    params.append(SamplingParams(seed=5, structured_outputs=schema, max_tokens=30))
    expected = answers(llm, params)
    assert sum(answer.stop_reason in stopping["stop"] for answer in expected) >= 3
    drafting = on_cpu(tiny.folder, speculative_config=NGRAM)
    assert_same(answers(drafting, params), expected)
    assert_some_accepted_and_some_not(drafting)


def test_a_page_that_was_filled_while_drafting_serves_the_next_turn(tiny, llm):
    expected = answers(llm, greedy(50))
    with knowing(expected):
        drafting = on_cpu(tiny.folder, speculative_config=always(4))
    answers(drafting, greedy(50))
    next_turn = PROMPTS[0] + expected[0].token_ids + [7]
    (output,) = drafting.generate(next_turn, greedy(9))
    assert output.num_cached_tokens == 112 and output.outputs[0].token_ids == tiny.greedy(next_turn, 9)


def test_with_stops_and_a_schema(tiny, llm):
    biased = {"logit_bias": dict.fromkeys(llm.get_tokenizer().encode("abcdefgh"), 20), "max_tokens": 40}
    schema = StructuredOutputsParams(json={"type": "array", "items": {"type": "boolean"}, "minItems": 3})
    params = [
        *(SamplingParams(seed=seed, stop=["ab", "h"], min_tokens=5, **biased) for seed in range(3)),
        SamplingParams(seed=3, stop_token_ids=llm.get_tokenizer().encode("c")[-1:], min_tokens=9, **biased),
        SamplingParams(seed=4, structured_outputs=schema, max_tokens=30),
        greedy(30, bad_words=["a"]),
    ]
    expected = answers(llm, params)
    assert [answer.finish_reason for answer in expected[:4]] == ["stop"] * 4
    with knowing(expected):
        drafting = on_cpu(tiny.folder, speculative_config=always(5))
    assert_same(answers(drafting, params), expected)
    assert_some_accepted_and_some_not(drafting)


def test_a_proposer_gets_each_sequence_once_even_beside_a_constraint(tiny):
    config = always(2) | {"num_speculative_tokens_per_batch_size": [[1, 1, 2], [2, 9, 0]]}
    llm = on_cpu(tiny.folder, speculative_config=config)
    with mock.patch.object(model_of(llm).proposer, "admit") as admit:
        generate(llm, PROMPTS[:2], [greedy(9), greedy(9, allowed_token_ids=[1, 2])])
    assert [call.args[1].tolist() for call in admit.call_args_list] == PROMPTS[:2]


def test_with_adapters_and_an_fp8_cache(tiny, tmp_path):
    loras = [write_adapter(tmp_path, tiny).request, None] * 3
    options = {"enable_lora": True, "kv_cache_dtype": "fp8"}
    expected = answers(on_cpu(tiny.folder, **options), greedy(20), loras)
    with knowing(expected):
        drafting = on_cpu(tiny.folder, speculative_config=always(2), **options)
    assert_same(answers(drafting, greedy(20), loras), expected)
    assert_some_accepted_and_some_not(drafting)


@pytest.mark.parametrize("context", [2, 5, 66, 80])
def test_up_to_the_end_of_the_context(context, tiny):
    prompts = [prompt[: context - 1] for prompt in PROMPTS[:3]]
    expected = [tiny.greedy(prompt, context - len(prompt)) for prompt in prompts]
    with oracle([prompt + answer for prompt, answer in zip(prompts, expected, strict=True)]):
        llm = on_cpu(tiny.folder, speculative_config=always(7), max_model_len=context)
    assert generate(llm, prompts, greedy(99)) == expected


def test_when_the_engine_chooses_the_lengths(tiny, llm):
    expected = answers(llm, greedy(70))
    with knowing(expected):
        drafting = on_cpu(tiny.folder, speculative_config={"method": "ngram", "num_speculative_tokens": 4})
    assert_same(answers(drafting, greedy(70)), expected)
    verified = draft_counts(drafting)["verified_tokens_per_pos"]
    assert verified[0] > verified[1] > verified[3] > 0  # it has tried several


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    tiny = write_tiny(tmp_path, "qwen3_5_text")
    expected = answers(on_cpu(tiny.folder))
    with knowing(expected), forked_ranks():
        with on_cpu(tiny.folder, speculative_config=always(3), tensor_parallel_size=2) as llm:
            assert_same(answers(llm), expected)
            assert_some_accepted_and_some_not(llm)


@pytest.mark.slow
def test_unseeded_samples_follow_the_targets_distribution(tiny):
    """Pearson's test on a prefill's token and the next two, with a false alarm rate of one in a million."""
    prompt, draws = [3, 4, 3, 3, 4, 4] * 2, 1200
    params = SamplingParams(n=100, temperature=3, max_tokens=3, logit_bias={3: 100, 4: 100})
    llm = on_cpu(tiny.folder, speculative_config=always(2, prompt_lookup_min=1, prompt_lookup_max=3))
    texts = [each.token_ids for _ in range(12) for each in llm.generate(prompt, params)[0].outputs]
    assert_some_accepted_and_some_not(llm)
    statistic = 0
    for text in ([a, b, c] for a in (3, 4) for b in (3, 4) for c in (3, 4)):
        steps = (tiny.logprobs(prompt + text[:-1])[-3:, 3:5] / 3).softmax(1)
        expected = draws * steps[range(3), [token - 3 for token in text]].prod()
        statistic += (texts.count(text) - expected) ** 2 / expected
    assert torch.special.gammaincc(torch.tensor(7 / 2), statistic / 2) > 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_in_cuda_graphs(family, gpu, tmp_path, caplog):
    tiny = write_tiny(tmp_path, family, "block")
    expected = answers(on_cpu(tiny.folder))
    with knowing(expected):
        llm = on_kernels(tiny.folder, gpu, dtype="float32", speculative_config=always(3))
    assert graph_count(llm) > 0 and "canary" not in caplog.text
    assert_same(answers(llm), expected)
    assert_some_accepted_and_some_not(llm)


@pytest.mark.slow
def test_ngram_on_the_kernels(device, tmp_path):
    tiny = write_tiny(tmp_path, num_hidden_layers=1)
    params = greedy(6, logit_bias={3: 100, 4: 100})
    config = always(2, prompt_lookup_min=1, prompt_lookup_max=2)
    llm = on_kernels(
        tiny.folder, device, dtype="float32", max_num_batched_tokens=16, speculative_config=config
    )
    prompts = [[3, 4, 4, 3], [9, 3, 3]]
    assert generate(llm, prompts, params) == generate(on_cpu(tiny.folder), prompts, params)
    assert draft_counts(llm)["accepted_tokens"] > 0
