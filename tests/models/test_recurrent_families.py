"""Qwen3.5 and Qwen3-Next against Transformers, and their recurrent state in the engine."""

import os

import pytest
import torch
import transformers

import eightfold
from eightfold import EightfoldError
from eightfold.dispatch.plan import REFERENCE
from eightfold.dispatch.trial.judge import IN_TRIAL
from tests.support.adapters import write_adapter
from tests.support.engines import generate, greedy, logprob_errors, on_cpu, on_kernels, random_tokens, typical
from tests.support.internals import graph_count, kv_caches, pages_in_use, preemptions
from tests.support.tiny import BLOCK, Tiny, encode_blocks, is_projection, write_tiny

PROMPTS = [random_tokens(45), random_tokens(30, 1)]
LINEAR, FULL = "linear_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
ODD_HEADS = {"linear_num_key_heads": 3, "linear_num_value_heads": 9, "linear_key_head_dim": 10}


def assert_matches(tiny, **options):
    llm = on_cpu(tiny.folder, **{"max_num_batched_tokens": 32} | options)
    assert logprob_errors(llm, tiny, PROMPTS, 4).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("family", "fmt", "changes"),
    [
        ("qwen3_5_text", "ct-tensor", {"attention_bias": True, "tie_word_embeddings": True, **ODD_HEADS}),
        ("qwen3_5_text", "nf4", {"linear_conv_kernel_dim": 2, "layer_types": [FULL, LINEAR]}),
        ("qwen3_5_text", None, {"layer_types": [LINEAR, LINEAR], "rms_norm_eps": 0.1, "use_cache": False}),
        ("qwen3_5_moe_text", "fbgemm", {"linear_num_value_heads": 2, "rope_parameters": YARN}),
        ("qwen3_next", "ct-block", {"norm_topk_prob": False, "linear_conv_kernel_dim": 7, **ODD_HEADS}),
        ("qwen3_next", "nf4", {"mlp_only_layers": [0], "partial_rotary_factor": 0.5}),
        ("qwen3_next", None, {"shared_expert_intermediate_size": 0}),
    ],
    ids=str,
)
def test_variants(family, fmt, changes, tmp_path):
    assert_matches(write_tiny(tmp_path, family, fmt, **changes))


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next"])
def test_fused_experts_in_16_bits_and_quantized_at_load(family, tmp_path):
    tiny = Tiny(tmp_path / "saved", write_tiny(tmp_path / "made", family).twin)
    tiny.twin.save_pretrained(tiny.folder, save_original_format=False)
    assert_matches(tiny)
    for name, weight in tiny.twin.named_parameters():
        if is_projection(name.removesuffix(".weight")):
            for matrix in weight.data.view(-1, *weight.shape[-2:]):
                matrix.copy_(encode_blocks(matrix, BLOCK)[2])
    assert_matches(tiny, quantization="fp8")


def test_beside_a_vision_tower_with_an_adapter(tmp_path):
    text = write_tiny(tmp_path / "text", "qwen3_5_text").twin
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 8}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    tiny = Tiny(tmp_path / "whole", whole)
    whole.save_pretrained(tiny.folder)
    adapted = write_adapter(tmp_path / "adapter", tiny)
    llm = on_cpu(tiny.folder, enable_lora=True)
    assert logprob_errors(llm, [adapted, tiny], PROMPTS, 2).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        (
            "qwen3_5_text",
            {"layer_types": [LINEAR, "sliding_attention"]},
            "layer_types has 'sliding_attention'",
        ),
        ("qwen3_5_text", {"linear_num_value_heads": 5}, r"linear_num_value_heads \(5\)"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim 1"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob False"),
        ("qwen3_next", {"use_sliding_window": True}, "use_sliding_window True"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_that_cannot_be_served(family, changes, message, tmp_path):
    write_tiny(tmp_path, family).edit_config(**changes)
    with pytest.raises(EightfoldError, match=message):
        on_cpu(tmp_path)


def test_key_heads_must_divide_among_the_ranks(tmp_path):
    write_tiny(tmp_path, "qwen3_5_text", **ODD_HEADS)
    with pytest.raises(EightfoldError, match="3 key heads of linear attention"):
        on_cpu(tmp_path, tensor_parallel_size=2)


STEM = random_tokens(300)
SHARING = [
    STEM[:length] + random_tokens(extra, length) for length, extra in ((300, 9), (290, 1), (96, 0), (1, 0))
]
CRAMPED = {"num_gpu_blocks_override": 22, "max_num_batched_tokens": 71}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    tiny = write_tiny(
        tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", "block", max_position_embeddings=9000
    )
    # With a slow decay, a wrong state still shows many tokens later.
    slow = torch.full((4,), -5.0)
    tiny.edit_tensors(lambda tensors: tensors.update({"model.layers.0.linear_attn.A_log": slow}))
    tiny.twin.model.layers[0].linear_attn.A_log.data = slow
    return tiny


@pytest.fixture(scope="module")
def expected(hybrid):
    return [hybrid.greedy(prompt, 16) for prompt in SHARING]


@pytest.mark.parametrize(
    "options", [{"max_num_seqs": 1}, {"max_num_seqs": 4, "enable_prefix_caching": False}, CRAMPED], ids=str
)
def test_batching_prefix_reuse_and_preemption_change_nothing(options, hybrid, expected):
    llm = on_cpu(hybrid.folder, max_model_len=352, **options)
    with torch.inference_mode():
        for part in (part for cache in kv_caches(llm) for part in cache[:2]):
            part.fill_(torch.nan)
    for _ in range(2):
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in SHARING], greedy(16))
        assert [output.outputs[0].token_ids for output in outputs] == expected
    assert any(output.num_cached_tokens for output in outputs) == options.get("enable_prefix_caching", True)
    assert (preemptions(llm) > 0) == (options is CRAMPED)
    assert pages_in_use(llm) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("dropped", "cached"), [(2, 7984), (40, 7520)], ids=["thought", "note"])
def test_a_second_turn_that_drops_the_prompts_end_reuses_8000_tokens_of_history(dropped, cached, hybrid):
    llm = on_cpu(hybrid.folder, max_num_seqs=2)
    history = random_tokens(8000)
    generate(llm, [history + [260] * dropped], greedy(20))
    turn = history + random_tokens(40, 1)
    (output,) = llm.generate({"prompt_token_ids": turn}, greedy(1, logprobs=-1))
    assert output.num_cached_tokens == cached
    found = output.outputs[0].logprobs[0]
    table = torch.tensor([found[token].logprob for token in range(len(found))])
    torch.testing.assert_close(table, hybrid.logprobs(turn)[-1], atol=1e-3, rtol=0)


def test_an_fp8_cache_rounds_only_the_attention_layers(tmp_path, caplog):
    tiny = write_tiny(tmp_path, "qwen3_5_text", "ct-tensor")
    llm = on_cpu(tmp_path, kv_cache_dtype="fp8")
    state, cache = kv_caches(llm)
    assert (state.matrices.dtype, cache.keys.dtype) == (torch.float32, torch.float8_e4m3fn)
    assert 1e-3 < typical(logprob_errors(llm, tiny, PROMPTS, 4)) < 0.1
    assert "no K and V scales" not in caplog.text


@pytest.mark.slow
def test_on_the_kernels(device, tmp_path):
    tiny = write_tiny(tmp_path, "qwen3_next", "block")
    llm = on_kernels(tmp_path, device, dtype="float32", max_num_batched_tokens=16)
    assert REFERENCE not in {binding.kernel.name for binding in llm.plan}, llm.plan
    assert (graph_count(llm) > 0) == device.is_gpu
    assert logprob_errors(llm, tiny, [PROMPTS[0][:18], PROMPTS[1][:1]], 2).abs().max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("forgets", [False, True])
def test_the_canary_repeats_steps_and_sees_a_lost_state(forgets, hybrid, own_kernels, forked_trials, caplog):
    right = eightfold.reference("delta_rule")

    def run(qkv, ba, decay, matrices, batch, key_size):
        if forgets and IN_TRIAL not in os.environ:
            batch = batch._replace(sources=torch.full_like(batch.sources, -1))
        return right(qkv, ba, decay, matrices, batch, key_size)

    eightfold.register_kernel("delta_rule", "mine", run)
    llm = on_cpu(hybrid.folder, max_num_batched_tokens=16, max_num_seqs=4, max_model_len=128)
    assert ("The canary set the delta_rule kernel 'mine' aside" in caplog.text) == forgets
    assert generate(llm, PROMPTS, greedy(3)) == [hybrid.greedy(prompt, 3) for prompt in PROMPTS]
