"""Gated DeltaNet's kernels against their references."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from eightfold.dispatch import Bucket
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.kernels.delta_net.fused import DELTA_STEP, DELTA_STEP_QUANTIZE
from eightfold.kernels.delta_net.op import CAUSAL_CONV, DELTA_RULE, DeltaProblem
from eightfold.kernels.delta_net.state import StateBatch
from eightfold.kernels.delta_net.triton import _chunk_tile, _ChunkTile
from tests.support.kernels import assert_agrees, inputs

pytestmark = pytest.mark.slow

SHAPES = {
    "usual": {"key_heads": 1, "value_heads": 2, "key_size": 32, "value_size": 32, "conv_size": 4},
    "odd": {"key_heads": 2, "value_heads": 2, "key_size": 10, "value_size": 35, "conv_size": 6},
    "small": {"key_heads": 1, "value_heads": 3, "key_size": 16, "value_size": 8, "conv_size": 2},
}


@pytest.mark.parametrize("op", [CAUSAL_CONV, DELTA_RULE], ids=lambda op: op.name)
@pytest.mark.parametrize(
    ("shape", "tokens", "phase"),
    [
        ("usual", 7, "decode"),
        ("odd", 6, "decode"),
        ("usual", 19, "verify"),
        ("odd", 13, "verify"),
        ("usual", 90, "mixed"),
        ("odd", 41, "mixed"),
        ("small", 2, "mixed"),
    ],
)
def test_against_the_reference(op, shape, tokens, phase, device, half):
    dtype = half if shape == "usual" else torch.float32
    problem = DeltaProblem(dtype=dtype, **SHAPES[shape], phase=phase)
    assert_agrees(op, problem, device, tokens=tokens)


def test_a_convolution_that_is_split_among_programs(device, half):
    assert_agrees(CAUSAL_CONV, DeltaProblem(dtype=half, **SHAPES["usual"], phase="mixed"), device, tokens=600)


def test_more_prefills_than_the_chunked_kernel_has_programs_for(device):
    problem = DeltaProblem(dtype=torch.float32, **SHAPES["small"], phase="mixed")
    with mock.patch("eightfold.kernels.delta_net.triton._CHUNKED_SEQUENCES", 2):
        assert_agrees(DELTA_RULE, problem, device, tokens=24)


def test_hoppers_chunks_of_64_in_float32(device):
    """Chunks start anywhere in a tile of rows, and several sequences start in one."""
    if device.is_gpu:
        pytest.skip("only the interpreter has room for these tiles in float32")
    problem = DeltaProblem(dtype=torch.float32, **SHAPES["usual"], phase="mixed")
    tile = _ChunkTile(64, 128, 4, 8, 3, torch.float32, "ieee")
    with mock.patch("eightfold.kernels.delta_net.triton._chunk_tile", lambda *_: tile):
        for tokens in (24, 333):
            assert_agrees(DELTA_RULE, problem, device, tokens=tokens)


def test_hoppers_chunks_keep_their_precision_when_a_token_repeats(device):
    """As the padding of a step does. Rounding errors then add up, where other tokens' would average out."""
    shape = {"key_heads": 2, "value_heads": 8, "key_size": 128, "value_size": 128, "conv_size": 4}
    problem = DeltaProblem(dtype=torch.bfloat16 if device.is_gpu else torch.float16, **shape, phase="mixed")
    arguments = inputs(DELTA_RULE, problem, 300, device)
    qkv, ba, decay, *_ = arguments
    qkv[:] = qkv[0].clone()
    ba[:] = ba[0].clone()
    decay.rate.fill_(0.3)
    tile = _chunk_tile(replace(problem, dtype=torch.bfloat16), absent_device("h100"))
    own_tile = _chunk_tile if device.is_gpu else lambda *_: tile
    with mock.patch("eightfold.kernels.delta_net.triton._chunk_tile", own_tile):
        assert_agrees(DELTA_RULE, problem, device, arguments=arguments)


def test_prefills_behind_hundreds_of_sequences_without_rows(device):
    problem = DeltaProblem(dtype=torch.float32, **SHAPES["small"], phase="mixed")
    qkv, ba, decay, matrices, batch, key_size = inputs(DELTA_RULE, problem, 40, device)
    pads = zip(batch, (0, -1, -1), strict=True)
    batch = StateBatch(*(F.pad(column, (254, 0), value=value) for column, value in pads))
    assert_agrees(DELTA_RULE, problem, device, arguments=(qkv, ba, decay, matrices, batch, key_size))


@pytest.mark.parametrize("value_heads", [32, 48])
def test_the_delta_rule_at_full_width(value_heads, gpu, half):
    shape = {"key_heads": 16, "value_heads": value_heads, "key_size": 128, "value_size": 128, "conv_size": 4}
    problem = DeltaProblem(dtype=half, **shape, phase="mixed")
    for tokens in (2, 67, 700):
        assert_agrees(DELTA_RULE, problem, gpu, tokens=tokens)


@pytest.mark.parametrize("op", [DELTA_STEP, DELTA_STEP_QUANTIZE], ids=lambda op: op.name)
@pytest.mark.parametrize("phase", ["decode", "verify"])
@pytest.mark.parametrize(
    ("key_heads", "value_heads", "conv_size", "dtype"),
    [(16, 48, 4, torch.bfloat16), (3, 3, 2, torch.float16)],
)
def test_hoppers_fused_step(op, phase, key_heads, value_heads, conv_size, dtype, card):
    heads = {"key_heads": key_heads, "value_heads": value_heads, "key_size": 128, "value_size": 128}
    problem = DeltaProblem(dtype=dtype, **heads, conv_size=conv_size, phase=phase, tokens=Bucket(1, 512))
    for tokens in (1, 37):
        assert_agrees(op, problem, card, tokens=tokens, kernel="cuda_sm90")


@pytest.mark.parametrize("rate", [0.0, 300.0])
def test_equal_keys_at_full_strength_with_no_decay_or_a_steep_one(rate, device):
    """The triangular system is then at its worst, or the running sums of decays are."""
    problem = DeltaProblem(dtype=torch.float32, **SHAPES["usual"], phase="mixed")
    arguments = inputs(DELTA_RULE, problem, 120, device)
    qkv, ba, decay, *_ = arguments
    qkv[:, :64] = qkv[0, :64].clone()
    ba[:, :2] = 9
    ba[::2, 2:] = -12
    decay.rate.fill_(rate)
    assert_agrees(DELTA_RULE, problem, device, arguments=arguments)
