"""Mistral, Mixtral, GLM and MiniMax against Transformers, in the ways that their files and configs vary."""

import pytest
import transformers

import eightfold
from eightfold import EightfoldError
from tests.support.adapters import write_adapter
from tests.support.engines import generate, greedy, logprob_errors, on_cpu, typical, unwrapped
from tests.support.families import PROMPTS, YARN, FP8Cache, assert_matches, drop_from_config
from tests.support.internals import context_length, preemptions, windows
from tests.support.previews import of_the_engine, of_the_preview, without_weights
from tests.support.stored import plan_on
from tests.support.tiny import (
    BLOCK,
    DERIVED_FAMILIES,
    VOCABULARY,
    Tiny,
    encode_blocks,
    write_tiny,
)

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize("family", DERIVED_FAMILIES)
def test_with_an_adapter_in_chunks_and_preempted(family, tmp_path, caplog):
    tiny = write_tiny(tmp_path, family, "block")
    adapted = write_adapter(tmp_path / "adapter", tiny)
    llm = on_cpu(tmp_path, enable_lora=True, max_num_batched_tokens=24, num_gpu_blocks_override=6)
    assert logprob_errors(llm, [adapted, tiny], PROMPTS, 12).abs().max() < 1e-3
    assert preemptions(llm) > 0 and "not applied" not in caplog.text


@pytest.mark.parametrize(
    ("family", "fmt", "changes"),
    [
        ("mistral", "ct-tensor", {"head_dim": 46, "tie_word_embeddings": True, "sliding_window": 64}),
        ("ministral3", "autofp8", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.0}}),
        ("mixtral", "autofp8", {"head_dim": None, "num_experts_per_tok": 6, "intermediate_size": 72}),
        ("minimax_m2", "quark-channel", {"partial_rotary_factor": 1.0, "rms_norm_eps": 0.1}),
        ("minimax_m2", None, {"head_dim": 48, "partial_rotary_factor": 0.25, "rope_parameters": YARN}),
        ("glm4_moe", "fbgemm", {"attention_bias": False, "use_qk_norm": False, "rope_parameters": YARN}),
        (
            "glm4_moe",
            "nf4",
            {"partial_rotary_factor": 0.75, "first_k_dense_replace": 0, "n_shared_experts": 2},
        ),
        (
            "glm4_moe",
            None,
            {"n_group": 4, "topk_group": 2, "norm_topk_prob": False, "routed_scaling_factor": 2.5},
        ),
        ("glm4_moe_lite", "fbgemm", {"mlp_layer_types": ["sparse", "dense"], "rope_interleave": False}),
        ("glm4_moe_lite", None, {"q_lora_rank": None, "rope_parameters": YARN | {"mscale_all_dim": 0.7}}),
    ],
    ids=str,
)
def test_variants(family, fmt, changes, tmp_path):
    assert_matches(write_tiny(tmp_path, family, fmt, **changes))


@pytest.mark.parametrize("family", ["mistral", "mixtral", "minimax_m2", "glm4_moe", "glm4_moe_lite"])
def test_keys_that_are_left_out_have_transformers_defaults(family, tmp_path):
    tiny = write_tiny(tmp_path, family)
    drop_from_config(tiny, "architectures", "rope_parameters", "rms_norm_eps", "partial_rotary_factor")
    drop_from_config(tiny, "routed_scaling_factor", "n_group", "topk_group", "norm_topk_prob")
    drop_from_config(tiny, "first_k_dense_replace", "mlp_layer_types", "n_shared_experts", "rope_interleave")
    if family == "minimax_m2":
        tiny.edit_config(rotary_dim=16)  # the hub's spelling, which Transformers does not read
    assert_matches(tiny)


@pytest.mark.parametrize("original_format", [True, False], ids=["the hub's names", "fused experts"])
@pytest.mark.parametrize("family", ["mixtral", "minimax_m2", "glm4_moe", "glm4_moe_lite"])
def test_as_transformers_saves_them(family, original_format, tmp_path):
    tiny = Tiny(tmp_path / "saved", write_tiny(tmp_path / "made", family).twin)
    tiny.twin.save_pretrained(tiny.folder, save_original_format=original_format)
    assert_matches(tiny)
    for name, weight in tiny.twin.named_parameters():
        if weight.dim() > 1 and "_proj" in name and "kv_b_proj" not in name:
            for matrix in weight.data.view(-1, *weight.shape[-2:]):
                matrix.copy_(encode_blocks(matrix, BLOCK)[2])
    assert_matches(tiny, quantization="fp8")


@pytest.mark.parametrize("family", ["ministral3", "mixtral", "minimax_m2", "glm4_moe"])
def test_the_fp8_cache_rounds_with_the_checkpoints_scales(family, tmp_path):
    tiny = write_tiny(tmp_path, family, "ct-tensor", num_hidden_layers=1)
    tiny.twin.register_forward_pre_hook(
        lambda _, arguments, options: (arguments, options | {"past_key_values": FP8Cache()}), with_kwargs=True
    )
    # Not the maximum, since a value that lies between two codes may round either way.
    assert typical(logprob_errors(on_cpu(tmp_path, kv_cache_dtype="fp8"), tiny, PROMPTS, 2)) < 1e-3


def save_mistral_3(folder, text_type, tied=False, **saving):
    text = write_tiny(folder / "text", text_type, tie_word_embeddings=tied).twin
    text_config = text.config.to_dict() | {"tie_word_embeddings": False}  # the outer key is what counts
    config = transformers.Mistral3Config(
        text_config=text_config, vision_config=dict(VISION), tie_word_embeddings=tied
    )
    config.image_token_index = VOCABULARY - 1
    whole = transformers.Mistral3ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder / "whole", **saving)
    return Tiny(folder / "whole", whole)


@pytest.mark.parametrize(
    ("text_type", "tied", "original_format"),
    [("mistral", False, True), ("ministral3", True, True), ("ministral3", False, False)],
)
def test_mistral_3_with_an_adapter(text_type, tied, original_format, tmp_path):
    tiny = save_mistral_3(tmp_path, text_type, tied, save_original_format=original_format)
    adapted = write_adapter(tmp_path / "adapter", tiny)  # it adapts the vision tower too
    llm = on_cpu(tiny.folder, enable_lora=True)
    assert logprob_errors(llm, [adapted, tiny], PROMPTS, 2).abs().max() < 1e-3


def test_weights_in_mistrals_own_format_are_not_opened(tmp_path):
    tiny = save_mistral_3(tmp_path, "ministral3", max_shard_size="1MB")
    assert (tiny.folder / "model.safetensors.index.json").exists()
    (tiny.folder / "consolidated.safetensors").write_text("another format")
    assert_matches(tiny)


ONE_SLIDES = {"layer_types": ["full_attention", "sliding_attention"]}


@pytest.mark.parametrize(
    ("changes", "expected", "context"),
    [
        ({"sliding_window": 100}, [100, 100], 8192),
        ({"sliding_window": None}, [None, None], 8192),
        ({}, [4096, 4096], 8192),
        ({"sliding_window": 8192}, [None, None], 8192),
        ({"sliding_window": 100} | ONE_SLIDES, [None, 100], 8192),
        ({"sliding_window": None, "interleaved_sliding_window": 100} | ONE_SLIDES, [None, 100], 8192),
        ({"sliding_window": None, "interleaved_sliding_window": 100}, [None, None], 100),
    ],
    ids=str,
)
def test_which_of_mistrals_layers_slide(changes, expected, context, tmp_path):
    tiny = write_tiny(tmp_path, "mistral", max_position_embeddings=8192)
    drop_from_config(tiny, "sliding_window")
    tiny.edit_config(**changes)
    llm = on_cpu(tmp_path)
    assert windows(llm) == expected and context_length(llm) == context


@pytest.mark.parametrize(
    "family", ["mistral", "ministral", "ministral3", "mixtral", "qwen2", "qwen3", "qwen3_moe"]
)
def test_sliding_windows(family, tmp_path):
    changes = {"use_sliding_window": True, "max_window_layers": 1} if "qwen" in family else {}
    assert_matches(
        write_tiny(tmp_path, family, sliding_window=20, **ONE_SLIDES if family == "ministral" else changes)
    )


@pytest.mark.parametrize(("family", "expected"), [("qwen2", [None, 4096]), ("qwen3_moe", [4096, 4096])])
def test_qwens_window_has_transformers_default(family, expected, tmp_path):
    changes = {"use_sliding_window": True, "max_window_layers": 1, "max_position_embeddings": 8192}
    drop_from_config(write_tiny(tmp_path, family, **changes), "sliding_window", "layer_types")
    assert windows(on_cpu(tmp_path)) == expected


def test_a_context_inside_the_window_keeps_the_kernels_of_full_attention(own_kernels, tmp_path):
    write_tiny(tmp_path, "mistral", head_dim=128, sliding_window=100)

    def kernels(context):
        plan = plan_on("h100", tmp_path, max_model_len=context)
        return {row.kernel for row in plan.rows() if "attention" in row.op} - {"unfused"}

    eightfold.register_kernel("attention", "mine", eightfold.reference("attention"))
    assert kernels(100) == {"mine"} and kernels(101) == {"cuda_sm90"}


MISTRAL_4 = {"architectures": ["Mistral3ForConditionalGeneration"], "text_config": {"model_type": "mistral4"}}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mistral", MISTRAL_4, "text_config.model_type 'mistral4' is not supported"),
        ("mistral", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ("ministral3", {"rope_parameters": None}, "no rope_parameters"),
        ("mistral", {"layer_types": ["full_attention", "conv"]}, "layer_types has 'conv'"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list has 0"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type 'per_head'"),
        ("minimax_m2", {"shared_intermediate_size": 64}, "shared_intermediate_size 64"),
        ("minimax_m2", {"use_qk_norm": False}, "does not use: 'model.layers.0.self_attn.k_norm"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense", "hash"]}, "mlp_layer_types has 'hash'"),
        ("glm4_moe_lite", {"attention_bias": True}, "attention_bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_that_cannot_be_served(family, changes, message, tmp_path):
    write_tiny(tmp_path, family).edit_config(**changes)
    with pytest.raises(EightfoldError, match=message):
        on_cpu(tmp_path, max_model_len=512)


@pytest.mark.parametrize("family", DERIVED_FAMILIES)
def test_dummy_weights_and_doctor_go_by_the_config(family, tmp_path):
    tiny = write_tiny(tmp_path / "model", family, "block")
    config_alone = without_weights(tiny.folder, tmp_path / "config")
    assert of_the_preview(config_alone) == of_the_engine(tiny.folder)
    assert len(generate(on_cpu(config_alone, load_format="dummy"), PROMPTS, greedy(2))[0]) == 2


@pytest.mark.parametrize(
    ("family", "reason"), [("glm4_moe", "partial rope"), ("ministral3", "a zero-based temperature")]
)
def test_a_registered_kernel_is_not_offered_what_it_cannot_know(family, reason, own_kernels, tmp_path):
    write_tiny(tmp_path, family, head_dim=128)
    for op in ("rope_cache", "rope_attention"):
        eightfold.register_kernel(op, "mine", eightfold.reference(op))
    plan = plan_on("h100", tmp_path)
    assert [(row.op, row.kernel) for row in plan.rows() if "rope" in row.op] == [("rope_cache", "triton")]
    assert f"mine: only built-in kernels are offered {reason}" in unwrapped(plan)
