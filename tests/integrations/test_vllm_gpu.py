"""Real vLLM on a GPU, compiled and with CUDA graphs, with the plug-in and without.

It is skipped without vLLM. Eightfold must be installed, so that vLLM finds its entry point.
"""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import entry_points

import pytest
import torch

from tests.support.vllm_models import write_for_vllm

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]

# Only one token is allowed, so both runs decode the same text. Five sequences make vLLM pad its batches.
SCORE = """
import json, sys
from vllm import LLM, SamplingParams

llm = LLM(sys.argv[1], **json.loads(sys.argv[3]))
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
# Few shapes and no warm-ups, for a short start. With a fixed cache size, two engines can start side by side.
OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 2**26,
    "compilation_config": {"cudagraph_capture_sizes": [8, 256]},
    "kernel_config": {"enable_flashinfer_autotune": False, "enable_jit_warmup": False},
}


def log_probabilities(folder, plugged_in):
    environment = os.environ | {
        "EIGHTFOLD_IN_VLLM": str(int(plugged_in)),
        "VLLM_CACHE_ROOT": os.getenv("VLLM_CACHE_ROOT", str(folder / "cache")),
        "VLLM_DEEP_GEMM_WARMUP": "relax" if plugged_in else "skip",  # the default must skip our layers
        "VLLM_USE_DEEP_GEMM_E8M0": "0",  # or vLLM would requantize its weights
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
    scores = folder / ("ours.json" if plugged_in else "theirs.json")
    command = [sys.executable, "-c", SCORE, folder, scores, json.dumps(OPTIONS)]
    with scores.with_suffix(".log").open("w") as output:
        run = subprocess.run(command, env=environment, stdout=output, stderr=output, timeout=900)
    log = scores.with_suffix(".log").read_text()
    assert run.returncode == 0, log
    assert "Graph capturing finished" in log, log
    before_sizing, after_sizing = log.split("KV cache size", maxsplit=1)
    assert ("Eightfold serves" in before_sizing) == plugged_in and "Trying" not in after_sizing, log
    for fallback in ("vLLM's own kernels serve", "is set aside", "plain PyTorch"):
        assert fallback not in log, log
    return json.loads(scores.read_text())


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen2_moe"])
def test_the_log_probabilities_are_those_without_the_plug_in(gpu, tmp_path, family):
    assert entry_points(group="vllm.general_plugins", name="eightfold"), "Eightfold is not installed"
    write_for_vllm(tmp_path, family)
    with ThreadPoolExecutor() as pool:
        theirs, ours = pool.map(partial(log_probabilities, tmp_path), (False, True))
    for phase in ("prefill", "decode"):
        difference = (torch.tensor(ours[phase]) - torch.tensor(theirs[phase])).abs().mean()
        print(f"{family}, {phase}: mean difference of the log-probabilities {difference:.4f}")
        assert difference < TOLERANCE, phase
