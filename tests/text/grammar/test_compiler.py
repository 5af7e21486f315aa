import threading
from unittest import mock

import pytest

from eightfold.config.sampling_params import MAX_GRAMMAR_CHARACTERS
from eightfold.errors import RequestError
from eightfold.text.grammar import compiler as grammar_compiler
from eightfold.text.model_facts import ModelFacts
from tests.support.internals import engine_of


@pytest.fixture
def compiler(llm):
    return grammar_compiler.GrammarCompiler(engine_of(llm).facts)


def test_the_grammar_cache_is_sized_in_bytes():
    cache = grammar_compiler._Cache(grammar_compiler.CACHE_BYTES)
    small = [f"schema {index}" for index in range(1000)]
    for lark in small:
        cache.put(lark, "compiled")
    assert all(map(cache.get, small))
    large = [letter * MAX_GRAMMAR_CHARACTERS for letter in "abcdef"]
    for lark in large:
        cache.put(lark, "compiled")
        cache.get(small[0])
    kept = [bool(cache.get(lark)) for lark in (small[0], small[1], large[0], large[-1])]
    assert kept == [True, False, False, True]


def test_a_known_grammar_is_ready_at_once(compiler):
    compiler.compile('start: "a"').result()
    with mock.patch.object(compiler, "_build", side_effect=AssertionError):
        assert not compiler.compile('start: "a"').result(timeout=0).is_error()


@pytest.mark.parametrize(("cpu_seconds", "distinct"), [(1000, 8), (0, 1)])
def test_requests_take_turns_among_matchers_that_share_no_lock(cpu_seconds, distinct, compiler, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "_MATCHERS_CPU_SECONDS", cpu_seconds)
    matchers = [compiler.compile('start: "a"').result() for _ in range(16)]
    assert len(set(map(id, matchers))) == distinct and matchers[0] is matchers[8]


def test_a_known_bad_grammar_is_rejected_at_once(compiler):
    for timeout in (None, 0):
        with pytest.raises(RequestError, match="cannot be enforced"):
            compiler.compile("start: missing").result(timeout)


def test_other_threads_keep_their_stack_size(compiler):
    compiler.compile('start: "a"').result()
    assert threading.stack_size() == 0


def test_after_the_warm_up_a_grammar_builds_no_tokenizer(compiler):
    compiler.warm_up()
    with mock.patch.object(ModelFacts, "load_grammar_tokenizer", side_effect=AssertionError):
        assert not compiler.compile('start: "a"').result().is_error()


def test_a_failed_warm_up_fails_only_grammars(compiler):
    with mock.patch.object(ModelFacts, "load_grammar_tokenizer", side_effect=RuntimeError("unreadable")):
        compiler.warm_up()
        with pytest.raises(RuntimeError, match="unreadable"):
            compiler.compile('start: "a"').result()


@pytest.mark.parametrize("token", ["<[3-5]>", "<|absent|>"])
def test_the_trial_goes_on_past_any_special_token(compiler, token):
    compiler._slow = compiler._slow._replace(cpu_seconds=0.1)
    endless = '%json {"type": "integer", "multipleOf": 1000000000, "maximum": 1000000000000}'
    with pytest.raises(RequestError, match="takes over"):
        compiler.compile(f"start: {token} | {endless}").result()


@pytest.mark.parametrize(
    ("lark", "reason"),
    [
        ("start: /a(?=b)/", r"look-around.* is not supported"),
        ('start: other\nother: "a" ) "b"', r'in the line `other: "a" \) "b"`'),
    ],
)
def test_a_rejection_has_the_whole_reason(compiler, lark, reason):
    with pytest.raises(RequestError, match=reason):
        compiler.compile(lark).result()
