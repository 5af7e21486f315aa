"""Hopper's attention kernels, at every border that their tiles, rings and clusters have."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from eightfold.dispatch import Draw
from eightfold.dispatch.trial.compare import same_bits
from eightfold.dispatch.trial.run import Job, run_trial
from eightfold.kernels.attention.fused import ROPE_ATTENTION, RopeAttentionProblem, rope_inputs_for
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, KVCache
from eightfold.kernels.attention.op import (
    ATTENTION,
    ATTENTION_QUANTIZE,
    AttentionProblem,
    first_visible,
    inputs_for,
)
from eightfold.kernels.common.fp8 import quantize
from tests.support.kernels import assert_agrees, assert_takes, kernel_named

KERNEL = "cuda_sm90"
DECODES = [(1, length) for length in (700, 1, 15, 16, 17, 0, 129, 9001)]
# Fresh, resumed, padding, absent, and more tiles than the card has SMs.
PROMPTS = [(300, 300), (77, 1000), (40, 0), (0, 0), (2, 2), (128, 256), (129, 129), (1500, 1531)]


def problem_for(heads, kv_heads, size=128, dtype=torch.bfloat16, decode_only=False, **rest):
    return AttentionProblem(
        dtype=dtype, heads=heads, kv_heads=kv_heads, head_size=size, decode_only=decode_only, **rest
    )


def run_sequences(op, problem, sequences, card):
    kernel_named(op, KERNEL, problem, card)
    arguments = inputs_for(problem, sequences, Draw(0, card.torch))
    return assert_agrees(op, problem, card, arguments=arguments, kernel=KERNEL)


@pytest.mark.parametrize(
    "problem",
    [
        problem_for(32, 8),
        problem_for(28, 4, dtype=torch.float16),
        problem_for(32, 2),
        problem_for(3, 3),
        problem_for(10, 2, chunk=200),
        problem_for(12, 2, 64, chunk=24),
        problem_for(32, 8, fp8_cache=True),
        problem_for(28, 4, dtype=torch.float16, fp8_cache=True),
        problem_for(10, 2, chunk=200, fp8_cache=True),
    ],
    ids=AttentionProblem.describe,
)
def test_a_mixed_step_and_its_quantized_bits(problem, card):
    assert_takes(ATTENTION_QUANTIZE, KERNEL, problem)
    plain, fused = (
        run_sequences(op, problem, PROMPTS + DECODES, card) for op in (ATTENTION, ATTENTION_QUANTIZE)
    )
    assert same_bits(fused, quantize(plain))


@pytest.mark.parametrize("op", [ATTENTION, ATTENTION_QUANTIZE], ids=lambda op: op.name)
@pytest.mark.parametrize(
    "problem",
    [
        problem_for(32, 8),
        problem_for(28, 4, dtype=torch.float16, window=127),
        problem_for(4, 2, 256, fp8_cache=True),
        problem_for(6, 3, 64, chunk=24, sinks=True),
        problem_for(6, 2),
        problem_for(8, 2, 64),
    ],
    ids=AttentionProblem.describe,
)
def test_rows_of_a_verify_step_that_share_their_pages(op, problem, card):
    problem = replace(problem, decode_only=True, shared_pages=True)
    for tokens in (1, 4, 19, 150):
        assert_agrees(op, problem, card, tokens=tokens, kernel=KERNEL)


@pytest.mark.parametrize("shape", [(32, 8), (16, 1), (9, 3, 64)], ids=str)
def test_decoding_at_every_size_of_cluster(shape, card):
    for sequences in (1, 2, 3, 8, 16, 40, 130):
        run_sequences(ATTENTION, problem_for(*shape, decode_only=True), (DECODES * 17)[:sequences], card)


@pytest.mark.parametrize(
    "problem",
    [
        problem_for(32, 8, decode_only=True, fp8_cache=True),
        problem_for(28, 4, dtype=torch.float16, decode_only=True, fp8_cache=True),
        problem_for(16, 1, decode_only=True, fp8_cache=True),
        problem_for(10, 2, decode_only=True, fp8_cache=True, chunk=200),
    ],
    ids=AttentionProblem.describe,
)
def test_decoding_from_an_fp8_cache(problem, card):
    assert_takes(ATTENTION_QUANTIZE, KERNEL, problem)
    for sequences in (1, 3, 8, 130):
        plain, fused = (
            run_sequences(op, problem, (DECODES * 17)[:sequences], card)
            for op in (ATTENTION, ATTENTION_QUANTIZE)
        )
        assert same_bits(fused, quantize(plain))


def assert_right_in_every_step(problem, card):
    """A mixed step, and decode with several sizes of cluster. Freed pages' numbers name a page of NaN."""
    assert_takes(ATTENTION_QUANTIZE, KERNEL, problem)
    kernel_named(ATTENTION, KERNEL, problem, card)
    window = problem.window or 64
    decodes = DECODES + [(1, window + extra) for extra in (0, 1, 15, 16, 17)]
    prompts = [*PROMPTS, (70, 2 * window + 111), (2, window + 1), (3, window + 130)]
    steps = [(problem, prompts + decodes)]
    steps += [(replace(problem, decode_only=True), (decodes * 10)[:count]) for count in (1, 3, 13, 130)]
    for step, sequences in steps:
        arguments = inputs_for(step, sequences, Draw(0, card.torch))
        batch = arguments[2]
        for first_page, (queries, length) in zip(batch.page_start.tolist(), sequences, strict=True):
            freed = first_visible(length - queries, None, problem.window) // PAGE_SIZE
            batch.pages[first_page : first_page + freed] = batch.pages[-1]
        plain, fused = (
            assert_agrees(op, step, card, arguments=arguments, kernel=KERNEL)
            for op in (ATTENTION, ATTENTION_QUANTIZE)
        )
        assert plain.isfinite().all()
        assert same_bits(fused, quantize(plain))


@pytest.mark.parametrize(
    "problem",
    [
        problem_for(32, 16, window=1024),  # Gemma 3 27B
        problem_for(32, 16, window=1024, fp8_cache=True),
        problem_for(28, 4, dtype=torch.float16, window=150),
        problem_for(12, 2, 64, window=5),
    ],
    ids=AttentionProblem.describe,
)
def test_sliding_windows(problem, card):
    assert_right_in_every_step(problem, card)


@pytest.mark.parametrize(
    "problem",
    [
        problem_for(64, 8, 64, sinks=True),  # gpt-oss
        problem_for(64, 8, 64, sinks=True, window=128),
        problem_for(28, 4, dtype=torch.float16, sinks=True, fp8_cache=True),
        problem_for(6, 2, 256, sinks=True),
    ],
    ids=AttentionProblem.describe,
)
def test_sinks(problem, card):
    assert_right_in_every_step(problem, card)


@pytest.mark.parametrize("fp8_cache", [False, True], ids=["16-bit", "fp8"])
@pytest.mark.parametrize(
    "problem",
    [
        problem_for(24, 4, 256),  # Qwen3.5-27B
        problem_for(16, 2, 256),  # Qwen3.5-35B-A3B
        problem_for(16, 8, 256, window=1024),  # Gemma 4 26B-A4B; the 31B has twice the heads
        problem_for(32, 2, 256, dtype=torch.float16),
    ],
    ids=AttentionProblem.describe,
)
def test_heads_of_256(problem, fp8_cache, card):
    assert_right_in_every_step(replace(problem, fp8_cache=fp8_cache), card)


@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize("decode_only", [True, False])
def test_the_trial(decode_only, fp8_cache, card):
    problem = problem_for(32, 8, decode_only=decode_only, fp8_cache=fp8_cache)
    job = Job(ATTENTION_QUANTIZE, kernel_named(ATTENTION_QUANTIZE, KERNEL, problem, card), problem, card)
    verdict = run_trial(job, nullcontext)
    assert verdict.fault is None and verdict.capturable


@pytest.mark.parametrize("fp8_cache", [False, True])
def test_many_sequences_and_nan_padding(fp8_cache, card):
    problem = problem_for(32, 8, fp8_cache=fp8_cache)
    kernel_named(ATTENTION, KERNEL, problem, card)
    sequences = [(0, 0)] * 70 + [(1, 5), (3, 9)] * 40 + [(500, 0)]
    arguments = inputs_for(problem, sequences, Draw(0, card.torch))
    arguments[0][160:] = torch.nan
    assert not assert_agrees(ATTENTION, problem, card, arguments=arguments, kernel=KERNEL)[160:].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_scores_that_keep_rising(dtype, card):
    """Prefill takes keys from last to first, and rescales its sums only when the best score has jumped."""
    problem = problem_for(28, 4, dtype=dtype)
    kernel_named(ATTENTION, KERNEL, problem, card)
    q, cache, batch, scale, _ = inputs_for(problem, [(64, 2048)], Draw(0, card.torch))
    cache.keys[batch.pages[:128]] *= torch.linspace(12, 0.1, 128, device=card.torch)[:, None, None, None]
    assert_agrees(ATTENTION, problem, card, arguments=(q, cache, batch, scale), kernel=KERNEL)


@pytest.mark.parametrize("shape", [(28, 4), (9, 3, 64), (32, 8)], ids=str)
def test_rows_past_a_tiles_end_change_no_bit(shape, card):
    """They hold the next sequence's queries, or what another kernel left in shared memory."""
    problem, other = problem_for(*shape), problem_for(32, 8)
    run, litter = (kernel_named(ATTENTION, KERNEL, p, card).build(p, card) for p in (problem, other))
    q, *rest = inputs_for(problem, [(601, 601), (40, 40)], Draw(0, card.torch))
    expected = run(q, *rest)[:601]
    huge, *others = inputs_for(other, [(1500, 1500)], Draw(1, card.torch))
    q[601:] *= 1e4
    litter(huge * 1e4, *others)
    assert same_bits(run(q, *rest)[:601], expected)


def test_pages_past_two_to_the_31_and_launches_that_overlap(card):
    problem, shift = problem_for(32, 8), 2**31 // (16 * 8 * 128) + 5
    run = kernel_named(ATTENTION, KERNEL, problem, card).build(problem, card)
    q, cache, batch, scale, _ = inputs_for(problem, PROMPTS + DECODES, Draw(0, card.torch))
    far = KVCache(*(torch.cat([part.new_zeros(shift, *part.shape[1:]), part]) for part in cache[:2]))
    expected = run(q, far, batch._replace(pages=batch.pages + shift), scale)
    assert same_bits([run(q, cache, batch, scale) for _ in range(50)], [expected] * 50)


def rope_problem(heads, kv_heads, size=128, dtype=torch.bfloat16, qk_norm=True, **rest):
    return RopeAttentionProblem(
        dtype=dtype, heads=heads, kv_heads=kv_heads, head_size=size, qk_norm=qk_norm, **rest
    )


@pytest.mark.parametrize(
    "problem",
    [
        rope_problem(32, 8),
        rope_problem(28, 4, dtype=torch.float16, qk_norm=False, quantizes=True),
        rope_problem(32, 2, quantizes=True),
        rope_problem(10, 2, rope="interleaved", chunk=200),
        rope_problem(9, 3, 64, qk_norm=False),
        rope_problem(9, 3, 64, qk_norm=False, sinks=True),
        rope_problem(64, 8, 64, qk_norm=False, window=128, sinks=True),  # gpt-oss
    ],
    ids=RopeAttentionProblem.describe,
)
def test_decoding_with_rope(problem, card):
    kernel_named(ROPE_ATTENTION, KERNEL, problem, card)
    for sequences in (1, 8, 130):
        arguments = rope_inputs_for(
            problem, [length for _, length in DECODES * 17][:sequences], Draw(0, card.torch)
        )
        assert_agrees(ROPE_ATTENTION, problem, card, arguments=arguments, kernel=KERNEL)


@pytest.mark.parametrize(
    "problem",
    [
        rope_problem(24, 4, 256, rotary_size=64),  # Qwen3.5-27B
        rope_problem(16, 2, 256, rotary_size=64),  # Qwen3.5-35B-A3B
        rope_problem(32, 2, 256, rotary_size=96, rope="interleaved", dtype=torch.float16),
        rope_problem(16, 8, 256, window=1024, value_norm=True, quantizes=True),  # Gemma 4 26B-A4B
        rope_problem(32, 16, window=1024),  # Gemma 3 27B
        rope_problem(4, 1, 256, window=5),
    ],
    ids=RopeAttentionProblem.describe,
)
def test_rope_with_wide_heads_and_windows(problem, card):
    test_decoding_with_rope(problem, card)


def test_the_trial_with_rope(card):
    problem = rope_problem(32, 8)
    verdict = run_trial(
        Job(ROPE_ATTENTION, kernel_named(ROPE_ATTENTION, KERNEL, problem, card), problem, card), nullcontext
    )
    assert verdict.fault is None and verdict.capturable
