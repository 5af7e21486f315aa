"""Faults between the kernels, which the canary must find, and harmless noise, which it must let pass."""

import os
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest
import torch

import eightfold
from eightfold import EightfoldError
from eightfold.dispatch.trial.judge import IN_TRIAL
from eightfold.kernels import fusions
from eightfold.models.block import Block
from eightfold.parallel import Group
from tests.support.engines import generate, greedy, logprob_errors, on_cpu, on_kernels, random_tokens, typical
from tests.support.internals import graph_count, run_collectives_on_one_rank
from tests.support.tiny import write_tiny

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_kernels", "forked_trials")]

PROMPTS = [random_tokens(19), random_tokens(4, seed=1)]
SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "skip_tokenizer_init": True}


def register_right(*ops):
    for op in ops:
        eightfold.register_kernel(op, "right", eightfold.reference(op))


def ops_served(llm):
    return {binding.op.name for binding in llm.plan if not binding.is_last_resort}


def assert_right(llm, tiny):
    assert generate(llm, PROMPTS, greedy(6)) == [tiny.greedy(prompt, 6) for prompt in PROMPTS]


def block_with_a_stale_residual(self, *arguments, right=Block.nodes, **keywords):
    norm, *rest = right(self, *arguments, **keywords)
    return [replace(norm, outputs=("normed", "dropped")), *rest]


def stale_residual(x, residual, *rest):
    return x, torch.zeros_like(residual), *rest


def wrong_norm_weight(x, residual, weight, *rest):
    return x, residual, -weight, *rest


def norm_fusions_with(fault):
    """Patches the fusions of a norm and a GEMM, so that `fault` changes their arguments."""
    right = fusions._fuse

    def fuse(op, *rest, **options):
        if op.name in ("norm_linear", "norm_gated_linear"):
            options["rearrange"] = lambda arguments: fault(*arguments)
        return right(op, *rest, **options)

    return mock.patch.object(fusions, "_fuse", fuse)


FUSED_FAULTS = {
    stale_residual: "is given a stale residual",
    wrong_norm_weight: "differently from the unfused ops",
}


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "llama4_text"])
def test_sound_fusions_pass(family, tmp_path, caplog):
    tiny = write_tiny(tmp_path, family, "block")
    register_right("norm_linear", "grouped_gated_linear", "norm_route")
    llm = on_cpu(tmp_path, **SMALL)
    assert "canary" not in caplog.text and ops_served(llm) >= {"norm_linear", "norm_route"}
    assert_right(llm, tiny)


@pytest.mark.parametrize("op", ["argmax", "sample", "logprobs"])
def test_a_sampling_kernel_that_fails_only_on_the_models_logits_is_set_aside(op, tiny, caplog):
    right = eightfold.reference(op)

    def wrong_in_the_model(logits, *rest):
        return right(logits if IN_TRIAL in os.environ else -logits, *rest)

    eightfold.register_kernel(op, "planted", wrong_in_the_model)
    register_right(*{"argmax", "sample", "logprobs"} - {op})
    llm = on_cpu(tiny.folder, **SMALL)
    assert f"The canary set the {op} kernel 'planted' aside" in caplog.text
    assert {"argmax", "sample", "logprobs"} - ops_served(llm) == {op}


def test_a_stale_residual_in_the_block_stops_the_start(tiny):
    register_right("linear")
    with mock.patch.object(Block, "nodes", block_with_a_stale_residual):
        with pytest.raises(EightfoldError, match="gives add_norm a stale residual"):
            on_cpu(tiny.folder, **SMALL)


@pytest.mark.parametrize("fault", FUSED_FAULTS)
def test_a_fusion_that_is_wired_wrongly_is_set_aside(fault, tiny, caplog):
    register_right("norm_linear")
    with norm_fusions_with(fault):
        llm = on_cpu(tiny.folder, **SMALL)
        assert FUSED_FAULTS[fault] in caplog.text and "norm_linear" not in ops_served(llm)
        assert_right(llm, tiny)


@pytest.fixture(scope="module")
def fusable(tmp_path_factory, gpu):
    if gpu.capability != 90:
        pytest.skip("the built-in fusions are for sm_90")
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 128}
    return write_tiny(tmp_path_factory.mktemp("fusable"), "qwen3", "block", **sizes)


@pytest.mark.parametrize("fault", FUSED_FAULTS)
def test_hoppers_fusions_that_are_wired_wrongly_are_set_aside(fault, fusable, gpu, caplog):
    with norm_fusions_with(fault):
        llm = on_kernels(fusable.folder, gpu, **SMALL)
        assert FUSED_FAULTS[fault] in caplog.text
        assert not ops_served(llm) & {"norm_linear", "norm_gated_linear"}
        assert typical(logprob_errors(llm, fusable, PROMPTS, 4)) < 0.03


def test_a_stale_residual_in_the_block_stops_the_start_on_a_gpu(fusable, gpu):
    with mock.patch.object(Block, "nodes", block_with_a_stale_residual):
        with pytest.raises(EightfoldError, match="a stale residual"):
            on_kernels(fusable.folder, gpu, **SMALL)


@pytest.fixture
def wavering_sums(monkeypatch):
    """One rank that runs its collectives. As with NVLS, a sum's last bit varies from call to call."""
    calls = count()

    def waver(total):
        if total.dim() == 2:  # the model's; the check of the collectives adds small integers, which is exact
            bits = total.view(torch.int32 if total.itemsize == 4 else torch.int16)
            bits ^= (total != 0) & (next(calls) % 3 == 0)
        return total

    for name in ("all_reduce", "reduce_scatter"):
        right = getattr(Group, name)
        monkeypatch.setattr(Group, name, lambda group, x, right=right: waver(right(group, x)))
    run_collectives_on_one_rank(monkeypatch)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_sums_whose_last_bit_varies_are_no_fault(sequence_parallel, tiny, wavering_sums, caplog):
    register_right("linear")
    with on_cpu(tiny.folder, **SMALL, compilation_config={"enable_sp": sequence_parallel}) as llm:
        assert "canary" not in caplog.text and "right" in {binding.kernel.name for binding in llm.plan}
        assert_right(llm, tiny)


def test_sums_that_vary_do_not_hide_a_kernel_that_does(tiny, wavering_sums, caplog):
    right = eightfold.reference("silu_mul")
    eightfold.register_kernel("silu_mul", "shaky", lambda x: right(x) * (1 + 1e-5 * torch.rand(())))
    with on_cpu(tiny.folder, **SMALL):
        assert "kernel 'shaky' aside. It gives other bits each time" in caplog.text


def test_sums_whose_last_bit_varies_keep_the_graphs(tiny, gpu, wavering_sums, caplog):
    with on_kernels(tiny.folder, gpu, **SMALL) as llm:
        assert "canary" not in caplog.text and graph_count(llm) > 0
