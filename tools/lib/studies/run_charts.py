"""The metrics of one or more runs against the step."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from .charts import DASHES, Chart, Curve, linear_axis
from .runs import number, read_settings, read_steps
from .words import byte_unit, counted

HELD_OUT = "eval_"


@dataclass(frozen=True)
class Panel:
    title: str
    keys: tuple[str, ...]
    from_zero: bool = False
    factor: float = 1


LEARNING = (
    Panel("Loss", ("loss",)),
    Panel("Reward", ("reward",)),
    Panel("Margin", ("rewards/margins", "margin", "score_diff")),
    Panel("Accuracy, %", ("rewards/accuracies", "accuracy", "mean_token_accuracy"), factor=100),
    Panel("Rewards", ("rewards/chosen", "rewards/rejected", "mean_reward", "pos_score", "neg_score")),
    Panel("Log-probabilities", ("logps/chosen", "logps/rejected")),
    Panel("KL from the reference", ("kl", "objective/kl")),
    Panel("Tokens in a completion", ("completions/mean_length",), True),
    Panel("Turns and tool calls in an episode", ("completions/mean_turns", "tools/call_frequency"), True),
    Panel("Solved, %", ("greedy_pass@1", "pass@1"), factor=100),
    Panel("Gradient norm", ("grad_norm",), True),
    Panel("Learning rate", ("learning_rate",), True),
)
SPEED = (
    Panel("Tokens a second", ("tokens_per_second",), True),
    Panel("Samples a second", ("samples_per_second",), True),
    Panel("Share of the peak FLOP/s, %", ("mfu",), True, 100),
    Panel("Seconds a step", ("step_seconds", "sampling_seconds", "reward_seconds", "training_seconds"), True),
    Panel("Memory of the fullest rank", ("peak_memory_bytes", "reserved_memory_bytes"), True),
)


class Run:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder, self.settings = name, folder, read_settings(folder)
        self.metrics: dict[str, list[tuple[float, float | None]]] = defaultdict(list)
        for line in read_steps(folder / "metrics.jsonl"):
            step = line.pop("step")
            for key, value in line.items():
                self.metrics[key].append((step, number(value)))
        self.metrics = dict(self.metrics)

    def last(self, *keys: str) -> float | None:
        """Of the first key that the run has."""
        return next((self.metrics[key][-1][1] for key in keys if key in self.metrics), None)

    def rate(self, key: str) -> float | None:
        """The median of the logged lines, which neither warm-up nor a stall moves."""
        values = sorted(value for _, value in self.metrics.get(key, []) if value is not None)
        return values[len(values) // 2] if values else None

    def last_step(self) -> int:
        return int(max((points[-1][0] for points in self.metrics.values()), default=0))


def other_panels(runs: list[Run]) -> list[Panel]:
    shown = {key for panel in LEARNING + SPEED for key in panel.keys} | {"epoch", "num_tokens"}
    keys = {key.removeprefix(HELD_OUT) for run in runs for key in run.metrics}
    return [Panel(key, (key,)) for key in sorted(keys - shown)]


def curves_of(panel: Panel, runs: list[Run]) -> list[Curve]:
    """Colours tell runs apart, or the keys of a lone run. Held-out figures are dotted."""
    curves: list[Curve] = []
    for index, run in enumerate(runs):
        keys = [key for key in panel.keys if key in run.metrics or HELD_OUT + key in run.metrics]
        for order, key in enumerate(keys):
            for name in (name for name in (key, HELD_OUT + key) if name in run.metrics):
                marks = "" if name == key else "hollow"
                if len(runs) == 1:
                    curves.append(
                        Curve(
                            name, run.metrics[name], order if len(keys) > 1 else len(curves), 2 if marks else 0, marks
                        )
                    )
                else:
                    label = run.name if len(keys) == 1 and name == key else f"{run.name}: {name}"
                    curves.append(
                        Curve(label, run.metrics[name], index, (order + 2 * bool(marks)) % len(DASHES), marks)
                    )
    return curves


def chart_of(panel: Panel, runs: list[Run]) -> Chart | None:
    curves = curves_of(panel, runs)
    if not curves:
        return None
    values = [y for curve in curves for _, y in curve.points if y is not None]
    low, high = min(values, default=0), max(values, default=0)
    title, factor = panel.title, panel.factor
    if panel.keys[0].endswith("_bytes"):
        unit, name = byte_unit(high)
        title, factor = f"{title}, {name}", 1 / unit
    remarks = []
    for curve in curves:
        if factor != 1:
            curve.points = [(x, None if y is None else y * factor) for x, y in curve.points]
        if gaps := [x for x, y in curve.points if y is None]:
            remarks.append(f"{curve.name} is not finite at {counted(len(gaps), 'step')}, from step {gaps[0]:,.0f}.")
    steps = [x for curve in curves for x, _ in curve.points]
    x = linear_axis(min(0, *steps), max(steps), widen=False, least_step=1)
    return Chart(
        title,
        "step",
        x,
        linear_axis((min(0, low) if panel.from_zero else low) * factor, high * factor),
        curves,
        remarks,
    )
