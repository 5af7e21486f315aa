import pytest
import torch

from eightfold.dispatch import Draw
from eightfold.dispatch.trial.compare import same_bits
from eightfold.kernels.attention.kv_cache import KVCache
from eightfold.kernels.attention.op import (
    ATTENTION,
    ATTENTION_QUANTIZE,
    AttentionProblem,
    inputs_for,
)
from eightfold.kernels.attention.rope.op import ROPE_CACHE, RopeProblem
from eightfold.kernels.common.fp8 import quantize
from eightfold.kernels.mla.op import MLA_ATTENTION
from tests.support.kernels import assert_agrees, inputs, kernel_named


def problem_for(dtype, decode_only, heads=4, kv_heads=2, size=64, **rest):
    return AttentionProblem(
        dtype=dtype, heads=heads, kv_heads=kv_heads, head_size=size, decode_only=decode_only, **rest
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


@pytest.mark.parametrize("decode_only", [True, False])
@pytest.mark.parametrize("shape", [(8, 2, 128), (3, 3, 46)], ids=str)
def test_an_fp8_cache(shape, decode_only, device, half):
    problem = problem_for(half, decode_only, *shape, fp8_cache=True)
    assert_agrees(ATTENTION, problem, device, tokens=7 if decode_only else 45)


@pytest.mark.parametrize("kernel", ["triton", "cuda_sm90"])
def test_nan_in_an_fp8_cache_is_not_read_as_a_number(kernel, device, half):
    problem = problem_for(half, True, 8, 2, 128, fp8_cache=True)
    kernel_named(ATTENTION, kernel, problem, device)
    arguments = inputs_for(problem, [(1, 20)], Draw(0, device.torch))
    arguments[1].values.view(torch.uint8)[arguments[2].pages[0], 3, 0, 5] = 0x7F
    assert assert_agrees(ATTENTION, problem, device, arguments=arguments, kernel=kernel)[0, 5].isnan()


@pytest.mark.parametrize("chunk", [5, 24, 192])
def test_chunks(chunk, device, half):
    """Borders inside pages and tiles, contexts shorter than a chunk, and prompts of several chunks."""
    lengths = [1, chunk - 1, chunk, chunk + 1, 2 * chunk + 3, 0]
    run_sequences(problem_for(half, True, chunk=chunk), [(1, length) for length in lengths], device)
    prompts = [(3, 3), (4, chunk + 2), (2, chunk), (1, chunk + 1), (chunk + 70, 2 * chunk + 71), (2, 0)]
    run_sequences(problem_for(half, False, chunk=chunk), prompts, device)


@pytest.mark.parametrize("window", [1, 24, 150])
def test_windows(window, device, half):
    """Slots before the window hold NaN, and the numbers of their pages point far outside the cache."""
    decodes = [(1, length) for length in (1, window, window + 1, 2 * window + 35, 0)]
    prompts = [(3, 3), (4, window + 2), (1, window + 40), (window + 70, 2 * window + 111), (2, 0)]
    for sequences in (decodes, prompts):
        problem = problem_for(half, sequences is decodes, window=window)
        arguments = inputs_for(problem, sequences, Draw(0, device.torch))
        batch = arguments[2]
        for first_page, (queries, length) in zip(batch.page_start.tolist(), sequences, strict=True):
            freed = max(length - queries + 1 - window, 0) // 16
            batch.pages[first_page : first_page + freed] = 2**30
        assert assert_agrees(ATTENTION, problem, device, arguments=arguments).isfinite().all()


@pytest.mark.parametrize(
    ("op", "shape", "features"),
    [
        (ATTENTION, (6, 2, 46), {}),
        (ATTENTION, (66, 1, 16), {"window": 24}),  # two groups of heads share the KV head
        (ATTENTION_QUANTIZE, (4, 2, 64), {"window": 24, "fp8_cache": True}),
    ],
    ids=["odd heads", "head groups", "quantizing"],
)
def test_sinks(op, shape, features, device, half):
    """The first sequence is split, and must count its sink once. Padding stays zero."""
    problem = problem_for(half, False, *shape, sinks=True, **features)
    arguments = inputs_for(problem, [(1, 300), (1, 1), (1, 0), (5, 70), (2, 0)], Draw(0, device.torch))
    assert_agrees(op, problem, device, arguments=arguments)


@pytest.mark.parametrize("kernel", ["triton", "cuda_sm90"])
def test_sinks_far_from_every_score(kernel, device, half):
    problem = problem_for(half, False, 2, 1, sinks=True)
    *usual, sinks = inputs_for(problem, [(1, 150), (3, 40)], Draw(0, device.torch))
    far = sinks.new_tensor([-500, 500])
    out = assert_agrees(ATTENTION, problem, device, arguments=(*usual, far), kernel=kernel)
    assert out[:, :64].any(1).all() and not out[:, 64:].any()


@pytest.mark.parametrize(("size", "window", "fp8_cache"), [(256, 40, True), (512, None, False)])
def test_wide_heads_on_the_trials_inputs(size, window, fp8_cache, device, half):
    problem = problem_for(half, False, 2, 1, size, window=window, fp8_cache=fp8_cache)
    for op in (ATTENTION, ATTENTION_QUANTIZE):
        assert_agrees(op, problem, device, tokens=21)


@pytest.mark.parametrize("decode_only", [True, False])
@pytest.mark.parametrize("shape", [(5, 1, 128), (4, 2, 64), (1, 1, 256)], ids=str)
def test_quantizing_gives_the_bits_of_its_parts(shape, decode_only, device, half):
    problem, tokens = problem_for(half, decode_only, *shape), 7 if decode_only else 45
    fused = assert_agrees(ATTENTION_QUANTIZE, problem, device, tokens=tokens)
    parts = quantize(assert_agrees(ATTENTION, problem, device, tokens=tokens))
    assert same_bits(fused, parts)


@pytest.mark.parametrize("decode_only", [True, False])
@pytest.mark.parametrize(("heads", "latent", "fp8_cache"), [(128, 512, False), (6, 48, True)])
def test_a_latent_cache(heads, latent, fp8_cache, decode_only, device, half):
    problem = problem_for(half, decode_only, heads, 1, 64, latent=latent, fp8_cache=fp8_cache)
    arguments = inputs_for(
        problem, [(1, 150), (1, 0), (1, 17) if decode_only else (3, 40)], Draw(0, device.torch)
    )
    assert_agrees(MLA_ATTENTION, problem, device, arguments=arguments)


def test_pages_past_two_to_the_31(card, half):
    shift = 2**31 // (16 * 2 * 64) + 5

    def far_away(cache):
        return KVCache(*(torch.cat([part.new_zeros(shift, *part.shape[1:]), part]) for part in cache[:2]))

    problem = problem_for(half, False)
    q, cache, batch, scale, _ = inputs(ATTENTION, problem, 40, card)
    run = kernel_named(ATTENTION, "triton", problem, card).build(problem, card)
    far = run(q, far_away(cache), batch._replace(pages=batch.pages + shift), scale)
    assert torch.equal(far, run(q, cache, batch, scale))

    problem = RopeProblem(dtype=half, heads=4, kv_heads=2, head_size=64, qk_norm=False)
    qkv, cos_sin, positions, slots, cache, *_ = inputs(ROPE_CACHE, problem, 3, card)
    run = kernel_named(ROPE_CACHE, "triton", problem, card).build(problem, card)
    far = far_away(cache)
    run(qkv, cos_sin, positions, slots, cache, None)
    run(qkv, cos_sin, positions, slots + shift * 16, far, None)
    torch.testing.assert_close([part[shift:] for part in far[:2]], cache[:2], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sinks", [None, torch.tensor([3.0, -1, 6, 8])], ids=["no sinks", "sinks"])
@pytest.mark.parametrize("window", [None, 50])
def test_the_reference_is_plain_causal_attention(window, sinks):
    problem = problem_for(torch.float32, False)
    q, cache, batch, scale, _ = inputs_for(problem, [(600, 620)], Draw(0, torch.device("cpu")))
    keys, values = (
        part[batch.pages[:39]].flatten(0, 1)[:620].repeat_interleave(2, dim=1) for part in cache[:2]
    )
    scores = torch.einsum("qhd,khd->hqk", q, keys) * scale
    distance = torch.arange(20, 620)[:, None] - torch.arange(620)[None]
    scores.masked_fill_((distance < 0) | (distance >= (window or 620)), -torch.inf)
    totals = scores.exp().sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    expected = torch.einsum("hqk,khd->qhd", scores.exp() / totals, values).flatten(1)
    torch.testing.assert_close(ATTENTION.reference(q, cache, batch, scale, None, window, sinks), expected)


def test_a_verify_steps_rows(device, half):
    shape = {"heads": 4, "kv_heads": 2, "head_size": 32, "window": 20}
    problem = AttentionProblem(dtype=half, **shape, decode_only=True, shared_pages=True)
    assert_agrees(ATTENTION, problem, device, tokens=13)
