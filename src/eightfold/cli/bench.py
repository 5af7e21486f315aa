"""`eightfold bench`."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from eightfold.cli.flags import with_engine_flags
from eightfold.cli.streaming import ShowPlan, start_engine
from eightfold.config.engine_options import EngineOptions
from eightfold.config.rules import choice
from eightfold.console import notice

if TYPE_CHECKING:
    from eightfold.bench.workloads import Result

_DEFAULT_WORKLOADS = ["decode", "prefill", "offline"]
_WORKLOADS = [*_DEFAULT_WORKLOADS, "sampling", "first-token"]
_FIRST_TOKEN_PROMPTS = (128, 600, 1100, 2500, 32_000)
_ROW = "{:<24}{:>12}{:>9}{:>12}{:>10}"


def _count(help_text: str) -> object:
    return typer.Option(min=1, help=help_text)


@with_engine_flags(enable_prefix_caching=False, skip_tokenizer_init=True)
def bench(
    options: EngineOptions,
    workload: Annotated[
        list[str] | None,
        typer.Option(help="decode, prefill, offline, sampling or first-token. Default: the first three."),
    ] = None,
    batch_size: Annotated[
        list[int] | None,
        _count("Batch size; may be repeated. Default: 1, 16, 64 (decode), 1, 64, 256 (sampling)."),
    ] = None,
    input_len: Annotated[
        int | None,
        _count(
            "Prompt tokens. Default: 512 (decode), 4096 (prefill), up to 1024 (offline), 128 (sampling), "
            "128 to 32000 (first-token)."
        ),
    ] = None,
    output_len: Annotated[
        int | None, _count("Tokens to decode. Default: 256 (decode), 96 (sampling).")
    ] = None,
    num_prompts: Annotated[
        int | None, _count("Number of prompts. Default: 8 (prefill), 256 (offline).")
    ] = None,
    repeats: Annotated[int, _count("Number of timed runs; the median is reported.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    show_plan: ShowPlan = False,
) -> None:
    """Measure tokens/s and GB/s against the hardware's limit."""
    chosen = [choice(*_WORKLOADS).check("--workload", name) for name in workload or _DEFAULT_WORKLOADS]

    from eightfold.bench.roofline import find_peaks
    from eightfold.bench.workloads import Workloads

    engine = start_engine(options, show_plan)
    if engine.spec.draft and engine.spec.draft.config.forced_rates is None:
        notice(
            "The prompts are random tokens, so the draft's acceptance here says little about real text. "
            'rejection_sample_method "synthetic" sets the acceptance.'
        )
    peaks = find_peaks(engine.device)
    workloads = Workloads(engine, peaks, repeats)

    def results() -> Iterator["Result"]:
        if "decode" in chosen:
            for batch in batch_size or (1, 16, 64):
                yield workloads.decode(batch, input_len or 512, output_len or 256)
        if "prefill" in chosen:
            yield workloads.prefill(num_prompts or 8, input_len or 4096)
        if "offline" in chosen:
            longest = input_len or 1024
            yield workloads.offline(num_prompts or 256, min(100, longest), longest)
        if "sampling" in chosen:
            for batch in batch_size or (1, 64, 256):
                yield from workloads.sampling(batch, input_len or 128, output_len or 96)
        if "first-token" in chosen:
            for prompt in [input_len] if input_len else _prompts_that_fit(engine.limits.context):
                yield workloads.first_token(prompt)

    if as_json:
        print(
            json.dumps(
                {"device": engine.device.name, "results": [row._asdict() for row in results()]}, indent=2
            )
        )
        return
    source = "measured now" if peaks.measured_now else "the best seen on this card"
    print(f"{engine.device}; memory reads at {peaks.bytes_per_second / 1e9:,.0f} GB/s ({source})")
    print(_ROW.format("workload", "tokens/s", "GB/s", "limit", "of limit"))
    for result in results():
        print(_format(result), flush=True)


def _prompts_that_fit(context: int) -> list[int]:
    """The shortest is always kept, so that a context too small for any gets an error."""
    shortest, *others = _FIRST_TOKEN_PROMPTS
    if too_long := [str(prompt) for prompt in others if prompt >= context]:
        notice(
            f"The context is {context} tokens, so first-token leaves out prompts of {', '.join(too_long)}."
        )
    return [shortest, *(prompt for prompt in others if prompt < context)]


def _format(result: "Result") -> str:
    limit = result.limit_tokens_per_second
    bound = (f"{limit:,.0f}", f"{result.share_of_limit:.0%}") if limit else ("-", "-")
    bandwidth = f"{result.gigabytes_per_second:,.0f}" if result.gigabytes_per_second else "-"
    row = _ROW.format(result.workload, f"{result.tokens_per_second:,.1f}", bandwidth, *bound)
    notes = []
    if result.share_of_greedy:
        notes.append(f"{result.share_of_greedy:.1%} of greedy")
    if result.first_token_milliseconds:
        notes.append(f"{result.first_token_milliseconds:,.1f} ms")
    if result.experts_per_layer:
        notes.append(f"{result.experts_per_layer:.0f} experts a layer")
    if result.drafts:
        notes.append(f"acceptance length {result.acceptance_length:.2f} over {result.drafts:,} drafts")
    elif result.drafts == 0:
        notes.append("no drafts")
    return f"{row}  ({', '.join(notes)})" if notes else row
