"""What adapters cost: one batch without LoRA, and the same with an adapter for each request.

Weights and adapters are random. Decode and prefill are timed as `eightfold bench` times them.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from eightfold import LLM, LoRARequest, SamplingParams
from eightfold.kernels.attention.kv_cache import PAGE_SIZE
from eightfold.kernels.common.fp8 import cdiv


def write_adapter(folder: Path, shapes: dict[str, tuple[int, int]], rank: int) -> None:
    tensors = {}
    for name, (n, k) in shapes.items():
        stem = f"base_model.model.{name}"
        tensors[f"{stem}.lora_A.weight"] = (torch.randn(rank, k) * k**-0.5).bfloat16()
        tensors[f"{stem}.lora_B.weight"] = (torch.randn(n, rank) * 0.1 * rank**-0.5).bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank})
    )


def seconds(llm: LLM, prompts: list[list[int]], loras: list[LoRARequest] | None, new_tokens: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
    elapsed = time.perf_counter() - start
    assert all(len(output.outputs[0].token_ids) == new_tokens for output in outputs)
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=Path(__file__).parent / "models/qwen3-8b")
    sizes = {"adapters": 4, "rank": 16, "batch": 16, "input-len": 512, "output-len": 256, "repeats": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--wait-for", type=Path, help="once both engines are warm, wait until this file exists"
    )
    args = parser.parse_args()

    context = args.input_len + args.output_len + 1
    options = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_num_seqs": args.batch,
        "max_model_len": context,
        "num_gpu_blocks_override": args.batch * cdiv(context, PAGE_SIZE),
    }
    plain = LLM(args.model, **options)
    adapted = LLM(args.model, enable_lora=True, max_loras=args.adapters, max_lora_rank=args.rank, **options)
    model = adapted._engine.runner.model
    draw = random.Random(0)
    prompts = [draw.choices(range(model.config.vocabulary), k=args.input_len) for _ in range(args.batch)]
    with tempfile.TemporaryDirectory() as root:
        adapters = [LoRARequest(str(i), i + 1, f"{root}/{i}") for i in range(args.adapters)]
        for adapter in adapters:
            write_adapter(Path(adapter.lora_path), model.adapters.targets.shapes, args.rank)
        runs = [
            (plain, prompts, None),
            (adapted, prompts, [adapters[i % len(adapters)] for i in range(args.batch)]),
        ]
        for run in runs:
            seconds(*run, 8)
        kernels = {f"{row.op}={row.kernel}" for row in adapted.plan.rows() if "lora" in row.op}
        print(f"Ready on {model.device}, with {', '.join(sorted(kernels))}", flush=True)
        while args.wait_for and not args.wait_for.exists():
            time.sleep(0.05)
        rates = {"Decode": ([], []), "Prefill": ([], [])}  # tokens/s without LoRA, and with it
        for _ in range(args.repeats):
            for side, run in enumerate(runs):
                first = seconds(*run, 1)
                whole = seconds(*run, args.output_len + 1)
                rates["Decode"][side].append(args.batch * args.output_len / (whole - first))
                rates["Prefill"][side].append(args.batch * args.input_len / first)
    for phase, sides in rates.items():
        without, with_lora = map(statistics.median, sides)
        print(
            f"{phase}: {without:,.0f} tokens/s without LoRA, and {with_lora:,.0f} with {args.adapters} "
            f"adapters of rank {args.rank} in a batch of {args.batch}: {1 - with_lora / without:.1%} fewer"
        )


if __name__ == "__main__":
    main()
