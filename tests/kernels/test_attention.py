import pytest
import torch

from eightfold.dispatch import Draw
from eightfold.kernels.attention import ATTENTION, AttentionProblem, inputs_for
from eightfold.kernels.paged import KVCache
from eightfold.kernels.rope import ROPE_CACHE, RopeProblem
from tests.support.kernels import assert_agrees, inputs, kernel_named


def problem_for(dtype, decode_only, heads=4, kv_heads=2, size=64):
    return AttentionProblem(
        dtype=dtype, heads=heads, kv_heads=kv_heads, head_size=size, decode_only=decode_only
    )


def run_sequences(problem, sequences, device):
    arguments = inputs_for(problem, sequences, Draw(0, device.torch))
    return assert_agrees(ATTENTION, problem, device, arguments=arguments)


@pytest.mark.parametrize("decode_only", [True, False])
@pytest.mark.parametrize("shape", [(8, 2, 128), (9, 3, 64), (2, 2, 46), (20, 1, 32), (2, 1, 256)], ids=str)
def test_head_layouts(shape, decode_only, device, half):
    for tokens in (1, 7) if decode_only else (2, 77):
        assert_agrees(ATTENTION, problem_for(half, decode_only, *shape), device, tokens=tokens)


@pytest.mark.parametrize("decode_only", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes(dtype, decode_only, device):
    assert_agrees(ATTENTION, problem_for(dtype, decode_only), device, tokens=13)


def test_lengths_around_page_and_tile_borders(device, half):
    lengths = [15, 16, 17, 63, 64, 65, 127, 128, 129]
    run_sequences(problem_for(half, True), [(1, length) for length in lengths], device)
    run_sequences(problem_for(half, False), [(queries, queries + 63) for queries in lengths], device)


def test_a_long_sequence_is_split_and_merged_repeatably(device, half):
    problem = problem_for(half, True, heads=3, kv_heads=1)
    first = run_sequences(problem, [(1, 2500)], device)
    assert all(torch.equal(run_sequences(problem, [(1, 2500)], device), first) for _ in range(2))


def test_more_sequences_than_one_search_step(device, half):
    run_sequences(problem_for(half, False, 1, 1, 16), [(0, 0)] * 258 + [(3, 9), (1, 4), (2, 2)], device)


def test_one_request_among_1024_rows_of_nan_padding(device, half):
    problem = problem_for(half, False, heads=2, kv_heads=1)
    arguments = inputs_for(problem, [(3, 40), (1021, 0)], Draw(0, device.torch))
    arguments[0][3:] = torch.nan
    out = assert_agrees(ATTENTION, problem, device, arguments=arguments)
    assert out[:3].all() and not out[3:].any()


def test_pages_past_two_to_the_31(gpu, half):
    shift = 2**31 // (16 * 2 * 64) + 5

    def far_away(cache):
        return KVCache(*(torch.cat([part.new_zeros(shift, *part.shape[1:]), part]) for part in cache))

    problem = problem_for(half, False)
    q, cache, batch, scale = inputs(ATTENTION, problem, 40, gpu)
    run = kernel_named(ATTENTION, "triton", problem, gpu).build(problem, gpu)
    far = run(q, far_away(cache), batch._replace(pages=batch.pages + shift), scale)
    assert torch.equal(far, run(q, cache, batch, scale))

    problem = RopeProblem(dtype=half, heads=4, kv_heads=2, head_size=64, qk_norm=False)
    qkv, cos_sin, positions, slots, cache, _ = inputs(ROPE_CACHE, problem, 3, gpu)
    run = kernel_named(ROPE_CACHE, "triton", problem, gpu).build(problem, gpu)
    far = far_away(cache)
    run(qkv, cos_sin, positions, slots, cache, None)
    run(qkv, cos_sin, positions, slots + shift * 16, far, None)
    torch.testing.assert_close([part[shift:] for part in far], list(cache), rtol=0, atol=0, equal_nan=True)


def test_the_reference_is_plain_causal_attention():
    problem = problem_for(torch.float32, False)
    q, cache, batch, scale = inputs_for(problem, [(600, 620)], Draw(0, torch.device("cpu")))
    keys, values = (part[batch.pages[:39]].flatten(0, 1)[:620].repeat_interleave(2, dim=1) for part in cache)
    scores = torch.einsum("qhd,khd->hqk", q, keys) * scale
    scores.masked_fill_(torch.arange(620)[None] > torch.arange(20, 620)[:, None], -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)
    torch.testing.assert_close(ATTENTION.reference(q, cache, batch, scale), expected)
