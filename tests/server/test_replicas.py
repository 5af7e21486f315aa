"""Several replicas behind one address."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import openai
import psutil
import pytest

from tests.support.adapters import write_adapter
from tests.support.engines import random_tokens
from tests.support.forking import is_gone
from tests.support.server import Server, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("replicas")]

TOKENS = {"ignore_eos": True, "return_token_ids": True}
OUTPUT_TOKENS = 4


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), tiny)


@pytest.fixture(scope="module")
def spare_adapter(tiny, tmp_path_factory):
    """A folder that a test deletes."""
    return write_adapter(tmp_path_factory.mktemp("spare"), tiny).request.lora_path


@pytest.fixture(scope="module")
def server(tiny, adapter, spare_adapter):
    flags = ["--device", "cpu", "--dtype", "float32", "-dp", 2, "--disable-uvicorn-access-log"]
    lora = ["--enable-lora", "--lora-modules", f"tuned={adapter.request.lora_path}", f"spare={spare_adapter}"]
    with mock.patch.dict(os.environ, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1"):
        starting = Server(tiny.folder, *flags, *lora, "--enable-prompt-tokens-details")
    with starting as server:
        yield server
        processes = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(60) == 0 and "Traceback" not in server.log, server.log
        wait_for(lambda: all(is_gone(process.pid) for process in processes), 60)


def on_each(server, metric, **labels):
    return [server.metric(metric, engine=engine, **labels) for engine in "01"]


def states(server):
    health = server.http.get("/health")
    assert health.status_code == 200
    return health.json()["status"], [replica["state"] for replica in health.json()["replicas"]]


def test_2000_mixed_requests_are_answered_rightly(server, tiny, adapter):
    draw = random.Random(0)
    heads = [[], random_tokens(32, 1), random_tokens(48, 2)]
    prompts = [draw.choice(heads) + random_tokens(draw.randint(1, 20), 10 + seed) for seed in range(30)]
    models = {server.model: tiny, "tuned": adapter}

    @cache
    def expected(model, prompt):
        return models[model].greedy(list(prompt), OUTPUT_TOKENS)

    def make_body():
        body = TOKENS | {
            "model": draw.choice(list(models)),
            "prompt": draw.sample(prompts, draw.choice([1, 1, 1, 2])),
            "max_tokens": draw.randint(1, OUTPUT_TOKENS),
            "n": draw.choice([1, 1, 1, 2]),
            "stream": draw.random() < 0.5,
            "temperature": 0,
        }
        return body | draw.choice([{}, {}, {"logprobs": 2}, {"temperature": 1, "top_k": 1}])

    def check(body):
        response = server.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        texts = response.text.replace("data: ", "").split("\n\n")[:-2] if body["stream"] else [response.text]
        answers = [[] for _ in range(len(body["prompt"]) * body["n"])]
        for choice in (choice for text in texts for choice in json.loads(text)["choices"]):
            answers[choice["index"]] += choice["token_ids"]
        for index, answer in enumerate(answers):
            prompt = tuple(body["prompt"][index // body["n"]])
            assert answer == expected(body["model"], prompt)[: body["max_tokens"]]
        return len(answers)

    for model in models:  # here, because the twin is not thread-safe
        for prompt in prompts:
            expected(model, tuple(prompt))
    before = sum(on_each(server, "request_success_total", finished_reason="length"))
    with ThreadPoolExecutor(48) as clients:
        completions = sum(clients.map(check, [make_body() for _ in range(2000)]))
    served = on_each(server, "request_success_total", finished_reason="length")
    assert sum(served) - before == completions and min(served) > completions / 5


def test_a_chats_later_turns_hit_the_cache(server):
    # An odd number, so that taking turns would send each chat to the other replica.
    chats = [[{"role": "user", "content": f"{name} tells a story. " * 3}] for name in ("Ann", "Bo", "Cy")]
    earlier = [0] * len(chats)
    hits_before = on_each(server, "prefix_cache_hits_total")
    for _ in range(3):
        for index, chat in enumerate(chats):
            usage = server.chat(chat, max_tokens=4).usage
            assert usage.prompt_tokens_details.cached_tokens >= earlier[index] // 16 * 16
            earlier[index] = usage.prompt_tokens
            chat += [{"role": "assistant", "content": "I see."}, {"role": "user", "content": "Go on."}]
    hits = on_each(server, "prefix_cache_hits_total")
    assert all(now > before for now, before in zip(hits, hits_before, strict=True))


def test_killing_a_replica_loses_only_its_requests(server, adapter, spare_adapter, tiny, tmp_path):
    prompts = [random_tokens(5, seed) for seed in range(16)]
    expected = [adapter.greedy(prompt, 8) for prompt in prompts]
    survivor, victim = server.engines
    shutil.rmtree(spare_adapter)

    def ask(prompt):
        try:
            return server.complete(prompt, TOKENS, model="tuned", max_tokens=8).choices[0].token_ids
        except openai.InternalServerError as error:
            assert error.status_code == 503 and "Replica 1 has stopped" in error.message
            return None

    def load(name, folder):
        body = {"lora_name": name, "lora_path": str(folder)}
        assert server.http.post("/v1/load_lora_adapter", json=body).status_code == 200

    def received():
        return on_each(server, "request_params_n_count")

    assert states(server) == ("ok", ["serving", "serving"])
    before = received()
    with ThreadPoolExecutor(len(prompts)) as clients:
        for engine in server.engines:  # so that every request is still unanswered at the kill
            engine.suspend()
        answers = clients.map(ask, prompts)
        wait_for(lambda: sum(received()) == sum(before) + len(prompts), 60)
        victim.kill()
        survivor.resume()
        answers = list(answers)
    assert answers.count(None) == received()[1] - before[1] == len(prompts) / 2
    assert all(answer in (None, right) for answer, right in zip(answers, expected, strict=True))

    (successor,) = wait_for(lambda: set(psutil.Process(server.process.pid).children()) - {survivor, victim})
    successor.suspend()
    assert states(server) == ("degraded", ["serving", "starting"])
    assert list(map(ask, prompts)) == expected
    later = write_adapter(tmp_path / "later", tiny, seed=1)
    load("later", later.folder)
    successor.resume()

    wait_for(lambda: states(server) == ("ok", ["serving", "serving"]))
    assert [replica["restarts"] for replica in server.http.get("/health").json()["replicas"]] == [0, 1]
    before = received()
    assert list(map(ask, prompts)) == expected and received()[1] > before[1]
    assert "Replica 1 has stopped. Its process ended by signal 9" in server.log
    assert "Replica 1: Starting without the adapter 'spare'" in server.log
    assert not victim.is_running()  # not even as a zombie

    # The new process gets the adapter that was loaded without it. It reads adapters in order.
    load("last", adapter.folder)
    shutil.rmtree(later.folder)
    before = received()
    for prompt in prompts:
        reply = server.complete(prompt, TOKENS, model="later", max_tokens=2)
        assert reply.choices[0].token_ids == later.greedy(prompt, 2)
    assert all(now > earlier for now, earlier in zip(received(), before, strict=True))
