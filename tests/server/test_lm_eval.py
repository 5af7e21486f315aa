"""lm-eval gets the same scores from the server as from Transformers. `make lm-eval` installs it."""

import json

import pytest

from tests.support.server import Server

pytestmark = pytest.mark.hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ITEMS = [
    {"start": "The capital of Italy is", "ends": ["Rome", "Oslo", "a kind of cheese"], "right": 0},
    {"start": "Water freezes at zero degrees", "ends": ["of latitude", "Celsius"], "right": 1},
    {"start": "Der Himmel ist", "ends": ["grün", "blau"], "right": 1},
    {"start": "Seventeen times nineteen is", "ends": ["323", "seventeen"], "right": 0},
]


def test_the_scores_are_those_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    lm_eval = pytest.importorskip("lm_eval")
    (items := tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, ITEMS)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(items)}}}
    common |= {"test_split": "test", "doc_to_text": "start"}
    choose = {"output_type": "multiple_choice", "doc_to_choice": "ends", "doc_to_target": "right"}
    write = {"output_type": "generate_until", "doc_to_target": " {{ends[right]}}"}
    write["generation_kwargs"] = {"until": [".", ","], "max_gen_toks": 8, "do_sample": False}

    def evaluate(client, **arguments):
        tasks = [{"task": "choose", **common, **choose}, {"task": "write", **common, **write}]
        found = lm_eval.simple_evaluate(
            client, arguments, tasks, batch_size=4, device="cpu", bootstrap_iters=0
        )
        answers = {task: [s["filtered_resps"] for s in samples] for task, samples in found["samples"].items()}
        scores, greedy = zip(*(pair for pairs in answers["choose"] for pair in pairs), strict=True)
        return scores, (greedy, answers["write"], found["results"])

    expected_scores, expected = evaluate("hf", pretrained=MODEL, dtype="float32")
    with Server(MODEL, "--device", "cpu", "--dtype", "float32", "--max-model-len", 256) as server:
        scores, rest = evaluate("local-completions", model=MODEL, base_url=f"{server.url}/v1/completions")
    assert scores == pytest.approx(expected_scores, abs=1e-3)
    assert rest == expected
