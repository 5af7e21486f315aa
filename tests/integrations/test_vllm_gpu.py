"""Real vLLM on a GPU, compiled and with CUDA graphs, with the plug-in and without.

It is skipped without vLLM. Eightfold must be installed, so that vLLM finds its entry point.
"""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.vllm_models import write_for_vllm

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]

# Only one token is allowed, so both runs decode the same text. Five sequences make vLLM pad its batches.
SCORE = """
import json, sys
from vllm import LLM, SamplingParams

llm = LLM(sys.argv[1], skip_tokenizer_init=True, max_num_seqs=8, gpu_memory_utilization=0.2)
prompts = [{"prompt_token_ids": list(range(start, start + 40))} for start in range(3, 200, 40)]
sampling = SamplingParams(
    max_tokens=16, ignore_eos=True, allowed_token_ids=[7], logprobs=0, prompt_logprobs=0, detokenize=False
)
scores = {"prefill": [], "decode": []}
for result in llm.generate(prompts, sampling):
    for token, entry in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True):
        scores["prefill"].append(entry[token].logprob)
    scores["decode"] += [entry[7].logprob for entry in result.outputs[0].logprobs[1:]]
with open(sys.argv[2], "w") as file:
    json.dump(scores, file)
"""
# Of the mean difference. Each side rounds activations to FP8 in its own steps, which moves these models'
# log-probabilities by up to about 0.08 on average. Their standard deviation over tokens is about 1.
TOLERANCE = 0.2


def log_probabilities(folder, plugged_in):
    environment = os.environ | {
        "EIGHTFOLD_IN_VLLM": str(int(plugged_in)),
        "VLLM_CACHE_ROOT": str(folder / "cache"),  # shared, so that a graph cached for the other side shows
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    command = [sys.executable, "-c", SCORE, folder, folder / "scores.json"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    log = run.stdout + run.stderr
    assert run.returncode == 0, log
    assert ("Eightfold serves" in log) == plugged_in, log
    assert "vLLM's own kernels serve" not in log, log
    return json.loads((folder / "scores.json").read_text())


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen2_moe"])
def test_the_log_probabilities_are_those_without_the_plug_in(gpu, tmp_path, family):
    write_for_vllm(tmp_path, family)
    theirs = log_probabilities(tmp_path, plugged_in=False)
    ours = log_probabilities(tmp_path, plugged_in=True)
    for phase in ("prefill", "decode"):
        difference = torch.tensor(ours[phase]) - torch.tensor(theirs[phase])
        assert difference.abs().mean() < TOLERANCE, phase
