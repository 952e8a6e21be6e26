"""Extends a sweep with the planner's estimates, on twice as many GPUs each time."""

from __future__ import annotations

from pathlib import Path

from .program import plan
from .runs import InputError
from .sweep import Point, Projection, Sweep, compare, describe_layout


def rank_counts(first: int, most: int) -> list[int]:
    return [*(first << doublings for doublings in range(most.bit_length()) if first << doublings < most), most]


def project(preftune: Path, sweep: Sweep, gpu: str, most: int) -> Projection:
    """Raises InputError if the planner refuses every point."""
    projection = Projection(gpu, 0, [])
    for ranks in rank_counts(sweep.first_ranks, most):
        point = Point(str(ranks), ranks, sweep.batch_on(ranks))
        projection.points.append(point)
        try:
            planned = plan(preftune, sweep.study, ranks, [*point.flags(), "--device", "cuda", "--gpu", gpu])
        except InputError as refusal:
            point.status, point.note = "failed", str(refusal)
            continue
        projection.gpu = point.device = planned["machine"]
        projection.tokens_per_row = planned["tokens_per_step"] / planned["global_batch_size"]
        point.status = "projected" if planned["fits"] else "does not fit"
        if planned["fits"]:
            point.precision, point.layout = planned["precision"], describe_layout(ranks, planned["layout"])
            point.step_seconds, point.peak_memory_bytes = planned["step_seconds"], planned["bytes_per_rank"]["total"]
            point.tokens_per_second = planned["tokens_per_step"] / planned["step_seconds"]
            point.samples_per_second = planned["global_batch_size"] / planned["step_seconds"]
    if all(point.status == "failed" for point in projection.points):
        raise InputError(projection.points[0].note)
    compare(projection.points)
    return projection
