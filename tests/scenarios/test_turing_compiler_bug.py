"""Qwen3-30B-A3B with 16-bit experts on Turing, where Triton 3.3 cannot compile a float16 dot."""

import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import eightfold
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import absent_device, find_device
from eightfold.engine.startup.model_spec import read_spec
from tests.support.commands import engine_of_serve
from tests.support.engines import logprob_errors, on_kernels, random_tokens, typical
from tests.support.forking import forked_ranks
from tests.support.internals import graph_count
from tests.support.tiny import write_tiny

PROMPTS = [random_tokens(45), random_tokens(3, 1)]
COMMAND = """--dtype float16 --enable-chunked-prefill --enable-prefix-caching --gpu-memory-utilization 0.95
    -tp 4 {model} --max-model-len 32768 --max-seq-len-to-capture 32768 --served-model-name Qwen3-30B-A3B
    --enable-reasoning --reasoning-parser qwen3"""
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


@pytest.mark.slow
def test_the_users_command_on_four_ranks(tmp_path, own_kernels, forked_trials, caplog, capfd):
    tiny = write_tiny(tmp_path, "qwen3_moe", num_attention_heads=8, max_position_embeddings=32768)
    register_experts_that_do_not_compile()
    small = "--device cpu --max-num-batched-tokens 32"
    with forked_ranks() as others, engine_of_serve(f"{COMMAND.format(model=tmp_path)} {small}") as llm:
        assert len(others) == 3
        assert_one_line_and_right(llm, tiny, caplog, capfd)


def test_a_rank_of_the_real_model_has_its_experts_on_tensor_cores(real_configs):
    unquantized = {"quantization_config": None}
    options = EngineOptions(
        model=real_configs / "qwen3-30b-a3b", tensor_parallel_size=4, hf_overrides=unquantized
    )
    model = read_spec(options, absent_device(arch="sm_75"), rank=3).with_dummy_weights()
    model.bind(plan := Plan(model.device), 8192, 256)
    experts = {(b.problem.k, b.problem.block, b.kernel.name) for b in plan if b.op.name == "grouped_linear"}
    assert experts == {(2048, None, "cuda_sm75"), (192, None, "cuda_sm75")}
    assert not any(binding.kernel.name == "reference" for binding in plan)


def test_on_turings_path(gpu, tmp_path, own_kernels, caplog, capfd):
    tiny = write_tiny(tmp_path, "qwen3_moe")
    register_experts_that_do_not_compile()
    llm = on_kernels(tmp_path, find_device("cuda", "sm_75"), max_num_batched_tokens=32, **OPTIONS)
    assert "has no bfloat16, so the model runs in float16" in caplog.text
    assert {row.kernel for row in llm.plan.rows() if row.op == "grouped_linear"} == {"cuda_sm75"}
    assert graph_count(llm) > 0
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
        *((op, "triton") for op in ("add_norm", "rope_cache", "silu_mul", "combine_norm", "embed")),
        *((op, "triton") for op in ("argmax", "sample", "logprobs")),
    }
