"""The comparison page's charts, as HTML and inline SVG."""

import math
from collections.abc import Callable, Sequence
from html import escape

from mindsd_kit.measure.compare.inspection import Cell
from mindsd_kit.measure.compare.pictures import Palette, css_colour
from mindsd_kit.measure.wording import decibels

_MOST_LABELS = 12


def legend(palette: Palette, low: str, high: str) -> str:
    ramp = f'<i style="background:linear-gradient(90deg,{",".join(palette)})"></i>'
    return f'<span class="legend">{low}{ramp}{high}</span>'


def psnr_by_frame(scores: Sequence[float], marked: int) -> str:
    """A line with a dot on the marked frame. Identical frames lie on the top edge."""
    width, height, left, top = 1000, 96, 52, 10
    finite = [score for score in scores if math.isfinite(score)]
    low, high = math.floor(min(finite) - 0.5), math.ceil(max(finite) + 0.5)
    points = [
        (left + (width - left - 12) * frame / (len(scores) - 1), top + height * max(high - score, 0) / (high - low))
        for frame, score in enumerate(scores)
    ]
    parts = []
    for share in (0, 0.5, 1):
        y = top + height * share
        parts.append(f'<line x1="{left}" x2="{width - 12}" y1="{y}" y2="{y}"/>')
        parts.append(f'<text x="{left - 8}" y="{y + 4}" text-anchor="end">{high - share * (high - low):g} dB</text>')
    parts.append(f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>')
    for frame in _labelled(len(scores)):
        parts.append(f'<text x="{points[frame][0]:.1f}" y="{top + height + 18}" text-anchor="middle">{frame}</text>')
    x, y = points[marked]
    parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5"><title>Worst: {decibels(scores[marked])}</title></circle>')
    return _svg(width, top + height + 24, "PSNR by frame", parts)


def heat_map(
    cells: Sequence[Cell], steps: int | None, value: Callable[[Cell], float], top: float, palette: Palette
) -> str:
    """One model's layers down and steps across. Where no call was sparse, the grey background shows."""
    columns, rows = steps or 1, cells[0].layer.total or 1 + max(cell.layer.number for cell in cells)
    left, width, height = 44, 450, min(28 * rows, 360)
    across, down = width / columns, height / rows
    parts = [f'<rect class="dense" x="{left}" width="{width}" height="{height}"/>']
    for cell in cells:
        where = f"layer {cell.layer.number}, {'every step' if cell.step is None else f'step {cell.step}'}"
        parts.append(
            f'<rect x="{left + across * (cell.step or 0):.2f}" y="{down * cell.layer.number:.2f}" '
            f'width="{across:.2f}" height="{down:.2f}" fill="{css_colour(value(cell) / top, palette)}">'
            f"<title>{where}: error {cell.error:.3f}, work {cell.work:.0%}</title></rect>"
        )
    for row in _labelled(rows):
        parts.append(f'<text x="{left - 7}" y="{down * (row + 0.5) + 4:.1f}" text-anchor="end">{row}</text>')
    for column in _labelled(steps or 0):
        x = left + across * (column + 0.5)
        parts.append(f'<text x="{x:.1f}" y="{height + 15}" text-anchor="middle">{column}</text>')
    across_label = "step" if steps else "all steps together"
    parts.append(f'<text x="{left + width / 2}" y="{height + 31}" text-anchor="middle">{across_label}</text>')
    parts.append(f'<text transform="translate(12 {height / 2}) rotate(-90)" text-anchor="middle">layer</text>')
    return _svg(left + width + 6, height + 36, f"{cells[0].layer.model} by layer and step", parts)


def _labelled(count: int) -> range:
    return range(0, count, max(1, math.ceil(count / _MOST_LABELS)))


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(label)}">{"".join(parts)}</svg>'
