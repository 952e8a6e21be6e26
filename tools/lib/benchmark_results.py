"""What tools/benchmark measures of one run, and how it shows and checks two of them."""

import math
from dataclasses import dataclass
from typing import Any

# The largest relative difference at the first step. TRL's ORPO averages over each micro-batch rather than the step, and
# scores one more token an answer.
TOLERANCE = 0.02


@dataclass(frozen=True)
class Result:
    steps: list[dict[str, Any]]
    peak_bytes: int

    def total(self, metric: str) -> float:
        return float(sum(step[metric] for step in self.steps))

    @property
    def seconds(self) -> float:
        return self.total("step_seconds") + float(self.steps[0].get("reference_seconds", 0))


def print_table(work: str, count: int, unit: str, sides: dict[str, Result], metrics: tuple[str, ...]) -> None:
    """One line a side, each of which has trained on `count` of `unit`."""
    print(f"\n{work.upper():<10}  seconds{unit:>9}/s  peak GB   step 1:" + "".join(f"{key:>16}" for key in metrics))
    for name, result in sides.items():
        figures = f"{result.seconds:9.1f}{count / result.seconds:11.3f}{result.peak_bytes / 1e9:9.2f}"
        print(f"{name:<10}{figures}{'':10}" + "".join(f"{result.steps[0][key]:16.4f}" for key in metrics))


def against_trl(peer: Result, ours: Result, unit: str) -> str:
    return (
        f"preftune trains {peer.seconds / ours.seconds:.2f}x as many {unit} a second, "
        f"in {ours.peak_bytes / peer.peak_bytes:.0%} of the host memory ({peer.steps[0]['versions']})"
    )


def against_products(ours: Result, timers: dict[str, Any]) -> str:
    """A short measurement at the start can be low, so the rate of the run's own products stands beside it."""
    peak = timers["peak_flops"]
    useful = peak * sum(step["mfu"] * step["step_seconds"] for step in ours.steps) / ours.total("step_seconds")
    products = [operation for operation in timers["operations"] if operation["name"].startswith("matmul")]
    flops, seconds = (sum(product[key]["mean"] for product in products) for key in ("flops", "seconds"))
    return (
        f"Its steps do {useful / 1e9:.0f} useful GFLOP/s. Matrix products ran at {peak / 1e9:.0f} at its start "
        f"({useful / peak:.0%}), and at {flops / seconds / 1e9:.0f} while it trained ({useful * seconds / flops:.0%})"
    )


def same_work(baseline: Result, ours: Result, metrics: tuple[str, ...]) -> bool:
    """Whether the metrics agree at the first step. Prints those that do not."""
    differing = [
        key for key in metrics if not math.isclose(baseline.steps[0][key], ours.steps[0][key], rel_tol=TOLERANCE)
    ]
    if differing:
        print(f"The two sides did NOT do the same work: at step 1 they differ in {', '.join(differing)}")
    return not differing
