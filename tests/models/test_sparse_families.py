"""DeepSeek-V3.2 and GLM-5 against Transformers, and their sparse attention in the engine."""

import os

import pytest
import torch

import eightfold
from eightfold import EightfoldError
from eightfold.bench.roofline import Peaks, Roofline
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch.plan import REFERENCE
from eightfold.dispatch.trial.judge import IN_TRIAL
from eightfold.engine.startup.model_spec import read_spec
from eightfold.kernels.attention.kv_cache import PAGE_SIZE
from tests.support.engines import generate, greedy, logprob_errors, on_cpu, on_kernels, random_tokens, typical
from tests.support.families import PROMPTS, assert_matches, drop_from_config
from tests.support.forking import forked_ranks
from tests.support.internals import graph_count, kv_caches, pages_in_use, preemptions
from tests.support.previews import H100
from tests.support.tiny import BLOCK, FP8, Tiny, encode_blocks, is_projection, write_tiny

DEEPSEEK, GLM = "deepseek_v32", "glm_moe_dsa"
FOUR_LAYERS = {"num_hidden_layers": 4, "indexer_types": None}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fmt", "changes"),
    [
        (DEEPSEEK, "ct-tensor", {"index_head_dim": 32, "index_n_heads": 17, "index_topk": 7}),
        (DEEPSEEK, "nf4", {"index_topk": 2048, "mlp_layer_types": ["sparse", "dense"]}),
        (GLM, "fbgemm", FOUR_LAYERS | {"index_topk_pattern": "FSSF", "index_head_dim": 70}),
        (GLM, None, FOUR_LAYERS | {"index_topk_freq": 2, "index_skip_topk_offset": 1, "rms_norm_eps": 0.1}),
        (GLM, None, FOUR_LAYERS | {"index_topk_freq": 2, "index_topk": 16}),
    ],
    ids=str,
)
def test_variants(family, fmt, changes, tmp_path):
    tiny = write_tiny(tmp_path, family, fmt, **changes)
    drop_from_config(tiny, "indexer_types")  # Transformers has worked it out from the other keys
    assert_matches(tiny)


@pytest.mark.parametrize(
    ("family", "heads", "q_rank", "groups"), [(DEEPSEEK, 64, 1536, (8, 4)), (GLM, 32, 2048, (1, 1))]
)
def test_keys_that_are_left_out_have_transformers_defaults(family, heads, q_rank, groups, tmp_path):
    defaults = {"index_n_heads": heads, "index_head_dim": 128, "q_lora_rank": q_rank}
    defaults |= {"n_group": groups[0], "topk_group": groups[1]}
    tiny = write_tiny(tmp_path, family, n_routed_experts=16, indexer_types=None, **defaults)
    drop_from_config(tiny, *defaults, "architectures", "rms_norm_eps", "indexer_types", "layer_types")
    assert_matches(tiny)


def test_the_config_may_change_the_indexers_rope(tmp_path, caplog):
    """With every layer's own indexer, GLM-5 is DeepSeek-V3.2 but for that."""
    tiny = write_tiny(tmp_path, DEEPSEEK)
    tiny.edit_config(architectures=["GlmMoeDsaForCausalLM"])
    assert logprob_errors(on_cpu(tmp_path), tiny, PROMPTS, 1).abs().max() > 0.1
    tiny.edit_config(indexer_rope_interleave=False)
    assert_matches(tiny)
    assert "not applied" not in caplog.text


def test_the_stored_indexer_of_a_layer_that_shares_is_skipped(tmp_path):
    tiny = write_tiny(tmp_path, GLM)
    tiny.edit_tensors(
        lambda tensors: tensors.update({"model.layers.1.self_attn.indexer.wk.weight": torch.ones(48, 192)})
    )
    assert_matches(tiny)


def test_fused_experts_in_16_bits_and_quantized_at_load(tmp_path):
    tiny = Tiny(tmp_path / "saved", write_tiny(tmp_path / "made", GLM).twin)
    tiny.twin.save_pretrained(tiny.folder, save_original_format=False)
    assert_matches(tiny)
    for name, weight in tiny.twin.named_parameters():
        if is_projection(name.removesuffix(".weight")) and "kv_b_proj" not in name:
            for matrix in weight.data.view(-1, *weight.shape[-2:]):
                matrix.copy_(encode_blocks(matrix, BLOCK)[2])
    assert_matches(tiny, quantization="fp8")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q_lora_rank": None}, "q_lora_rank is null"),
        ({"index_head_dim": 16}, r"index_head_dim \(16\)"),
        ({"index_topk": 0}, "index_topk"),
        ({"index_topk": 2**20}, "index_topk is 1048576"),
        ({"index_kpool": 16}, "index_kpool 16"),
        ({"swiglu_limit": 10}, "swiglu_limit 10"),
        ({"mlp_bias": True}, "mlp_bias True"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types has 'linear_attention'"),
        ({"indexer_types": ["shared", "full"]}, "By indexer_types, the first layer"),
        ({"indexer_types": ["full", "pooled"]}, "indexer_types has 'pooled'"),
        ({"indexer_types": None, "index_topk_pattern": "F"}, "index_topk_pattern.* an entry for each layer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_that_cannot_be_served(changes, message, sparse):
    with pytest.raises(EightfoldError, match=message):
        on_cpu(sparse.folder, hf_overrides=changes)


STEM = random_tokens(100)
SHARING = [
    STEM[:length] + random_tokens(extra, length) for length, extra in ((100, 9), (90, 1), (48, 0), (9, 0))
]
CRAMPED = {"num_gpu_blocks_override": 9, "max_num_batched_tokens": 37}


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    layers = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
    return write_tiny(tmp_path_factory.mktemp("sparse"), GLM, "block", **layers)


@pytest.fixture(scope="module")
def expected(sparse):
    return [sparse.greedy(prompt, 16) for prompt in SHARING]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"max_num_seqs": 1}, {"max_num_seqs": 4, "enable_prefix_caching": False}, CRAMPED], ids=str
)
def test_batching_prefix_reuse_and_preemption_change_nothing(options, sparse, expected):
    llm = on_cpu(sparse.folder, max_model_len=128, **options)
    with torch.inference_mode():
        for part in (part for cache in kv_caches(llm) for part in cache if part is not None):
            part.fill_(torch.nan)
    for _ in range(2):
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in SHARING], greedy(16))
        assert [output.outputs[0].token_ids for output in outputs] == expected
    assert any(output.num_cached_tokens for output in outputs) == options.get("enable_prefix_caching", True)
    assert (preemptions(llm) > 0) == (options is CRAMPED)
    assert pages_in_use(llm) == 0


def test_an_fp8_cache_leaves_the_indexers_keys_alone(tmp_path):
    tiny = write_tiny(tmp_path, GLM, "ct-tensor")
    llm = on_cpu(tmp_path, kv_cache_dtype="fp8")
    cache, _ = kv_caches(llm)
    assert (cache.values.dtype, cache.index_keys.dtype) == (FP8, torch.float32)
    assert 1e-3 < typical(logprob_errors(llm, tiny, PROMPTS, 4)) < 0.1


@pytest.mark.parametrize(("cache", "latent_bytes"), [("auto", 1152), ("fp8", 576)])
def test_only_layers_with_an_indexer_pay_for_its_keys(cache, latent_bytes, real_configs):
    overrides = {"num_hidden_layers": 3, "index_topk_pattern": "FSF"}
    options = EngineOptions(model=real_configs / "glm-5", hf_overrides=overrides, kv_cache_dtype=cache)
    (group,) = read_spec(options, H100).with_dummy_weights().cache_groups
    assert group.page_bytes == PAGE_SIZE * (3 * latent_bytes + 2 * 256)


def test_the_roofline_counts_only_what_sparse_attention_must_do(real_configs):
    def roofline(model):
        options = EngineOptions(model=real_configs / model, hf_overrides={"num_hidden_layers": 2})
        return Roofline(read_spec(options, H100).with_dummy_weights(), Peaks(1.0), fp8=True)

    dense, sparse = roofline("deepseek-r1"), roofline("deepseek-v3.2")
    assert sparse.decode(steps=0, positions=[range(999, 1000)]).bytes == 1000 * 2 * 256
    assert sparse.prefill([2048], 8192).attention_flops == dense.prefill([2048], 8192).attention_flops
    assert (
        sparse.prefill([100_000], 8192).attention_flops < dense.prefill([100_000], 8192).attention_flops / 20
    )


@pytest.mark.slow
def test_with_expert_and_sequence_parallelism(sparse):
    options = {
        "enable_expert_parallel": True,
        "compilation_config": {"pass_config": {"fuse_gemm_comms": True}},
    }
    with forked_ranks(), on_cpu(sparse.folder, tensor_parallel_size=2, **options) as llm:
        assert logprob_errors(llm, sparse, PROMPTS, 4).abs().max() < 1e-3


@pytest.mark.slow
def test_on_the_kernels(device, tmp_path):
    tiny = write_tiny(tmp_path, GLM, "block", index_topk=4, first_k_dense_replace=2)
    llm = on_kernels(tmp_path, device, dtype="float32", max_num_batched_tokens=16)
    assert REFERENCE not in {binding.kernel.name for binding in llm.plan}, llm.plan
    assert (graph_count(llm) > 0) == device.is_gpu
    assert logprob_errors(llm, tiny, [PROMPTS[0][:8], PROMPTS[1][:1]], 2).abs().max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_canary_accepts_other_ties_and_sees_a_wrong_choice(
    is_wrong, sparse, own_kernels, forked_trials, caplog
):
    right = eightfold.reference("index_top_k")

    def run(q, weights, *rest):
        sign = -1 if is_wrong and IN_TRIAL not in os.environ else 1
        return right(q * (1 + 1e-6 * q.cos()), sign * weights, *rest)

    eightfold.register_kernel("index_top_k", "mine", run)
    llm = on_cpu(sparse.folder, max_num_batched_tokens=16, max_num_seqs=4, max_model_len=128)
    assert ("The canary set the index_top_k kernel 'mine' aside" in caplog.text) == is_wrong
    assert is_wrong or "mine" in {binding.kernel.name for binding in llm.plan}
    assert generate(llm, PROMPTS, greedy(3)) == [sparse.greedy(prompt, 3) for prompt in PROMPTS]
