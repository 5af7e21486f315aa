import pytest

from eightfold import EightfoldError
from eightfold.config.engine_options import EngineOptions
from eightfold.config.speculative_config import SpeculativeConfig
from tests.support.drafts import always
from tests.support.engines import on_cpu

SYNTHETIC = {"rejection_sample_method": "synthetic", "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({"method": "qwen3_next_mtp"}, "mtp"),
        ({"method": "ngram_gpu"}, "ngram"),
        ({"model": "[ngram]"}, "ngram"),
        ({"model": "some/draft", "method": None}, None),
    ],
)
def test_vllms_names_for_the_methods(given, method):
    assert SpeculativeConfig.read(given).method == method


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({}, (5, 5)),
        ({"prompt_lookup_max": 3}, (3, 3)),
        ({"prompt_lookup_min": 2, "prompt_lookup_max": 4}, (2, 4)),
    ],
)
def test_ngram_sizes_default_as_in_vllm(given, sizes):
    assert SpeculativeConfig.read({"method": "ngram"} | given).ngram_sizes == sizes


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"method": "suffix", "suffix_decoding_max_tree_depth": 3}, "method 'suffix' is not supported"),
        ({"method": None}, "needs a model, or a method"),
        ({"method": 3}, "method must be a string"),
        ({"num_speculative_token": 3}, "Did you mean 'num_speculative_tokens'"),
        ({"num_speculative_tokens": 0}, "from 1 to 31"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "at most prompt_lookup_max"),
        ({"num_speculative_tokens_per_batch_size": [[1, 8, 3], [8, 9, 1]]}, "do not overlap"),
        ({"num_speculative_tokens_per_batch_size": [1, 8, 3]}, "first batch size"),
        ({"num_speculative_tokens_per_batch_size": [[1, 256, 0]]}, "no drafts at any batch size"),
        ({"rejection_sample_method": "fly"}, "one of standard, block, synthetic"),
        (SYNTHETIC, "exactly one of"),
        ({"synthetic_acceptance_length": 2}, 'add "rejection_sample_method": "synthetic"'),
        (SYNTHETIC | {"synthetic_acceptance_rates": [0.5]}, "one rate for each of the 2"),
        (SYNTHETIC | {"synthetic_acceptance_rates": [0.5] * 3}, "one rate for each of the 2"),
        ({"num_speculative_tokens": "3"}, "must be an integer from 1 to 31, not '3'"),
        (SYNTHETIC | {"synthetic_acceptance_length": 3.5}, "at most 3 with 2 draft tokens"),
        (SYNTHETIC | {"synthetic_acceptance_rates": [0.2, 0.5]}, "never rise"),
    ],
)
def test_a_wrong_config_is_refused_with_its_cause(given, cause):
    with pytest.raises(EightfoldError, match=cause):
        EngineOptions(model="any", speculative_config={"method": "ngram"} | given)


def test_keys_that_only_tune_vllm_get_a_notice(tiny, caplog):
    on_cpu(tiny.folder, speculative_config=always(2, draft_tensor_parallel_size=1))
    assert "no effect in Eightfold: draft_tensor_parallel_size" in caplog.text
