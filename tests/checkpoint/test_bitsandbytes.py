"""bitsandbytes' 4-bit checkpoints."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from eightfold import EightfoldError
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.engine.startup.model_spec import read_spec
from tests.support.engines import logprob_errors, on_cpu, on_kernels, random_tokens, typical
from tests.support.internals import model_of
from tests.support.tiny import FOUR_BIT, write_tiny

DOWN = "model.layers.0.mlp.down_proj.weight"
STATE = f"{DOWN}.quant_state.bitsandbytes__nf4"
PROMPTS = [{"prompt_token_ids": random_tokens(9)}]


@pytest.fixture(scope="module")
def nf4(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("nf4"), "qwen3", "nf4", num_hidden_layers=1)


@pytest.mark.parametrize(
    ("family", "fmt", "changes"),
    [
        ("qwen3", "nf4", {"keep": ("k_proj",), "shards": 2}),
        ("qwen2", "fp4-single", {"intermediate_size": 41}),  # a byte holds codes of two rows
        ("qwen3_moe", "nf4-single-bf16-storage", {"keep": ("experts.2.up_proj",)}),
        ("deepseek_v3", "fp4", {"num_hidden_layers": 2}),
    ],
)
def test_against_transformers(family, fmt, changes, tmp_path):
    tiny = write_tiny(tmp_path, family, fmt, **{"num_hidden_layers": 1} | changes)
    llm = on_cpu(tiny.folder, quantization="bitsandbytes", load_format="bitsandbytes")
    assert logprob_errors(llm, tiny, PROMPTS, 2).abs().max() < 1e-3


def test_weights_stay_in_4_bits_on_the_kernels(tmp_path, device):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "moe_intermediate_size": 64}
    tiny = write_tiny(tmp_path, "qwen3_moe", "nf4", keep=("v_proj", "lm_head"), **sizes)
    llm = on_kernels(tiny.folder, device, dtype="float16", max_num_batched_tokens=16)
    assert typical(logprob_errors(llm, tiny, PROMPTS, 2)) < 5e-3
    kernels = {binding.kernel.name for binding in llm.plan if binding.op_name.endswith("linear_4bit")}
    on_hopper = {"sm90_w4a16"} if device.capability == 90 else set()
    assert kernels == {"cuda_w4a16" if device.vendor == "nvidia" else "triton_w4a16", *on_hopper}
    assert model_of(llm).blocks[0].ffn.down.weight.values.nbytes == 6 * 64 * 64 // 2


def test_the_config_alone_gives_the_size(real_configs):
    def size(**changes):
        overrides = {"quantization_config": FOUR_BIT["nf4"].config | changes}
        options = EngineOptions(model=real_configs / "qwen3-8b", hf_overrides=overrides, dtype="half")
        return read_spec(options, absent_device("t4")).with_dummy_weights().size

    mlp = 3 * 4096 * 12288
    assert size() == pytest.approx(2 * 2 * 151_936 * 4096 + 36 * (mlp + 4096 * 10_240) * 4.5 / 8, rel=1e-3)
    assert size(llm_int8_skip_modules=["model.layers.1.mlp", "gate"]) - size() == mlp * (2 - 4.5 / 8)


def test_dummy_weights_are_finite(nf4):
    assert logprob_errors(on_cpu(nf4.folder, load_format="dummy"), nf4, PROMPTS, 1).abs().max() < 20


def with_state(**changes):
    def edit(tensors):
        state = json.loads(bytes(tensors[STATE].tolist())) | changes
        tensors[STATE] = torch.tensor([*json.dumps(state).encode()]).byte()

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(STATE), "bitsandbytes__nf4' is missing"),
        (lambda t: t.pop(f"{DOWN}.absmax"), "absmax' is missing"),
        (lambda t: t[STATE][:1].fill_(0x80), "not a JSON object"),
        (lambda t: t.update({DOWN: t[DOWN][1:].clone()}), "31487 bytes"),
        (lambda t: t[f"{DOWN}.nested_absmax"].fill_(torch.inf), "scales of .* are not finite"),
        (lambda t: t[f"{DOWN}.quant_map"].fill_(torch.nan), "quant_map' is not finite"),
        (with_state(shape=[328, 192]), r"config implies \[192, 328\]"),
        (with_state(blocksize=0), "blocksize 0"),
        (with_state(blocksize=128), r"absmax' has shape \[984\]"),
        (with_state(nested_offset=None), "no nested_offset"),
    ],
)
def test_damage_is_named(edit, message, nf4, tmp_path):
    copy = replace(nf4, folder=shutil.copytree(nf4.folder, tmp_path / "copy"))
    copy.edit_tensors(edit)
    with pytest.raises(EightfoldError, match=message):
        on_cpu(copy.folder)


@pytest.mark.parametrize(
    ("config", "quantization", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, None, r"8-bit \(load_in_8bit\)"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "int4"}, None, "bnb_4bit_quant_type 'int4'"),
        ({}, "fp8", "checkpoint is 4-bit"),
        (None, "bitsandbytes", "Quantizing to bitsandbytes at load is not supported"),
    ],
)
def test_what_is_lacking_is_refused(config, quantization, message, nf4):
    overrides = None if config == {} else {"quantization_config": config}
    with pytest.raises(EightfoldError, match=message):
        on_cpu(nf4.folder, hf_overrides=overrides, quantization=quantization)
