"""Driving an engine from tests."""

import random
from unittest import mock

import torch
from safetensors.torch import load_file

from eightfold import LLM, SamplingParams
from eightfold.kernels.common.fp8 import dequantize, quantize
from tests.support.tiny import EOS, VOCABULARY


def on_cpu(folder, **options):
    return LLM(folder, **{"device": "cpu", "dtype": "float32"} | options)


def on_kernels(folder, device, **options):
    """An LLM on the Triton kernels: on the GPU, or else in the interpreter."""
    small = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 128}
    with mock.patch("eightfold.engine.engine.find_device", return_value=device):
        return LLM(folder, **small | options)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(EOS), k=count)


def greedy(count, **rest):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **rest)


def generate(llm, prompts, params, lora=None):
    """Token ids in, each request's first completion's token ids out."""
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, lora_request=lora)
    return [output.outputs[0].token_ids for output in outputs]


def as_table(positions):
    """Full logprobs at each position, as a tensor."""
    return torch.tensor([[found[token].logprob for token in range(len(found))] for found in positions])


def logprob_errors(llm, tiny, prompts, count):
    """How far each position's logprobs are from the twin's, through prefill and then decode.

    `tiny` may be a list, of the model or an adapter for each prompt.
    """
    errors, each = [], tiny if isinstance(tiny, list) else [tiny] * len(prompts)
    params, loras = (
        greedy(count, logprobs=-1, prompt_logprobs=-1),
        [getattr(own, "request", None) for own in each],
    )
    for output, own in zip(llm.generate(prompts, params, lora_request=loras), each, strict=True):
        answer = output.outputs[0]
        expected = own.logprobs(output.prompt_token_ids + answer.token_ids[:-1])
        errors.append(as_table(output.prompt_logprobs[1:] + answer.logprobs) - expected)
    return torch.cat(errors)


def typical(errors):
    """The median over positions of the root mean square. Rounding sends a few tokens to other experts."""
    return errors.square().mean(1).sqrt().median()


def fp8_noise(tiny, prompts, count):
    """The typical error that rounding the cache and the GEMMs' inputs to e4m3 causes, with all else exact."""
    llm = on_cpu(tiny.folder, kv_cache_dtype="fp8")

    def rounding(binding, run, x, *rest):
        in_a_block = binding.op.name.endswith("linear") and binding.problem.n != VOCABULARY
        return run(dequantize(*quantize(x)) if in_a_block else x, *rest)

    with llm.plan.wrapped(rounding):
        return typical(logprob_errors(llm, tiny, prompts, count))


def prompt_table(llm, token_ids, lora=None):
    """Row p: the logprobs of every token after the first p + 1."""
    (output,) = llm.generate(
        {"prompt_token_ids": token_ids}, greedy(1, prompt_logprobs=-1, logprobs=-1), lora_request=lora
    )
    return as_table([*output.prompt_logprobs[1:], *output.outputs[0].logprobs])


def assert_expected(llm, folder):
    """Compares with the logits that are stored in expected/, beside a checkpoint's folder."""
    expected = load_file(folder.parent / "expected" / f"{folder.name}.safetensors")
    table = prompt_table(llm, expected["input_ids"].flatten().tolist())
    torch.testing.assert_close(table, expected["logits"].view(table.shape).log_softmax(-1), atol=1e-3, rtol=0)


def unwrapped(report):
    """A plan or a command's output on one line, so that a sentence is found wherever it was broken."""
    return " ".join(str(report).split())
