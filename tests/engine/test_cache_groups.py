"""Layers with chunks or windows give up the pages that they cannot see, and no output changes."""

import pytest
import torch

from eightfold.engine.kv_cache.manager import CacheManager
from eightfold.engine.runner.limits import Limits
from eightfold.engine.scheduler import Scheduler
from eightfold.engine.sequence import Sequence
from eightfold.engine.startup.cache_sizes import CacheSizes
from eightfold.layers.cache_kind import FULL, STATE, CacheKind
from eightfold.models.caches import CacheGroup
from tests.support.engines import generate, greedy, on_cpu, random_tokens
from tests.support.internals import engine_of, kv_caches, pages_in_use, preemptions, scheduler_of
from tests.support.tiny import write_tiny

STEM = random_tokens(90)
PROMPTS = [
    STEM[:length] + random_tokens(extra, length) for length, extra in ((90, 9), (70, 1), (48, 0), (1, 0))
]
CRAMPED = {"num_gpu_blocks_override": 10, "max_num_batched_tokens": 23}

# Gemma 4 31B, in 16 bits: 10 layers with 4 KV heads of 512, and 50 with 16 of 256 and a window.
GEMMA = [
    CacheGroup(FULL, 10, 10 * 16 * 4 * 512 * 4),
    CacheGroup(CacheKind("window", 1024), 50, 50 * 16 * 16 * 256 * 4),
]
LIMITS = Limits(context=262_144, sequences=256, tokens=8192)


@pytest.fixture(scope="module")
def chunked(tmp_path_factory):
    """Llama 4, with chunks of 24 tokens."""
    return write_tiny(tmp_path_factory.mktemp("chunked"), "llama4_text")


@pytest.fixture(scope="module")
def expected(chunked):
    return [chunked.greedy(prompt, 30) for prompt in PROMPTS]


@pytest.mark.parametrize("options", [{"num_gpu_blocks_override": 40}, CRAMPED], ids=str)
def test_batching_prefix_reuse_and_preemption_change_nothing(options, chunked, expected):
    llm = on_cpu(chunked.folder, **options)
    pages = options["num_gpu_blocks_override"]
    with torch.inference_mode():
        for keys, values, _ in kv_caches(llm):
            keys[:pages] = values[:pages] = torch.nan
    for _ in range(2):
        assert generate(llm, PROMPTS, greedy(30)) == expected
    assert (preemptions(llm) > 0) == (options is CRAMPED)
    assert pages_in_use(llm) == 0


def test_chunked_layers_hold_only_their_chunk_and_a_prefix_is_reused(chunked):
    llm = on_cpu(chunked.folder)
    engine = engine_of(llm)
    prompt = random_tokens(200)
    engine.add(0, prompt, greedy(5))
    engine.step(), engine.step()
    assert [pool.count - pool.free for pool in scheduler_of(llm).cache.pools] == [13, 1]
    engine.abort(0)
    assert llm.generate({"prompt_token_ids": prompt[:170]}, greedy(1))[0].num_cached_tokens == 160


def test_gemma_at_32000_tokens_holds_under_a_fifth_of_whole_caches():
    sizes = CacheSizes(GEMMA, LIMITS)
    pages = sizes.within(40 * 2**30, None)
    counts = {group.kind: count for group, count in zip(GEMMA, pages, strict=True)}
    cache = CacheManager(counts, page_size=16, token_budget=LIMITS.tokens, prefix_caching=True)
    scheduler = Scheduler(cache, max_sequences=1, token_budget=LIMITS.tokens)
    sequence = Sequence(random_tokens(31_999), max_length=33_000)
    scheduler.add(sequence)
    while sequence.computed < 32_000:
        scheduler.schedule()
    held = [pool.count - pool.free for pool in cache.pools]
    assert held == [2000, 64]
    assert sizes.bytes_of(held) < sizes.bytes_of([2000, 2000]) / 5


@pytest.mark.parametrize("context", [None, 4096, 262_144])
def test_the_pools_fill_the_room_and_hold_the_context_that_was_asked_for(context):
    sizes = CacheSizes(GEMMA, LIMITS._replace(context=context or LIMITS.context))
    room = 30 * 2**30
    pages = sizes.within(room, context, sizes.useful())
    assert room - sizes.bytes_of([1, 1]) < sizes.bytes_of(pages) <= room
    assert sizes.longest_sequence(pages) == (context or 16 * pages[0])


def recomputed(scheduler, prompt, output=(0,)):
    """Runs a request to its end. Returns how many of its prompt's tokens were not cached."""
    sequence = Sequence(list(prompt), max_length=len(prompt) + len(output))
    scheduler.add(sequence)
    for token in output:
        while not scheduler.schedule()[0].samples:
            pass
        scheduler.sampled(sequence, token)
    scheduler.remove(sequence)
    return len(prompt) - sequence.cached_tokens


@pytest.fixture
def recurrent():
    cache = CacheManager({FULL: 2000, STATE: 4}, page_size=16, token_budget=2048, prefix_caching=True)
    return Scheduler(cache, max_sequences=4, token_budget=2048)


@pytest.mark.parametrize("history", [8000, 8001, 8015])
def test_a_second_turn_starts_from_a_snapshot_with_the_thought_or_without(history, recurrent):
    think = [300, 301]
    opening = random_tokens(history - len(think))
    thought, answer, question = random_tokens(3000, 1), random_tokens(200, 2), random_tokens(30, 3)
    assert recomputed(recurrent, opening + think, thought + answer) == history
    assert recomputed(recurrent, opening + answer + question) < 32 + len(answer + question)
    assert recomputed(recurrent, opening + think + thought + answer + question) <= 256 + len(question)


@pytest.mark.parametrize("note", [40, 512])
@pytest.mark.parametrize("history", [8000, 8001, 8015])
@pytest.mark.parametrize("model", ["recurrent", "windowed"])
def test_a_note_that_each_next_turn_drops_does_not_cost_the_history(model, history, note, request):
    scheduler = request.getfixturevalue(model)
    chat = random_tokens(history - note)
    for turn in range(1, 9):
        answer, question = random_tokens(300, turn), random_tokens(30, 10 + turn)
        count = recomputed(scheduler, chat + random_tokens(note, 20 + turn), answer)
        if turn > 1:
            assert count - len(answer + question) - note < 768
        chat += answer + question


@pytest.mark.parametrize(
    ("tokens", "prefix_caching", "stops"),
    [
        (79, True, [79]),
        (80, True, [64, 80]),
        (767, True, [736, 767]),
        (768, True, [256, 752, 768]),
        (2000, True, [1488, 1984, 2000]),
        (2000, False, [2000]),
    ],
)
def test_the_steps_that_snapshots_add_to_a_prompt(tokens, prefix_caching, stops):
    pages = {FULL: 200, STATE: 4}
    cache = CacheManager(pages, page_size=16, token_budget=2048, prefix_caching=prefix_caching)
    scheduler = Scheduler(cache, max_sequences=1, token_budget=2048)
    scheduler.add(Sequence(random_tokens(tokens), max_length=tokens + 1))
    assert [scheduler.schedule()[0].stop for _ in stops] == stops


def test_a_prefix_that_two_prompts_share_gets_a_snapshot(recurrent):
    prompts = [random_tokens(1000) + random_tokens(1000, seed) for seed in (1, 2, 3)]
    assert [recomputed(recurrent, prompt) for prompt in prompts] == [2000, 2000, 2000 - 992]


@pytest.fixture
def windowed():
    """Its window's pool holds a step and about nine windows, and other prompts have filled it."""
    pages = {FULL: 8000, CacheKind("window", 256): 200}
    cache = CacheManager(pages, page_size=16, token_budget=512, prefix_caching=True)
    scheduler = Scheduler(cache, max_sequences=4, token_budget=512)
    for seed in range(100, 120):
        recomputed(scheduler, random_tokens(200, seed))
    return scheduler


@pytest.mark.parametrize("keeps_thought", [False, True])
@pytest.mark.parametrize("history", [8000, 8001, 8015])
def test_other_chats_long_prompts_do_not_evict_a_chats_window(history, keeps_thought, windowed):
    think = [300, 301]
    thought, question = random_tokens(1008, 50), random_tokens(30, 51)
    openings = [random_tokens(history - len(think), seed) for seed in range(4)]
    for opening in openings:
        assert recomputed(windowed, opening + think, thought) == history
    for opening in openings:
        turn = opening + think + thought[:-2] if keeps_thought else opening
        assert recomputed(windowed, turn + question) < 16 + len(question)


@pytest.mark.parametrize("note", [40, 200, 512])
def test_other_chats_long_prompts_do_not_evict_the_window_before_a_dropped_note(note, windowed):
    chat, question = random_tokens(8000 - note), random_tokens(30, 1)
    recomputed(windowed, chat + random_tokens(note, 2), output=random_tokens(50, 4))
    recomputed(windowed, random_tokens(8000, 3))
    assert recomputed(windowed, chat + question) <= 512 - note + len(question)


def test_a_prefix_that_two_prompts_share_keeps_its_window(windowed):
    prompts = [random_tokens(1000) + random_tokens(4000, seed) for seed in range(1, 13)]
    assert [recomputed(windowed, prompt) for prompt in prompts] == [5000] * 2 + [5000 - 992] * 10


def test_one_group_gets_all_the_room_that_it_can_use():
    sizes = CacheSizes(GEMMA[:1], Limits(context=160, sequences=4, tokens=64))
    page = GEMMA[0].page_bytes
    rooms = [-1, page - 1, 3 * page + 1, 77 * page, 999 * page]
    assert [sizes.within(room, 160, sizes.useful()) for room in rooms] == [[0], [0], [3], [77], [200]]
