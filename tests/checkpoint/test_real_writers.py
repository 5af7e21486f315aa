"""Checkpoints written by real quantizers, if EIGHTFOLD_TEST_CHECKPOINTS or _FOUR_BIT names a folder of them.

Each NAME/ is a checkpoint, and expected/NAME.safetensors holds `input_ids` and their float32 `logits`.
"""

import json
import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.engines import assert_expected, on_cpu, on_kernels
from tests.support.forking import forked_ranks
from tests.support.previews import of_the_engine, of_the_preview, without_weights


def checkpoints():
    for root in filter(None, map(os.getenv, ("EIGHTFOLD_TEST_CHECKPOINTS", "EIGHTFOLD_TEST_FOUR_BIT"))):
        for path in sorted(Path(root).glob("*/config.json")):
            yield pytest.param(path.parent, id=path.parent.name)


pytestmark = [pytest.mark.slow, pytest.mark.parametrize("folder", list(checkpoints()))]


@pytest.mark.parametrize("step", [2048, 13, 1], ids=["one prefill", "in chunks", "token by token"])
def test_on_the_cpu(folder, step):
    assert_expected(on_cpu(folder, max_num_batched_tokens=step), folder)


def test_on_two_ranks(folder):
    with forked_ranks(), on_cpu(folder, tensor_parallel_size=2) as llm:
        assert_expected(llm, folder)


def test_on_the_gpu(folder, gpu):
    assert_expected(on_kernels(folder, gpu, dtype="float32", max_num_batched_tokens=16), folder)


def spare_head_bytes(folder):
    """A tied checkpoint may store an output head as well, which its config does not tell."""
    tied = json.loads((folder / "config.json").read_text()).get("tie_word_embeddings")
    head = load_file(folder / "model.safetensors").get("lm_head.weight") if tied else None
    return 0 if head is None else head.nbytes


@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 2, "rank": 1}], ids=["one rank", "two"])
def test_doctor_and_tune_have_the_engines_size_and_problems(folder, options, tmp_path, caplog):
    expected = of_the_engine(folder, **options)
    assert of_the_preview(folder, **options) == expected
    assert "config alone" not in caplog.text

    size, problems = of_the_preview(without_weights(folder, tmp_path / "config"), **options)
    size += spare_head_bytes(folder) // options.get("tensor_parallel_size", 1)
    assert (size, problems) == expected
