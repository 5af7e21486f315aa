"""Keys that Transformers reads in every family's config."""

import pytest
import transformers

from eightfold import EightfoldError
from eightfold.models.hf_config import read_config
from tests.support.engines import on_cpu
from tests.support.tiny import DERIVED_FAMILIES, write_tiny


def default_values(family):
    # GLM's default sizes give rope an odd number of values.
    changes = {"head_dim": 128} if family == "glm4_moe" else {}
    return transformers.AutoConfig.for_model(family, **changes).to_dict()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_bidirectional_attention_is_refused(family, tmp_path):
    write_tiny(tmp_path, family, is_causal=False)
    with pytest.raises(EightfoldError, match="is_causal False"):
        on_cpu(tmp_path)


@pytest.mark.parametrize("family", DERIVED_FAMILIES)
def test_a_layers_own_settings_are_refused_if_they_change_anything(family):
    values = default_values(family)
    read_config(values | {"per_layer_config": {"01": {"rms_norm_eps": values["rms_norm_eps"]}}})
    with pytest.raises(EightfoldError, match=r"rms_norm_eps 0\.5 in layer 1 of per_layer_config"):
        read_config(values | {"per_layer_config": {"01": {"rms_norm_eps": 0.5}}})
    with pytest.raises(EightfoldError, match=r"skip \['mlp'\] in layer 0 of per_layer_config"):
        read_config(values | {"per_layer_config": {"0": {"skip": ["mlp"]}}})


@pytest.mark.parametrize("family", DERIVED_FAMILIES)
def test_the_count_of_kv_heads_has_transformers_default(family):
    values = default_values(family)
    expected = read_config(values).kv_heads
    del values["num_key_value_heads"]
    assert read_config(values).kv_heads == expected
