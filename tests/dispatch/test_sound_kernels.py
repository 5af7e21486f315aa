"""No sound kernel is set aside, whatever the seed."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import eightfold
from eightfold.dispatch import Plan
from eightfold.dispatch.trial import Job, run_trial
from eightfold.engine.model_spec import read_spec
from eightfold.engine.options import EngineOptions
from tests.support.engines import on_kernels

SAMPLE = str(Path(eightfold.__file__).parent / "cli/sample_model")
pytestmark = pytest.mark.parametrize("seed", range(20))


def test_by_its_trial(seed, gpu):
    plan = Plan(gpu)
    read_spec(EngineOptions(model=SAMPLE), gpu).with_dummy_weights().bind(plan, 8192, 32)
    with torch.inference_mode():
        for binding in plan:
            verdict = run_trial(Job(binding.op, binding.kernel, binding.problem, gpu, seed), nullcontext)
            assert verdict.fault is None and verdict.capturable, (binding.kernel.name, binding.problem)


def test_by_the_canary(seed, gpu, caplog):
    options = {
        "load_format": "dummy",
        "hf_overrides": {"num_hidden_layers": 3},
        "max_num_batched_tokens": 1024,
    }
    with on_kernels(SAMPLE, gpu, seed=seed, num_gpu_blocks_override=256, **options) as llm:
        assert all(binding.verdict for binding in llm.plan) and len(llm._engine.runner.graphs) > 0
    assert "aside" not in caplog.text
