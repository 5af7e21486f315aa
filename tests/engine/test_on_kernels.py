"""The whole engine on the Triton kernels."""

import gc
from array import array
from unittest import mock

import pytest
import torch

from eightfold import LLM, SamplingParams
from eightfold.dispatch.plan import REFERENCE, UNFUSED
from eightfold.engine.sequence import Chunk, PageTable, Sequence
from eightfold.kernels.common.fp8 import FP8
from tests.support.engines import generate, greedy, logprob_errors, on_cpu, on_kernels, random_tokens
from tests.support.internals import engine_of, graph_count, model_of, preemptions, runner_of, scheduler_of
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

PROMPTS = [random_tokens(length, length) for length in (45, 3, 17)]


@pytest.mark.parametrize(
    ("family", "fmt", "keep"), [("qwen3", "block", ("lm_head",)), ("qwen2", "ct-tensor", ("k_proj",))]
)
def test_float32_matches_transformers(family, fmt, keep, device, tmp_path):
    tiny = write_tiny(tmp_path, family, fmt, keep=keep, num_hidden_layers=1)
    llm = on_kernels(tmp_path, device, dtype="float32", max_num_batched_tokens=32)
    assert logprob_errors(llm, tiny, PROMPTS, 3).abs().max() < 1e-3


def test_seeded_requests_draw_on_the_kernels_what_each_draws_alone_on_the_cpu(device, tmp_path):
    write_tiny(tmp_path, num_hidden_layers=1)
    params = [
        SamplingParams(seed=1, max_tokens=4, top_p=0.6, frequency_penalty=2, logit_bias={5: 4}),
        SamplingParams(seed=2, max_tokens=2, top_k=9, allowed_token_ids=list(range(0, 200, 3))),
        SamplingParams(seed=3, max_tokens=4, min_p=0.2, min_tokens=3, repetition_penalty=1.3),
    ]
    llm = on_kernels(tmp_path, device, dtype="float32", max_num_batched_tokens=32)
    cpu = on_cpu(tmp_path)
    alone = [generate(cpu, [prompt], own)[0] for prompt, own in zip(PROMPTS, params, strict=True)]
    assert generate(llm, PROMPTS, params) == alone


def test_sixteen_bits_with_fp8_weights_and_activations(tiny, device, half):
    llm = on_kernels(tiny.folder, device, dtype=half)
    assert all(block.ffn.down.weights[0].values.dtype == FP8 for block in model_of(llm).blocks)
    used = {(binding.op.name, binding.kernel.name) for binding in llm.plan}
    assert ("linear", "cuda_sm75" if device.arch == "sm_75" else "triton_w8a16") in used
    # Three heads of 32 share a KV head, and that is no whole group to quantize.
    assert {op for op, name in used if name in (REFERENCE, UNFUSED)} <= {"attention_quantize"}
    assert (
        (("linear", "triton_w8a8") in used) == (("add_norm_quantize", "triton") in used) == bool(device.fp8)
    )
    # Logits have a spread of 1. Rounding to e4m3 is worth 2.7% at each of the eight GEMMs' inputs.
    assert logprob_errors(llm, tiny, PROMPTS, 3).square().mean().sqrt() < 0.027 * 8**0.5 * 1.5


def test_a_weight_only_checkpoint_keeps_its_activations(device, half, tmp_path):
    write_tiny(tmp_path, fmt="ct-channel-weight-only", num_hidden_layers=1)
    plan = on_kernels(tmp_path, device, dtype=half, max_num_batched_tokens=32).plan
    assert not any(binding.kernel.takes_fp8 for binding in plan)
    assert "the checkpoint is weight-only" in plan.table(verbose=True)


@pytest.fixture(scope="module")
def graphed(tiny, gpu):
    return on_kernels(
        tiny.folder, gpu, max_num_seqs=40, max_num_batched_tokens=700, num_gpu_blocks_override=300
    )


def test_replay_equals_eager_bit_for_bit_in_every_shape(graphed):
    engine = engine_of(graphed)
    runner = engine.runner
    assert len(runner.graphs) == len(runner.shapes.all) and runner.shapes.all[0].tokens == 700
    assert len(runner.head_graphs) == len(runner.shapes.heads)
    with engine.on_device():
        for part in (part for cache in runner.caches for part in cache[:2]):
            part.normal_()
        for shape in runner.shapes.all:
            counts = [1] * max(shape.tokens - 1, 1) if shape.query_len == 1 else [1, shape.tokens // 2, 1, 5]
            chunks, first_page = [], 0
            for index, count in enumerate(counts):
                sequence = Sequence(
                    random_tokens(count + (200 if index == 0 else 15), shape.tokens + index), 512, slot=index
                )
                pages = -(-sequence.length // 16)
                sequence.tables = [PageTable(array("i", range(first_page, first_page + pages)))]
                first_page += pages
                chunks.append(Chunk(sequence, sequence.length - count, sequence.length, True))
            runner.buffer.fill(shape, chunks)
            replayed = runner.graphs.replay(shape).clone()
            assert replayed.isfinite().all() and torch.equal(replayed, runner.run_eagerly(shape)), shape
    engine.scheduler.clear()


def test_generation_with_graphs_equals_enforce_eager(graphed, tiny, gpu):
    eager = on_kernels(
        tiny.folder,
        gpu,
        max_num_seqs=40,
        max_num_batched_tokens=700,
        num_gpu_blocks_override=300,
        enforce_eager=True,
    )
    assert graph_count(eager) == 0
    scheduler_of(graphed).clear()
    prompts = [random_tokens(5 + 7 * index, index) for index in range(50)]
    kinds = [{"logprobs": 40}, {"presence_penalty": 1, "logprobs": 2}, {"top_p": 0.9}, {"temperature": 0}]
    # Later requests run longer, so the kinds drop out one by one, and each kind of head gets its turn.
    params = [
        SamplingParams(seed=index, max_tokens=3 + index, **kinds[index * 4 // 50]) for index in range(50)
    ]
    first, second = ([output.outputs for output in llm.generate(prompts, params)] for llm in (graphed, eager))
    assert first == second


def test_nothing_compiles_or_waits_after_start_up(graphed):
    import triton

    def serve():
        for count, length in (
            (1, 1),
            (1, 2),
            (3, 11),
            (17, 1),
            (33, 7),
            (1, 300),
            (2, 257),
            (9, 401),
            (40, 3),
        ):
            params = SamplingParams(
                max_tokens=3, prompt_logprobs=1, top_k=5, presence_penalty=1, seed=1, min_tokens=1
            )
            generate(graphed, [random_tokens(length, seed) for seed in range(count)], params)

    runner = runner_of(graphed)

    def without_waiting(method):
        def call(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return method(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    triton.knobs.runtime.jit_cache_hook = hook = mock.Mock(return_value=None)
    try:
        with mock.patch.multiple(
            runner, forward=without_waiting(runner.forward), sample=without_waiting(runner.sample)
        ):
            serve()
    finally:
        triton.knobs.runtime.jit_cache_hook = None
    assert [call.kwargs["repr"] for call in hook.call_args_list] == []


def test_preemption_and_prefix_reuse_on_the_gpu(tiny, gpu):
    llm = on_kernels(tiny.folder, gpu, dtype="float32", max_num_batched_tokens=32, num_gpu_blocks_override=8)
    prompts = [*PROMPTS, PROMPTS[0][:40]]
    assert generate(llm, prompts, greedy(30)) == [tiny.greedy(prompt, 30) for prompt in prompts]
    assert preemptions(llm) > 0


def test_the_cache_fills_the_allowed_memory_and_closing_frees_it(tiny, gpu):
    gc.collect()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    long_context = {"max_position_embeddings": 2**16}
    options = {"max_num_batched_tokens": 256, "hf_overrides": long_context}
    with LLM(tiny.folder, arch=gpu.arch, gpu_memory_utilization=2**31 / total, **options) as llm:
        assert generate(llm, PROMPTS, greedy(2))
        assert 2**30 < torch.cuda.memory_allocated() - before < 2**31
    assert torch.cuda.memory_allocated() - before < 2**27
