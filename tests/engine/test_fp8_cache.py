"""`kv_cache_dtype="fp8"`, against a twin that rounds its keys and values alike."""

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from eightfold import EightfoldError
from tests.support.engines import logprob_errors, on_cpu, random_tokens, typical
from tests.support.internals import kv_caches
from tests.support.tiny import FP8, KV_SCALES, write_tiny

PROMPTS = [random_tokens(40), random_tokens(5, 1)]
ATTENTION = "model.layers.1.self_attn"


def round_cache(tiny, key_scale, value_scale):
    def rounded(part, scale):
        scale = torch.as_tensor(scale).view(-1, 1, 1)
        return (part / scale).clamp(-448, 448).to(FP8).float() * scale

    def attend(module, q, k, v, *rest, **keywords):
        return sdpa_attention_forward(
            module, q, rounded(k, key_scale), rounded(v, value_scale), *rest, **keywords
        )

    transformers.AttentionInterface.register("rounding", attend)
    tiny.twin.config._attn_implementation = "rounding"


def error_with_fp8_cache(tiny):
    llm = on_cpu(tiny.folder, kv_cache_dtype="fp8", max_num_batched_tokens=32)
    assert all(part.dtype == FP8 for cache in kv_caches(llm) for part in cache[:2])
    return typical(logprob_errors(llm, tiny, PROMPTS, 4))


@pytest.mark.parametrize(
    ("fmt", "scales"),
    [
        ("ct-tensor", KV_SCALES),
        ("modelopt-side-file", KV_SCALES),
        ("quark-tensor", KV_SCALES),
        ("autofp8", KV_SCALES[:1] * 2),
        ("block", (1.0, 1.0)),
    ],
)
def test_scales_in_every_spelling(fmt, scales, tmp_path, caplog):
    tiny = write_tiny(tmp_path, "qwen3", fmt)
    assert error_with_fp8_cache(tiny) > 0.01
    round_cache(tiny, *scales)
    assert error_with_fp8_cache(tiny) < 1e-3
    assert ("no K and V scales" in caplog.text) == (fmt == "block")


def test_a_scale_for_each_head_and_keys_that_saturate(tmp_path):
    tiny, scales = (
        write_tiny(tmp_path, "qwen3", "ct-tensor"),
        {"k_scale": [0.003, 0.021], "v_scale": [0.019, 0.007]},
    )

    def replace_scales(tensors):
        tensors |= {
            name: torch.tensor(scales[name[-7:]]).view(2, 1, 1) for name in tensors if name[-7:] in scales
        }

    tiny.edit_tensors(replace_scales)
    round_cache(tiny, *scales.values())
    assert error_with_fp8_cache(tiny) < 1e-3


def test_a_latent_cache_with_modelopts_scales(tmp_path):
    assert 0.005 < error_with_fp8_cache(write_tiny(tmp_path, "deepseek_v3", "modelopt-side-file")) < 0.1


@pytest.mark.parametrize(
    ("stored", "scale"),
    [
        ({"kv_b_proj.output_scale": 0.3}, 0.3),
        ({"k_scale": [[[0.1]], [[0.3]], [[0.2]]]}, 0.3),
        ({"k_scale": 0.03, "v_scale": 0.3}, 0.3),  # llmcompressor's: the latent's, and the rotary key's
        ({"k_proj.k_scale": 1e-4, "v_proj.v_scale": 1e-4}, None),
    ],
)
def test_a_latent_caches_scale_clips_neither_part(stored, scale, tmp_path):
    tiny = write_tiny(tmp_path, "deepseek_v3", "block")
    tiny.edit_tensors(lambda t: t.update({f"{ATTENTION}.{k}": torch.tensor(v) for k, v in stored.items()}))
    on_cpu(tmp_path)
    norm = tiny.twin.get_parameter(f"{ATTENTION}.kv_a_layernorm.weight")
    scale = scale or norm.abs().max().item() * len(norm) ** 0.5 / 448
    cache = kv_caches(on_cpu(tmp_path, kv_cache_dtype="fp8_e4m3"))[1]
    assert cache.scales.flatten().tolist() == pytest.approx([scale] * 2)
    assert 0.005 < error_with_fp8_cache(tiny) < 0.1


def test_modelopts_affine_scales_are_widened(tmp_path):
    tiny = write_tiny(tmp_path, "qwen3", "modelopt-side-file")
    biases = {
        f"{ATTENTION}.k_proj.k_bias": torch.tensor([1, -4.48]),
        f"{ATTENTION}.v_proj.v_bias": torch.zeros(2),
    }
    tiny.edit_tensors(lambda tensors: tensors.update(biases))
    on_cpu(tmp_path)
    cache = kv_caches(on_cpu(tmp_path, kv_cache_dtype="fp8"))[1]
    assert cache.scales[:, 0].tolist() == pytest.approx([KV_SCALES[0] + 0.01, KV_SCALES[1]])


def test_zero_points_of_attention_must_be_zero(tmp_path):
    tiny = write_tiny(tmp_path, fmt="ct-tensor")
    tiny.edit_tensors(
        lambda t: t.update({f"{ATTENTION}.{x}_zero_point": torch.zeros(1).to(FP8) for x in "qkv"})
    )
    on_cpu(tmp_path, kv_cache_dtype="fp8")
    tiny.edit_tensors(lambda t: t.update({f"{ATTENTION}.k_zero_point": torch.ones(1).to(FP8)}))
    with pytest.raises(EightfoldError, match="k_zero_point' is not zero"):
        on_cpu(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(f"{ATTENTION}.v_scale"), f"needs '{ATTENTION}.v_scale'"),
        (lambda tensors: tensors.pop(f"{ATTENTION}.k_scale"), f"needs '{ATTENTION}.k_scale'"),
        (lambda tensors: tensors[f"{ATTENTION}.k_scale"].zero_(), "k_scale' is not positive"),
        (
            lambda tensors: tensors.update({f"{ATTENTION}.v_scale": torch.ones(5)}),
            r"v_scale' has shape \[5\]",
        ),
    ],
)
def test_bad_scales_stop_an_fp8_cache_only(edit, message, tmp_path):
    write_tiny(tmp_path, fmt="ct-tensor").edit_tensors(edit)
    on_cpu(tmp_path)
    with pytest.raises(EightfoldError, match=message):
        on_cpu(tmp_path, kv_cache_dtype="fp8")


def test_the_same_bytes_hold_twice_the_tokens(tiny):
    options = {"dtype": "bfloat16", "kv_cache_memory_bytes": "1M"}
    wide, narrow = (on_cpu(tiny.folder, kv_cache_dtype=name, **options) for name in ("bfloat16", "fp8"))
    assert len(kv_caches(narrow)[0].keys) == 2 * len(kv_caches(wide)[0].keys)


@pytest.mark.parametrize("name", ["fp8_e5m2", "float16", 8])
def test_other_cache_types_are_refused(name, tiny):
    with pytest.raises(EightfoldError, match="kv_cache_dtype"):
        on_cpu(tiny.folder, kv_cache_dtype=name)
