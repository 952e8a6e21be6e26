"""A sweep's speed-up and efficiency. What is projected is dashed, hollow, and named so."""

from __future__ import annotations

from .charts import COLOURS, Chart, Curve, doubling_axis, linear_axis
from .sweep import Sweep


def speed_ups(sweep: Sweep, prefix: str, colour: int) -> list[Curve]:
    """Each family of layouts sets out from the point that all are compared with."""
    measured = sweep.measured()
    curves: list[Curve] = []
    for family in dict.fromkeys(point.family() for point in measured[1:] or measured):
        own = [point for point in measured if point.family() == family]
        points = own if own[0].ranks == measured[0].ranks else [measured[0], *own]
        name = prefix + (family if family == "measured" else f"{family}, measured")
        curves.append(
            Curve(name, [(point.ranks, point.speed_up) for point in points], colour + len(curves), marks="dot")
        )
    if sweep.projection and (planned := [point for point in sweep.projection.points if point.speed_up]):
        name = f"{prefix}projection for the {sweep.projection.gpu}"
        curves.append(
            Curve(name, [(point.ranks, point.speed_up) for point in planned], colour + len(curves), 1, "hollow")
        )
    return curves


def scaling_charts(sweeps: dict[str, Sweep]) -> list[Chart]:
    """None, if no point has a speed yet."""
    curves: list[Curve] = []
    for name, sweep in sweeps.items():
        curves += speed_ups(sweep, f"{name}: " if len(sweeps) > 1 else "", len(curves))
    points = [(ranks, speed_up) for curve in curves for ranks, speed_up in curve.points if speed_up]
    if not points:
        return []
    x = doubling_axis(min(ranks for ranks, _ in points), max(ranks for ranks, _ in points))
    values = [x.low, x.high, *(speed_up for _, speed_up in points)]
    y = doubling_axis(min(values), max(values))
    ideal = Curve("ideal", [(x.low, x.low), (x.high, x.high)], COLOURS - 1, 2)
    efficiencies = [
        Curve(
            one.name,
            [(ranks, 100 * (gain or 0) / ranks) for ranks, gain in one.points],
            one.colour,
            one.dash,
            one.marks,
        )
        for one in curves
    ]
    percent = linear_axis(0, max(100, *(100 * gain / ranks for ranks, gain in points)))
    kinds = {"Weak" if sweep.study.weak else "Strong" for sweep in sweeps.values()}
    kind = f"{kinds.pop()} scaling" if len(kinds) == 1 else "Scaling"
    return [
        Chart(f"{kind}: speed-up", "ranks", x, y, [ideal, *curves]),
        Chart(f"{kind}: efficiency, %", "ranks", x, percent, efficiencies),
    ]
