"""Tiny checkpoints in the layouts that their makers ship, if EIGHTFOLD_TEST_FAMILIES names a folder of them.

Each NAME/ is a checkpoint, and expected/NAME.safetensors holds `input_ids` and their float32 `logits`.
"""

import os
from pathlib import Path

import pytest

from tests.support.engines import assert_expected, on_cpu, on_kernels
from tests.support.forking import forked_ranks
from tests.support.previews import of_the_engine, of_the_preview, without_weights

pytestmark = pytest.mark.slow

# The folder may also hold families that Eightfold lacks.
NAMES = [
    "deepseekv32-fp8-block",
    "gemma3-ct-dynamic",
    "gemma4-ct-dynamic",
    "gemma4e-ct-dynamic",
    "gemma4moe-ct-dynamic",
    "glm4moe-ct-dynamic",
    "glm4moelite-ct-dynamic",
    "glm5-fp8-block",
    "gptoss-mxfp4",
    "minimaxm2-fp8-block",
    "mistral3-fp8-static",
    "mixtral-fp8-static",
    "qwen35-fp8-block",
    "qwen35moe-fp8-block",
    "qwen3next-fp8-block",
]


@pytest.fixture(params=NAMES)
def folder(request):
    root = os.environ.get("EIGHTFOLD_TEST_FAMILIES")
    if not root:
        pytest.skip("EIGHTFOLD_TEST_FAMILIES is not set")
    return Path(root, request.param)


@pytest.mark.parametrize("step", [2048, 13, 1], ids=["one prefill", "in chunks", "token by token"])
def test_on_the_cpu(folder, step, caplog):
    assert_expected(on_cpu(folder, max_num_batched_tokens=step), folder)
    assert "not applied" not in caplog.text


def test_on_two_ranks(folder):
    with forked_ranks(), on_cpu(folder, tensor_parallel_size=2) as llm:
        assert_expected(llm, folder)


def test_on_the_gpu(folder, gpu):
    assert_expected(on_kernels(folder, gpu, dtype="float32", max_num_batched_tokens=16), folder)


def test_doctor_has_the_engines_size_and_problems_from_the_config_alone(folder, tmp_path):
    assert of_the_preview(without_weights(folder, tmp_path / "config")) == of_the_engine(folder)
