"""A sweep as tables with their remarks, for the terminal and the page alike."""

from __future__ import annotations

from .sweep import LOSS_TOLERANCE, Point, Projection, Sweep
from .words import MISSING, Table, counted, figure, share, size


def rows_of(sweep: Sweep, points: list[Point], measured: bool) -> list[list[str]]:
    unit = "pairs" if sweep.objective in ("orpo", "dpo", "cpo") else "samples"
    headings = [
        "point",
        "layout",
        "ranks",
        "batch",
        "step s",
        "tokens/s",
        f"{unit}/s",
        "speed-up",
        "efficiency",
        "memory",
    ]
    rows = [headings + (["waiting", "mfu"] if measured else [])]
    for point in points:
        row = [point.name, point.layout or point.status, f"{point.ranks:,}", f"{point.batch:,}"]
        row += map(figure, (point.step_seconds, point.tokens_per_second, point.samples_per_second))
        row += [MISSING if point.speed_up is None else f"{point.speed_up:,.2f}", share(point.efficiency)]
        row += [size(point.peak_memory_bytes)]
        rows.append(row + ([share(point.waiting_share), share(point.mfu)] if measured else []))
    return rows


def notes_of(points: list[Point]) -> list[str]:
    return [f"{point.name}: {point.note}" for point in points if point.note]


def agreement(sweep: Sweep) -> list[str]:
    compared = [point for point in sweep.points if point.loss_difference is not None]
    if not compared:
        return []
    wrong = [point for point in compared if not point.loss_agrees()]
    worst = max(wrong or compared, key=lambda point: point.loss_difference or 0)
    margin = f"{worst.loss_difference:.1e}, where {LOSS_TOLERANCE[worst.precision or 'fp32']:.0e} is allowed"
    if names := ", ".join(point.name for point in wrong):
        return [f"The losses DIFFER from the first point's at {names}: by up to {margin}."]
    return [f"The losses agree at every step, to {margin}."]


def basis_of_measurement(sweep: Sweep) -> str:
    study = sweep.study
    hardware = sorted({f"{point.device or 'an unknown device'} in {point.precision}" for point in sweep.measured()})
    steps, threads = f"{study.warm_up + 1} to {study.warm_up + study.steps}", counted(study.threads or 1, "thread")
    return f"Measured over steps {steps} of {sweep.objective}, with {threads} a rank, on {' and '.join(hardware)}."


def basis_of_projection(sweep: Sweep, projection: Projection) -> str:
    return (
        f"Not measured: the planner's estimate from the data sheet, with {counted(sweep.study.ranks_per_node, 'GPU')} "
        f"a node and {figure(projection.tokens_per_row)} tokens in every row."
    )


def measured_table(sweep: Sweep) -> Table:
    title = f"Measured: {'weak' if sweep.study.weak else 'strong'} scaling of {sweep.objective}"
    remarks = [basis_of_measurement(sweep)] if sweep.measured() else []
    return Table(title, rows_of(sweep, sweep.points, True), 2, remarks + agreement(sweep) + notes_of(sweep.points))


def projected_table(sweep: Sweep, projection: Projection) -> Table:
    title = f"Projection, not measured: {'weak' if sweep.study.weak else 'strong'} scaling on the {projection.gpu}"
    remarks = [basis_of_projection(sweep, projection), *notes_of(projection.points)]
    return Table(title, rows_of(sweep, projection.points, False), 2, remarks)


def tables_of(sweep: Sweep) -> list[Table]:
    tables = [measured_table(sweep)] if sweep.points else []
    return tables + ([projected_table(sweep, sweep.projection)] if sweep.projection else [])
