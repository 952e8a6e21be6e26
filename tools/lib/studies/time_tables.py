"""Where a run's time went, from its timers.json: by phase, by operation and by collective."""

from __future__ import annotations

from pathlib import Path

from .runs import Record, read_record
from .words import MISSING, Table, counted, figure, share, size

MOST_ROWS = 12


def mean(entry: Record, key: str) -> float:
    return float(entry[key]["mean"]) if entry[key] else 0.0


def rate(amount: float, seconds: float) -> str:
    return figure(round(amount / seconds / 1e9, 1)) if amount and seconds else MISSING


def ranked(
    title: str, headings: list[str], entries: list[tuple[str, Record | None, list[str]]], timers: Record
) -> Table:
    """An entry is a name, its seconds over the ranks, and further cells. The shortest ones share a row."""
    wall, several = mean(timers, "wall_seconds"), timers["ranks"] > 1
    entries = sorted(entries, key=lambda entry: -entry[1]["mean"] if entry[1] else 0)
    shown = entries if len(entries) <= MOST_ROWS + 1 or not entries[0][1] else entries[:MOST_ROWS]
    if rest := entries[len(shown) :]:
        together = {"mean": sum(seconds["mean"] for _, seconds, _ in rest if seconds)}
        shown = [*shown, (f"{len(rest)} more", together, [MISSING] * (len(headings) - 1))]
    table = Table(title, [[headings[0], "share", "seconds", *(["min", "max"] if several else []), *headings[1:]]])
    for name, seconds, cells in shown:
        times = seconds or {}
        spread = [
            f"{times[key]:,.3f}" if key in times else MISSING
            for key in (("mean", "min", "max") if several else ("mean",))
        ]
        table.rows.append([name, share(times["mean"] / wall if times else None), *spread, *cells])
        table.bars.append(times.get("mean", 0) / wall)
    return table


def tables_from(timers: Record) -> list[Table]:
    phases = [(one["name"], one["seconds"], [f"{mean(one, 'wait_seconds'):,.3f}"]) for one in timers["phases"]]
    operations = [
        (
            one["name"],
            one["seconds"],
            [figure(mean(one, "calls")), *(rate(mean(one, key), mean(one, "seconds")) for key in ("flops", "bytes"))],
        )
        for one in timers["operations"]
    ]
    collectives = [
        (
            f"{one['kind']}, {one['group']}, {one['memory']}",
            one["wait_seconds"],
            [figure(mean(one, "calls")), size(mean(one, "bytes_sent"))],
        )
        for one in timers["collectives"]
    ]
    tables = [ranked("Phases", ["phase", "waiting"], phases, timers)]
    tables[0].remarks.append(
        f"Shares of {figure(mean(timers, 'wall_seconds'))} s, in which {counted(timers['ranks'], 'rank')} took "
        f"{counted(timers['steps'], 'step')}{'' if timers['finished'] else ' and did not finish'}. "
        "A phase leaves out those inside it."
    )
    if operations:
        tables.append(ranked("Operations", ["operation", "calls", "GFLOP/s", "GB/s"], operations, timers))
        timed = any(seconds for _, seconds, _ in operations)
        peak = f"A rank's peak is {figure(round(timers['peak_flops'] / 1e9))} GFLOP/s."
        tables[-1].remarks.append(peak if timed else "On a GPU, operations are timed only under --profile.")
    if collectives and timers["ranks"] > 1:
        tables.append(ranked("Waiting in collectives", ["collective", "calls", "sent"], collectives, timers))
    return tables


def time_tables(folder: Path) -> list[Table] | None:
    """None if the run has no timers that this version can read."""
    timers = read_record(folder / "timers.json")
    try:
        return tables_from(timers) if timers and timers["format"] == 1 else None
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
