"""Llama 4 from ModelOpt with an FP8 cache, whose chunked attention other engines replay wrongly in graphs."""

import os
import shlex
import subprocess
import sys

import pytest
import torch

import eightfold
from eightfold import CompilationConfig
from tests.support.engines import (
    fp8_noise,
    greedy,
    logprob_errors,
    on_cpu,
    on_kernels,
    random_tokens,
    typical,
)
from tests.support.internals import graph_count
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

FLAGS = "--kv-cache-dtype=fp8 --max-model-len=1024"
FUSION = "-O.enable_noop=true -O.enable_attn_fusion=true -O.use_inductor_partition=true"
# With chunks of 24, the first prompt has a border in its prefill, and the second decodes across it.
PROMPTS = [random_tokens(29), random_tokens(23, 1)]


@pytest.fixture(scope="module")
def scout(tmp_path_factory):
    sizes = {
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "max_position_embeddings": 2048,
    }
    tiny = write_tiny(
        tmp_path_factory.mktemp("scout"), "llama4_text", "modelopt-side-file", tokenizer=True, **sizes
    )
    tiny.fuse_experts(stack=lambda scales: scales[0][0, 0])
    tiny.as_multimodal()
    return tiny


def test_the_users_flags(scout):
    command = [sys.executable, "-m", "eightfold", "generate", scout.folder, "a" * 20, "--device=cpu"]
    command += shlex.split(f"{FLAGS} {FUSION} --max-tokens 10 --temperature 0")
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    llm = on_cpu(scout.folder, dtype="auto", kv_cache_dtype="fp8")
    assert llm.generate("a" * 20, greedy(10))[0].outputs[0].text in done.stdout
    assert "ignoring enable_noop, use_inductor_partition." in done.stderr and "K and V" not in done.stderr


def test_across_chunk_borders_with_fusion_on_and_off(scout, device, half):
    errors, kernel = [], "cuda_sm90" if device.capability == 90 else "triton"
    for fused, eager in ((True, False), (False, False), (True, True))[: 3 if device.is_gpu else 2]:
        options = {"dtype": half, "kv_cache_dtype": "fp8", "max_model_len": 1024, "enforce_eager": eager}
        config = CompilationConfig(enable_attn_fusion=fused)
        with on_kernels(
            scout.folder, device, compilation_config=config, max_num_batched_tokens=32, **options
        ) as llm:
            served = {(binding.op.name, binding.kernel.name) for binding in llm.plan}
            assert (("attention_quantize", kernel) in served) == (fused and bool(device.fp8))
            assert (graph_count(llm) > 0) == (device.is_gpu and not eager)
            errors.append(logprob_errors(llm, scout, PROMPTS, 5))
    assert all(torch.equal(errors[0], other) for other in errors[1:])
    past_the_border_in_decode = errors[0][-3:]
    assert max(typical(errors[0]), typical(past_the_border_in_decode)) < 1.3 * fp8_noise(scout, PROMPTS, 5)


def test_the_canary_sees_a_fault_that_only_a_chunk_border_shows(tmp_path, own_kernels, caplog):
    """Its trial passes, and the chunk is longer than any of the canary's ordinary sequences."""
    right = eightfold.reference("attention")

    def run(q, cache, batch, scale, chunk):
        return right(q, cache, batch, scale, chunk if "EIGHTFOLD_IN_TRIAL" in os.environ else None)

    write_tiny(tmp_path, "llama4_text", attention_chunk_size=8192, max_position_embeddings=9000)
    eightfold.register_kernel("attention", "unchunked", run)
    on_cpu(tmp_path, max_num_batched_tokens=16)
    assert "The canary set the attention kernel 'unchunked' aside" in caplog.text
