"""Hopper's latent attention, at every border that its schedule, tiles and parts have."""

from contextlib import nullcontext

import pytest
import torch

from eightfold.dispatch import Draw
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.trial.compare import same_bits
from eightfold.dispatch.trial.run import Job, run_trial
from eightfold.kernels.attention.kv_cache import KVCache
from eightfold.kernels.attention.op import AttentionProblem, inputs_for
from eightfold.kernels.mla.op import MLA_ATTENTION
from tests.support.kernels import assert_agrees, kernel_named

KERNEL = "cuda_sm90"
DECODES = [(1, length) for length in (700, 1, 15, 16, 17, 0, 63, 64, 65, 129, 9001)]
# Fresh, resumed, padding, absent; a few queries far into a context, which are split; and more tiles than SMs.
PROMPTS = [(300, 300), (77, 90), (70, 0), (0, 0), (2, 2), (5, 3000), (100, 1000), (700, 731)]


def problem_for(heads, fp8_cache=False, dtype=torch.bfloat16, decode_only=False, latent=512):
    shape = {"heads": heads, "kv_heads": 1, "head_size": 64, "latent": latent}
    return AttentionProblem(dtype=dtype, fp8_cache=fp8_cache, decode_only=decode_only, **shape)


PROBLEMS = [
    problem_for(128),
    problem_for(128, fp8_cache=True),
    problem_for(16),
    problem_for(16, fp8_cache=True, dtype=torch.float16),
    problem_for(8, fp8_cache=True),
    problem_for(72, dtype=torch.float16),
]
each_problem = pytest.mark.parametrize("problem", PROBLEMS, ids=AttentionProblem.describe)


def arguments_for(problem, sequences, card):
    kernel_named(MLA_ATTENTION, KERNEL, problem, card)
    return inputs_for(problem, sequences, Draw(0, card.torch))


def run_checked(problem, arguments, card):
    return assert_agrees(MLA_ATTENTION, problem, card, arguments=arguments, kernel=KERNEL)


def built(problem, card):
    return kernel_named(MLA_ATTENTION, KERNEL, problem, card).build(problem, card)


@each_problem
def test_a_mixed_step(problem, card):
    run_checked(problem, arguments_for(problem, PROMPTS + DECODES, card), card)


@each_problem
def test_decoding_in_few_parts_and_in_many(problem, card):
    for sequences in ([(1, 1)], [(1, 700)], [(1, 40_000)], DECODES, DECODES * 13):
        run_checked(problem, arguments_for(problem, sequences, card), card)


@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize("decode_only", [True, False])
def test_the_trial(decode_only, fp8_cache, card):
    problem = problem_for(16, fp8_cache, decode_only=decode_only)
    job = Job(MLA_ATTENTION, kernel_named(MLA_ATTENTION, KERNEL, problem, card), problem, card)
    verdict = run_trial(job, nullcontext)
    assert verdict.fault is None and verdict.capturable


def test_many_sequences_and_nan_padding(card):
    problem = problem_for(16)
    arguments = arguments_for(problem, [(0, 0)] * 70 + [(1, 5), (3, 9)] * 40 + [(1, 0), (500, 0)], card)
    for queries in arguments[:2]:
        queries[160:] = torch.nan
    assert not run_checked(problem, arguments, card)[160:].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_scores_that_keep_rising(dtype, card):
    problem = problem_for(16, dtype=dtype)
    _, _, cache, batch, _ = arguments = arguments_for(problem, [(600, 2048)], card)
    cache.keys[batch.pages[:128]] *= torch.linspace(0.1, 40, 128, device=card.torch)[:, None, None, None]
    run_checked(problem, arguments, card)


def test_nan_in_an_fp8_cache_is_not_read_as_a_number(card):
    problem = problem_for(16, fp8_cache=True)
    _, _, cache, batch, _ = arguments = arguments_for(problem, [(1, 700)], card)
    cache.values.view(torch.uint8)[batch.pages[20], 3, 0, 5] = 0x7F
    assert built(problem, card)(*arguments).isnan().all()


def test_rows_past_a_tiles_end_change_no_bit(card):
    problem = problem_for(8)
    run, arguments = built(problem, card), arguments_for(problem, [(201, 201), (1, 900), (40, 40)], card)
    expected = run(*arguments)[:202]
    for queries in arguments[:2]:
        queries[202:] *= 1e4
    assert same_bits(run(*arguments)[:202], expected)


@pytest.mark.parametrize("fp8_cache", [False, True])
def test_pages_past_two_to_the_31_and_launches_that_overlap(fp8_cache, card):
    problem, shift = problem_for(16, fp8_cache), 2**31 // (16 * 512) + 5
    run = built(problem, card)
    *queries, cache, batch, scale = arguments = arguments_for(problem, PROMPTS + DECODES, card)
    far = [torch.cat([part.new_zeros(shift, *part.shape[1:]), part]) for part in cache[:2]]
    expected = run(*queries, KVCache(*far, cache.scales), batch._replace(pages=batch.pages + shift), scale)
    assert same_bits([run(*arguments) for _ in range(50)], [expected] * 50)


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (problem_for(12), "multiple of 8"),
        (problem_for(16, latent=256), "latents of 512"),
        (problem_for(16, dtype=torch.float32), "16-bit"),
    ],
)
def test_what_it_declines_goes_to_triton(problem, reason):
    hoppers, tritons = (kernel.objections(problem, absent_device("h100")) for kernel in MLA_ATTENTION.kernels)
    assert reason in hoppers[0] and not tritons
