"""Sweeps' speed-up and efficiency. What is projected is dashed, hollow, and named so."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from .charts import COLOURS, Axis, Chart, Curve, doubling_axis, linear_axis, svg_file
from .runs import InputError
from .sweep import Point, Sweep
from .sweep_tables import basis_of_measurement, basis_of_projection

WIDEST_LINEAR = 8  # Over a greater ratio of ranks, both axes are logarithmic.
IDEAL_COLOUR = COLOURS - 1


@dataclass
class Figure:
    """Curves of speed-ups that share their axes."""

    heading: str
    x_title: str
    curves: list[Curve] = field(default_factory=list)
    kinds: set[str] = field(default_factory=set)
    remarks: list[str] = field(default_factory=list)

    def add(self, sweep: Sweep, name: str, points: list[Point], basis: str, projected: bool = False) -> None:
        speed_ups: list[tuple[float, float | None]] = [(point.ranks, point.speed_up) for point in points]
        colour = len(self.curves) % IDEAL_COLOUR
        self.curves.append(Curve(name, speed_ups, colour, int(projected), "hollow" if projected else "dot"))
        self.kinds.add("weak" if sweep.study.weak else "strong")
        self.remarks += [basis] if basis not in self.remarks else []

    def axes(self, points: list[tuple[float, float]]) -> tuple[Axis, Axis]:
        fewest, most = min(ranks for ranks, _ in points), max(ranks for ranks, _ in points)
        gains = [gain for _, gain in points]
        if most <= WIDEST_LINEAR * fewest:
            most = max(most, fewest + 1)
            return linear_axis(fewest, most, widen=False, least_step=1), linear_axis(0, max(most, *gains))
        x = doubling_axis(fewest, most)
        return x, doubling_axis(min(x.low, *gains), max(x.high, *gains))

    def charts(self) -> list[Chart]:
        points = [(ranks, gain) for curve in self.curves for ranks, gain in curve.points if gain]
        if not points:
            return []
        x, y = self.axes(points)
        ideal = Curve("ideal", [(x.low, x.low), (x.high, x.high)], IDEAL_COLOUR, 2)
        efficiencies = []
        for curve in self.curves:
            shares: list[tuple[float, float | None]] = [(n, 100 * (gain or 0) / n) for n, gain in curve.points]
            name = f"{curve.name}: {shares[-1][1]:.0f}% on {shares[-1][0]:,}"
            efficiencies.append(replace(curve, name=name, points=shares))
        percent = linear_axis(0, max(100, *(100 * gain / ranks for ranks, gain in points)))
        title = self.heading.format(" and ".join(sorted(self.kinds))).capitalize()
        return [
            Chart(f"{title}: speed-up", self.x_title, x, y, [ideal, *self.curves], self.remarks),
            Chart(f"{title}: efficiency, %", self.x_title, x, percent, efficiencies),
        ]


def families(sweep: Sweep) -> dict[str, list[Point]]:
    """Each family of layouts sets out from the point that all are compared with."""
    measured, found = sweep.measured(), {}
    for family in dict.fromkeys(point.family() for point in measured[1:] or measured):
        own = [point for point in measured if point.family() == family]
        name = family if family == "measured" else f"{family}, measured"
        found[name] = own if own[0].ranks == measured[0].ranks else [measured[0], *own]
    return found


def scaling_charts(sweeps: dict[str, Sweep]) -> list[Chart]:
    """In pairs. A projection extends what was measured on GPUs, and else has a pair of its own."""
    measured, apart = Figure("{} scaling", "ranks"), Figure("projected {} scaling", "GPUs")
    for name, sweep in sweeps.items():
        prefix = f"{name}: " if len(sweeps) > 1 else ""
        for family, points in families(sweep).items():
            measured.add(sweep, prefix + family, points, basis_of_measurement(sweep))
        if (projection := sweep.projection) and (planned := [one for one in projection.points if one.speed_up]):
            figure = measured if any(point.on_gpu for point in sweep.measured()) else apart
            basis = basis_of_projection(sweep, projection)
            figure.add(sweep, f"{prefix}projection for the {projection.gpu}", planned, basis, projected=True)
    return measured.charts() + apart.charts()


def scaling_plot(sweeps: dict[str, Sweep]) -> str:
    """As an SVG file."""
    if not (charts := scaling_charts(sweeps)):
        raise InputError("no point has a speed to plot. Mend those that failed, or gather those that are waiting.")
    return svg_file([charts[index : index + 2] for index in range(0, len(charts), 2)])
