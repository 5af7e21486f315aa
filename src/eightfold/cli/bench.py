"""`eightfold bench`."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from eightfold.cli.flags import with_engine_flags
from eightfold.cli.streaming import ShowPlan, start_engine
from eightfold.config.engine_options import EngineOptions
from eightfold.config.rules import choice

if TYPE_CHECKING:
    from eightfold.bench.workloads import Result

_WORKLOADS = ["decode", "prefill", "offline"]
_ROW = "{:<24}{:>12}{:>9}{:>12}{:>10}"


def _count(help_text: str) -> object:
    return typer.Option(min=1, help=help_text)


@with_engine_flags(enable_prefix_caching=False, skip_tokenizer_init=True)
def bench(
    options: EngineOptions,
    workload: Annotated[
        list[str] | None, typer.Option(help="decode, prefill or offline. Default: all.")
    ] = None,
    batch_size: Annotated[
        list[int] | None, _count("Batch size for decode; may be repeated. Default: 1, 16, 64.")
    ] = None,
    input_len: Annotated[
        int | None, _count("Prompt tokens. Default: 512 (decode), 4096 (prefill), up to 1024 (offline).")
    ] = None,
    output_len: Annotated[int, _count("Tokens to decode.")] = 256,
    num_prompts: Annotated[
        int | None, _count("Number of prompts. Default: 8 (prefill), 256 (offline).")
    ] = None,
    repeats: Annotated[int, _count("Number of timed runs; the median is reported.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    show_plan: ShowPlan = False,
) -> None:
    """Measure tokens/s and GB/s against the hardware's limit."""
    chosen = [choice(*_WORKLOADS).check("--workload", name) for name in workload or _WORKLOADS]

    from eightfold.bench.roofline import find_peaks
    from eightfold.bench.workloads import Workloads

    engine = start_engine(options, show_plan)
    peaks = find_peaks(engine.device)
    workloads = Workloads(engine, peaks, repeats)

    def results() -> Iterator["Result"]:
        if "decode" in chosen:
            for batch in batch_size or (1, 16, 64):
                yield workloads.decode(batch, input_len or 512, output_len)
        if "prefill" in chosen:
            yield workloads.prefill(num_prompts or 8, input_len or 4096)
        if "offline" in chosen:
            longest = input_len or 1024
            yield workloads.offline(num_prompts or 256, min(100, longest), longest)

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
    for name, speed, bandwidth, limit, share, experts in results():
        bound = (f"{limit:,.0f}", f"{share:.0%}") if limit else ("-", "-")
        row = _ROW.format(name, f"{speed:,.1f}", f"{bandwidth:,.0f}", *bound)
        print(f"{row}  ({experts:.0f} experts a layer)" if experts else row, flush=True)
