"""Transformers' `generate` on Eightfold's kernels, beside the same model in bfloat16.

    python benchmarks/transformers_generate.py [FP8_MODEL BF16_MODEL] [--arch sm_86] [--static-cache]
    python benchmarks/transformers_generate.py --dummy benchmarks/models/qwen3-8b [--layers 8]

With --static-cache, Transformers compiles each decode step and replays it as a CUDA graph.
With --dummy, both checkpoints are written with random weights, from a model's config.json.
It needs `accelerate`.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

from eightfold import ops
from eightfold.dispatch import Device
from eightfold.dispatch.hardware.cards import find_device
from eightfold.integrations.transformers import enable

BATCHES = (1, 16, 64)
PROMPT_TOKENS = 128
NEW_TOKENS = 32
ROUNDS = 11


def stored_shapes(model: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Transformers stacks a layer's experts. As in Qwen's checkpoints, each is stored by itself."""
    for name, parameter in model.named_parameters():
        module, _, kind = name.rpartition(".")
        if parameter.dim() < 3:
            yield name, parameter.shape
            continue
        experts, n, k = parameter.shape
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, part in product(range(experts), parts):
            yield f"{module}.{expert}.{part}.weight", (n // len(parts), k)


def write_dummy(config_folder: Path, layers: int | None, folder: Path, fp8: bool) -> None:
    changes = {"num_hidden_layers": layers} if layers else {}
    stored, _ = transformers.PreTrainedConfig.get_config_dict(config_folder)
    if not fp8:
        del stored["quantization_config"]
    config = transformers.AutoConfig.for_model(**stored | changes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)

    @cache
    def random_weight(shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)

    quantized = cache(lambda shape: ops.quantize_fp8(random_weight(shape), (128, 128)))
    tensors = {}
    for name, shape in stored_shapes(model):
        if len(shape) == 1:
            tensors[name] = torch.ones(shape, dtype=torch.bfloat16)
        elif fp8 and name.endswith("_proj.weight"):
            tensors[name], tensors[f"{name}_scale_inv"] = map(torch.clone, quantized(shape))
        else:
            tensors[name] = random_weight(shape).clone()
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")


def load(name: str | Path, device: Device) -> Any:
    def find(name: str) -> Device:
        return device if name == str(device.torch) else find_device(name)

    enable()
    with mock.patch("eightfold.dispatch.on_demand.find_device", find):  # the public ops take no --arch
        return transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16, device_map=device.torch
        )


def seconds(model: Any, batch: int, static_cache: bool) -> float:
    vocabulary = model.config.get_text_config().vocab_size
    prompts = torch.randint(vocabulary, (batch, PROMPT_TOKENS), device=model.device)
    start = time.perf_counter()
    tokens = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=False,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        cache_implementation="static" if static_cache else None,
    )
    tokens.cpu()  # waits for the device
    return time.perf_counter() - start


def compare(models: dict[str, Any], static_cache: bool) -> None:
    """The models take turns, because the host's speed drifts by more than they differ."""
    for name, model in models.items():
        print(f"{name}: {model.get_memory_footprint() / 2**30:.2f} GiB of weights")
    print("New tokens/s, with the prompt's time included")
    for batch in BATCHES:
        rounds = [
            [seconds(model, batch, static_cache) for model in models.values()] for _ in range(1 + ROUNDS)
        ]
        timed = zip(*rounds[1:], strict=True)  # the first round only warms up
        speeds = [batch * NEW_TOKENS / statistics.median(times) for times in timed]
        print(f"  batch {batch:2}:", *(f"{speed:9,.1f}" for speed in speeds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["Qwen/Qwen3-8B-FP8", "Qwen/Qwen3-8B"])
    parser.add_argument("--dummy", type=Path, help="a folder with a block-FP8 config.json")
    parser.add_argument("--layers", type=int, help="of the dummy checkpoints")
    parser.add_argument("--arch", help="run on an older GPU's code path")
    parser.add_argument("--static-cache", action="store_true")
    options = parser.parse_args()
    device = find_device(arch=options.arch)
    print(f"{device}, Transformers {transformers.__version__}")

    with tempfile.TemporaryDirectory() as scratch:
        if options.dummy:
            options.models = [Path(scratch, "fp8"), Path(scratch, "bfloat16")]
            for folder in options.models:
                write_dummy(options.dummy, options.layers, folder, fp8=folder.name == "fp8")
        compare({str(name): load(name, device) for name in options.models}, options.static_cache)


if __name__ == "__main__":
    main()
