"""The kernels of sparse attention against their references, and which choices the check accepts."""

from dataclasses import replace

import pytest
import torch

from eightfold.dispatch import Draw
from eightfold.dispatch.hardware.device import CPU
from eightfold.dispatch.trial.check import disagreement
from eightfold.dispatch.trial.compare import same_bits
from eightfold.kernels.attention.kv_cache import slots_in
from eightfold.kernels.indexer.op import (
    INDEX_CACHE,
    INDEX_TOP_K,
    IndexProblem,
    chosen_tokens,
    top_k_inputs_for,
)
from eightfold.kernels.mla.op import MLA_ATTENTION, SPARSE_MLA_ATTENTION, SparseProblem
from tests.support.kernels import assert_agrees, inputs, kernel_named

pytestmark = pytest.mark.slow

KERNELS = "eightfold.kernels.indexer.triton"
SMALL = IndexProblem(dtype=torch.float32, heads=5, head_size=24, rotary_size=10, interleaved=False, top_k=21)
DEEPSEEK = replace(SMALL, heads=64, head_size=128, rotary_size=64, top_k=2048)
GLM = replace(DEEPSEEK, heads=32, interleaved=True)


def choosing(problem, sequences, device):
    return top_k_inputs_for(problem, sequences, Draw(0, device.torch))


@pytest.mark.parametrize(
    "problem", [SMALL, replace(SMALL, rotary_size=24, interleaved=True), DEEPSEEK, GLM], ids=str
)
def test_the_cache_write(problem, device, half):
    assert_agrees(
        INDEX_CACHE, problem if problem is SMALL else replace(problem, dtype=half), device, tokens=5
    )


def test_choosing_on_a_trials_inputs(device, half):
    assert_agrees(INDEX_TOP_K, replace(SMALL, dtype=half), device, tokens=13)


@pytest.mark.parametrize("top_k", [1, 21, 40])
def test_choosing_in_several_rounds_and_tiles(top_k, device, monkeypatch):
    monkeypatch.setattr(f"{KERNELS}._SEARCH_TILE", 32)
    monkeypatch.setattr(f"{KERNELS}._SCORES_AT_ONCE", 3 * 75)
    problem = replace(SMALL, top_k=top_k)
    *arguments, _ = choosing(problem, [(0, 0), (4, 42), (1, 75), (0, 0), (1, 0), (2, 2)], device)
    assert_agrees(INDEX_TOP_K, problem, device, arguments=(*arguments, 75))


def test_exact_ties_go_to_the_earlier_token_and_nan_is_chosen(device, monkeypatch):
    """Small whole numbers make every sum exact, in any order."""
    monkeypatch.setattr(f"{KERNELS}._SEARCH_TILE", 32)
    arguments = choosing(SMALL, [(5, 90)], device)
    q, weights, keys, batch, *_ = arguments
    q.mul_(0.3).round_()
    keys.mul_(0.3).round_()
    weights.sign_()
    weights[0] = -1  # no score is positive, and some are minus zero
    broken = int(slots_in(batch.pages, 90)[70])
    keys.flatten(0, 1)[broken] = torch.nan
    result = assert_agrees(INDEX_TOP_K, SMALL, device, arguments=arguments)
    assert same_bits(result, INDEX_TOP_K.reference(*arguments))
    assert int((result.pages == broken).sum()) == 5


@pytest.mark.parametrize(("gap", "passes"), [(1e-6, True), (1e-2, False)])
def test_the_check_lets_only_a_near_tie_go_either_way(gap, passes):
    problem = replace(SMALL, top_k=3)
    arguments = choosing(problem, [(1, 6)], CPU)
    q, weights, keys, batch, *_ = arguments
    q.fill_(1)
    weights.fill_(1)
    slots = slots_in(batch.pages, 6)
    keys.flatten(0, 1)[slots] = torch.tensor([2, 0.1, 1 + gap, 1, 0.5, 1.5])[:, None]

    def accepts(*positions):
        return (
            disagreement(INDEX_TOP_K, chosen_tokens(slots[None, positions]), arguments, arguments, 0) is None
        )

    assert accepts(0, 2, 5)
    assert accepts(0, 3, 5) == passes
    assert not (accepts(2, 3, 5) or accepts(0, 0, 5) or accepts(0, 4, 5))


def test_the_check_counts_the_uses_of_a_page_that_a_table_repeats():
    arguments = choosing(SMALL, [(1, 64)], CPU)
    arguments[3].pages[:] = int(arguments[3].pages[0])
    slots = INDEX_TOP_K.reference(*arguments).pages[None]
    assert disagreement(INDEX_TOP_K, chosen_tokens(slots.flip(1)), arguments, arguments, 0) is None
    one_slot = slots[:, :1].repeat(1, SMALL.top_k)
    assert disagreement(INDEX_TOP_K, chosen_tokens(one_slot), arguments, arguments, 0) is not None


@pytest.mark.parametrize(("tokens", "fp8_cache"), [(1, False), (7, False), (7, True)])
def test_attention_over_the_chosen_tokens(tokens, fp8_cache, device, half):
    problem = SparseProblem(
        dtype=half, heads=6, kv_heads=1, head_size=16, latent=40, top_k=70, fp8_cache=fp8_cache
    )
    assert_agrees(SPARSE_MLA_ATTENTION, problem, device, tokens=tokens)


def test_attention_reads_only_the_chosen_tokens_and_is_dense_attention_over_them(device):
    problem = SparseProblem(dtype=torch.float32, heads=2, kv_heads=1, head_size=16, latent=32, top_k=16)
    q, q_latent, cache, batch, scale = inputs(MLA_ATTENTION, problem, 1, device)
    first_page = batch._replace(lengths=torch.full_like(batch.lengths, 16))
    dense = MLA_ATTENTION.reference(q, q_latent, cache, first_page, scale)
    for part in cache[:2]:
        part[batch.pages[1:]] = torch.nan
    arguments = q, q_latent, cache, chosen_tokens(slots_in(batch.pages, 16)[None]), scale
    torch.testing.assert_close(
        assert_agrees(SPARSE_MLA_ATTENTION, problem, device, arguments=arguments), dense
    )


@pytest.mark.parametrize("problem", [DEEPSEEK, GLM], ids=["deepseek", "glm"])
@pytest.mark.parametrize("tokens", [1, 33, 1023])
def test_choosing_at_real_widths(problem, tokens, card, half):
    assert_agrees(INDEX_TOP_K, replace(problem, dtype=half), card, tokens=tokens)


@pytest.mark.parametrize(("heads", "fp8_cache"), [(128, False), (64, True), (16, False), (8, True)])
@pytest.mark.parametrize("tokens", [1, 33, 600])
def test_attention_at_real_widths(heads, fp8_cache, tokens, card, half):
    problem = SparseProblem(
        dtype=half, heads=heads, kv_heads=1, head_size=64, latent=512, top_k=2048, fp8_cache=fp8_cache
    )
    assert_agrees(SPARSE_MLA_ATTENTION, problem, card, tokens=tokens)


def test_the_largest_step_at_the_longest_context_repeats_itself_in_bounded_memory(card, half):
    problem = replace(DEEPSEEK, dtype=half)
    run = kernel_named(INDEX_TOP_K, "triton", problem, card).build(problem, card)
    arguments = choosing(problem, [(8190, 163_840), (1, 100_001), (1, 0)], card)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = run(*arguments)
    assert torch.cuda.max_memory_allocated() - before < (256 + 64 + 8) * 2**20  # the scores, and the result
    assert same_bits(run(*arguments), result)

    # The reference takes only the last rows, as the same sequences with fewer queries.
    q, weights, keys, batch, *rest = arguments
    last = (
        q[-20:],
        weights[-20:],
        keys,
        batch._replace(query_start=(batch.query_start - 8172).clamp(min=0)),
        *rest,
    )
    assert disagreement(INDEX_TOP_K, chosen_tokens(result.pages.view(8192, -1)[-20:]), last, last, 0) is None
