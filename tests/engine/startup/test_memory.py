"""What the engine chooses and advises when memory is short."""

from unittest import mock

import pytest

from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.engine.runner.limits import Limits
from eightfold.engine.startup.memory import MemoryBudget
from eightfold.engine.startup.model_spec import read_spec
from eightfold.engine.startup.preflight import find_blockers, require_no_blockers
from eightfold.errors import Blockers, EightfoldError
from tests.support.engines import logprob_errors, on_cpu, random_tokens
from tests.support.internals import engine_of
from tests.support.previews import H100

QWEN3_32B_AWQ = {
    "hidden_size": 5120,
    "intermediate_size": 25_600,
    "num_attention_heads": 64,
    "num_hidden_layers": 64,
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
}


def qwen3_32b(real_configs, **options):
    options |= {"load_format": "dummy", "skip_tokenizer_init": True}
    return EngineOptions(model=real_configs / "qwen3-8b", hf_overrides=QWEN3_32B_AWQ, **options)


@pytest.mark.parametrize(
    ("card", "options", "tokens", "sequences", "least_context"),
    [
        ("h100", {}, 8192, 256, 40_960),
        ("rtx4090", {}, 1024, 32, 8192),
        ("l4", {}, 512, 16, 4096),
        ("rtx4090", {"max_model_len": 2048}, 2048, 64, 2048),
        ("rtx4090", {"max_num_seqs": 256}, 512, 256, 2048),
        ("rtx4090", {"max_num_batched_tokens": 4096}, 4096, 32, 4096),
    ],
)
def test_only_defaults_shrink(card, options, tokens, sequences, least_context, real_configs, caplog):
    fit = find_blockers(qwen3_32b(real_configs, **options), absent_device(card), Blockers()).fit
    assert (fit.max_num_batched_tokens, fit.max_num_seqs) == (tokens, sequences)
    assert fit.context >= least_context
    assert ("To leave room for the KV cache" in caplog.text) == (card != "h100")


def test_more_memory_never_gives_smaller_steps(real_configs):
    def step_tokens(utilization):
        options = qwen3_32b(real_configs, gpu_memory_utilization=utilization)
        return find_blockers(options, absent_device("rtx4090"), Blockers()).fit.max_num_batched_tokens

    tokens = [step_tokens(utilization) for utilization in (0.875, 0.88, 0.89, 0.9, 0.95)]
    assert tokens == sorted(tokens)


def test_a_start_that_must_fail_is_advised_before_the_weights_load(real_configs):
    card = absent_device("rtx4090")
    require_no_blockers(qwen3_32b(real_configs), card)
    with pytest.raises(EightfoldError, match=r"holds 0 tokens.* add `--gpu-memory-utilization 0.95`"):
        require_no_blockers(qwen3_32b(real_configs, gpu_memory_utilization=0.78), card)


def test_steps_shrink_again_if_less_is_free_than_was_planned_for(tiny):
    """The first count is the preflight's. Only the last one knows what is free."""
    with (
        mock.patch.object(MemoryBudget, "count_halvings", side_effect=[0, 0, 5]),
        mock.patch.object(Plan, "settle", autospec=True, side_effect=Plan.settle) as settle,
    ):
        llm = on_cpu(tiny.folder)
    limits = engine_of(llm).limits
    assert (limits.tokens, limits.sequences, limits.logit_rows, settle.call_count) == (256, 8, 8, 2)
    assert logprob_errors(llm, tiny, [{"prompt_token_ids": random_tokens(20)}], 2).abs().max() < 1e-3


@pytest.mark.parametrize(("utilization", "is_advised"), [(0.9, True), (0.98, False)])
def test_a_higher_utilization_is_advised_only_while_there_is_some_to_gain(utilization, is_advised, tiny):
    options = EngineOptions(model=tiny.folder, gpu_memory_utilization=utilization)
    model = read_spec(options, H100).with_stored_weights()
    with pytest.raises(EightfoldError, match="holds 0 tokens") as raised:
        MemoryBudget(options, H100).fit_context(model, Limits(64, 1, 64), pages=[0])
    assert ("--gpu-memory-utilization" in str(raised.value)) == is_advised
