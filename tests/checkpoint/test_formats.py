"""Every format and family gives the log-probabilities of Transformers on separately decoded weights."""

import json

import pytest
import torch

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.weight import fp8_shard, fuse
from eightfold.kernels.common.fp8 import dequantize
from tests.support.engines import generate, greedy, on_cpu, prompt_table, random_tokens
from tests.support.tiny import FORMATS, encode_blocks, write_tiny

TOKENS = random_tokens(80)


def assert_matches_twin(tiny, **options):
    table = prompt_table(on_cpu(tiny.folder, **options), TOKENS)
    torch.testing.assert_close(table, tiny.logprobs(TOKENS), atol=1e-3, rtol=0)


@pytest.mark.parametrize("fmt", [None, *FORMATS])
def test_formats(fmt, tmp_path):
    assert_matches_twin(write_tiny(tmp_path, fmt=fmt, shards=3))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 46}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 64, "tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True}),
    ],
    ids=str,
)
def test_families(family, changes, tmp_path):
    assert_matches_twin(write_tiny(tmp_path, family, "block", **changes))


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize("hub_spelling", [False, True])
@pytest.mark.parametrize(
    "scaling",
    [
        LLAMA3,
        YARN,
        YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 1.3},
        YARN | {"mscale": 0.9, "mscale_all_dim": 0.4},
    ],
    ids=str,
)
def test_rope_scalings(scaling, hub_spelling, tmp_path):
    scaling = scaling | {"original_max_position_embeddings": 128}
    tiny = write_tiny(tmp_path, rope_parameters=scaling | {"rope_theta": 5000.0})
    if hub_spelling:
        scaling["type"] = scaling.pop("rope_type")
        tiny.edit_config(rope_parameters=None, rope_theta=5000, rope_scaling=scaling)
    assert_matches_twin(tiny)


def test_yarn_added_by_override_extends_the_context(tmp_path):
    scaling = YARN | {"original_max_position_embeddings": 128}
    tiny = write_tiny(tmp_path, rope_parameters=scaling | {"rope_theta": 1e4})
    tiny.edit_config(max_position_embeddings=64, rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    assert_matches_twin(tiny, hf_overrides=json.dumps({"rope_scaling": scaling}), max_model_len=512)


def test_llama3_with_equal_frequency_factors_stays_finite(tmp_path):
    tiny = write_tiny(tmp_path)
    tiny.edit_config(rope_scaling=LLAMA3 | {"high_freq_factor": 1.0, "original_max_position_embeddings": 64})
    assert prompt_table(on_cpu(tiny.folder), TOKENS).isfinite().all()


@pytest.mark.parametrize("keep", [(), ("lm_head", "k_proj", "0.mlp.up_proj")], ids=str)
def test_modules_are_fp8_or_not_by_their_tensors(keep, tmp_path):
    assert_matches_twin(write_tiny(tmp_path, "qwen2", "fbgemm", keep=keep))


def test_a_tied_model_may_store_its_head(tmp_path):
    tiny = write_tiny(tmp_path, tie_word_embeddings=True)
    tiny.edit_tensors(lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    assert_matches_twin(tiny)


def test_quantizing_at_load(tmp_path):
    tiny = write_tiny(tmp_path)
    for name, parameter in tiny.twin.named_parameters():
        if name.endswith("_proj.weight"):
            parameter.data = encode_blocks(parameter.data, (128, 128))[2]
    assert_matches_twin(tiny, quantization="fp8")


def test_exponent_only_scales(tmp_path):
    tiny = write_tiny(tmp_path, fmt="block")

    def to_exponents(tensors):
        module = "model.layers.0.mlp.down_proj"
        exponents = tensors.pop(f"{module}.weight_scale_inv").float().log2().round()
        tensors[f"{module}.scale"] = (exponents + 127).to(torch.uint8)
        values = dequantize(tensors[f"{module}.weight"], exponents.exp2(), (128, 128))
        tiny.twin.get_submodule(module).weight.data = values

    tiny.edit_tensors(to_exponents)
    assert_matches_twin(tiny)


def test_configs_as_editors_save_them(tmp_path):
    tiny = write_tiny(tmp_path / "a model", fmt="block", tokenizer=True)
    path = tiny.folder / "config.json"
    text = json.dumps(json.loads(path.read_text()) | {"hidden_size": 192.0}, indent="\t")
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_matches_twin(tiny)


@pytest.mark.parametrize("fmt", [None, "block", "ct-tensor"])
def test_dummy_weights_need_only_a_config_and_follow_the_seed(fmt, tmp_path):
    write_tiny(tmp_path, fmt=fmt)
    (tmp_path / "model.safetensors").unlink()
    runs = [
        generate(on_cpu(tmp_path, load_format="dummy", seed=seed), [TOKENS], greedy(8))
        for seed in (1, 1, 999)
    ]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    ("parts", "block"),
    [
        ([(2048, (128, 128)), (576, (128, 128))], (128, 128)),
        ([(3072, (128, 128)), (192, (128, 128)), (128, (128, 128))], (64, 128)),
        ([(96, (None, None)), (32, (None, None)), (32, (None, None))], (32, 200)),
        ([(40, (1, None)), (200, (128, 128))], (1, 128)),
    ],
    ids=str,
)
def test_fusing_refines_the_grid_and_changes_no_value(parts, block):
    lazy, decoded = [], []
    for index, (n, own) in enumerate(parts):
        values = torch.randn(n, 200, generator=torch.Generator().manual_seed(index)) * (index + 0.7)
        codes, scale, values = encode_blocks(values, own)
        lazy.append(
            fp8_shard(Shard.of(n, 200), (own[0] or n, own[1] or 200), lambda c=codes, s=scale: (c, s))
        )
        decoded.append(values)
    fused = fuse(lazy)
    assert fused.format.block == block
    assert torch.equal(fused.read().decode(), torch.cat(decoded))


@pytest.mark.parametrize("hub_spelling", [False, True])
@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_overrides_in_either_spelling_win_and_keep_the_rest(key, hub_spelling, tmp_path):
    scaling = YARN | {"original_max_position_embeddings": 128}
    tiny = write_tiny(tmp_path, rope_parameters=scaling | {"rope_theta": 500.0})

    def save(theta, scaling):
        if hub_spelling:
            tiny.edit_config(rope_parameters=None, rope_theta=theta, rope_scaling=scaling)
        else:
            tiny.edit_config(rope_parameters=scaling | {"rope_theta": theta})

    save(500, LLAMA3 | {"original_max_position_embeddings": 64, "attention_factor": 3})
    assert_matches_twin(tiny, hf_overrides={key: scaling})
    save(9e6, scaling)
    assert_matches_twin(tiny, hf_overrides={"rope_theta": 500})
    assert (
        "float16" in str(on_cpu(tmp_path, dtype="auto", hf_overrides={"torch_dtype": "float16"}).plan).split()
    )


def test_other_layouts_that_transformers_writes_or_reads(tmp_path):
    tiny = write_tiny(tmp_path, fmt="autofp8", tie_word_embeddings=True)

    def rename(tensors):
        for name in list(tensors):
            other = name.replace("input_scale", "activation_scale").replace("model.embed_tokens", "lm_head")
            tensors[other] = tensors.pop(name)

    tiny.edit_tensors(rename)
    tiny.edit_config("model.safetensors.index.json", weight_map={"stale": "model-00001.safetensors"})
    assert_matches_twin(tiny)
