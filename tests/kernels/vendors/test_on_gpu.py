"""The real DeepGEMM and FlashInfer, forced on a Hopper GPU. Each test skips without its library."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

from eightfold import LLM
from eightfold.dispatch import Plan
from eightfold.dispatch.libraries import location
from eightfold.dispatch.trial.judge import Trials
from eightfold.kernels.gemm.op import BUCKETS
from tests.kernels.vendors.cases import CASES, build_with_fault
from tests.support.engines import as_table, greedy, random_tokens

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

PACKAGES = {"deepgemm": "deep_gemm", "flashinfer": "flashinfer"}
# Quantizing activations costs 2.7%, and two layers do it eight times. Unrelated results would differ by 141%.
TOLERANCE = 0.027 * 8**0.5 * 1.5


def require(name, gpu):
    if gpu.capability != 90 or not location(PACKAGES[name]):
        pytest.skip(f"needs sm_90 and {PACKAGES[name]}")


def binding_without_our_hopper_kernels(case, gpu, fault=None, **changes):
    """Only the case's library and Triton are left. `changes` apply to the problem."""
    op, name, problem = CASES[case]
    require(name, gpu)
    kernels = []
    for kernel in op.kernels:
        if kernel.name == name and fault:
            kernels.append(replace(kernel, build=partial(build_with_fault, kernel.build, fault)))
        elif kernel.name == name or kernel.name.startswith("triton"):
            kernels.append(kernel)
    op = replace(op, kernels=tuple(kernels))
    plan = Plan(gpu, tuned=False)
    with closing(Trials(gpu)) as trials:
        plan.settle(lambda plan: plan.bind(op, replace(problem, **changes)), trials)
    (binding,) = plan
    return binding


def assert_serves(binding, case):
    assert binding.kernel.name == CASES[case][1], binding.set_aside
    assert binding.verdict and binding.capturable


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_passes_its_trial_and_is_chosen_ahead_of_triton(case, gpu):
    assert_serves(binding_without_our_hopper_kernels(case, gpu), case)


@pytest.mark.parametrize("case", ["deepgemm-dense", "deepgemm-down", "flashinfer-dense"])
def test_a_gemm_passes_at_each_row_count_of_the_last_bucket(case, gpu):
    assert_serves(binding_without_our_hopper_kernels(case, gpu, tokens=BUCKETS[-1]), case)


@pytest.mark.parametrize(("fault", "words"), [("refusal", "planted refusal"), ("wrong", "at 17 tokens")])
@pytest.mark.parametrize("case", ["deepgemm-dense", "deepgemm-up", "flashinfer-dense", "flashinfer-decode"])
def test_a_planted_fault_costs_a_line_and_falls_back(case, fault, words, gpu, empty_cache, caplog):
    binding = binding_without_our_hopper_kernels(case, gpu, fault)
    assert binding.kernel.name.startswith("triton") and binding.verdict
    (line,) = caplog.messages
    assert words in line


def logits_and_plan(folder, step_tokens, **options):
    """Centred logits of a prefill and seven decode steps, with enough sequences for the FP8 GEMMs."""
    llm = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        hf_overrides={"num_hidden_layers": 2, "vocab_size": 1024, "eos_token_id": None},
        max_model_len=4096,  # so that the canary decodes far into a sequence
        max_num_seqs=24,
        max_num_batched_tokens=step_tokens,
        num_gpu_blocks_override=256,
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
    # Each bucket costs a compile for each shape. Below 256 tokens, no expert has rows enough for an FP8 GEMM.
    step_tokens = 256 if "grouped_linear" in ops else 64
    run = partial(logits_and_plan, real_configs / model, step_tokens, kv_cache_dtype=cache)
    theirs, plan = run(kernel=dict.fromkeys(ops, name))
    assert {binding.op_name for binding in plan if binding.kernel.name == name} >= set(ops)
    assert plan.failures() == [] and all(binding.capturable for binding in plan)
    ours, _ = run()
    difference = ((theirs - ours).norm(dim=1) / ours.norm(dim=1)).median()
    print(f"{model} on {name}: median relative difference of the logits {difference:.4f}")
    assert difference < TOLERANCE
