"""Qwen3-30B-A3B with 16-bit experts on Turing, where Triton 3.3 cannot compile a float16 dot."""

import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import eightfold
from eightfold.dispatch.cards import find_device
from tests.support.engines import logprob_errors, on_cpu, on_kernels, random_tokens, typical
from tests.support.tiny import write_tiny

PROMPTS = [random_tokens(45), random_tokens(3, 1)]
OPTIONS = {"enable_prefix_caching": True, "gpu_memory_utilization": 0.95, "max_model_len": 512}


def register_experts_that_do_not_compile():
    def run(*arguments):
        print("LLVM ERROR: Unsupported rounding mode for conversion.\n" * 200, file=sys.stderr)
        raise RuntimeError("PassManager::run failed")

    eightfold.register_kernel("grouped_linear", "fused_moe", run)


def assert_one_line_and_right(llm, tiny, caplog, capfd):
    (line,) = [message for message in caplog.messages if "fused_moe" in message]
    assert "PassManager::run failed" in line and "LLVM" not in capfd.readouterr().err
    assert typical(logprob_errors(llm, tiny, PROMPTS, 3)) < 0.01


def test_on_the_cpu(tmp_path, own_kernels, caplog, capfd):
    tiny = write_tiny(tmp_path, "qwen3_moe")
    register_experts_that_do_not_compile()
    llm = on_cpu(tmp_path, dtype="float16", max_num_batched_tokens=32, **OPTIONS)
    assert_one_line_and_right(llm, tiny, caplog, capfd)


def test_on_turings_path(gpu, tmp_path, own_kernels, caplog, capfd):
    tiny = write_tiny(tmp_path, "qwen3_moe")
    register_experts_that_do_not_compile()
    llm = on_kernels(tmp_path, find_device("cuda", "sm_75"), max_num_batched_tokens=32, **OPTIONS)
    assert "has no bfloat16, so the model runs in float16" in caplog.text
    assert {row.kernel for row in llm.plan.rows() if row.op == "grouped_linear"} == {"cuda_sm75"}
    assert len(llm._engine.runner.graphs) > 0
    assert_one_line_and_right(llm, tiny, caplog, capfd)


@pytest.mark.skipif(not metadata.version("triton").startswith("3.3."), reason="needs Triton 3.3")
def test_the_real_failure_costs_one_line_and_the_plan_is_complete(tmp_path):
    """`make compile-matrix` runs this."""
    write_tiny(tmp_path, "qwen3_moe", "block", head_dim=128)
    command = [sys.executable, "-m", "eightfold", "doctor", tmp_path, "--arch", "sm_75", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "is outside the supported 3.6 to 3.9" in done.stderr and "runs in float16" in done.stderr

    lines = [line for line in done.stderr.splitlines() if "set aside" in line]
    assert [re.search(r"The (\w+) kernel 'triton'", line)[1] for line in lines] == ["attention", "route"]
    assert all("PassManager::run failed" in line for line in lines) and len(done.stderr.splitlines()) < 8
    assert (
        "Unsupported conversion from f16 to f16" in Path(re.search(r"\(log: (.*)\)", lines[0])[1]).read_text()
    )
    served = {(row["op"], row["kernel"]) for row in json.loads(done.stdout)["plan"]}
    assert served == {
        *((op, "reference") for op in ("attention", "route")),
        *(("linear", name) for name in ("cuda_sm75", "decode_blas", "torch")),
        ("grouped_linear", "cuda_sm75"),
        *((op, "triton") for op in ("add_norm", "rope_cache", "silu_mul", "combine_norm", "embed", "argmax")),
    }
