"""The table and the summary, from the JSON alone. At a speed of 1.2x, the other takes 1.2 times as long."""

from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any

Results = dict[str, Any]

OURS, NEXT = "Eightfold", "next multiple of 4"
DEFAULT_PEERS = ("DeepGEMM", "CUTLASS", "cuBLASLt", "Marlin")
_PDL = "DeepGEMM+PDL"


def speed(row: dict[str, Any], measure: str, others: Sequence[str]) -> float | None:
    """Ours against the fastest of `others` that has a time."""
    cells = row["microseconds"].get(measure, {})
    times = [cells[name] for name in others if isinstance(cells.get(name), float)]
    return min(times) / cells[OURS] if times and isinstance(cells.get(OURS), float) else None


def describe(row: dict[str, Any]) -> Iterator[str]:
    for measure, cells in row["microseconds"].items():
        shown = (
            f"{name} {cell:.2f}" if isinstance(cell, float) else f"{name} {cell.partition(':')[0].upper()}"
            for name, cell in sorted(cells.items(), key=lambda item: item[0] != OURS)
            if not str(cell).startswith("absent")
        )
        yield f"{row['name']:<30}{measure:<12}{'  '.join(shown)}"


def summary(results: Results) -> Iterator[str]:
    def line(
        title: str, measure: str, others: Sequence[str], suite: str, fits: Callable[[int], bool]
    ) -> Iterator[str]:
        rows = [row for row in results["rows"] if row["suite"] == suite and fits(row.get("m", 0))]
        if speeds := {row["name"]: found for row in rows if (found := speed(row, measure, others))}:
            worst = min(speeds, key=speeds.get)
            count = f"{len(speeds)} of {len(rows)} rows"
            figures = f"{geometric_mean(speeds.values()):.3f}x, worst {speeds[worst]:.3f}x ({worst})"
            yield f"{title:<58}{count:>14}  {figures}"

    yield f"Our speed on {results['device']}: geometric mean, and the worst row"
    for measure in ("scaled_mm", "fp8_linear"):
        groups = {"the fastest peer": DEFAULT_PEERS, "the fastest, with PDL": (*DEFAULT_PEERS, _PDL)}
        for name, others in (groups | {peer: (peer,) for peer in DEFAULT_PEERS}).items():
            if _PDL not in others or any(speed(row, measure, [_PDL]) for row in results["rows"]):
                yield from line(
                    f"{measure}, M <= 128, against {name}", measure, others, "gemm", lambda m: m <= 128
                )
        for peer in ("DeepGEMM", _PDL, "CUTLASS", "cuBLASLt"):
            yield from line(
                f"{measure}, M >= 512, against {peer}", measure, [peer], "gemm", lambda m: m >= 512
            )
        for peer in ("DeepGEMM", _PDL):
            yield from line(f"{measure}, unseen shapes, against {peer}", measure, [peer], "unseen", bool)
        for odd in (1, 33, 4095, 4097):
            yield from line(f"{measure}, M = {odd}, against the {NEXT}", measure, [NEXT], "odd", odd.__eq__)
    yield from line("INT4, M <= 16, against Marlin", "linear", ["Marlin"], "int4", bool)
    for suite in ("prefill", "decode"):
        for peer in ("FlashAttention-3", "cuDNN"):
            yield from line(f"attention, {suite}, against {peer}", "attention", [peer], suite, lambda _: True)
    yield from _gaps(results)
    if any("(tuned)" in kernel for row in results["rows"] for kernel in row["kernels"]):
        yield "Some of our kernels were chosen by `eightfold tune`."


def _gaps(results: Results) -> Iterator[str]:
    """One line for each entrant and kind of gap, with its first case."""
    gaps: dict[tuple[str, str], list[str]] = {}
    for row in results["rows"]:
        for measure, cells in row["microseconds"].items():
            for name, cell in cells.items():
                if isinstance(cell, str):
                    kind, _, reason = cell.partition(": ")
                    gaps.setdefault((name, kind), []).append(f"{row['name']}, {measure}: {reason}")
    for (name, kind), cases in gaps.items():
        yield f"{name}: {kind} in {len(cases)} cell(s), such as {cases[0]}"
