"""The three mixture families on the GPU's kernels, or else in the interpreter."""

import pytest

from eightfold.dispatch.plan import REFERENCE
from tests.support.engines import fp8_noise, logprob_errors, on_kernels, random_tokens, typical
from tests.support.internals import graph_count
from tests.support.tiny import MOE_FAMILIES, write_tiny

pytestmark = pytest.mark.slow

PROMPTS = [random_tokens(45), random_tokens(3, 1)]


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_sixteen_bits_with_fp8_weights_and_cache(family, device, half, tmp_path):
    tiny = write_tiny(tmp_path, family, "block")
    llm = on_kernels(tmp_path, device, dtype=half, kv_cache_dtype="fp8", max_num_batched_tokens=32)
    assert REFERENCE not in {binding.kernel.name for binding in llm.plan}, llm.plan
    if device.is_gpu:
        assert graph_count(llm) > 0
        experts = [binding for binding in llm.plan if binding.op.name == "grouped_linear"]
        assert experts and all("mma" in binding.verdict.matrix_instructions for binding in experts)
    assert typical(logprob_errors(llm, tiny, PROMPTS, 5)) < 1.3 * fp8_noise(tiny, PROMPTS, 5)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_float32_matches_transformers(family, device, tmp_path):
    tiny = write_tiny(tmp_path, family, "block")
    llm = on_kernels(tmp_path, device, dtype="float32", max_num_batched_tokens=16)
    assert logprob_errors(llm, tiny, [PROMPTS[0][:23], PROMPTS[1]], 3).abs().max() < 1e-3


@pytest.mark.parametrize("family", ["minimax_m2", "ministral3"])
def test_partial_rope_norms_across_heads_and_scaled_queries(family, device, tmp_path):
    tiny = write_tiny(tmp_path, family, "block", num_hidden_layers=1)
    llm = on_kernels(tmp_path, device, dtype="float32", max_num_batched_tokens=16)
    assert REFERENCE not in {binding.kernel.name for binding in llm.plan}, llm.plan
    assert logprob_errors(llm, tiny, [PROMPTS[0][:18]], 2).abs().max() < 1e-3


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_deepseeks_own_head_shape(cache, gpu, half, tmp_path):
    shape = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": 8, "num_key_value_heads": 8}
    tiny, prompts = (
        write_tiny(tmp_path, "deepseek_v3", "block", head_dim=64, **shape),
        [random_tokens(200), *PROMPTS],
    )
    llm = on_kernels(tmp_path, gpu, dtype=half, kv_cache_dtype=cache, max_num_batched_tokens=128)
    kernels = {binding.kernel.name for binding in llm.plan if binding.op.name == "latent_attention"}
    assert kernels == {"cuda_sm90" if gpu.capability == 90 else "triton"}, llm.plan
    assert typical(logprob_errors(llm, tiny, prompts, 5)) < 1.3 * fp8_noise(tiny, prompts, 5)
