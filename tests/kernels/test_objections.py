"""A kernel whose objections grow too wide fails its tests, with or without the GPU that it needs."""

from dataclasses import replace

import pytest
import torch

from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import SHARED_MEMORY, absent_device
from eightfold.dispatch.hardware.device import INTERPRETER
from eightfold.engine.startup.model_spec import read_spec
from eightfold.kernels.gemm.op import LINEAR
from tests.support.kernels import kernel_named, linear_problem

pytestmark = pytest.mark.slow

PROBLEM = linear_problem(33, 256, 256, torch.float16)
H100 = replace(absent_device("h100"), index=0)  # as if it were here


def outcome(op, name, device):
    """A skip must not end the test that looks at it."""
    try:
        kernel_named(op, name, PROBLEM, device)
    except pytest.skip.Exception:
        return "skipped"
    except pytest.fail.Exception as failure:
        return f"failed: {failure}"
    return "runs"


def objecting_on(arch):
    """The linear op, with kernels that refuse every problem on one architecture."""

    def widened(kernel):
        def objections(problem, device):
            return ["too wide"] if device.arch == arch else kernel.objections(problem, device)

        return replace(kernel, objections=objections)

    return replace(LINEAR, kernels=tuple(map(widened, LINEAR.kernels)))


@pytest.mark.parametrize("here", [INTERPRETER, H100], ids=str)
@pytest.mark.parametrize(
    ("name", "arch"),
    [("cuda_sm90", "sm_90"), ("cuda_sm75", "sm_75"), ("triton_w8a8", "sm_89"), ("triton_w8a16", "gfx942")],
)
def test_a_too_wide_objection_is_a_failure(name, arch, here):
    result = outcome(objecting_on(arch), name, here)
    assert result.startswith("failed") and result.endswith("too wide")


def test_only_the_wrong_device_is_a_skip():
    assert outcome(LINEAR, "cuda_sm90", H100) == "runs"
    assert outcome(LINEAR, "cuda_sm90", INTERPRETER) == "skipped"
    assert outcome(LINEAR, "cuda_sm75", H100) == "skipped"
    assert outcome(objecting_on("interpreter"), "triton_w8a16", INTERPRETER).startswith("failed")


@pytest.mark.parametrize("arch", SHARED_MEMORY)
@pytest.mark.parametrize(
    "model",
    [
        "qwen3-8b",
        "qwen3-30b-a3b",
        "llama-4-scout",
        "deepseek-r1",
        "glm-5",
        "gemma-4-26b-a4b",
        "qwen3.5-35b-a3b",
    ],
)
def test_no_op_of_a_real_model_is_left_to_its_reference(model, arch, real_configs):
    """Tests of a whole model would still pass on the reference."""
    device = absent_device(arch=arch)
    options = EngineOptions(model=real_configs / model, hf_overrides={"num_hidden_layers": 4})
    plan = Plan(device, tuned=False)
    read_spec(options, device).with_dummy_weights().bind(plan, 8192, 256)
    assert [binding.set_aside for binding in plan if binding.kernel.name == "reference"] == []
