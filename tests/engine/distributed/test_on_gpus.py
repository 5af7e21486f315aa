"""Ranks on GPUs. All but the last test need only one."""

import pytest
import torch

from eightfold import LLM
from eightfold.config.engine_options import EngineOptions
from eightfold.engine.startup.model_spec import read_spec
from eightfold.parallel.backends import NcclGroup
from tests.support.engines import logprob_errors, random_tokens, typical
from tests.support.internals import graph_count, group_of, run_collectives_on_one_rank
from tests.support.tiny import FOUR_BIT, write_tiny

PROMPTS = [{"prompt_token_ids": random_tokens(length, length)} for length in (37, 1, 6)]
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 64}
ASYNC_TP = {"level": 3, "compile_sizes": [1, 2, 4], "pass_config": {"enable_async_tp": True}}
# For the median position's root mean square over the vocabulary, in bfloat16.
TOLERANCE = 0.03


@pytest.fixture(scope="module")
def mixture(tmp_path_factory, gpu):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64}
    return write_tiny(tmp_path_factory.mktemp("mixture"), "qwen3_moe", "block", **sizes)


@pytest.fixture(scope="module")
def ampere(gpu):
    if gpu.capability < 86:
        pytest.skip("needs a card that can run the sm_86 path")
    return SMALL | {"arch": "sm_86", "compilation_config": ASYNC_TP}


def assert_like_one_rank(llm, mixture, options):
    """Both must be near the twin through decode, and near each other on the prompts, which they share."""
    with LLM(mixture.folder, **options | {"enforce_eager": True}) as alone:
        assert typical(logprob_errors(llm, mixture, PROMPTS, 6)) < TOLERANCE
        ours, theirs = (logprob_errors(engine, mixture, PROMPTS, 1) for engine in (llm, alone))
        assert typical(ours - theirs) < TOLERANCE


def test_two_ranks_share_a_card_on_the_ampere_path(mixture, ampere):
    with LLM(mixture.folder, **ampere, tensor_parallel_size=2, device="cuda:0,cuda:0") as llm:
        assert graph_count(llm) == 0 and not any(b.kernel.takes_fp8 for b in llm.plan)
        assert_like_one_rank(llm, mixture, ampere)


def test_one_rank_of_nccl_in_graphs(mixture, ampere, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        run_collectives_on_one_rank(patch)
        llm = LLM(mixture.folder, **ampere)
    with llm:
        group = group_of(llm)
        assert isinstance(group, NcclGroup) and graph_count(llm) > 0, caplog.text
        assert group.started > 4 * graph_count(llm)  # each holds its layers' collectives
        assert_like_one_rank(llm, mixture, ampere)


@pytest.mark.parametrize("form", ["stored", "dummy", "at load", "4-bit"])
def test_loading_takes_little_more_than_the_share(form, gpu, real_configs, tmp_path):
    options = {"model": real_configs / "qwen3-8b", "tensor_parallel_size": 4}
    if form == "stored":
        sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 4}
        options["model"] = write_tiny(tmp_path, "qwen3_moe", "block", **sizes).folder
    elif form != "dummy":
        config = FOUR_BIT["nf4"].config if form == "4-bit" else None
        options |= {
            "hf_overrides": {"quantization_config": config},
            "quantization": None if config else "fp8",
        }
    spec = read_spec(EngineOptions(**options), gpu, rank=1)
    model = spec.with_stored_weights() if form == "stored" else spec.with_dummy_weights()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.load(64, lambda _: None)
    assert model.size <= torch.cuda.max_memory_allocated() - before <= 1.3 * model.size


@pytest.mark.parametrize("experts", [False, True], ids=["tensor", "expert"])
@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "async"])
def test_nccl_across_two_gpus(experts, overlap, gpu, request):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    mixture = request.getfixturevalue("mixture")
    options = SMALL | {"max_num_batched_tokens": 16, "compilation_config": ASYNC_TP if overlap else None}
    with LLM(mixture.folder, **options, tensor_parallel_size=2, enable_expert_parallel=experts) as llm:
        assert graph_count(llm) > 0
        assert_like_one_rank(llm, mixture, options)
