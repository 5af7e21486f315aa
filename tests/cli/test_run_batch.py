"""`eightfold run-batch`, from its command line."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.support.adapters import write_adapter
from tests.support.engines import greedy
from tests.support.server import wait_for

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": GREEDY | body})


def command(tiny, folder, *flags):
    files = ["-i", folder / "in.jsonl", "-o", folder / "out.jsonl"]
    model = ["--model", tiny.folder, "--device", "cpu", "--dtype", "float32"]
    return [sys.executable, "-m", "eightfold", "run-batch", *files, *model, *flags]


def results_in(folder):
    return [json.loads(text) for text in (folder / "out.jsonl").read_text().splitlines()]


def first_choice(result):
    return result["response"]["body"]["choices"][0]


def test_a_batch_with_good_failing_and_bad_lines(tiny, llm, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny)
    lines = [
        line("chat", "/v1/chat/completions", model="tiny", messages=MESSAGES, max_tokens=20, stream=True),
        "",
        '{"custom_id": "torn", ',
        line("adapter", model="style", prompt=[5, 9], max_tokens=4),
        line("absent", model="other", prompt="a"),
        line("many", prompt=[5, 9], max_tokens=4, n=3),  # it fits the queue only alone
        line("messages", "/v1/messages", messages=MESSAGES),
        line("responses", "/v1/responses", input="Hello", max_output_tokens=2),
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    (tmp_path / "out.jsonl").write_text("an older file\n")
    flags = "--served-model-name tiny --max-num-queued-reqs 3 --swap-space 4 --enable-lora --lora-modules"
    done = subprocess.run(
        command(tiny, tmp_path, *flags.split(), f"style={adapter.folder}"),
        capture_output=True,
        text=True,
        env=os.environ | {"VLLM_API_KEY": "not for batches"},
    )

    assert done.returncode == 2, done.stderr
    assert "Line 3 is skipped. It is not valid JSON" in done.stderr
    assert "Line 5 failed. The model 'other' does not exist" in done.stderr
    assert "Answered: 4. Failed: 2. Bad lines: 1." in done.stderr
    chat, torn, adapted, absent, many, messages, responses = results_in(tmp_path)
    assert (chat["custom_id"], chat["response"]["status_code"], chat["error"]) == ("chat", 200, None)
    assert first_choice(chat)["message"]["content"] == llm.chat(MESSAGES, greedy(20))[0].outputs[0].text
    assert (torn["custom_id"], torn["response"], torn["error"]["line"]) == (None, None, 3)
    assert first_choice(adapted)["token_ids"] == adapter.greedy([5, 9], 4)
    assert (absent["response"]["status_code"], absent["error"]["line"]) == (404, 5)
    assert [choice["token_ids"] for choice in many["response"]["body"]["choices"]] == [
        tiny.greedy([5, 9], 4)
    ] * 3
    assert "max_tokens" in messages["error"]["message"]
    assert responses["response"]["body"]["object"] == "response"


def test_results_survive_the_engines_death_and_the_rest_can_be_resumed(tiny, tmp_path):
    quick = line("quick", prompt=[5, 9], max_tokens=2)
    endless = line("slow", prompt=[[7]] * 8, max_tokens=500, n=128)
    (tmp_path / "in.jsonl").write_text(f"{quick}\n{endless}\n")
    output = tmp_path / "out.jsonl"
    flags = ["--skip-tokenizer-init", "--max-num-seqs=1"]
    with subprocess.Popen(command(tiny, tmp_path, *flags), stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: process.poll() is not None or (output.exists() and output.read_text()))
            (engine,) = psutil.Process(process.pid).children()
            engine.kill()
            assert "add --resume" in process.communicate(timeout=60)[1] and process.returncode == 1
        finally:
            process.kill()
    (survivor,) = results_in(tmp_path)
    assert first_choice(survivor)["token_ids"] == tiny.greedy([5, 9], 2)

    (tmp_path / "in.jsonl").write_text(f"{line('slow', prompt=[7], max_tokens=3)}\n{quick}\n")
    subprocess.run(command(tiny, tmp_path, *flags, "--resume"), check=True)
    resumed, kept = results_in(tmp_path)
    assert kept == survivor and first_choice(resumed)["token_ids"] == tiny.greedy([7], 3)


def test_a_tilde_that_names_no_user_is_a_missing_file(tiny, tmp_path):
    arguments = command(tiny, tmp_path, "-i", "~no-such-user/in.jsonl")
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 2 and "Cannot read ~no-such-user/in.jsonl: No such file" in done.stderr


@pytest.mark.parametrize("key", ["", "${KEY}", "two\nlines"])
def test_a_key_that_would_stop_a_server_is_not_read(tiny, tmp_path, key):
    environment = os.environ | {"VLLM_API_KEY": key}
    done = subprocess.run(command(tiny, tmp_path), capture_output=True, text=True, env=environment)
    assert "in.jsonl: No such file" in done.stderr  # it got past its options


def test_the_input_is_never_overwritten(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text(line("a"))
    (tmp_path / "out.jsonl").symlink_to("in.jsonl")
    done = subprocess.run(command(tiny, tmp_path), capture_output=True, text=True)
    assert done.returncode == 2 and "The output file is the input file" in done.stderr
    assert (tmp_path / "in.jsonl").read_text() == line("a")
