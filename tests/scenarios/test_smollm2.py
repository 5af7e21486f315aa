"""A real model. EIGHTFOLD_TEST_SMOLLM2 may name a folder with it, 16-bit or FP8, in place of the hub."""

import math
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from eightfold import LLM, SamplingParams
from eightfold.dispatch.plan import REFERENCE
from tests.support.internals import graph_count, runner_of

pytestmark = pytest.mark.hub

MODEL = os.environ.get("EIGHTFOLD_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PASSAGE = (Path(__file__).parents[1] / "support/passage.txt").read_text()
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = SamplingParams(temperature=0, max_tokens=32)


def perplexity(positions, tokens):
    return math.exp(
        -sum(found[token].logprob for found, token in zip(positions, tokens, strict=True)) / len(tokens)
    )


def perplexity_in_one_prefill(llm, tokens):
    (output,) = llm.generate(tokens, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return perplexity(output.prompt_logprobs[1:], tokens[1:])


def perplexity_token_by_token(llm, tokens):
    """Real decode steps, with the sampler made to choose the passage."""

    def next_in_passage(logits, sequences):
        return torch.tensor([tokens[sequences[0].length - 1]], dtype=torch.int32, device=logits.device)

    with mock.patch.object(runner_of(llm)._sampler, "sample", next_in_passage):
        (output,) = llm.generate(tokens[:1], SamplingParams(max_tokens=len(tokens) - 1, logprobs=0))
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
