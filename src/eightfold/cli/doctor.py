"""`eightfold doctor`."""

import importlib.util
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import eightfold
from eightfold.cli.flags import with_engine_flags
from eightfold.config.engine_options import EngineOptions
from eightfold.console import gib, wrap
from eightfold.errors import EightfoldError

if TYPE_CHECKING:
    from eightfold.dispatch import Device
    from eightfold.engine.startup.diagnosis import RankReport

_SAMPLE_MODEL = Path(__file__).with_name("sample_model")


@with_engine_flags(model="")
def doctor(
    options: EngineOptions,
    gpu: Annotated[
        str | None, typer.Option(help="Report on a GPU that need not be present, such as rtx3090.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Also say why each kernel that does not serve was set aside.")
    ] = False,
) -> None:
    """Describe this machine and, for a model, its kernels and whether it fits. Reads no weights.

    With --gpu or --arch it only compiles the kernels, so that GPU need not be present.
    """
    from eightfold.dispatch.hardware.cards import absent_device, find_device
    from eightfold.dispatch.hardware.unused_gpu import why_gpu_is_unused
    from eightfold.engine.startup.diagnosis import environment, examine

    device = absent_device(gpu, options.arch) if gpu or options.arch else find_device(options.first_device)
    if device.absent and importlib.util.find_spec("triton") is None:
        raise EightfoldError(
            f"Compiling for {device} needs Triton, which this PyTorch does not include. On Linux, install "
            "Eightfold with its `compile` extra: pip install '.[compile]' in a clone."
        )
    machine = environment()
    machine["versions"] = {"eightfold": eightfold.__version__} | machine["versions"]
    if not machine["gpus"]:
        machine["gpu_error"] = why_gpu_is_unused() or machine["gpu_error"]
    report: dict[str, Any] = {"environment": machine}
    ranks = []
    if options.model or device.absent:
        ranks = examine(replace(options, model=options.model or str(_SAMPLE_MODEL)), device)
        report |= _model_report(options, device, ranks)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    if ranks:
        _print_verdict(ranks, device)
        print(wrap(report["model"], "Model: "))
        if report["speculation"]:
            print(wrap(report["speculation"]))
        _print_ranks(ranks, verbose)
    else:
        print(
            wrap(f"Models will run on {device if device.is_gpu else 'the CPU'}. Give a MODEL to check one.")
        )
    print()
    _print_environment(machine, verbose)


def _model_report(options: EngineOptions, device: "Device", ranks: list["RankReport"]) -> dict[str, Any]:
    """The model's part of the JSON."""
    from eightfold.engine.startup.diagnosis import describe_device

    entries = [
        {
            "rank": index,
            "shapes": shapes,
            "plan": [row._asdict() for row in plan.rows()],
            "memory": fit._asdict(),
        }
        for index, (shapes, plan, fit, _) in enumerate(ranks)
    ]
    return {
        "model": options.model or "a sample with the shape of Qwen3-0.6B in block FP8",
        "device": describe_device(device),
        "speculation": ranks[0].speculation,
        "compiled_only": device.absent,
        "plan": entries[0]["plan"],
        "memory": max(ranks, key=lambda rank: rank.fit.weight_bytes).fit._asdict(),
        "ranks": entries,
    }


def _print_verdict(ranks: list["RankReport"], device: "Device") -> None:
    from eightfold.dispatch.plan import describe_failures

    tightest = max((rank.fit for rank in ranks), key=lambda fit: (not fit.fits, fit.weight_bytes))
    print(wrap(tightest.describe()))
    failures = sorted({failure for rank in ranks for failure in rank.plan.failures()})
    print(wrap(f"Kernels: {describe_failures(failures)}."))
    if device.absent:
        print(wrap(f"Compiled only: nothing was run on {device}, so results there are unchecked."))


def _print_ranks(ranks: list["RankReport"], verbose: bool) -> None:
    """Ranks with identical reports are shown together."""
    indices_by_text: dict[str, list[str]] = {}
    for index, (shapes, plan, fit, _) in enumerate(ranks):
        lines = []
        if len(ranks) > 1:
            lines += [f"  {gib(fit.weight_bytes)} of weights", *(wrap(shape, "  ") for shape in shapes)]
        if fit.fits and len(fit.cache_groups) > 1:
            for group in fit.cache_groups:
                size = f"{group['pages']:,} pages in {gib(group['bytes'])}"
                lines.append(f"  Cache group '{group['kind']}': {group['layers']} layers, {size}")
        text = "\n".join([*lines, "", plan.table(verbose=verbose)])
        indices_by_text.setdefault(text, []).append(str(index))
    for text, indices in indices_by_text.items():
        if len(ranks) > 1:
            which = "each of ranks" if len(indices) > 1 else "rank"
            print("\n" + wrap(f"On {which} {', '.join(indices)} of {len(ranks)}:"))
        print(text)


def _print_environment(found: dict[str, Any], verbose: bool) -> None:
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
        print(wrap(str(value), f"{name:<{width}}  "))
    if found["topology"]:
        # The driver's table is as wide as the machine has GPUs and network cards.
        print(f"\n{found['topology']}" if verbose else "\n--verbose adds how the GPUs are connected.")
