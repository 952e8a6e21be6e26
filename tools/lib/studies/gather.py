"""Takes a point's figures from its run's folder and its log."""

from __future__ import annotations

import re
from pathlib import Path

from .launchers import is_queued, log_of
from .program import error_in
from .runs import Record, number, read_settings, read_steps
from .sweep import Point, Study, describe_layout


def total(steps: list[Record], rate: str) -> float:
    """Of what `rate` counts in a second."""
    return float(sum(step[rate] * step["step_seconds"] for step in steps))


def measure(point: Point, steps: list[Record]) -> None:
    seconds = sum(step["step_seconds"] for step in steps)
    rows = total(steps, "samples_per_second")
    point.step_seconds = seconds / len(steps)
    point.tokens_per_second = total(steps, "tokens_per_second") / seconds
    point.samples_per_second = rows / seconds
    point.mfu = total(steps, "mfu") / seconds
    point.waiting_share = sum(step["collective_wait_seconds"] for step in steps) / seconds
    point.peak_memory_bytes = steps[-1]["peak_memory_bytes"]
    if round(rows) < point.batch * len(steps):
        point.note = f"the rows ran short, so a step had {rows / len(steps):.1f} on average, not {point.batch}."


def gather(folder: Path, study: Study, point: Point) -> None:
    """For a point that has been started."""
    if point.job and is_queued(point.job):
        point.status, point.note = "waiting", f"job {point.job} has not ended."
        return
    output, log_file = folder / point.name, log_of(folder, point)
    log = log_file.read_text(errors="replace") if log_file.is_file() else ""
    steps = [line for line in read_steps(output / "metrics.jsonl") if "step_seconds" in line]
    if len(steps) != study.warm_up + study.steps:
        message = error_in(log)
        point.status = "does not fit" if "does not fit" in message else "failed"
        point.note = f"{message} (see {log_file.name})"
        return
    settings = read_settings(output)
    device = re.search(r"^device +(\w+).*\n +[\d,]+ x ([^,\n]+)", log, re.MULTILINE)
    point.status, point.note = "ok", ""
    if device:
        point.device, point.on_gpu = device[2], device[1] == "cuda"
    point.precision, point.layout = settings["precision"], describe_layout(point.ranks, settings)
    point.losses = [number(step["loss"]) for step in steps]
    measure(point, steps[study.warm_up :])
