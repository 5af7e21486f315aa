"""The three mixture families on the GPU's kernels, or else in the interpreter."""

import pytest

from eightfold.dispatch.plan import REFERENCE
from tests.support.engines import fp8_noise, logprob_errors, on_kernels, random_tokens, typical
from tests.support.tiny import MIXTURES, write_tiny

PROMPTS = [random_tokens(45), random_tokens(3, 1)]


@pytest.mark.parametrize("family", MIXTURES)
def test_sixteen_bits_with_fp8_weights_and_cache(family, device, half, tmp_path):
    tiny = write_tiny(tmp_path, family, "block")
    llm = on_kernels(tmp_path, device, dtype=half, kv_cache_dtype="fp8", max_num_batched_tokens=32)
    assert REFERENCE not in {binding.kernel.name for binding in llm.plan}, llm.plan
    if device.is_gpu:
        assert len(llm._engine.runner.graphs) > 0
        experts = [binding for binding in llm.plan if binding.op.name == "grouped_linear"]
        assert experts and all("mma" in binding.verdict.matrix_instructions for binding in experts)
    assert typical(logprob_errors(llm, tiny, PROMPTS, 5)) < 1.3 * fp8_noise(tiny, PROMPTS, 5)


@pytest.mark.parametrize("family", MIXTURES)
def test_float32_matches_transformers(family, device, tmp_path):
    tiny = write_tiny(tmp_path, family, "block")
    llm = on_kernels(tmp_path, device, dtype="float32", max_num_batched_tokens=16)
    assert logprob_errors(llm, tiny, [PROMPTS[0][:23], PROMPTS[1]], 3).abs().max() < 1e-3
