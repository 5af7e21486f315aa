"""The real DeepGEMM and FlashInfer, forced on a Hopper GPU. Each test skips without its library."""

from contextlib import closing

import pytest
import torch

from eightfold import LLM
from eightfold.dispatch import Plan
from eightfold.dispatch.libraries import location
from eightfold.dispatch.trial.judge import Trials
from tests.kernels.vendors.cases import CASES
from tests.support.engines import as_table, greedy, random_tokens

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

PACKAGES = {"deepgemm": "deep_gemm", "flashinfer": "flashinfer"}
# Quantizing activations costs 2.7%, and two layers do it eight times. Unrelated results would differ by 141%.
TOLERANCE = 0.027 * 8**0.5 * 1.5


def require(name, gpu):
    if gpu.capability != 90 or not location(PACKAGES[name]):
        pytest.skip(f"needs sm_90 and {PACKAGES[name]}")


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_passes_its_trial_and_can_be_captured(case, gpu):
    op, name, problem = CASES[case]
    require(name, gpu)
    plan = Plan(gpu, {op.name: name})
    with closing(Trials(gpu)) as trials:
        plan.settle(lambda plan: plan.bind(op, problem), trials)
    (binding,) = plan
    assert binding.kernel.name == name and binding.verdict and binding.capturable


def logits_and_plan(folder, **options):
    """Centred logits of a prefill and seven decode steps, with enough sequences for the FP8 GEMMs."""
    llm = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        hf_overrides={"num_hidden_layers": 2, "vocab_size": 1024, "eos_token_id": None},
        max_model_len=64,
        max_num_seqs=24,
        max_num_batched_tokens=256,  # with fewer, no expert has enough rows for an FP8 GEMM
        num_gpu_blocks_override=128,
        max_logprobs=-1,
        **options,
    )
    prompts = [{"prompt_token_ids": random_tokens(2 + seed % 2 * 17, seed)} for seed in range(24)]
    outputs = llm.generate(prompts, greedy(8, logprobs=-1, allowed_token_ids=[7]))
    table = torch.cat([as_table(output.outputs[0].logprobs) for output in outputs])
    return table - table.mean(1, keepdim=True), llm.plan


@pytest.mark.parametrize(
    ("model", "name", "ops", "cache"),
    [
        ("qwen3-8b", "deepgemm", ["linear"], "auto"),
        ("qwen3-30b-a3b", "deepgemm", ["linear", "grouped_linear"], "auto"),
        ("qwen3-8b", "flashinfer", ["linear", "attention"], "auto"),
        ("qwen3-30b-a3b", "flashinfer", ["linear", "attention"], "fp8"),
    ],
)
def test_a_model_passes_the_canary_and_agrees_with_our_kernels(model, name, ops, cache, gpu, real_configs):
    require(name, gpu)
    theirs, plan = logits_and_plan(
        real_configs / model, kv_cache_dtype=cache, kernel=dict.fromkeys(ops, name)
    )
    assert {binding.op_name for binding in plan if binding.kernel.name == name} >= set(ops)
    assert plan.failures() == [] and all(binding.capturable for binding in plan)
    ours, _ = logits_and_plan(real_configs / model, kv_cache_dtype=cache)
    assert ((theirs - ours).norm(dim=1) / ours.norm(dim=1)).median() < TOLERANCE
