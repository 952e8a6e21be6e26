"""A sweep's record, which is kept as sweep.json: what was asked for, each point, and the figures that compare them."""

from __future__ import annotations

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .runs import InputError, read_record

FILE = "sweep.json"
FORMAT = 1
# Of a loss, or of 1 if it is smaller. In 16 bits, sums in another order round otherwise.
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 2e-2}


@dataclass
class Study:
    """What all points share. A sweep goes on only while none of it changes."""

    recipe: str | None
    recipe_sha256: str | None
    options: list[str]
    working_directory: str
    weak: bool
    steps: int
    warm_up: int
    threads: int | None
    ranks_per_node: int
    launcher: str

    def arguments(self) -> list[str]:
        return [*([self.recipe] if self.recipe else []), *self.options]


@dataclass
class Point:
    name: str
    ranks: int
    batch: int
    asked: dict[str, int] = field(default_factory=dict)  # The layout's keys. The planner chooses the rest.
    status: str = "not run"  # Or: waiting, ok, does not fit, failed.
    note: str = ""
    job: str | None = None
    device: str | None = None
    on_gpu: bool = False
    precision: str | None = None
    layout: str | None = None
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    samples_per_second: float | None = None
    mfu: float | None = None
    waiting_share: float | None = None
    peak_memory_bytes: float | None = None
    losses: list[float | None] = field(default_factory=list)
    speed_up: float | None = None
    efficiency: float | None = None
    loss_difference: float | None = None

    def flags(self) -> list[str]:
        options = self.asked | {"global_batch_size": self.batch}
        return [word for key, value in options.items() for word in (f"--{key}", str(value))]

    def family(self) -> str:
        """Points of one family lie on one curve."""
        if not self.asked:
            return "measured"
        sizes = {axis: self.asked.get(f"{axis}_parallel_size", 1) for axis in ("context", "tensor")}
        sizes = {axis: size for axis, size in sizes.items() if size > 1}
        kind = " x ".join(["data", *(f"{size} {axis}" for axis, size in sizes.items())])
        kind = next((axis for axis, size in sizes.items() if size == self.ranks), kind)
        stage = self.asked.get("zero_stage")
        return f"{kind} parallel" + ("" if stage is None else f", ZeRO {stage}")

    def loss_agrees(self) -> bool:
        return self.loss_difference is None or self.loss_difference <= LOSS_TOLERANCE[self.precision or "fp32"]


def parse_layout(text: str) -> Point:
    """Of `8`, `4x2`, `2x8x2` or `4x2z3`."""
    found = re.fullmatch(r"([1-9]\d*)(?:(?:x([1-9]\d*))?x([1-9]\d*)(?:z([0-3]))?)?", text, re.ASCII)
    if not found:
        raise InputError(
            f'"{text}" is no rank count or layout. Write 8, or 4x2 for data x tensor, or 2x8x2 for data x context x '
            "tensor. Add z3 for ZeRO 3."
        )
    data, context, tensor, stage = found.groups()
    given = {"context_parallel_size": context or (tensor and 1), "tensor_parallel_size": tensor, "zero_stage": stage}
    asked = {key: int(value) for key, value in given.items() if value}
    return Point(text, int(data) * int(context or 1) * int(tensor or 1), 0, asked)


def describe_layout(ranks: int, settings: dict[str, Any]) -> str:
    context, tensor = int(settings.get("context_parallel_size", 1)), int(settings["tensor_parallel_size"])
    sizes = [ranks // (context * tensor), *([context] if context > 1 else []), tensor]
    return f"{'x'.join(map(str, sizes))}, ZeRO {settings['zero_stage']}, recompute {settings['recompute']}"


def compare(points: list[Point]) -> Point | None:
    """Sets each speed-up and efficiency against the point of the fewest ranks, and returns that one.

    Its speed-up counts as its ranks, so that the ideal is the number of ranks wherever a sweep begins.
    """
    base = min((point for point in points if point.tokens_per_second), key=lambda point: point.ranks, default=None)
    for point in points:
        point.speed_up = point.efficiency = None
        if base and base.tokens_per_second and point.tokens_per_second:
            point.speed_up = base.ranks * point.tokens_per_second / base.tokens_per_second
            point.efficiency = point.speed_up / point.ranks
    return base


def loss_difference(ours: list[float | None], theirs: list[float | None]) -> float:
    """The largest of any step. A loss that is not finite in one run alone differs by 1."""
    differences = [0.0]
    for step, expected in enumerate(theirs):
        loss = ours[step]
        if loss is None or expected is None:
            differences.append(float(loss is not expected))
        else:
            differences.append(abs(loss - expected) / max(1.0, abs(expected)))
    return max(differences)


@dataclass
class Projection:
    """The planner's estimates. Nothing in it was measured."""

    gpu: str
    tokens_per_row: float
    points: list[Point]


@dataclass
class Sweep:
    study: Study
    objective: str
    first_ranks: int
    first_batch: int
    points: list[Point] = field(default_factory=list)
    projection: Projection | None = None

    def batch_on(self, ranks: int) -> int:
        return -(-self.first_batch * ranks // self.first_ranks) if self.study.weak else self.first_batch

    def measured(self) -> list[Point]:
        return [point for point in self.points if point.status == "ok"]

    def compare(self) -> None:
        self.points.sort(key=lambda point: point.ranks)
        base = compare(self.points)
        for point in self.points:
            point.loss_difference = None
            # In 16 bits, rounding changes a sampled token, and then all that follows it.
            repeats = self.objective not in ("ppo", "grpo", "rloo", "distill") or point.precision == "fp32"
            if base and point is not base and point.status == "ok" and repeats and not self.study.weak:
                point.loss_difference = loss_difference(point.losses, base.losses)

    def save(self, folder: Path) -> None:
        draft = folder / f".{FILE}"
        draft.write_text(json.dumps({"format": FORMAT} | dataclasses.asdict(self), indent=1) + "\n")
        draft.replace(folder / FILE)

    @staticmethod
    def load(folder: Path) -> Sweep:
        record = read_record(folder / FILE) or {}
        if record.pop("format", None) != FORMAT:
            raise InputError(f"{folder / FILE} is missing, or is not a study's record. Name the --output of a study.")
        try:
            record |= {"study": Study(**record["study"]), "points": [Point(**point) for point in record["points"]]}
            if planned := record["projection"]:
                record["projection"] = Projection(**planned | {"points": [Point(**one) for one in planned["points"]]})
            return Sweep(**record)
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder / FILE} is damaged ({error}). Run the study into another folder.") from error
