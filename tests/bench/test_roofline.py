"""The roofline must stay a lower bound."""

from eightfold.bench.roofline import Peaks, Roofline
from eightfold.config.engine_options import EngineOptions
from eightfold.engine.startup.model_spec import read_spec
from tests.support.previews import H100


def test_a_short_prompt_need_not_read_every_expert(real_configs):
    options = EngineOptions(model=real_configs / "qwen3-30b-a3b", hf_overrides={"num_hidden_layers": 2})
    roofline = Roofline(read_spec(options, H100).with_dummy_weights(), Peaks(1.0), fp8=True)
    assert roofline.prefill([128], 8192).bytes == roofline.decode(steps=1, cached_tokens=128, experts=8).bytes
