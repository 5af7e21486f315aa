"""Each option's rule converts what users write, and names what is wrong."""

from pathlib import Path

import numpy as np
import pytest
import torch

from eightfold import EightfoldError, LoRARequest, SamplingParams
from eightfold.config.engine_options import EngineOptions
from eightfold.models.fields import Fields


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("tokenizer", Path("a/b"), "a/b"),
        ("dtype", torch.half, "float16"),
        ("device", torch.device("cpu"), "cpu"),
        ("kernel", ["linear=a=b"], {"linear": "a=b"}),
        ("kernel", None, {}),
        ("seed", None, 0),
        ("max_model_len", "1.5K", 1536),
        ("max_model_len", "auto", None),
        ("enable_prefix_caching", None, True),
        ("enforce_eager", 1, True),
        ("kv_cache_dtype", "fp8_e4m3", "fp8"),
    ],
)
def test_engine_options_take_other_spellings(name, given, meant):
    assert repr(getattr(EngineOptions(model="m", **{name: given}), name)) == repr(meant)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("kernel", "linear"),
        ("kernel", {"linear": 1}),
        ("max_num_seqs", True),
        ("max_model_len", "1.0001k"),
        ("max_cpu_loras", 1),
        ("hf_overrides", "[]"),
        ("gpu_memory_utilization", "0.5"),
    ],
)
def test_a_wrong_engine_option_is_named(name, given):
    with pytest.raises(EightfoldError, match=f"^{name} must be"):
        EngineOptions(model="m", max_loras=2, **{name: given})


def test_lists_may_be_tuples_or_sets_and_hold_numpy_scalars():
    params = SamplingParams(stop=("a",), stop_token_ids={3}, allowed_token_ids=[1, np.int64(2)], seed=-1)
    assert (params.stop, params.stop_token_ids, params.bad_words, params.seed) == (["a"], [3], [], None)
    assert repr(params.allowed_token_ids) == "[1, 2]"


@pytest.mark.parametrize("wrong", [{"bad_words": "ab"}, {"stop_token_ids": [True]}, {"logit_bias": {1: "2"}}])
def test_a_wrong_sampling_parameter_is_a_value_error(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} must be"):
        SamplingParams(**wrong)


def test_a_frozen_request_is_converted_too():
    assert {LoRARequest("a", 1, Path("b"))} == {LoRARequest("a", 1, "b")}


def test_a_config_may_write_a_count_as_a_float():
    fields = Fields({"whole": 4096.0, "half": 0.5, "none": 0}, "config.json")
    assert (fields.count("whole"), fields.count("none", least=0)) == (4096, 0)
    for key in ("half", "none"):
        with pytest.raises(EightfoldError, match=f"{key} in config.json must be an integer from 1"):
            fields.count(key)
