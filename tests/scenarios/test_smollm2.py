"""A real model. EIGHTFOLD_TEST_SMOLLM2 may name a folder with it, 16-bit or FP8, in place of the hub.

EIGHTFOLD_TEST_LARGE_SMOLLM2 names SmolLM2-1.7B-Instruct, whose widths suit Hopper's fusions.
EIGHTFOLD_TEST_INT4_SMOLLM2 names a SmolLM2 that a real tool quantized to INT4.
"""

import math
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from eightfold import LLM, SamplingParams
from eightfold.dispatch.plan import REFERENCE
from eightfold.engine.constraint import mask_of
from tests.support.internals import graph_count, model_of

pytestmark = pytest.mark.hub

MODEL = os.environ.get("EIGHTFOLD_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
LARGE_MODEL = os.environ.get("EIGHTFOLD_TEST_LARGE_SMOLLM2")
INT4_MODEL = os.environ.get("EIGHTFOLD_TEST_INT4_SMOLLM2")
PASSAGE = (Path(__file__).parents[1] / "support/passage.txt").read_text()
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = SamplingParams(temperature=0, max_tokens=32)
HOPPER_FUSIONS = {
    "norm_linear",
    "norm_gated_linear",
    "rope_attention",
    "add_norm_quantize",
    "gated_linear_quantize",
}


def perplexity(positions, tokens):
    return math.exp(
        -sum(found[token].logprob for found, token in zip(positions, tokens, strict=True)) / len(tokens)
    )


def perplexity_in_one_prefill(llm, tokens):
    (output,) = llm.generate(tokens, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return perplexity(output.prompt_logprobs[1:], tokens[1:])


def perplexity_token_by_token(llm, tokens):
    """Real decode steps, in which only the passage's next token is allowed. Logprobs ignore that mask."""
    masks = (mask_of([token], model_of(llm).config.vocabulary) for token in tokens[1:])
    passage = mock.Mock(complete=False, open_grammar=None, mask_bytes=1, next_mask=lambda _: next(masks))
    params = SamplingParams(max_tokens=len(tokens) - 1, logprobs=0, allowed_token_ids=[0], ignore_eos=True)
    with mock.patch("eightfold.engine.completion.Constraint", return_value=passage):
        (output,) = llm.generate(tokens[:1], params)
    assert output.outputs[0].token_ids == tokens[1:]
    return perplexity(output.outputs[0].logprobs, tokens[1:])


def test_greedy_tokens_equal_those_of_transformers():
    llm = LLM(MODEL, device="cpu", dtype="float32")
    twin = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for output in llm.chat(QUESTION, GREEDY) + llm.generate(["def fibonacci(n):", PASSAGE[:300]], GREEDY):
        prompt = torch.tensor([output.prompt_token_ids])
        expected = twin.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=32
        )
        assert output.outputs[0].token_ids == expected[0, prompt.shape[1] :].tolist()


def test_fp8_answers_on_the_cpu():
    answer = LLM(MODEL, device="cpu", quantization="fp8").chat(QUESTION, GREEDY)[0].outputs[0]
    assert "Paris" in answer.text and answer.finish_reason == "stop"


def test_decoding_gives_the_perplexity_of_one_prefill():
    llm = LLM(MODEL, device="cpu", dtype="float32")
    tokens = llm.get_tokenizer().encode(PASSAGE)[:20]
    expected = perplexity_in_one_prefill(llm, tokens)
    assert perplexity_token_by_token(llm, tokens) == pytest.approx(expected, rel=1e-4)


def test_an_fp8_cache_with_no_scales_costs_little():
    engines = [
        LLM(MODEL, device="cpu", dtype="float32", quantization="fp8", kv_cache_dtype=name)
        for name in ("auto", "fp8")
    ]
    wide, narrow = (perplexity_in_one_prefill(llm, llm.get_tokenizer().encode(PASSAGE)) for llm in engines)
    print(f"float32 cache {wide:.3f}, FP8 cache {narrow:.3f}")
    assert narrow != wide and narrow == pytest.approx(wide, rel=0.05)


def test_fp8_on_the_gpu_is_as_good_as_on_the_cpu(gpu):
    cpu = LLM(MODEL, device="cpu", dtype="float32", quantization="fp8")
    tokens = cpu.get_tokenizer().encode(PASSAGE)
    expected = perplexity_in_one_prefill(cpu, tokens)
    with LLM(MODEL, quantization="fp8", arch=gpu.arch, num_gpu_blocks_override=1024) as llm:
        assert REFERENCE not in {binding.kernel.name for binding in llm.plan}
        assert graph_count(llm) > 0
        text = llm.chat(QUESTION, GREEDY)[0].outputs[0].text
        prefill, decode = perplexity_in_one_prefill(llm, tokens), perplexity_token_by_token(llm, tokens)
    print(f"{text!r}\n{len(tokens)} tokens: CPU {expected:.3f}, prefill {prefill:.3f}, decode {decode:.3f}")
    assert "Paris" in text
    assert prefill == pytest.approx(expected, rel=0.02) and decode == pytest.approx(expected, rel=0.02)


@pytest.mark.skipif(not INT4_MODEL, reason="EIGHTFOLD_TEST_INT4_SMOLLM2 is not set")
def test_int4_on_the_gpu_is_as_good_as_on_the_cpu(gpu):
    with LLM(INT4_MODEL, device="cpu", dtype="float32", max_model_len=2048) as cpu:
        tokens = cpu.get_tokenizer().encode(PASSAGE)
        expected = perplexity_in_one_prefill(cpu, tokens)
    with LLM(INT4_MODEL, arch=gpu.arch, num_gpu_blocks_override=512) as llm:
        assert REFERENCE not in {binding.kernel.name for binding in llm.plan}
        assert "linear_4bit" in {row.op for row in llm.plan.rows()}
        prefill, decode = perplexity_in_one_prefill(llm, tokens), perplexity_token_by_token(llm, tokens)
    print(f"{len(tokens)} tokens: CPU {expected:.3f}, prefill {prefill:.3f}, decode {decode:.3f}")
    assert prefill == pytest.approx(expected, rel=0.01) and decode == pytest.approx(expected, rel=0.01)


@pytest.mark.skipif(not LARGE_MODEL, reason="EIGHTFOLD_TEST_LARGE_SMOLLM2 is not set")
def test_hoppers_fusions_on_real_activations(gpu, caplog):
    if gpu.arch != "sm_90":
        pytest.skip("needs Hopper")
    with LLM(LARGE_MODEL, device="cpu", dtype="float32", quantization="fp8", max_model_len=2048) as cpu:
        tokens = cpu.get_tokenizer().encode(PASSAGE)
        expected = perplexity_in_one_prefill(cpu, tokens)
    with LLM(LARGE_MODEL, quantization="fp8", num_gpu_blocks_override=512) as llm:
        prefill, decode = perplexity_in_one_prefill(llm, tokens), perplexity_token_by_token(llm, tokens)
        print(llm.plan)
        print(f"{len(tokens)} tokens: CPU {expected:.3f}, prefill {prefill:.3f}, decode {decode:.3f}")
        served = {binding.op.name for binding in llm.plan if not binding.is_last_resort}
        assert served >= HOPPER_FUSIONS and graph_count(llm) > 0
    assert "canary" not in caplog.text and "aside" not in caplog.text
    assert prefill == pytest.approx(expected, rel=0.01) and decode == pytest.approx(expected, rel=0.01)
