"""A context that needs a kind of attention that Eightfold lacks is cut, with a notice."""

import pytest

from eightfold import EightfoldError
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch.hardware.device import CPU
from eightfold.engine.runner.limits import resolve_limits
from eightfold.engine.startup.model_spec import read_spec

ONE_MILLION = {
    "max_position_embeddings": 1_010_000,
    "dual_chunk_attention_config": {
        "chunk_size": 262_144,
        "local_size": 8192,
        "original_max_position_embeddings": 262_144,
    },
}


@pytest.fixture
def context(real_configs):
    def context(overrides, **given):
        options = EngineOptions(model=real_configs / "qwen3-8b", hf_overrides=overrides, **given)
        return resolve_limits(options, read_spec(options, CPU).config, CPU).context

    return context


def test_dual_chunk_attention_gets_its_native_context(context, caplog):
    assert context(ONE_MILLION) == 262_144
    assert caplog.messages == [
        "Dual-chunk attention is not supported, so the context is 262144 tokens, not 1010000."
    ]


def test_a_chosen_context_needs_no_notice_or_is_refused(context, caplog):
    assert context(ONE_MILLION, max_model_len=262_144) == 262_144
    assert caplog.messages == []
    with pytest.raises(EightfoldError, match=r"limit is 262144\. Dual-chunk attention is not supported"):
        context(ONE_MILLION, max_model_len=262_145)


def test_a_window_whose_layers_are_unknown_gets_the_same_notice(context, caplog):
    assert context({"interleaved_sliding_window": 4096}) == 4096
    assert "without layer_types is not supported, so the context is 4096 tokens" in caplog.text


def test_a_null_dual_chunk_config_changes_nothing(context, caplog):
    assert context(ONE_MILLION | {"dual_chunk_attention_config": None}) == 1_010_000
    assert caplog.messages == []
