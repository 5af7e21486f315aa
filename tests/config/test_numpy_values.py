"""NumPy's scalars and arrays stand for Python's own values, without a warning."""

import json

import numpy as np
import pytest
import torch

from eightfold import EightfoldError, SamplingParams
from eightfold.config.engine_options import EngineOptions

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("real", [np.float16, np.float32, np.float64, np.array, torch.tensor])
def test_sampling_parameters(real):
    def params(real, integer, flag, array):
        return SamplingParams(
            temperature=real(0.5),
            top_p=real(0.75),
            repetition_penalty=real(1.5),
            top_k=integer(5),
            seed=integer(3),
            logit_bias={integer(7): real(-2.0)},
            stop_token_ids=array([1, 2]),
            ignore_eos=flag(True),
        )

    given = params(real, np.uint8, np.bool_, np.array)
    expected = params(float, int, bool, list)
    assert json.dumps(vars(given)) == json.dumps(vars(expected))


def test_options_can_go_to_other_ranks_as_json():
    options = EngineOptions(
        model="model",
        gpu_memory_utilization=np.float16(0.5),
        distributed_timeout_seconds=np.float16(30),
        max_model_len=np.int64(64),
        enforce_eager=np.True_,
        hf_overrides={"rope_scaling": {"factor": np.float32(4)}},
    )
    names = ["gpu_memory_utilization", "distributed_timeout_seconds", "max_model_len", "enforce_eager"]
    assert json.dumps([getattr(options, name) for name in names]) == "[0.5, 30.0, 64, true]"
    assert json.dumps(options.hf_overrides) == '{"rope_scaling": {"factor": 4.0}}'


@pytest.mark.parametrize(
    "wrong",
    [
        {"temperature": np.float32("nan")},
        {"temperature": np.float16("inf")},
        {"temperature": np.True_},
        {"top_k": np.float32(1.5)},
        {"ignore_eos": np.array([True, False])},
    ],
    ids=str,
)
def test_wrong_values_are_still_refused(wrong):
    (name,) = wrong
    with pytest.raises(EightfoldError, match=f"{name} must be"):
        SamplingParams(**wrong)
