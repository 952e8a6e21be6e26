"""Follows a run's metrics.jsonl and samples.jsonl, and hands their new lines to a tracker.

preftune sends two lines. The first has the run's `id`, `name` and `recipe`, the `variables` for the client, and for
`metrics` and `samples` a `path` with the `offset` from which to read. The second is the `end`: finished, stopped or
failed. The answers are any number of `info`, for the log, and then `closed` or a `failure`.
"""

from __future__ import annotations

import json
import os
import queue
import sys
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from .channel import Channel
from .trackers import TRACKERS, Run, Table, Tracker

SECONDS_BETWEEN_READS = 1.0


class GrowingLog:
    def __init__(self, path: str, offset: int) -> None:
        self._path, self._offset = Path(path), offset

    def new_lines(self) -> list[dict[str, Any]]:
        """A line that is still being written waits for the next call."""
        if not self._path.is_file():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole = file.read().rpartition(b"\n")
        self._offset += len(whole[0]) + len(whole[1])
        return [json.loads(line) for line in whole[0].splitlines()]


def settings_in(recipe: str) -> dict[str, Any]:
    import yaml

    settings: dict[str, Any] = yaml.safe_load(recipe)
    for key, value in settings.items():
        # PyYAML takes 1e-6 for a word.
        if isinstance(value, str) and f"\n{key}: {value}\n" in recipe and value[:1].isdigit():
            with suppress(ValueError):
                settings[key] = float(value)
    return settings


def table_of(samples: list[dict[str, Any]]) -> Table:
    """With a column for each named reward, and for each column that a reward function has logged."""
    rows = []
    for sample in samples:
        row = {key: value for key, value in sample.items() if key not in ("held_out", "rewards", "extra")}
        for group in ("rewards", "extra"):
            row |= {f"{group}/{name}": value for name, value in sample.get(group, {}).items()}
        rows.append(
            {k: json.dumps(v, ensure_ascii=False) if isinstance(v, (list, dict)) else v for k, v in row.items()}
        )
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return Table(columns, [[row.get(column) for column in columns] for row in rows])


def follow(tracker: Tracker, start: dict[str, Any], messages: queue.SimpleQueue[bytes]) -> None:
    metrics = GrowingLog(**start["metrics"])
    samples = GrowingLog(**start["samples"]) if start["samples"] else None
    unsent: list[dict[str, Any]] = []
    end = None
    while end is None:
        with suppress(queue.Empty):
            line = messages.get(timeout=SECONDS_BETWEEN_READS)
            end = json.loads(line)["end"] if line else "failed"
        for figures in metrics.new_lines():
            tracker.log_metrics(figures.pop("step"), figures)
        fresh = samples.new_lines() if samples else []
        groups = [list(group) for _, group in groupby(unsent + fresh, lambda one: (one["step"], one.get("held_out")))]
        # The newest table may still be growing.
        unsent = groups.pop() if fresh and end is None else []
        for group in groups:
            tracker.log_completions(group[0]["step"], group[0].get("held_out", True), table_of(group))
    tracker.close(end)


def track(channel: Channel, name: str) -> None:
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    channel.listen(messages.put)
    try:
        start = json.loads(messages.get())
        os.environ.update({key.upper(): value for key, value in start["variables"].items()})
        tracker = TRACKERS[name](lambda text: channel.send({"info": text}))
        tracker.open(Run(start["id"], start["name"], settings_in(start["recipe"])))
        follow(tracker, start, messages)
        channel.send({"closed": True})
    except ModuleNotFoundError as missing:
        advice = f"Run `pip install {name}` there, or set python to an interpreter that has it."
        channel.send({"failure": f"{sys.executable} has no module {missing.name}. {advice}"})
    except Exception as failure:
        channel.send({"failure": f"{type(failure).__name__}: {str(failure)[:1000]}"})
    channel.close()
