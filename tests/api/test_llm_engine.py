"""The step loop, and what each kind of output holds."""

from collections import defaultdict
from unittest import mock

import pytest

from eightfold import EngineArgs, LLMEngine, RequestOutputKind, SamplingParams
from tests.support.engines import greedy
from tests.support.internals import pages_in_use, runner_of

PROMPT = [5, 9, 3]


@pytest.fixture(scope="module")
def engine(tiny):
    with LLMEngine.from_engine_args(EngineArgs(tiny.folder, device="cpu", dtype="float32")) as engine:
        yield engine


def drain(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def test_cumulative_outputs_grow_and_never_change(engine, tiny):
    engine.add_request("a", PROMPT, greedy(4, logprobs=0))
    outputs = drain(engine)
    tokens = tiny.greedy(PROMPT, 4)
    assert [output.outputs[0].token_ids for output in outputs] == [tokens[:n] for n in (1, 2, 3, 4)]
    assert [len(output.outputs[0].logprobs) for output in outputs] == [1, 2, 3, 4]
    assert [output.finished for output in outputs] == [False, False, False, True]


def test_deltas_add_up_to_the_final_output(engine):
    # With half of the vocabulary as stop tokens, the choices end at different steps.
    settings = {"n": 3, "seed": 2, "logprobs": 1, "prompt_logprobs": 0, "stop_token_ids": list(range(128))}
    engine.add_request("whole", PROMPT, SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY, **settings))
    (whole,) = drain(engine)
    assert len({len(completion.token_ids) for completion in whole.outputs}) > 1

    engine.add_request("parts", PROMPT, SamplingParams(output_kind=RequestOutputKind.DELTA, **settings))
    parts = drain(engine)
    by_choice = defaultdict(list)
    for completion in (completion for part in parts for completion in part.outputs):
        by_choice[completion.index].append(completion)
    for expected in whole.outputs:
        pieces = by_choice[expected.index]
        assert [piece.token_ids for piece in pieces] == [[token] for token in expected.token_ids]
        assert [piece.logprobs for piece in pieces] == [[position] for position in expected.logprobs]
        assert "".join(piece.text for piece in pieces) == expected.text
        assert pieces[-1].cumulative_logprob == pytest.approx(expected.cumulative_logprob)
        assert pieces[-1].finish_reason == expected.finish_reason
    assert [part.prompt_logprobs for part in parts if part.prompt_logprobs] == [whole.prompt_logprobs]
    assert [part.finished for part in parts] == [False] * (len(parts) - 1) + [True]


def test_an_aborted_request_is_silent_and_its_id_is_free(engine, tiny):
    engine.add_request("ab", [7, 7], greedy(50))
    engine.add_request("a", PROMPT, greedy(3))
    engine.step()
    engine.abort_request("ab")
    engine.abort_request(["ab", "unknown"])
    assert engine.get_num_unfinished_requests() == 1
    engine.add_request("ab", PROMPT, greedy(2))
    found = {output.request_id: output.outputs[0].token_ids for output in drain(engine)}
    assert found == {"a": tiny.greedy(PROMPT, 3), "ab": tiny.greedy(PROMPT, 2)}
    assert pages_in_use(engine) == 0 and engine.step() == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"request_id": "running"}, "'running' has not finished"),
        ({"request_id": 1}, "request_id must be a string"),
        ({"prompt": ""}, "empty"),
        ({"prompt": {"prompt": "a", "multi_modal_data": {}}}, "not 'multi_modal_data'"),
        ({"prompt": {"prompt": "a", "cache_salt": 5}}, "cache_salt must be a string"),
        ({"params": {"max_tokens": 1}}, "must be a SamplingParams"),
        ({"priority": 1}, "priority"),
    ],
    ids=str,
)
def test_a_bad_request_is_refused_alone(engine, change, message):
    engine.add_request("running", PROMPT, greedy(1))
    with pytest.raises(ValueError, match=message):
        engine.add_request(**{"request_id": "new", "prompt": "a", "params": greedy(1)} | change)
    assert [output.request_id for output in drain(engine)] == ["running"]


def test_a_failed_step_drops_its_requests(engine):
    engine.add_request("a", PROMPT, greedy(4))
    with mock.patch.object(runner_of(engine), "sample", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    assert not engine.has_unfinished_requests()


def test_only_prompts_with_the_same_salt_share_pages(engine):
    cached = []
    for salt in ("one", "two", "one"):
        engine.add_request("a", {"prompt_token_ids": [8] * 20, "cache_salt": salt}, greedy(1))
        cached.append(drain(engine)[-1].num_cached_tokens)
    assert cached == [0, 0, 16]
