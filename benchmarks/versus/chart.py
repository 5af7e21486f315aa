"""The README's chart. It has no background, and its colours read on light and dark pages alike."""

import math
from collections.abc import Iterator
from html import escape
from statistics import geometric_mean

from benchmarks.versus.report import DEFAULT_PEERS, Results, speed

_PANELS = {"scaled_mm": "FP8 activations", "fp8_linear": "16-bit activations, quantizing included"}
_TEXT, _AHEAD, _BEHIND = "#7d8590", "#2f81f7", "#db6d28"
_LEFT, _TOP, _PANEL, _GAP, _LINE = 76, 84, 264, 84, 26
_TICKS = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 6, 8)

Speeds = dict[int, list[float]]  # for each M, one for each weight shape


def draw(results: Results) -> str | None:
    """None if no peer ran."""
    panels: dict[str, Speeds] = {}
    raced = set()
    for row in (row for row in results["rows"] if row["suite"] == "gemm"):
        for measure in _PANELS:
            if found := speed(row, measure, DEFAULT_PEERS):
                panels.setdefault(measure, {}).setdefault(row["m"], []).append(found)
                raced |= {peer for peer in DEFAULT_PEERS if speed(row, measure, [peer])}
    if not panels:
        return None
    heights = sorted({m for speeds in panels.values() for m in speeds})
    every = [value for speeds in panels.values() for values in speeds.values() for value in values]
    span = min(*every, 1) / 1.08, max(*every, 1) * 1.08
    width, bottom = _LEFT + 2 * (_PANEL + _GAP) - 24, _TOP + _LINE * len(heights)
    peers = ", ".join(peer for peer in DEFAULT_PEERS if peer in raced)
    title = "Block-FP8 GEMM: Eightfold's speed over the fastest peer"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 48}" width="{width}" '
        f'role="img" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{_TEXT}">',
        f"<title>{escape(title)}</title>",
        _text(0, 16, title, "start", 'font-size="14" font-weight="bold"'),
        _text(0, 35, f"{results['device']}, against {peers}", "start"),
        _text(_LEFT, bottom + 40, "A dot is a weight shape. Bars and figures are geometric means.", "start"),
        *(_text(_LEFT - 14, _middle(line) + 4, f"M = {m}", "end") for line, m in enumerate(heights)),
    ]
    for index, (measure, speeds) in enumerate(panels.items()):
        parts += _panel(_LEFT + index * (_PANEL + _GAP), _PANELS[measure], speeds, heights, span)
    return "\n".join([*parts, "</svg>\n"])


def _panel(
    left: int, title: str, speeds: Speeds, heights: list[int], span: tuple[float, float]
) -> Iterator[str]:
    def x(value: float) -> float:
        return left + _PANEL * math.log(value / span[0]) / math.log(span[1] / span[0])

    bottom, last = _TOP + _LINE * len(heights), -math.inf
    yield _text(left, _TOP - 14, title, "start", 'font-weight="bold"')
    for tick in (tick for tick in _TICKS if span[0] <= tick <= span[1]):
        if tick == 1 or min(x(tick) - last, abs(x(tick) - x(1))) > 36:
            yield _upright(
                last := x(tick), _TOP, bottom, _TEXT, f'stroke-opacity="{1 if tick == 1 else 0.25}"'
            )
            yield _text(last, bottom + 16, f"{tick:g}x", "middle")
    for m, values in speeds.items():
        y, mean = _middle(heights.index(m)), geometric_mean(values)
        for value in values:
            yield f'<circle cx="{x(value):.1f}" cy="{y}" r="3.5" fill="{_colour(value)}" fill-opacity="0.5"/>'
        yield _upright(x(mean), y - 9, y + 9, _colour(mean), 'stroke-width="2.5"')
        yield _text(
            left + _PANEL + 42, y + 4, f"{mean:.2f}x", "end", f'font-weight="bold" fill="{_colour(mean)}"'
        )


def _colour(value: float) -> str:
    return _AHEAD if value >= 1 else _BEHIND


def _middle(line: int) -> int:
    return _TOP + _LINE * line + _LINE // 2


def _upright(x: float, top: int, bottom: int, colour: str, style: str) -> str:
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{colour}" {style}/>'


def _text(x: float, y: int, words: str, anchor: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" {style}>{escape(words, quote=False)}</text>'
