"""Adapters in the engine: mixed batches, slots, the prefix cache, and the kernels' wiring."""

import random
import shutil
from dataclasses import replace

import pytest

from eightfold import EightfoldError, LoRARequest
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.engine.kv_cache.manager import CacheManager
from eightfold.engine.scheduler import Scheduler
from eightfold.engine.sequence import Sequence
from eightfold.engine.startup.model_spec import read_spec
from eightfold.engine.startup.start import with_lora
from eightfold.layers.cache_kind import FULL
from tests.support.adapters import write_adapter
from tests.support.engines import (
    generate,
    greedy,
    logprob_errors,
    on_cpu,
    on_kernels,
    random_tokens,
)
from tests.support.internals import engine_of, graph_count, preemptions
from tests.support.tiny import write_tiny

PROMPTS = [random_tokens(length, length) for length in (21, 3, 17, 5, 9)]


def mixed(folder, tiny):
    """For each of PROMPTS. The third adapts less than the one whose slot it takes, and at a lower rank."""
    first, second = (write_adapter(folder / str(seed), tiny, seed=seed) for seed in (1, 2))
    small = write_adapter(folder / "small", tiny, ("v_proj", "o_proj"), sizes=lambda _: (2, 3.5), r=2)
    return [first, tiny, second, small, first]


@pytest.fixture(scope="module")
def adapted(tiny):
    return on_cpu(tiny.folder, enable_lora=True, max_loras=2, max_num_batched_tokens=16)


@pytest.mark.parametrize(
    ("family", "fmt"),
    [
        ("qwen2", None),
        ("qwen3", "nf4"),
        ("qwen3_moe", "block"),
        ("deepseek_v3", "block"),
        ("llama4_text", None),
    ],
)
def test_a_mixed_batch_with_more_adapters_than_slots_matches_merged_weights(family, fmt, tmp_path):
    tiny = write_tiny(tmp_path / "model", family, fmt)
    each = mixed(tmp_path, tiny)
    if family == "llama4_text":
        tiny.as_multimodal()
    llm = on_cpu(tiny.folder, enable_lora=True, max_loras=2, max_num_batched_tokens=32)
    assert logprob_errors(llm, each, PROMPTS, 3).abs().max() < 1e-3
    assert (each[3].logprobs(PROMPTS[3]) - tiny.logprobs(PROMPTS[3])).abs().max() > 0.1


def test_preempted_requests_keep_their_adapters(tiny, tmp_path):
    llm = on_cpu(tiny.folder, enable_lora=True, max_loras=2, num_gpu_blocks_override=5)
    assert logprob_errors(llm, mixed(tmp_path, tiny), PROMPTS, 15).abs().max() < 1e-3
    assert preemptions(llm) > 0


def test_the_prefix_cache_goes_by_content_also_after_a_reload(adapted, tiny, tmp_path):
    prompt = random_tokens(40, 7)

    def cached_tokens(own, request):
        (output,) = adapted.generate([prompt], greedy(1, logprobs=0), lora_request=request)
        ((token, found),) = output.outputs[0].logprobs[0].items()
        assert found.logprob == pytest.approx(float(own.logprobs(prompt)[-1, token]), abs=1e-3)
        return output.num_cached_tokens

    first = write_adapter(tmp_path / "first", tiny)
    copy = LoRARequest("other", 2, shutil.copytree(first.folder, tmp_path / "copy"))
    assert [cached_tokens(tiny, None), cached_tokens(first, first.request)] == [0, 0]
    assert [cached_tokens(first, first.request), cached_tokens(first, copy)] == [32, 32]
    for change in ({"seed": 1}, {"seed": 1, "lora_alpha": 9, "sizes": lambda _: (4, 2.25)}):
        assert cached_tokens(write_adapter(first.folder, tiny, **change), first.request) == 0
    assert [cached_tokens(first, copy), cached_tokens(tiny, None)] == [32, 32]


def test_a_request_keeps_the_adapter_that_it_started_with(adapted, tiny, tmp_path):
    engine, deltas, expected = engine_of(adapted), [], []
    for seed in range(4):
        adapter = write_adapter(tmp_path, tiny, seed=seed)
        engine.add(seed, PROMPTS[1], greedy(4), lora=adapter.request)
        expected.append(adapter.greedy(PROMPTS[1], 4))
        deltas += engine.step()
    deltas += engine.run()
    outputs = [[], [], [], []]
    for delta in deltas:
        outputs[delta.request_id] += delta.token_ids
    assert outputs == expected


def test_a_bad_adapter_fails_its_own_request(adapted, llm, tiny, tmp_path):
    good = write_adapter(tmp_path, tiny).request
    loras = [good, replace(good, lora_path=tmp_path / "nowhere"), "a name", None]
    outputs = adapted.chat([[{"role": "user", "content": "hi"}]] * 4, greedy(2), lora_request=loras)
    assert [output.outputs[0].finish_reason for output in outputs] == ["length", "error", "error", "length"]
    assert outputs[0].lora_request == good
    for attempt, named in (
        (lambda: generate(llm, [[1]], greedy(1), good), "enable_lora=True"),
        (lambda: generate(adapted, [[1]], greedy(1), [good, good]), "1 prompts but 2 LoRA"),
        (lambda: LoRARequest("zero", 0, tmp_path), "lora_int_id"),
        (lambda: on_cpu(tiny.folder, max_loras=4, max_cpu_loras=2), "max_cpu_loras"),
    ):
        with pytest.raises(EightfoldError, match=named):
            attempt()


def test_a_busy_adapter_cannot_keep_its_slot_and_waiting_requests_share_one():
    cache = CacheManager({FULL: 99}, page_size=4, token_budget=99, prefix_caching=False)
    scheduler = Scheduler(cache, max_sequences=9, token_budget=99)
    draw, started = random.Random(0), {}

    def add(adapter):
        scheduler.add(sequence := Sequence([1], draw.randint(4, 6), adapter=adapter))
        return sequence

    first, rare, second, plain = map(add, ("busy", "rare", "busy", None))
    for step in range(9):
        chunks = scheduler.schedule()
        assert len({chunk.sequence.adapter for chunk in chunks} - {None}) == 1
        for sequence, *_ in chunks:
            started.setdefault(sequence, step)
            scheduler.sampled(sequence, 1)
            if sequence.length == sequence.max_length:
                scheduler.remove(sequence)
        add("busy")
    assert started[first] == started[second] == started[plain] == 0
    assert started[rare] == max(first.max_length, second.max_length) - 1


def plan_on_an_h100(model, **options):
    options, device = EngineOptions(model=model, **options), absent_device("h100")
    decoder, plan = with_lora(read_spec(options, device).with_dummy_weights(), options), Plan(device)
    decoder.bind(plan, 8192, 16)
    return decoder, plan


def test_slots_are_counted_and_decode_keeps_its_norms_folded(real_configs):
    plain, plain_plan = plan_on_an_h100(real_configs / "qwen3-8b")
    decoder, plan = plan_on_an_h100(real_configs / "qwen3-8b", enable_lora=True, max_loras=4)
    assert not any("lora" in binding.op.name for binding in plain_plan)
    assert decoder.size - plain.size == 4 * 43_646_976 * 2  # PEFT counts as many parameters at rank 16
    ops = {binding.op.name for binding in plan}
    assert {"norm_linear", "norm_lora_shrink", "lora_expand_gated"} <= ops
    # An adapter takes unquantized activations, so nothing may quantize them on the way to a GEMM.
    assert {op for op in ops if "quantize" in op} == {"quantize"}


def test_the_wiring_beside_a_gemm_that_holds_the_norm(tiny, tmp_path):
    fusions = ["norm_linear", "norm_lora_shrink", "lora_expand_gated", "norm_gated_linear"]
    llm = on_cpu(tiny.folder, enable_lora=True, max_loras=2, kernel=dict.fromkeys(fusions, "reference"))
    assert {binding.op.name for binding in llm.plan} & set(fusions) == set(fusions[:3])
    assert logprob_errors(llm, mixed(tmp_path, tiny), PROMPTS, 2).abs().max() < 1e-3


def test_absorbed_adapters_on_the_gpu(gpu, tmp_path):
    tiny = write_tiny(tmp_path / "model", "deepseek_v3", "block", num_hidden_layers=1)
    options = {"dtype": "float32", "max_num_batched_tokens": 16, "max_loras": 2}
    llm = on_kernels(tiny.folder, gpu, enable_lora=True, **options)
    assert graph_count(llm) > 0
    assert logprob_errors(llm, mixed(tmp_path, tiny), PROMPTS, 3).abs().max() < 1e-3


def test_on_the_kernels_over_fp8_weights(device, half, tmp_path):
    aligned = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 128}
    tiny = write_tiny(tmp_path / "model", "qwen3", "block", num_hidden_layers=1, **aligned)
    llm = on_kernels(
        tiny.folder, device, dtype=half, enable_lora=True, max_loras=2, max_num_batched_tokens=32
    )
    assert not any(binding.is_last_resort for binding in llm.plan if "lora" in binding.op.name)
    assert bool(graph_count(llm)) == device.is_gpu
    # Rounding to e4m3 is worth 2.7% at each of the four GEMMs' inputs.
    errors = logprob_errors(llm, mixed(tmp_path, tiny), PROMPTS, 3)
    assert errors.square().mean().sqrt() < 0.027 * 4**0.5 * 1.5
