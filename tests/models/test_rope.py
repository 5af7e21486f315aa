"""Every rope setting in a config is applied, refused or reported."""

import json
import math

import pytest
import torch

from eightfold import EightfoldError
from eightfold.models.hf_config import read_config, with_overrides

SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN_GAIN = 1 + 0.1 * math.log(4)


def config_of(model_type="llama", overrides=None, **values):
    return read_config(with_overrides(SIZES | {"model_type": model_type} | values, overrides or {}))


@pytest.mark.parametrize(
    ("settings", "gain"),
    [
        ({}, YARN_GAIN),
        ({"attn_factor": 0.8782}, 0.8782 * YARN_GAIN),
        ({"attn_factor": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}, 0.5),
        ({"apply_yarn_scaling": False}, 1),
        ({"apply_yarn_scaling": False, "attn_factor": 0.7}, 0.7),
        ({"mscale": 1.0, "mscale_all_dim": 0.0}, YARN_GAIN),
    ],
    ids=str,
)
def test_yarns_gain(settings, gain, caplog):
    table = config_of(rope_scaling=YARN | settings).rope.table(1)
    assert table[0, 0] == pytest.approx(gain)  # the cosine at position 0
    assert caplog.messages == []


def test_the_extrapolation_factor_weighs_the_frequencies_that_yarn_keeps():
    stretched = config_of().rope.frequencies / 4
    none, half, whole = (
        config_of(rope_scaling=YARN | {"extrapolation_factor": weight}).rope.frequencies
        for weight in (0, 0.5, 1)
    )
    assert torch.equal(whole, config_of(rope_scaling=YARN).rope.frequencies)
    torch.testing.assert_close(none, stretched)
    torch.testing.assert_close(half, (stretched + whole) / 2)


def test_an_original_context_at_the_top_level_wins():
    expected = config_of(rope_scaling=YARN | {"original_max_position_embeddings": 128}).rope
    rope = config_of(rope_scaling=YARN, original_max_position_embeddings=128).rope
    assert torch.equal(rope.frequencies, expected.frequencies) and rope.longest == 512


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"rope_scaling": {"factor": 4.0}}, "factor"),
        ({"rope_scaling": YARN | {"alpha": 1000, "low_freq_factor": 1}}, "alpha, low_freq_factor"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "mscale"),
        ({"rope_scaling": YARN | {"attention_factor": 1.0, "attn_factor": 0.9}}, "attn_factor"),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rotary_dim": 32, "rope_interleaved": True}, "rope_interleaved, rotary_dim"),
    ],
    ids=str,
)
def test_settings_that_are_not_applied_are_named(values, named, caplog):
    config_of(**values)
    assert caplog.messages == [f"These rope settings in the config are not applied: {named}."]


def test_real_configs_have_no_such_setting(real_configs, caplog):
    for path in real_configs.glob("*/config.json"):
        read_config(with_overrides(json.loads(path.read_text()), {}))
    config_of(rope_interleaved=False, rope_scaling=None)  # as SmolLM2 has them
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("model_type", "values", "message"),
    [
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "'full_attention'"),
        ("llama", {"rope_scaling": YARN | {"attn_factor": "1"}}, "attn_factor"),
        ("mixtral", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("glm4_moe", {"partial_rotary_factor": 0.3}, "partial_rotary_factor 0.3 gives rope 19"),
        ("glm4_moe", {"partial_rotary_factor": 2}, "from 2 to 64"),
        ("minimax_m2", {"rotary_dim": 66}, "rotary_dim gives rope 66"),
        ("minimax_m2", {"rotary_dim": 16, "partial_rotary_factor": 0.5}, "rotary_dim is 16, but"),
    ],
    ids=str,
)
def test_settings_that_are_refused(model_type, values, message):
    with pytest.raises(EightfoldError, match=message):
        config_of(model_type, **values)


def test_an_override_of_the_scaling_keeps_the_familys_own_settings():
    longer = {"rope_scaling": YARN}
    assert config_of("glm4_moe", longer).rope.size == 32
    assert config_of("glm4_moe", longer, rope_parameters={"partial_rotary_factor": 0.25}).rope.size == 16
    assert config_of("mixtral", longer).rope.frequencies[-1] == pytest.approx(1e6 ** (-62 / 64) / 4)
    saved = YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1}
    assert config_of("ministral3", longer, rope_parameters=saved).layers[0].mixer.temperature == (0.1, 64)


def test_an_override_of_the_rotary_share_wins_over_either_spelling():
    saved = {"rope_parameters": {"partial_rotary_factor": 0.5}}
    assert config_of("glm4_moe", {"partial_rotary_factor": 0.25}, **saved).rope.size == 16
