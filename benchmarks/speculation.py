"""Speculative decoding with real weights: whether the text is the same, the acceptance, and the speed.

python benchmarks/speculation.py MODEL [--draft DRAFT]

It runs a chat task and a rewriting task, greedily and one request at a time: without drafts, with `ngram`,
and with the draft model if one is given. Each runs with a fixed length, and with the engine's choice.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from eightfold import LLM, SamplingParams

PARAGRAPHS = (Path(__file__).parents[1] / "tests/support/passage.txt").read_text().split("\n\n")
TASKS = {
    "chat": [
        "Why do ships float? Explain it to a curious child.",
        "Plan a weekend of cooking for someone who has never baked bread.",
        "What should I think about before I adopt a second cat?",
    ],
    "rewriting": [
        f"Copy this text, and change only its spelling mistakes:\n\n{paragraph}"
        for paragraph in PARAGRAPHS[:3]
    ],
}


def counter(llm: LLM, name: str) -> int:
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:spec_decode_num_{name}")


def run_task(llm: LLM, prompts: list[str], params: SamplingParams) -> tuple[list[list[int]], float, float]:
    """Returns the outputs, the tokens a second, and the mean acceptance length."""
    drafts = counter(llm, "drafts")
    accepted = counter(llm, "accepted_tokens")
    start = time.perf_counter()
    outputs = [llm.chat([{"role": "user", "content": prompt}], params)[0].outputs[0] for prompt in prompts]
    seconds = time.perf_counter() - start
    drafts = counter(llm, "drafts") - drafts
    accepted = counter(llm, "accepted_tokens") - accepted
    token_ids = [output.token_ids for output in outputs]
    return token_ids, sum(map(len, token_ids)) / seconds, 1 + accepted / max(drafts, 1)


def configs(flags: argparse.Namespace) -> dict[str, dict[str, Any] | None]:
    methods: dict[str, dict[str, Any]] = {
        "ngram": {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5}
    }
    if flags.draft:
        methods["draft"] = {"model": flags.draft}
    found: dict[str, dict[str, Any] | None] = {"no drafts": None}
    for name, method in methods.items():
        adaptive = method | {"num_speculative_tokens": flags.drafts}
        found[f"{name}, fixed"] = adaptive | {"num_speculative_tokens_per_batch_size": [[1, 1, flags.drafts]]}
        found[f"{name}, adaptive"] = adaptive
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", help="a smaller model, or an EAGLE-3 or DFlash head")
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--dtype", default="auto")
    flags = parser.parse_args()

    params = SamplingParams(temperature=0, max_tokens=flags.max_tokens)
    options = {"dtype": flags.dtype, "max_num_seqs": 1, "max_model_len": 1024, "enable_prefix_caching": False}
    expected: dict[str, list[list[int]]] = {}
    print(f"{'':<30}{'tokens/s':>10}{'acceptance':>12}{'same text':>11}")
    for name, config in configs(flags).items():
        with LLM(flags.model, speculative_config=config, **options) as llm:
            llm.generate("Warm up", SamplingParams(max_tokens=4))
            for task, prompts in TASKS.items():
                outputs, rate, length = run_task(llm, prompts, params)
                plain = expected.setdefault(task, outputs)
                same = sum(ours == theirs for ours, theirs in zip(outputs, plain, strict=True))
                label = f"{name}, {task}"
                print(
                    f"{label:<30}{rate:>10,.1f}{length:>12.2f}{f'{same} of {len(prompts)}':>11}", flush=True
                )


if __name__ == "__main__":
    main()
