"""Qwen3-30B-A3B in block FP8 on two RTX 3090, where setting up async TP called a GEMM that needs sm_89.

`tests/engine/distributed/test_on_gpus.py` runs the same options on Ampere's kernels.
"""

import pytest

from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.engine.startup.model_spec import read_spec
from tests.support.engines import logprob_errors, on_cpu, random_tokens
from tests.support.forking import forked_ranks
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

OPTIONS = {
    "tensor_parallel_size": 2,
    "compilation_config": {"level": 3, "compile_sizes": [1, 2, 4], "pass_config": {"enable_async_tp": True}},
}


def test_the_users_options_at_batch_1_and_in_pieces(tmp_path):
    tiny, rows = write_tiny(tmp_path, "qwen3_moe", "block"), set()

    def watch(binding, run, x, *rest):
        if binding.op.name == "linear" and binding.problem.k == 96:  # half of o_proj
            rows.add(len(x))
        return run(x, *rest)

    with forked_ranks(), on_cpu(tmp_path, **OPTIONS) as llm, llm.plan.wrapped(watch):
        assert logprob_errors(llm, tiny, [random_tokens(257)], 3).abs().max() < 1e-3
    assert rows == {144, 1}


def test_the_real_model_fits_and_needs_no_fp8_hardware(real_configs):
    device = absent_device("rtx3090")
    model = read_spec(
        EngineOptions(model=real_configs / "qwen3-30b-a3b", **OPTIONS), device
    ).with_dummy_weights()
    model.bind(plan := Plan(device), 8192, 256)
    assert model.parallel.overlap and model.size < 0.7 * device.memory
    assert not any(binding.kernel.takes_fp8 or binding.is_last_resort for binding in plan)
