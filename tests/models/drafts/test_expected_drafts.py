"""Drafts that other programs made. A miswired draft still gives the right text, so these compare the drafts.

EIGHTFOLD_TEST_FAMILIES names a folder of checkpoints, in which expected/mtp/NAME.safetensors has the `logits`
of the first draft at each position. EIGHTFOLD_TEST_DRAFTS names a folder of trained heads and their target,
in which expected/NAME.json has each step's drafts.
"""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from eightfold import EightfoldError
from tests.support.drafts import always, draft_counts, recorded_drafts
from tests.support.engines import generate, greedy, on_cpu
from tests.support.previews import of_the_engine, of_the_preview, without_weights

WITH_MTP = ["qwen35-fp8-block", "qwen35moe-fp8-block", "glm4moe-ct-dynamic", "glm4moelite-ct-dynamic"]
HEADS = ["eagle3-speculators", "eagle3-original", "dflash"]


def folder_in(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture
def families():
    return folder_in("EIGHTFOLD_TEST_FAMILIES")


@pytest.fixture
def heads():
    return folder_in("EIGHTFOLD_TEST_DRAFTS")


@pytest.mark.parametrize("name", WITH_MTP)
def test_mtp_logits(name, families):
    tokens = load_file(families / "expected" / f"{name}.safetensors")["input_ids"].flatten().tolist()
    expected = load_file(families / "expected" / "mtp" / f"{name}.safetensors")["logits"]
    options = {"max_num_batched_tokens": 29, "enable_prefix_caching": False}
    llm = on_cpu(families / name, speculative_config=always(1, "mtp"), **options)
    logits = []

    def keep_logits(binding, run, *arguments):
        if binding.op.name == "argmax":
            logits.append(arguments[0][0])
        return run(*arguments)

    for position in (0, 1, 15, 16, 28, 29, 57, 94):
        with llm.plan.wrapped(keep_logits):
            generate(llm, [tokens[: position + 1]], greedy(1, logit_bias={tokens[position + 1]: 100}))
        torch.testing.assert_close(logits.pop(), expected[position], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", WITH_MTP)
def test_doctor_has_the_size_and_problems_of_mtp_from_the_config_alone(name, families, tmp_path):
    options = {"speculative_config": {"method": "mtp"}}
    size, problems = of_the_preview(without_weights(families / name, tmp_path / "config"), **options)
    assert (size, problems) == of_the_engine(families / name, **options)
    assert size > of_the_engine(families / name)[0]


@pytest.mark.parametrize("name", HEADS)
def test_doctor_has_the_size_and_problems_of_a_head_from_its_config_alone(name, heads, tmp_path):
    bare = always(3, None, model=without_weights(heads / name, tmp_path / name))
    stored = always(3, None, model=heads / name)
    target = heads / "qwen3-target"
    assert of_the_preview(target, speculative_config=bare) == of_the_engine(target, speculative_config=stored)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("minimaxm2-fp8-block", "no MTP layer for minimax_m2"), ("qwen3next-fp8-block", "has no mtp.fc.weight")],
)
def test_an_absent_mtp_layer_is_refused(name, cause, families):
    with pytest.raises(EightfoldError, match=cause):
        on_cpu(families / name, speculative_config={"method": "mtp"})


def assert_expected_steps(llm, cases):
    seen = recorded_drafts(llm)
    for case in cases:
        seen.clear()
        assert generate(llm, [case["prompt"]], greedy(64)) == [case["continuation"]]
        steps = [(len(case["prompt"]) + step["generated"] - 1, step["draft"]) for step in case["steps"]]
        assert seen[: len(steps)] == steps


@pytest.mark.parametrize("name", HEADS)
def test_each_step_of_a_trained_head(name, heads):
    expected = json.loads((heads / "expected" / f"{name}.json").read_text())
    llm = on_cpu(heads / "qwen3-target", speculative_config=always(3, None, model=heads / name))
    assert_expected_steps(llm, expected["cases"][:2])
    before = draft_counts(llm)
    generate(llm, [case["prompt"] for case in expected["cases"]], greedy(64))
    accepted, drafts = (draft_counts(llm)[key] - before[key] for key in ("accepted_tokens", "drafts"))
    assert 1 + accepted / drafts == pytest.approx(expected["totals"]["mean_acceptance_length"], rel=0.03)
