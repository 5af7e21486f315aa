"""A checkpoint that cannot be served stops the load with an error that names the cause."""

import json
import re
from unittest import mock

import pytest
import torch

from eightfold import EightfoldError
from tests.support.engines import on_cpu
from tests.support.tiny import FORMATS, FP8, write_tiny

UP = "model.layers.1.mlp.up_proj"
K_SCALE = "model.layers.0.self_attn.k_scale"


def refused(folder, *fragments, **options):
    with pytest.raises(EightfoldError) as caught:
        on_cpu(folder, **options)
    assert all(fragment in str(caught.value) for fragment in fragments), caught.value


def put(name, value):
    return lambda tensors: tensors.update({name: value})


@pytest.mark.parametrize(
    ("fmt", "edit", "fragments"),
    [
        ("block", lambda t: t.pop(f"{UP}.weight"), (f"{UP}.weight", "missing")),
        ("block", lambda t: t.pop("model.norm.weight"), ("model.norm.weight", "missing")),
        ("block", lambda t: t.pop(f"{UP}.weight_scale_inv"), (f"{UP}.weight_scale_inv", "missing")),
        ("ct-tensor", lambda t: t.pop(f"{UP}.input_scale"), (f"{UP}.input_scale", "missing")),
        ("block", put("model.extra", torch.ones(1)), ("model.extra", "does not use")),
        (
            "block",
            put("lm_head.weight_scale_inv", torch.ones(3, 2)),
            ("lm_head.weight_scale_inv", "does not use"),
        ),
        ("block", put(f"{UP}.bias", torch.ones(328)), (f"{UP}.bias", "does not use")),
        ("block", put("model.layers.9.self_attn.k_scale", torch.ones(1)), ("layers.9", "does not use")),
        (
            "block",
            put(f"{UP}.weight", torch.ones(328, 191).to(FP8)),
            (f"{UP}.weight", "[328, 191]", "[328, 192]"),
        ),
        ("block", put(f"{UP}.weight_scale_inv", torch.ones(2, 3)), ("weight_scale_inv", "[2, 3]", "[3, 2]")),
        ("block", put(f"{UP}.weight_scale_inv", torch.ones(1)), ("weight_scale_inv", "[1]", "[3, 2]")),
        (
            "block",
            lambda t: t[f"{UP}.weight_scale_inv"][2, 1].fill_(torch.nan),
            (f"{UP}.weight_scale_inv", "finite"),
        ),
        ("ct-tensor", put(f"{UP}.input_scale", torch.tensor(torch.inf)), (f"{UP}.input_scale", "finite")),
        ("ct-tensor", put(f"{UP}.input_scale", torch.ones(3)), (f"{UP}.input_scale", "[3]")),
        ("block", lambda t: t["model.norm.weight"][7:8].fill_(torch.nan), ("model.norm.weight", "finite")),
        ("block", lambda t: t["lm_head.weight"][3, 7:8].fill_(-torch.inf), ("lm_head.weight", "finite")),
        ("ct-tensor", put(K_SCALE, torch.tensor(torch.nan)), (K_SCALE, "finite")),
        ("ct-tensor", put(f"{UP}.weight_zero_point", torch.ones(1)), ("weight_zero_point", "not zero")),
        ("block", lambda t: t[f"{UP}.weight"].view(torch.uint8)[5, 5].fill_(0x7F), (f"{UP}.weight", "NaN")),
        (
            "block",
            put(f"{UP}.weight", torch.ones(328, 192).to(torch.float8_e5m2)),
            (f"{UP}.weight", "F8_E5M2"),
        ),
        (None, put(f"{UP}.weight", torch.ones(328, 192, dtype=torch.int8)), (f"{UP}.weight", "INT8")),
    ],
)
def test_damaged_tensors(fmt, edit, fragments, tmp_path):
    write_tiny(tmp_path, fmt=fmt).edit_tensors(edit)
    refused(tmp_path, *fragments)


def compressed(**changes):
    return {"quantization_config": FORMATS["ct-tensor"].config | changes}


INT8 = {"g": {"weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}}


@pytest.mark.parametrize(
    ("changes", "fragment"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
        ({"quantization_config": {"bits": 4, "group_size": 64}}, "has no quant_method"),
        (
            {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W8A8_SQ"}},
            "INT8 (quant_algo 'W8A8_SQ')",
        ),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 128]}},
            "weight_block_size",
        ),
        ({"quantization_config": ["fp8"]}, "malformed"),
        (compressed(config_groups=INT8), "uses INT8 (its weights have num_bits 8 and type 'int')"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "llama3"}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"vocab_size": 1e30}, "vocab_size"),
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": "192"}, "hidden_size"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"eos_token_id": "2"}, "eos_token_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_configs(changes, fragment, tmp_path):
    write_tiny(tmp_path).edit_config(**changes)
    refused(tmp_path, fragment)


@pytest.mark.parametrize("kept", [0, 5, 1000, -1])
def test_truncated_file(kept, tmp_path):
    write_tiny(tmp_path, shards=2)
    path = tmp_path / "model-00001.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    refused(tmp_path, path.name, "truncated")


def test_missing_files(tmp_path):
    refused(tmp_path / "absent", "no folder")
    refused("~nobody-at-all/model", "no folder")
    refused("a prompt in its place " * 20, "no folder")
    refused(tmp_path, "no config.json")
    write_tiny(tmp_path, shards=2)
    refused(tmp_path / "config.json", "is a file")
    (tmp_path / "model-00001.safetensors").unlink()
    refused(tmp_path, "model-00001.safetensors", "not in")
    (tmp_path / "config.json").write_text('{"hidden_size": 1,}')
    refused(tmp_path, "config.json", "line 1")


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    write_tiny(tmp_path / "other")
    write_tiny(tmp_path / "model", shards=2)
    index = {"weight_map": {"x": "../other/model.safetensors"}}
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps(index))
    refused(tmp_path / "model", "not a file name")


def test_pickles_and_remote_code_are_never_run(tmp_path):
    tiny = write_tiny(tmp_path, tokenizer=True)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_config(auto_map={"AutoConfig": "custom.Config"})
    tiny.edit_config("tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})
    on_cpu(tmp_path, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    refused(tmp_path, "no .safetensors")


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_opened(tmp_path):
    write_tiny(tmp_path).edit_config(hidden_size=65_536, intermediate_size=2**20, num_hidden_layers=40)
    with mock.patch("eightfold.checkpoint.files.ModelFiles.weight_files") as opened:
        with pytest.raises(EightfoldError) as caught:
            on_cpu(tmp_path)
    opened.assert_not_called()
    assert re.search(r"needs 30725\.\d GiB .* available on CPU\. Try --dtype bfloat16", str(caught.value))


def test_a_gpu_that_is_too_small_is_told_to_quantize(tmp_path, gpu):
    write_tiny(tmp_path).edit_config(hidden_size=8192, intermediate_size=2**16, num_hidden_layers=200)
    refused(tmp_path, "needs 601.", "--quantization fp8 (weights of 300.", device="cuda", dtype="auto")
