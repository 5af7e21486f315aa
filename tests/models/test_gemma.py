"""Gemma 3 and 4 against Transformers, in the ways that their files and configs vary."""

import json

import pytest
import torch

import eightfold
from eightfold import EightfoldError
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.engine.kv_cache.manager import CacheManager
from eightfold.engine.scheduler import Scheduler
from eightfold.engine.sequence import Sequence
from eightfold.engine.startup.model_spec import read_spec
from tests.support.adapters import PROJECTIONS, write_adapter
from tests.support.engines import generate, greedy, logprob_errors, on_cpu, on_kernels, random_tokens, typical
from tests.support.families import PROMPTS, YARN, FP8Cache, assert_matches, drop_from_config
from tests.support.forking import forked_ranks
from tests.support.internals import kv_caches, pages_in_use, preemptions
from tests.support.previews import of_the_engine, of_the_preview, without_weights
from tests.support.stored import plan_on
from tests.support.tiny import BLOCK, Tiny, encode_blocks, write_tiny

SLIDING, FULL = "sliding_attention", "full_attention"
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 88}
E_SERIES = {
    "hidden_size_per_layer_input": 24,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
PER_LAYER_MODULES = ("per_layer_input_gate", "per_layer_projection", "per_layer_model_projection")


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """A Gemma 4 with experts, per-layer embeddings and shared caches at once.

    With a tied head, its greedy output would repeat one token.
    """
    changes = EXPERTS | E_SERIES | {"tie_word_embeddings": False}
    return write_tiny(tmp_path_factory.mktemp("gemma"), "gemma4_text", "block", **changes)


@pytest.mark.parametrize(
    ("family", "fmt", "changes"),
    [
        (
            "gemma3_text",
            "ct-tensor",
            {"head_dim": 46, "attention_bias": True, "final_logit_softcapping": 2.0},
        ),
        (
            "gemma3_text",
            "nf4",
            {"rope_scaling": YARN, "hidden_activation": "silu", "tie_word_embeddings": False},
        ),
        ("gemma3_text", None, {"layer_types": None, "sliding_window_pattern": 1, "rms_norm_eps": 0.1}),
        (
            "gemma3_text",
            None,
            {"rope_parameters": {FULL: YARN, SLIDING: YARN}, "original_max_position_embeddings": 16},
        ),
        ("gemma4_text", "fbgemm", {"attention_k_eq_v": False, "attention_bias": True, "rms_norm_eps": 0.1}),
        ("gemma4_text", None, {"layer_types": None, "sliding_window": 1, "final_logit_softcapping": None}),
        ("gemma4_text", "autofp8", EXPERTS | {"top_k_experts": 6, "global_head_dim": 40}),
        ("gemma4_text", "quark-channel", E_SERIES | {"rms_norm_eps": 0.1, "vocab_size_per_layer_input": 300}),
        (
            "gemma4_text",
            None,
            {
                "rope_parameters": {
                    SLIDING: YARN,
                    FULL: {
                        "rope_type": "proportional",
                        "rope_theta": 500.0,
                        "partial_rotary_factor": 0.6,
                        "factor": 2.0,
                    },
                }
            },
        ),
        ("gemma4_unified_text", None, {"num_hidden_layers": 3, "sliding_window": 20, "global_head_dim": 64}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else value,
)
def test_variants(family, fmt, changes, tmp_path, caplog):
    assert_matches(write_tiny(tmp_path, family, fmt, **changes))
    assert "not applied" not in caplog.text


def test_the_hubs_spelling_of_gemma_3s_rope_and_windows(tmp_path):
    rope = {FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0}, SLIDING: {"rope_theta": 70.0}}
    tiny = write_tiny(tmp_path, "gemma3_text", rope_parameters=rope)
    drop_from_config(tiny, "rope_parameters", "layer_types", "tie_word_embeddings", "architectures")
    tiny.edit_config(rope_theta=900, rope_local_base_freq=70, sliding_window_pattern=2)
    assert_matches(tiny, hf_overrides={"rope_scaling": {"rope_type": "linear", "factor": 4.0}})


def test_an_override_of_the_scaling_keeps_each_layer_types_theta(tmp_path):
    rope = {FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0}, SLIDING: {"rope_theta": 70.0}}
    tiny = write_tiny(tmp_path, "gemma3_text", rope_parameters=rope)
    tiny.edit_config(rope_parameters=rope | {FULL: {"rope_theta": 900.0}})
    assert_matches(tiny, hf_overrides={"rope_scaling": {"rope_type": "linear", "factor": 4.0}})


def test_fused_experts_as_transformers_saves_them_and_quantized_at_load(tmp_path):
    tiny = Tiny(tmp_path / "saved", write_tiny(tmp_path / "made", "gemma4_text", **EXPERTS | E_SERIES).twin)
    tiny.twin.save_pretrained(tiny.folder)
    assert_matches(tiny)
    for name, weight in tiny.twin.named_parameters():
        if weight.dim() > 1 and "embed" not in name and "router" not in name:
            for matrix in weight.data.view(-1, *weight.shape[-2:]):
                matrix.copy_(encode_blocks(matrix, BLOCK)[2])
    assert_matches(tiny, quantization="fp8")


def test_towers_are_skipped_in_the_checkpoint_and_in_an_adapter(tmp_path):
    tiny = write_tiny(tmp_path, "gemma4_text")
    towers = ("vision_tower", "embed_vision", "audio_tower", "embed_audio")

    def nest(tensors, prefix="", suffix="weight"):
        for name in list(tensors):
            tensors[name.replace(f"{prefix}model.", f"{prefix}model.language_model.", 1)] = tensors.pop(name)
        tensors.update({f"{prefix}model.{tower}.q_proj.{suffix}": torch.ones(4, 4) for tower in towers})

    tiny.edit_tensors(nest)
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps({"architectures": ["Gemma4ForConditionalGeneration"], "text_config": text})
    )
    adapted = write_adapter(
        tmp_path / "adapter", tiny, edit=lambda tensors: nest(tensors, "base_model.model.", "lora_A.weight")
    )
    assert logprob_errors(on_cpu(tmp_path, enable_lora=True), [adapted, tiny], PROMPTS, 2).abs().max() < 1e-3


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text"])
def test_the_fp8_cache_rounds_with_the_checkpoints_scales(family, tmp_path):
    tiny = write_tiny(tmp_path, family, "ct-tensor", **E_SERIES if family == "gemma4_text" else {})
    tiny.twin.register_forward_pre_hook(
        lambda _, arguments, options: (arguments, options | {"past_key_values": FP8Cache()}), with_kwargs=True
    )
    # Not the maximum, since a value that lies between two codes may round either way.
    assert typical(logprob_errors(on_cpu(tmp_path, kv_cache_dtype="fp8"), tiny, PROMPTS, 2)) < 1e-3


@pytest.mark.slow
def test_batching_prefix_reuse_and_preemption_change_nothing(everything):
    stem = random_tokens(90)
    prompts = [
        stem[:length] + random_tokens(extra, length) for length, extra in ((90, 9), (70, 1), (48, 0), (1, 0))
    ]
    expected = [everything.greedy(prompt, 24) for prompt in prompts]
    assert all(len(set(tokens)) > 4 for tokens in expected)
    for pages, budget in ((40, 2048), (10, 23)):
        llm = on_cpu(everything.folder, num_gpu_blocks_override=pages, max_num_batched_tokens=budget)
        with torch.inference_mode():
            for keys, values, _ in kv_caches(llm):
                keys[:] = values[:] = torch.nan  # the null page too
        for _ in range(2):
            assert generate(llm, prompts, greedy(24)) == expected
        assert (preemptions(llm) > 0) == (pages == 10) and pages_in_use(llm) == 0
        if pages == 40:
            assert llm.generate({"prompt_token_ids": prompts[0]}, greedy(1))[0].num_cached_tokens == 96


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"enable_expert_parallel": True, "compilation_config": {"pass_config": {"enable_async_tp": True}}}],
    ids=["tensor parallel", "expert and sequence parallel"],
)
def test_two_ranks_with_an_adapter(options, everything, tmp_path):
    adapted = write_adapter(tmp_path, everything, PROJECTIONS + PER_LAYER_MODULES)
    options = options | {"tensor_parallel_size": 2, "enable_lora": True, "max_num_batched_tokens": 31}
    with forked_ranks(), on_cpu(everything.folder, **options) as llm:
        assert logprob_errors(llm, [adapted, everything], PROMPTS, 3).abs().max() < 1e-3


@pytest.mark.slow
def test_on_the_kernels(device, tmp_path):
    narrow = {
        "hidden_size": 32,
        "intermediate_size": 16,
        "moe_intermediate_size": 16,
        "num_attention_heads": 2,
    }
    tiny = write_tiny(tmp_path, "gemma4_text", "block", **EXPERTS | E_SERIES | narrow)
    llm = on_kernels(tmp_path, device, dtype="float32", max_num_batched_tokens=16, max_num_seqs=1)
    assert logprob_errors(llm, tiny, [PROMPTS[1]], 2).abs().max() < 1e-3
    assert "reference" not in {row.kernel for row in llm.plan.rows()}


def test_dummy_weights_and_doctor_go_by_the_config(tmp_path):
    tiny = write_tiny(tmp_path / "model", "gemma4_text", "block", **EXPERTS)
    config_alone = without_weights(tiny.folder, tmp_path / "config")
    assert of_the_preview(config_alone) == of_the_engine(tiny.folder)
    assert len(generate(on_cpu(config_alone, load_format="dummy"), PROMPTS, greedy(2))[0]) == 2


def test_the_31b_at_32000_tokens_holds_under_a_fifth_of_whole_caches(real_configs):
    options = EngineOptions(model=real_configs / "gemma-4-31b")
    groups = read_spec(options, absent_device("h100")).with_dummy_weights().cache_groups
    cache = CacheManager(
        {group.kind: 2100 for group in groups}, page_size=16, token_budget=8192, prefix_caching=True
    )
    scheduler = Scheduler(cache, max_sequences=1, token_budget=8192)
    sequence = Sequence(random_tokens(31_990), max_length=33_000)
    scheduler.add(sequence)
    while sequence.computed < 32_000:
        scheduler.schedule()
    held = sum(
        (pool.count - pool.free) * group.page_bytes for pool, group in zip(cache.pools, groups, strict=True)
    )
    whole = 32_000 * 2 * 2 * (10 * 4 * 512 + 50 * 16 * 256)
    assert whole == 2000 * sum(group.page_bytes for group in groups)
    assert whole / 10 < held < whole / 5


def test_registered_kernels_are_not_offered_what_they_cannot_know(everything, own_kernels):
    for op in (
        "add_norm",
        "silu_mul",
        "rope_cache",
        "attention",
        "gated_linear",
        "norm_linear",
        "combine_norm",
    ):
        eightfold.register_kernel(op, "mine", eightfold.reference(op))
    offered = {
        (row.op, row.problem) for row in plan_on("h100", everything.folder).rows() if row.kernel == "mine"
    }
    # The first norm follows no sublayer, and full layers' attention is plain.
    assert {op for op, _ in offered} <= {"add_norm", "norm_linear", "attention"}
    assert offered and not any("window" in problem or "output norm" in problem for _, problem in offered)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation 'gelu'"),
        ("gemma3_text", {"rope_parameters": {"chunked_attention": {}}}, "'chunked_attention'"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        ("gemma4_text", {"layer_types": ["linear_attention", FULL]}, "layer_types has 'linear_attention'"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers leaves layer 1 no earlier"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 9}}}, "sliding_window 9 in layer 1"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 33}}}, r"head_dim \(33\) must be even"),
        ("gemma4_text", EXPERTS | {"top_k_experts": 7}, "top_k_experts is 7"),
        ("gemma4_text", {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 9}, "less than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_that_cannot_be_served(family, changes, message, tmp_path):
    write_tiny(tmp_path, family).edit_config(**changes)
    with pytest.raises(EightfoldError, match=message):
        on_cpu(tmp_path)
