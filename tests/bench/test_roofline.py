"""The roofline must stay a lower bound."""

import pytest

from eightfold.bench.roofline import Peaks, Roofline
from eightfold.config.engine_options import EngineOptions
from eightfold.engine.startup.model_spec import read_spec
from tests.support.previews import H100


def test_a_short_prompt_need_not_read_every_expert(real_configs):
    options = EngineOptions(model=real_configs / "qwen3-30b-a3b", hf_overrides={"num_hidden_layers": 2})
    roofline = Roofline(read_spec(options, H100).with_dummy_weights(), Peaks(1.0), fp8=True)
    assert roofline.prefill([128], 8192).bytes == roofline.decode(1, [range(127, 128)], experts=8).bytes


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        # 48 states, read and written, and 16 layers of 4 KV heads of 256.
        ("qwen3.5-27b", 2 * 48 * (48 * 128 * 128 * 4 + 3 * 10_240 * 2) + 2000 * 16 * 4 * 256 * 4),
        # 25 windows of 1,024 with 8 KV heads of 256, and 5 full layers with 2 of 512.
        ("gemma-4-26b-a4b", 1024 * 25 * 8 * 256 * 4 + 2000 * 5 * 2 * 512 * 4),
    ],
)
def test_decode_counts_recurrent_states_and_windows(model, expected, real_configs):
    decoder = read_spec(EngineOptions(model=real_configs / model), H100).with_dummy_weights()
    assert Roofline(decoder, Peaks(1.0), fp8=True).decode(0, [range(1999, 2000)]).bytes == expected
