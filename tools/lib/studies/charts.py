"""Line charts as SVG, with the colours that they and the page share."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape as escape_markup

from .words import figure

WIDTH, HEIGHT = 400, 250  # Without the legend.
LEFT, RIGHT, TOP, BOTTOM = 50, 384, 34, 212
LEGEND_LINE = 17
MARGIN = 10
LETTER = 6.6  # A generous mean width, since text cannot be measured here.
MOST_POINTS = 200
COLOURS = 8
DASHES = ("none", "6 3", "2 3", "8 3 2 3")

STYLE = """
:root{--paper:#fff;--ground:#f4f5f7;--ink:#1b1f24;--faint:#59636e;--rule:#dfe3e8;--c0:#1f6fd0;--c1:#d1600a;
--c2:#16875c;--c3:#9a4fcf;--c4:#cc3355;--c5:#0e8c9e;--c6:#94780a;--c7:#69737f}
@media(prefers-color-scheme:dark){:root{--paper:#171b21;--ground:#0e1116;--ink:#e4e8ee;--faint:#9aa4b0;--rule:#2e353f;
--c0:#5aa2f5;--c1:#f59a4a;--c2:#45c493;--c3:#c08bf0;--c4:#f5708d;--c5:#45c4d6;--c6:#d6bb4a;--c7:#9aa4b0}}
svg text{font:12px system-ui,sans-serif;fill:var(--faint)}svg .title{font-size:14px;font-weight:600;fill:var(--ink)}
.grid{stroke:var(--rule)}.line{fill:none;stroke:currentColor;stroke-width:1.7;stroke-linejoin:round}
.band{fill:currentColor;opacity:.16}.dot{fill:currentColor}.hollow{fill:var(--paper);stroke:currentColor;stroke-width:1.4}
""" + "".join(f".c{index}{{color:var(--c{index})}}" for index in range(COLOURS))


def escape(text: object) -> str:
    """For HTML and XML, which has no place for control characters or lone surrogates."""
    return escape_markup(re.sub("[\0-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]", "\ufffd", str(text)))


@dataclass
class Curve:
    name: str
    points: list[tuple[float, float | None]]  # None breaks the line.
    colour: int = 0
    dash: int = 0
    marks: str = ""  # Or the class of a circle at each point: dot or hollow.


@dataclass
class Axis:
    low: float
    high: float
    ticks: list[float]
    label: Callable[[float], str]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        if self.logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def tick_label(step: float, largest: float) -> Callable[[float], str]:
    """With as many digits as tell neighbouring ticks apart."""
    digits = max(1, math.floor(math.log10(largest)) - math.floor(math.log10(step)) + 1)
    if largest >= 1e12 or largest < 1e-3:
        return lambda value: f"{value:.{digits - 1}e}".replace("e-0", "e-").replace("e+", "e") if value else "0"
    unit, suffix = next(
        pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")) if largest >= 10 * pair[0] or pair[0] == 1
    )
    return lambda value: f"{value / unit:.{max(digits, 4)}g}{suffix}" if value else "0"


def linear_axis(low: float, high: float, widen: bool = True, least_step: float = 0) -> Axis:
    """Ticks at 1, 2 or 5 times a power of ten. With `widen`, the axis ends on ticks."""
    if high - low <= max(abs(low), abs(high), 1e-30) * 1e-4:
        margin = max(abs(high) * 0.1 if abs(high) > 1e-30 else 1, least_step)
        low, high = low - margin if low else 0, high + margin
    rough = max((high - low) / 5, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * 0.999)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    if widen:
        low, high = first * step, last * step
    ticks = [index * step for index in range(first, last + 1) if low <= index * step <= high]
    return Axis(low, high, ticks, tick_label(step, max(abs(low), abs(high))))


def doubling_axis(low: float, high: float) -> Axis:
    first = math.floor(math.log2(low) + 1e-9)
    last = max(first + 1, math.ceil(math.log2(high) - 1e-9))
    ticks = [2.0**power for power in range(first, last + 1, math.ceil((last - first) / 7))]
    return Axis(2.0**first, 2.0**last, ticks, figure, logarithmic=True)


@dataclass
class Bucket:
    x: float
    mean: float
    least: float
    most: float


def stretches(points: list[tuple[float, float | None]]) -> list[list[Bucket]]:
    """The unbroken parts of a curve, in at most MOST_POINTS buckets. Each keeps its extremes, so no spike is lost."""
    width = math.ceil(len(points) / MOST_POINTS)
    found: list[list[Bucket]] = [[]]
    for start in range(0, len(points), width):
        some = points[start : start + width]
        if values := [y for _, y in some if y is not None]:
            found[-1].append(
                Bucket((some[0][0] + some[-1][0]) / 2, sum(values) / len(values), min(values), max(values))
            )
        else:
            found.append([])
    return [stretch for stretch in found if stretch]


@dataclass
class Chart:
    title: str
    x_title: str
    x: Axis
    y: Axis
    curves: list[Curve]
    remarks: list[str] = field(default_factory=list)

    def place(self, x: float, y: float) -> tuple[float, float]:
        return round(LEFT + self.x.share(x) * (RIGHT - LEFT), 1), round(BOTTOM - self.y.share(y) * (BOTTOM - TOP), 1)

    def path(self, points: list[tuple[float, float]]) -> str:
        return " ".join("{},{}".format(*self.place(x, y)) for x, y in points)

    def frame(self) -> str:
        parts = [f'<text class="title" x="8" y="18">{escape(self.title)}</text>']
        for tick in self.y.ticks:
            _, y = self.place(self.x.low, tick)
            parts.append(f'<path class="grid" d="M{LEFT} {y}H{RIGHT}"/>')
            parts.append(f'<text x="{LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{self.y.label(tick)}</text>')
        for tick in self.x.ticks:
            x, _ = self.place(tick, self.y.low)
            parts.append(f'<path class="grid" d="M{x} {BOTTOM}v5"/>')
            parts.append(f'<text x="{x}" y="{BOTTOM + 18}" text-anchor="middle">{self.x.label(tick)}</text>')
        parts.append(f'<text x="{(LEFT + RIGHT) // 2}" y="{HEIGHT - 5}" text-anchor="middle">{self.x_title}</text>')
        return "".join(parts)

    def draw(self, curve: Curve) -> str:
        parts = []
        for buckets in stretches(curve.points):
            if any(bucket.least < bucket.most for bucket in buckets):
                outline = [(one.x, one.most) for one in buckets] + [(one.x, one.least) for one in reversed(buckets)]
                parts.append(f'<polygon class="band" points="{self.path(outline)}"/>')
            means = [(bucket.x, bucket.mean) for bucket in buckets]
            parts.append(
                f'<polyline class="line" stroke-dasharray="{DASHES[curve.dash]}" points="{self.path(means)}"/>'
            )
            for x, y in means if len(means) == 1 or (curve.marks and len(curve.points) <= 40) else []:
                tip = f"{escape(curve.name)}: {figure(y)} at {figure(x)}"
                centre = 'cx="{}" cy="{}"'.format(*self.place(x, y))
                parts.append(f'<circle class="{curve.marks or "dot"}" {centre} r="3"><title>{tip}</title></circle>')
        return f'<g class="c{curve.colour % COLOURS}">{"".join(parts)}</g>'

    def legend(self) -> tuple[str, int]:
        """With the height of the whole chart."""
        parts, x, y = [], 8.0, HEIGHT + 12
        for curve in self.curves:
            name = curve.name if len(curve.name) <= 54 else f"{curve.name[:20]}…{curve.name[-33:]}"
            if x > 8 and x + 26 + len(name) * LETTER > WIDTH:
                x, y = 8, y + LEGEND_LINE
            sample = f'<path class="line" stroke-dasharray="{DASHES[curve.dash]}" d="M{x:.0f} {y - 4}h21"/>'
            sample += f'<circle class="{curve.marks}" cx="{x + 10.5:.1f}" cy="{y - 4}" r="3"/>' if curve.marks else ""
            parts.append(
                f'<g class="c{curve.colour % COLOURS}">{sample}</g><text x="{x + 26:.0f}" y="{y}">{escape(name)}</text>'
            )
            x += 38 + len(name) * LETTER
        for line in (line for remark in self.remarks for line in textwrap.wrap(remark, 58)):
            y += LEGEND_LINE
            parts.append(f'<text x="8" y="{y}">{escape(line)}</text>')
        return "".join(parts), y + 10

    def shapes(self) -> tuple[str, int]:
        """With their height."""
        legend, height = self.legend()
        return self.frame() + "".join(map(self.draw, self.curves)) + legend, height

    def inline(self) -> str:
        shapes, height = self.shapes()
        return f'<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{escape(self.title)}">{shapes}</svg>'


def svg_file(rows: list[list[Chart]]) -> str:
    """The charts on a ground of their own."""
    width, height, groups = WIDTH * max(map(len, rows)) + 2 * MARGIN, MARGIN, []
    for charts in rows:
        drawn = [chart.shapes() for chart in charts]
        for index, (shapes, _) in enumerate(drawn):
            groups.append(f'<g transform="translate({MARGIN + WIDTH * index} {height})">{shapes}</g>')
        height += max(tall for _, tall in drawn) + MARGIN
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">'
    ground = '<rect width="100%" height="100%" rx="6" style="fill:var(--paper)"/>'
    return "\n".join([head, f"<style>{STYLE}</style>", ground, *groups, "</svg>", ""])
