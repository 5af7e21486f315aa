"""`eightfold tune`."""

import json
from contextlib import closing
from dataclasses import asdict
from statistics import geometric_mean
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eightfold.cli.flags import with_engine_flags
from eightfold.config.engine_options import EngineOptions
from eightfold.console import notice, progress
from eightfold.errors import EightfoldError

if TYPE_CHECKING:
    from eightfold.bench.tuning import Contest
    from eightfold.dispatch import Device

_INTERRUPTED = 130


@with_engine_flags(model="")
def tune(
    options: EngineOptions,
    again: Annotated[
        bool, typer.Option("--again", help="Also time the problems that are already tuned.")
    ] = False,
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete the tuning results of every model and GPU.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Time the kernels and tile choices for a model's GEMMs on this GPU, and keep the winners.

    It reads no weights. Tuning is optional: every shape has a default.
    """
    if clear == bool(options.model):
        raise EightfoldError("Give either a MODEL to tune, or --clear to forget the winners of all models.")
    if clear:
        _clear(as_json)
        return

    from eightfold.dispatch.hardware.cards import announce_device, find_device

    device = find_device(options.first_device, options.arch)
    if not device.is_gpu:
        raise EightfoldError(
            "Tuning needs a GPU, and on a CPU there is nothing to choose. Run it on the card that will "
            "serve; `eightfold doctor` shows which GPUs PyTorch sees."
        )
    announce_device(device)
    contests, finished = _run_contests(options, device, again)
    if as_json:
        report = {"device": str(device), "finished": finished, "problems": list(map(_describe, contests))}
        print(json.dumps(report, indent=2))
    else:
        _print_table(device, contests)
    if not finished:
        notice("Interrupted. Finished results are kept, and the same command resumes from there.")
        raise typer.Exit(_INTERRUPTED)


def _clear(as_json: bool) -> None:
    from eightfold.dispatch.tuned import TunedTable

    try:
        count = TunedTable().clear()
    except OSError as error:
        raise EightfoldError(f"The tuned table cannot be cleared: {error}") from error
    print(json.dumps({"cleared": count}) if as_json else f"Forgot {count} tuned problem(s).")


def _run_contests(options: EngineOptions, device: "Device", again: bool) -> tuple[list["Contest"], bool]:
    """Returns the contests, and whether all of them finished."""
    from eightfold.bench.tuning import Tuner
    from eightfold.dispatch.trial.judge import Trials
    from eightfold.engine.runner.limits import resolve_limits
    from eightfold.engine.startup.model_spec import preview_ranks, read_spec
    from eightfold.engine.startup.preflight import new_budget
    from eightfold.engine.startup.start import new_plan, settle_plan, with_lora

    spec = read_spec(options, device)
    (first_rank,) = preview_ranks(spec, options, [0])
    model = with_lora(first_rank, options)
    limits = resolve_limits(options, spec.config, device, spec.draft_lengths)
    limits = new_budget(options, device).shrink_steps(model, limits)
    contests: list[Contest] = []
    try:
        with closing(Trials(device)) as trials:
            untuned = new_plan(options, device, tuned=False)
            settle_plan(untuned, model, limits, trials)
            tuner = Tuner(untuned, limits.tokens, trials)
            contests = tuner.contests
            if not again:
                tuner.recall()
            count = sum(contest.outcome is None for contest in contests)
            with progress(f"Tuning {count} of {len(contests)} problems", count, show=count > 0) as advance:
                for _ in tuner.run():
                    advance(1)
            # A winner may need another kernel to produce its input. Try that now, not at the next start.
            settle_plan(new_plan(options, device), model, limits, trials)
    except KeyboardInterrupt:
        return [contest for contest in contests if contest.outcome], False
    return contests, True


def _describe(contest: "Contest") -> dict[str, Any]:
    problem, outcome = contest.binding.problem, contest.outcome
    return {
        "op": contest.binding.op_name,
        "problem": problem.describe(),
        "tokens": str(problem.tokens),
        "timed_at": contest.token_counts,
        "outcome": outcome and {k: v for k, v in asdict(outcome).items() if k != "measured_with"},
        "microseconds": {name: timing.with_quantize for name, timing in contest.timings.items()},
        "set_aside": contest.faults,
    }


def _print_table(device: "Device", contests: list["Contest"]) -> None:
    table = [("op", "problem", "tokens", "before", "after", "gain", "kernel")]
    gains = []
    for contest in contests:
        binding = contest.binding
        outcome = contest.outcome
        if outcome:
            before = outcome.rule_microseconds
            after = outcome.winner_microseconds
            if outcome.winner == outcome.rule:
                cells = f"{before:.1f}", f"{after:.1f}", "", f"{binding.kernel.name} stays"
            else:
                gains.append(before / after)
                cells = f"{before:.1f}", f"{after:.1f}", f"{before / after:.2f}x", outcome.winner
        else:
            cells = "-", "-", "", f"not tuned: {contest.faults.get(contest.rule)}"
        table.append((binding.op_name, binding.problem.describe(), str(binding.problem.tokens), *cells))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print(f"Microseconds a call on {device}")
    for row in table:
        columns = zip(row, "<<<>>><", widths, strict=True)
        print("  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in columns).rstrip())
    mean = f", by {geometric_mean(gains):.2f}x on average" if gains else ""
    print(f"\n{len(gains)} of {len(contests)} problems got faster{mean}.")
    if faults := sum(len(contest.faults) for contest in contests):
        print(f"{faults} candidate(s) were set aside; --again --json gives the reasons.")
