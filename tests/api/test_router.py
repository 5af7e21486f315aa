"""Where requests go."""

from array import array
from collections import Counter

import pytest

from eightfold import LoRARequest, SamplingParams
from eightfold.api.messages import Submission
from eightfold.api.router import Router
from eightfold.engine.delta import Delta
from tests.support.engines import random_tokens


def make_router(replicas=2, pages=1000, by_prefix=True):
    router = Router(by_prefix)
    for replica in range(replicas):
        router.add(replica, pages, page_size=16)
    return router


def begin(router, prompt, n=1, **rest):
    return router.route(Submission([array("i", prompt)], SamplingParams(n=n), **rest))


def run(router, prompt, output=(1,), **rest):
    """Returns the replica of a request that runs to its end."""
    route = begin(router, prompt, **rest)
    for token in output:
        route.record(Delta(0, 0, "", [token]))
    route.record(Delta(0, 0, "", [], finish_reason="stop"))
    route.release()
    return route.replica


def test_unrelated_requests_take_turns_and_avoid_a_busy_replica():
    router = make_router(3)
    assert [run(router, random_tokens(64, seed)) for seed in range(6)] == [0, 1, 2, 0, 1, 2]
    begin(router, [1], n=2)
    assert [run(router, random_tokens(64, seed)) for seed in range(6, 10)] == [1, 2, 1, 2]


def test_a_chat_stays_where_its_last_reply_is_cached():
    router = make_router(3)
    chats = {}
    for seed in range(7):  # a prompt of less than a page, so only the reply can be recognized
        prompt, reply = random_tokens(9, seed), random_tokens(40, 100 + seed)
        chats[run(router, prompt, reply), seed] = prompt + reply
    for (replica, _), history in reversed(chats.items()):
        assert run(router, [*history, 1, 2, 3]) == replica


def test_the_longest_prefix_wins():
    router = make_router()
    prompt = random_tokens(160)
    blocker = begin(router, prompt[:64], n=5)
    assert (blocker.replica, run(router, prompt[:128])) == (0, 1)
    blocker.release()
    assert [run(router, prompt) for _ in range(3)] == [1, 1, 1]


def test_a_popular_prefix_spreads_when_its_replica_is_much_busier():
    router = make_router(4)
    system = random_tokens(320)
    replicas = [begin(router, system + random_tokens(20, seed)).replica for seed in range(200)]
    assert replicas[:6] == [0, 0, 0, 0, 0, 1]
    assert Counter(replicas) == dict.fromkeys(range(4), 50)


def test_a_short_header_attracts_nothing():
    router = make_router()
    header = random_tokens(32)
    assert [begin(router, header + random_tokens(600, seed + 1)).replica for seed in range(4)] == [0, 1, 0, 1]


@pytest.mark.parametrize("difference", [{"cache_salt": "other"}, {"lora": LoRARequest("a", 1, "a")}])
def test_another_salt_or_adapter_has_another_cache(difference):
    router = make_router()
    prompt = random_tokens(64)
    assert [run(router, prompt), run(router, prompt), run(router, prompt, **difference)] == [0, 0, 1]


def test_what_a_cache_cannot_hold_is_forgotten():
    router = make_router(pages=8)
    assert [run(router, random_tokens(64, seed)) for seed in range(5)] == [0, 1, 0, 1, 0]
    assert run(router, random_tokens(64, 2)) == 0
    assert run(router, random_tokens(64, 0)) == 1


def test_a_restarted_replica_has_no_cache_and_no_load():
    router = make_router()
    prompt = random_tokens(64)
    lost = begin(router, prompt, n=3)
    router.remove(0)
    assert run(router, prompt[:32]) == 1
    router.add(0, 1000, 16)
    lost.release()
    assert run(router, prompt) == 1
    assert [begin(router, [1]).replica for _ in range(4)] == [0, 1, 0, 1]


def test_a_request_stops_counting_when_it_fails_or_is_aborted():
    router = make_router()
    failed, aborted = begin(router, [1], n=9), begin(router, [1], n=5)
    failed.record(Delta.failure(0, RuntimeError()))
    failed.record(Delta(0, 1, "", [1], finish_reason="stop"))
    failed.release()
    aborted.record(Delta(1, 1, "", [1], finish_reason="stop"))
    aborted.release()
    assert [begin(router, [1]).replica for _ in range(4)] == [0, 1, 0, 1]


def test_without_prefix_caching_only_the_load_counts():
    router = make_router(by_prefix=False)
    assert [run(router, random_tokens(64), random_tokens(64)) for _ in range(4)] == [0, 1, 0, 1]
