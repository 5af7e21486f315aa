"""Speculative decoding with real weights: whether the text is the same, the acceptance, and the speed.

python benchmarks/speculation.py MODEL [--draft DRAFT]

It runs a chat task and a rewriting task, greedily and one request at a time: without drafts, with `ngram`,
and with the draft model if one is given. Each runs with a fixed length, and with the engine's choice.
"""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

from eightfold import LLM, SamplingParams

NO_DRAFTS = "no drafts"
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


class Result(NamedTuple):
    outputs: list[list[int]]
    tokens_per_second: float
    drafts: int
    acceptance_length: float | None  # None without drafts


def run_task(llm: LLM, prompts: list[str], params: SamplingParams) -> Result:
    drafts = counter(llm, "drafts")
    accepted = counter(llm, "accepted_tokens")
    start = time.perf_counter()
    outputs = [llm.chat([{"role": "user", "content": prompt}], params)[0].outputs[0] for prompt in prompts]
    seconds = time.perf_counter() - start
    drafts = counter(llm, "drafts") - drafts
    accepted = counter(llm, "accepted_tokens") - accepted
    token_ids = [output.token_ids for output in outputs]
    acceptance_length = 1 + accepted / drafts if drafts else None
    return Result(token_ids, sum(map(len, token_ids)) / seconds, drafts, acceptance_length)


def configs(flags: argparse.Namespace) -> dict[str, dict[str, Any] | None]:
    methods: dict[str, dict[str, Any]] = {
        "ngram": {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5}
    }
    if flags.draft:
        methods["draft"] = {"model": flags.draft}
    found: dict[str, dict[str, Any] | None] = {NO_DRAFTS: None}
    for name, method in methods.items():
        adaptive = method | {"num_speculative_tokens": flags.drafts}
        found[f"{name}, fixed"] = adaptive | {"num_speculative_tokens_per_batch_size": [[1, 1, flags.drafts]]}
        found[f"{name}, adaptive"] = adaptive
    return found


def print_table(results: dict[tuple[str, str], Result]) -> None:
    """`results` is by configuration and task."""
    print(f"{'':<30}{'tokens/s':>10}{'acceptance':>12}{'drafts':>8}{'same text':>11}")
    for (name, task), result in results.items():
        expected = results[NO_DRAFTS, task].outputs
        same = sum(ours == theirs for ours, theirs in zip(result.outputs, expected, strict=True))
        label = f"{name}, {task}"
        acceptance = f"{result.acceptance_length:.2f}" if result.acceptance_length else "-"
        same_text = f"{same} of {len(expected)}"
        print(
            f"{label:<30}{result.tokens_per_second:>10,.1f}{acceptance:>12}{result.drafts:>8,}{same_text:>11}"
        )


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
    results = {}
    for name, config in configs(flags).items():
        with LLM(flags.model, speculative_config=config, **options) as llm:
            llm.generate("Warm up", SamplingParams(max_tokens=4))
            for task, prompts in TASKS.items():
                results[name, task] = run_task(llm, prompts, params)
    print_table(results)


if __name__ == "__main__":
    main()
