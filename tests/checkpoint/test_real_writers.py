"""Checkpoints written by real quantizers, if EIGHTFOLD_TEST_CHECKPOINTS names a folder of them.

Each NAME/ is a checkpoint, and expected/NAME.safetensors holds `input_ids` and their float32 `logits`.
"""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import on_cpu, on_kernels, prompt_table


def checkpoints():
    root = os.environ.get("EIGHTFOLD_TEST_CHECKPOINTS")
    for path in sorted(Path(root).glob("*/config.json")) if root else ():
        yield pytest.param(path.parent, id=path.parent.name)


pytestmark = pytest.mark.parametrize("folder", list(checkpoints()))


def assert_expected(llm, folder):
    expected = load_file(folder.parent / "expected" / f"{folder.name}.safetensors")
    table = prompt_table(llm, expected["input_ids"].flatten().tolist())
    torch.testing.assert_close(table, expected["logits"].view(table.shape).log_softmax(-1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("step", [2048, 13, 1], ids=["one prefill", "in chunks", "token by token"])
def test_on_the_cpu(folder, step):
    assert_expected(on_cpu(folder, max_num_batched_tokens=step), folder)


def test_on_the_gpu(folder, gpu):
    assert_expected(on_kernels(folder, gpu, dtype="float32", max_num_batched_tokens=16), folder)
