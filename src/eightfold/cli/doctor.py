"""`eightfold doctor`."""

import importlib.util
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eightfold.cli.flags import with_engine_flags
from eightfold.config.engine_options import EngineOptions
from eightfold.console import gib
from eightfold.errors import EightfoldError

if TYPE_CHECKING:
    from eightfold.engine.startup.diagnosis import Share

_SAMPLE_MODEL = Path(__file__).with_name("sample_model")


@with_engine_flags(model="")
def doctor(
    options: EngineOptions,
    gpu: Annotated[
        str | None, typer.Option(help="Report on a GPU that need not be present, such as rtx3090.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """Describe this machine and, for a model, its kernels and whether it fits. Reads no weights.

    With --gpu or --arch it only compiles the kernels, so that GPU need not be present.
    """
    from eightfold.dispatch.hardware.cards import absent_device, find_device
    from eightfold.dispatch.hardware.unused_gpu import why_gpu_is_unused
    from eightfold.engine.startup.diagnosis import describe, environment, examine

    device = absent_device(gpu, options.arch) if gpu or options.arch else find_device(options.first_device)
    if device.absent and importlib.util.find_spec("triton") is None:
        raise EightfoldError(
            f"Compiling for {device} needs Triton, which this PyTorch does not include. On Linux, install "
            "Eightfold with its `compile` extra: pip install '.[compile]' in a clone."
        )
    machine = environment()
    if not machine["gpus"]:
        machine["gpu_error"] = why_gpu_is_unused() or machine["gpu_error"]
    report: dict[str, Any] = {"environment": machine}
    if not as_json:
        _print_environment(machine)
    if options.model or device.absent:
        shares = examine(replace(options, model=options.model or str(_SAMPLE_MODEL)), device)
        ranks = [
            {
                "rank": rank,
                "shapes": shapes,
                "plan": [row._asdict() for row in plan.rows()],
                "memory": fit._asdict(),
            }
            for rank, (shapes, plan, fit) in enumerate(shares)
        ]
        report |= {
            "model": options.model or "a sample with the shape of Qwen3-0.6B in block FP8",
            "device": describe(device),
            "compiled_only": device.absent,
            "plan": ranks[0]["plan"],
            "memory": max(shares, key=lambda share: share.fit.weight_bytes).fit._asdict(),
            "ranks": ranks,
        }
        if not as_json:
            print(f"\nModel: {report['model']}")
            if device.absent:
                print(f"Compiled only: nothing was run on {device}, so results there are unchecked.")
            _print_shares(shares)
    if as_json:
        print(json.dumps(report, indent=2))


def _print_shares(shares: list["Share"]) -> None:
    """Ranks with identical reports are shown together."""
    ranks_by_text: dict[str, list[str]] = {}
    for rank, (shapes, plan, fit) in enumerate(shares):
        listed = "".join(f"  {shape}\n" for shape in shapes) if len(shares) > 1 else ""
        verdict = (
            f"Does not fit. {fit.problem}"
            if fit.problem
            else f"Fits: {gib(fit.weight_bytes)} of weights in {gib(fit.available_bytes)}, with room for "
            f"about {fit.kv_tokens:,} tokens of KV cache and a context of {fit.context:,}."
        )
        if fit.fits and len(fit.cache_groups) > 1:
            for group in fit.cache_groups:
                size = f"{group['pages']:,} pages in {gib(group['bytes'])}"
                verdict += f"\n  Cache group '{group['kind']}': {group['layers']} layers, {size}"
        ranks_by_text.setdefault(f"{listed}\n{plan}\n\n{verdict}", []).append(str(rank))
    for text, ranks in ranks_by_text.items():
        if len(shares) > 1:
            print(
                f"\nOn {'each of ranks' if len(ranks) > 1 else 'rank'} {', '.join(ranks)} of {len(shares)}:"
            )
        print(text)


def _print_environment(found: dict[str, Any]) -> None:
    facts = {
        "platform": found["platform"],
        "python": found["python"],
        **found["versions"],
        **found["variables"],
    }
    for gpu in found["gpus"]:
        peers = f", peer access to {gpu['peers']}" if len(found["gpus"]) > 1 else ""
        facts[f"GPU {gpu['index']}"] = (
            f"{gpu['name']}, {gpu['arch']}, {gpu['sm_count']} SMs, {gib(gpu['memory'])}{peers}"
        )
    if not found["gpus"]:
        facts["GPU"] = "none that PyTorch can use" + (f": {found['gpu_error']}" if found["gpu_error"] else "")
    width = max(map(len, facts))
    for name, value in (facts | {"cache": found["cache"]}).items():
        print(f"{name:<{width}}  {value}")
    if found["topology"]:
        print(f"\n{found['topology']}")
