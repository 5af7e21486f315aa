"""A family that differs from Llama only in its tensors' names needs only its own file, and acts the same."""

import shutil
from dataclasses import replace

import pytest
import torch

from eightfold.layers.attention import AttentionNames
from eightfold.layers.mlp import MLPNames
from eightfold.models.block import Block
from eightfold.models.families import FAMILIES, llama
from eightfold.models.family import Family, ModelNames
from tests.support.engines import on_cpu, prompt_table, random_tokens
from tests.support.internals import model_of, windows
from tests.support.tiny import FORMATS, Tiny, write_tiny

TOKENS = random_tokens(40)
NEW_NAMES = {
    "model": "net",
    "embed_tokens": "wte",
    "layers": "h",
    "norm": "ln_f",
    "lm_head": "output",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn": "attn",
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
}


def build_block(parts):
    return Block(
        mixer_norm=parts.norm("ln_1"),
        mixer=parts.attention("attn", AttentionNames("wq", "wk", "wv", "wo", "q_norm", "k_norm")),
        ffn_norm=parts.norm("ln_2"),
        ffn=parts.ffn("mlp", MLPNames(gate="w1", up="w3", down="w2")),
    )


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    names = ModelNames(embedding="net.wte", layers="net.h", norm="net.ln_f", head="output")
    monkeypatch.setitem(FAMILIES, "new", Family(("NewForCausalLM",), llama.read_layer, build_block, names))


def as_new_family(tiny):
    def rename(tensors):
        for name in list(tensors):
            tensors[".".join(NEW_NAMES.get(part, part) for part in name.split("."))] = tensors.pop(name)

    copy = Tiny(shutil.copytree(tiny.folder, tiny.folder.with_name("new")), tiny.twin)
    copy.edit_tensors(rename)
    copy.edit_config(architectures=["NewForCausalLM"], model_type="new")
    return copy


def assert_same_logprobs(tiny, **options):
    expected = prompt_table(on_cpu(tiny.folder, **options), TOKENS)
    assert torch.equal(prompt_table(on_cpu(as_new_family(tiny).folder, **options), TOKENS), expected)


def test_quantizing_at_load_spares_the_head(tmp_path):
    assert_same_logprobs(write_tiny(tmp_path / "llama"), quantization="fp8")


# ModelOpt's names for the scales hold `k_proj`, whatever the model calls that module.
CACHE_SCALE_FORMATS = [name for name, form in FORMATS.items() if form.kv_scales and "modelopt" not in name]


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("fmt", CACHE_SCALE_FORMATS)
def test_cache_scales_are_found(fmt, kv_cache_dtype, tmp_path):
    assert_same_logprobs(write_tiny(tmp_path / "llama", fmt=fmt), kv_cache_dtype=kv_cache_dtype)


def test_zero_centered_norms_multiply_by_one_plus_their_weight(tmp_path):
    tiny = write_tiny(tmp_path / "llama")
    new = as_new_family(tiny)
    new.edit_tensors(
        lambda tensors: tensors.update({n: t.float() - 1 for n, t in tensors.items() if ".ln_" in n})
    )
    FAMILIES["new"] = replace(FAMILIES["new"], zero_centered_norms=True)
    torch.testing.assert_close(
        prompt_table(on_cpu(new.folder), TOKENS), prompt_table(on_cpu(tiny.folder), TOKENS)
    )


@pytest.mark.parametrize("zero_centered", [False, True])
def test_dummy_weights_keep_activations_near_one(zero_centered, tmp_path):
    FAMILIES["new"] = replace(FAMILIES["new"], zero_centered_norms=zero_centered)
    model = model_of(on_cpu(as_new_family(write_tiny(tmp_path / "llama")).folder, load_format="dummy"))
    assert model.embedding.table.std() == pytest.approx(1, abs=0.1)
    ones = torch.ones(1, model.config.hidden)
    _, _, norm_weight, _ = model.norm.stage().arguments(ones, ones)
    assert norm_weight.mean() == pytest.approx(1, abs=0.1)


def test_every_layer_slides_unless_the_family_has_no_window(tmp_path):
    tiny = write_tiny(tmp_path / "llama")
    tiny.edit_config(sliding_window=64)
    assert windows(on_cpu(tiny.folder)) == [None, None]
    assert windows(on_cpu(as_new_family(tiny).folder)) == [64, 64]
