"""Qwen3-MoE, DeepSeek and Llama 4 against Transformers, in the ways that their files and configs vary."""

import json

import pytest
import torch

from eightfold import EightfoldError
from eightfold.models.hf_config import read_config
from tests.support.engines import generate, greedy, logprob_errors, on_cpu, random_tokens, typical
from tests.support.internals import model_of
from tests.support.tiny import BLOCK, FORMATS, MOE_FAMILIES, encode_blocks, write_tiny

PROMPTS = [random_tokens(70), random_tokens(9, 1)]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}


def assert_matches(tiny, **options):
    llm = on_cpu(tiny.folder, **{"max_num_batched_tokens": 32} | options)
    assert logprob_errors(llm, tiny, PROMPTS, 18).abs().max() < 1e-3


def refused(tiny, message):
    with pytest.raises(EightfoldError, match=message):
        on_cpu(tiny.folder)


@pytest.mark.slow
@pytest.mark.parametrize("fmt", [None, "block", "ct-tensor", "quark-channel"])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_formats(family, fmt, tmp_path):
    assert_matches(write_tiny(tmp_path, family, fmt))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"mlp_only_layers": [1], "norm_topk_prob": False, "moe_intermediate_size": 192}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("qwen3_moe", {"keep": ("lm_head", "experts.2.up_proj")}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2}),
        ("deepseek_v3", {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
        (
            "deepseek_v3",
            {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}, "rms_norm_eps": 0.01},
        ),
        ("qwen3_moe", {"num_experts": 0}),
        ("deepseek_v3", {"rope_interleave": None}),
        ("llama4_text", {"attn_scale": 0.0, "rms_norm_eps": 0.1, "rope_parameters": YARN}),
        ("llama4_text", {"interleave_moe_layer_step": 2, "use_qk_norm": False, "num_experts_per_tok": 2}),
        ("llama4_text", {"no_rope_layers": [0, 1], "attn_temperature_tuning": False, "attention_bias": True}),
    ],
)
def test_variants(family, changes, tmp_path):
    assert_matches(write_tiny(tmp_path, family, "block", **changes))


@pytest.mark.parametrize(
    ("fmt", "suffix", "stack"),
    [
        (None, "", None),
        ("modelopt-side-file", "_weight_scale", lambda scales: scales[0][0, 0]),
        ("modelopt-channel", "_weight_scale", lambda scales: torch.stack(scales)[:, 0, 0]),
        (
            "fbgemm",
            "_scale",
            lambda scales: torch.stack(scales if len(scales[0]) == 192 else [s.T for s in scales]),
        ),
    ],
    ids=["bf16", "one scale", "a scale for each expert", "fbgemm"],
)
def test_llama_4_as_it_ships(fmt, suffix, stack, tmp_path):
    tiny = write_tiny(tmp_path, "llama4_text", fmt)
    tiny.fuse_experts(suffix or "_none", stack)
    tiny.edit_config(attn_temperature_tuning=4, no_rope_layers=[], layer_types=None, moe_layers=None)
    tiny.as_multimodal()
    assert_matches(tiny)


def test_fused_experts_in_modelopts_blocks(tmp_path):
    tiny = write_tiny(tmp_path, "llama4_text", intermediate_size=384, hidden_size=256)
    tiny.fuse_experts()

    def quantize_experts(tensors):
        for name, parameter in tiny.twin.named_parameters():
            if parameter.dim() == 3:
                codes, scales, values = map(
                    torch.stack, zip(*(encode_blocks(e, BLOCK) for e in parameter.data), strict=True)
                )
                tensors[name], parameter.data = codes, values
                tensors[f"{name}_weight_scale"] = scales.view(4, scales.shape[2], 1, scales.shape[1], 1)

    tiny.edit_tensors(quantize_experts)
    tiny.edit_config(quantization_config=FORMATS["modelopt-block"].config)
    assert_matches(tiny)


@pytest.mark.parametrize("fmt", [None, "block", "quark-channel"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_other_families_fused_experts_are_output_major(family, fmt, tmp_path):
    tiny = write_tiny(tmp_path, family, fmt, moe_intermediate_size=128)

    def fuse(tensors):
        for first in [name for name in tensors if ".experts.0.down_proj." in name]:
            stem, kind = first.split("0.down_proj.")
            count = sum(name.startswith(stem) and name.endswith(f".down_proj.{kind}") for name in tensors)
            for parts in (["gate", "up"], ["down"]):
                experts = [
                    [tensors.pop(f"{stem}{e}.{part}_proj.{kind}") for part in parts] for e in range(count)
                ]
                name = f"{stem}{'_'.join(parts)}_proj{kind.removeprefix('weight')}"
                tensors[name] = torch.stack([torch.cat(own) for own in experts])

    tiny.edit_tensors(fuse)
    assert_matches(tiny)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_no_shared_experts(tmp_path):
    tiny, down = (
        write_tiny(tmp_path, "deepseek_v3", n_shared_experts=0),
        "model.layers.1.mlp.shared_experts.down_proj",
    )
    tiny.edit_tensors(lambda t: t.update({f"{down}.weight_scale": torch.ones(len(t[f"{down}.weight"]), 1)}))
    assert_matches(tiny)
    tiny.edit_config(n_shared_experts=None)
    assert_matches(tiny)


def test_ten_million_positions_cost_no_more_than_the_cache_holds(tmp_path):
    write_tiny(tmp_path, "llama4_text", max_position_embeddings=10_485_760)
    assert len(model_of(on_cpu(tmp_path, kv_cache_memory_bytes="1M")).rope_tables.cos_sin) < 2000


def test_fused_experts_with_a_wrong_or_missing_scale_are_refused(tmp_path):
    tiny, name = (
        write_tiny(tmp_path, "llama4_text", "fbgemm"),
        "model.layers.1.feed_forward.experts.down_proj",
    )
    tiny.fuse_experts(stack=lambda scales: torch.stack(scales).mT)
    tiny.edit_tensors(lambda tensors: tensors.update({f"{name}_weight_scale": torch.ones(4, 7)}))
    refused(tiny, rf"{name}_weight_scale' has shape \[4, 7\]")
    tiny.edit_tensors(lambda tensors: tensors.pop(f"{name}_weight_scale"))
    refused(tiny, f"{name}_weight_scale' is missing")


def test_deepseeks_draft_layer_is_skipped_and_nothing_else(tmp_path):
    tiny = write_tiny(tmp_path, "deepseek_v3", "block")
    draft = {f"model.layers.2.{name}.weight": torch.ones(3) for name in ("enorm", "eh_proj", "mlp.gate")}
    tiny.edit_tensors(lambda tensors: tensors.update(draft))
    tiny.edit_config(auto_map={"AutoModel": "modeling_deepseek.Model"}, scoring_func="sigmoid")
    assert_matches(tiny)
    tiny.edit_tensors(lambda tensors: tensors.update({"model.layers.1.eh_proj.weight": torch.ones(3)}))
    refused(tiny, "does not use: 'model.layers.1.eh_proj")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts": 5}, r"mlp.gate.weight' has shape \[6, 192\]"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "only 6 to choose from"),
        ("qwen3_moe", {"mlp_only_layers": "all"}, "mlp_only_layers"),
        ("deepseek_v3", {"n_group": 5}, "equal groups"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "only 6 to choose from"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("llama4_text", {"no_rope_layers": [1]}, "an entry for each layer"),
        ("llama4_text", {"layer_types": ["chunked"] * 2}, "layer_types has 'chunked'"),
        ("llama4_text", {"attn_temperature_tuning": "false"}, "attn_temperature_tuning"),
    ],
)
def test_configs_that_cannot_be_served(family, changes, message, tmp_path):
    tiny = write_tiny(tmp_path, family)
    tiny.edit_config(**changes)
    refused(tiny, message)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_quantizing_at_load_and_dummy_weights(family, tmp_path):
    tiny = write_tiny(tmp_path, family)
    assert 0.01 < typical(logprob_errors(on_cpu(tmp_path, quantization="fp8"), tiny, PROMPTS, 1)) < 0.2
    dummy = on_cpu(tmp_path, load_format="dummy", kv_cache_dtype="fp8")
    assert len(generate(dummy, PROMPTS, greedy(2))[0]) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_seqs": 1},
        {"max_num_batched_tokens": 2048},
        {"max_num_batched_tokens": 24},
        {"num_gpu_blocks_override": 6},
    ],
    ids=str,
)
def test_chunked_attention_however_it_is_scheduled(options, tmp_path):
    assert_matches(write_tiny(tmp_path, "llama4_text"), **options)


def test_a_context_shorter_than_the_chunk(tmp_path):
    assert_matches(write_tiny(tmp_path, "llama4_text", attention_chunk_size=8192), max_model_len=90)


def test_deepseek_in_float16_matches_bfloat16_or_says_why_not(tmp_path, caplog):
    tiny = write_tiny(tmp_path, "deepseek_v3", "block")
    half, bfloat = (
        typical(logprob_errors(on_cpu(tmp_path, dtype=d), tiny, PROMPTS, 1)) for d in ("half", "bfloat16")
    )
    assert half < bfloat < 0.05 and "can overflow float16" in caplog.text

    tiny.edit_tensors(
        lambda tensors: tensors["model.layers.1.mlp.shared_experts.down_proj.weight_scale_inv"].fill_(300)
    )
    assert generate(on_cpu(tmp_path, dtype="bfloat16"), PROMPTS, greedy(1))
    with pytest.raises(EightfoldError, match="In float16 an activation may have overflowed"):
        generate(on_cpu(tmp_path, dtype="half"), PROMPTS, greedy(1))


def test_deepseek_r1s_softmax_scale_and_size(real_configs):
    config = read_config(json.loads((real_configs / "deepseek-r1/config.json").read_text()))
    assert config.layers[0].mixer.scale == pytest.approx(0.135234, abs=1e-6) and config.rope.gain == 1
    embeddings = 2 * config.vocabulary * config.hidden
    assert [round((config.block_parameters(active=a) + embeddings) / 1e9) for a in (False, True)] == [671, 37]
