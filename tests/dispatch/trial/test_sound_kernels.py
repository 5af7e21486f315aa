"""No sound kernel is set aside, whatever the seed."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import eightfold
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Plan
from eightfold.dispatch.trial.run import Job, run_trial
from eightfold.engine.startup.model_spec import read_spec
from eightfold.kernels.gemm.op import BUCKETS
from eightfold.layers.step import Phase, StepKind
from tests.support.engines import on_kernels
from tests.support.internals import graph_count
from tests.support.tiny import MOE_FAMILIES, write_tiny

SAMPLE = str(Path(eightfold.__file__).parent / "cli/sample_model")
pytestmark = pytest.mark.parametrize("seed", range(20))


@pytest.fixture(scope="module")
def mixtures(gpu, tmp_path_factory):
    return [write_tiny(tmp_path_factory.mktemp(family), family, "block").folder for family in MOE_FAMILIES]


def assert_passes_its_trials(seed, gpu, models, tokens, **options):
    plan = Plan(gpu)
    for model in models:
        read_spec(EngineOptions(model=model, **options), gpu).with_dummy_weights().bind(plan, tokens, 32)
    assert_all_pass(plan, gpu, seed)


def assert_all_pass(plan, gpu, seed):
    with torch.inference_mode():
        for binding in plan:
            if binding.kernel.name != "unfused":
                verdict = run_trial(Job(binding.op, binding.kernel, binding.problem, gpu, seed), nullcontext)
                assert verdict.fault is None and verdict.capturable, (binding.kernel.name, binding.problem)


def test_by_its_trial(seed, gpu):
    assert_passes_its_trials(seed, gpu, [SAMPLE], 8192)


def test_by_its_trial_in_a_mixture(seed, gpu, mixtures):
    assert_passes_its_trials(seed, gpu, mixtures, 32, kv_cache_dtype="fp8")


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_by_its_trial_with_deepseeks_heads(seed, cache, gpu, real_configs):
    options = EngineOptions(model=real_configs / "deepseek-r1", tensor_parallel_size=8, kv_cache_dtype=cache)
    mla, plan = read_spec(options, gpu).with_dummy_weights().blocks[0].mixer, Plan(gpu)
    for phase in (Phase.DECODE, Phase.MIXED):
        for stage in mla.nodes(StepKind(BUCKETS[0], phase, BUCKETS[0])):
            plan.bind(stage.op, stage.problem)
    assert_all_pass(plan, gpu, seed)


def test_by_the_canary(seed, gpu, caplog):
    options = {"hf_overrides": {"num_hidden_layers": 3}, "max_num_batched_tokens": 1024}
    with on_kernels(
        SAMPLE, gpu, seed=seed, load_format="dummy", num_gpu_blocks_override=256, **options
    ) as llm:
        assert all(binding.verdict for binding in llm.plan) and graph_count(llm) > 0
    assert "aside" not in caplog.text


def test_by_the_canary_in_a_mixture(seed, gpu, mixtures, caplog):
    options = {"load_format": "dummy", "kv_cache_dtype": "fp8", "max_num_batched_tokens": 32}
    for folder in mixtures:
        on_kernels(folder, gpu, seed=seed, **options).close()
    assert "aside" not in caplog.text
