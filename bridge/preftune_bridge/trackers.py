"""W&B and MLflow through their own clients, with the names that transformers' Trainer gives its metrics in each."""

from __future__ import annotations

import math
import os
import re
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

DEFAULT_PROJECT = "preftune"
Say = Callable[[str], None]


@dataclass
class Run:
    id: str
    name: str
    settings: dict[str, Any]


@dataclass
class Table:
    columns: list[str]
    rows: list[list[Any]]


class Tracker(Protocol):
    def open(self, run: Run) -> None: ...
    def log_metrics(self, step: int, figures: dict[str, float | None]) -> None: ...
    def log_completions(self, step: int, of_eval_set: bool, table: Table) -> None: ...
    def close(self, end: str) -> None: ...


def or_nan(value: float | None) -> float:
    return math.nan if value is None else value


class Wandb:
    # A resumed job may log steps again, which W&B's own step does not allow.
    STEP = "train/global_step"
    SECONDS_TO_CONNECT = 30

    def __init__(self, say: Say) -> None:
        import wandb

        self._wandb, self._say = wandb, say

    def _start(self, run: Run, mode: str) -> Any:
        settings = self._wandb.Settings(silent=True, console="off", init_timeout=self.SECONDS_TO_CONNECT)
        return self._wandb.init(
            id=os.environ.get("WANDB_RUN_ID") or run.id,
            name=run.name,
            project=os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
            config=run.settings,
            mode=mode,
            resume="allow",
            save_code=False,
            settings=settings,
        )

    def open(self, run: Run) -> None:
        asked = os.environ.get("WANDB_MODE")
        try:
            self._run = self._start(run, asked or "online")
        except self._wandb.Error as failure:
            if asked:
                raise
            self._say(f"is offline, because it cannot connect: {str(failure).splitlines()[0]}")
            self._wandb.teardown()
            self._run = self._start(run, "offline")
        self._run.define_metric(self.STEP)
        self._run.define_metric("*", step_metric=self.STEP)
        if self._run.offline:
            self._say(
                f"to upload this job's part of the run: wandb sync {shlex.quote(str(Path(self._run.dir).parent))}"
            )
        elif self._run.url:
            self._say(self._run.url)

    def log_metrics(self, step: int, figures: dict[str, float | None]) -> None:
        named = {f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{key}": figures[key] for key in figures}
        self._run.log({key: or_nan(value) for key, value in named.items()} | {self.STEP: step})

    def log_completions(self, step: int, of_eval_set: bool, table: Table) -> None:
        own = self._wandb.Table(columns=table.columns, data=table.rows, allow_mixed_types=True)
        self._run.log({"eval/completions" if of_eval_set else "completions": own, self.STEP: step})

    def close(self, end: str) -> None:
        self._run.finish(exit_code=int(end == "failed"))


class Mlflow:
    ID_TAG = "preftune.run"
    LONGEST_VALUE = 6000

    def __init__(self, say: Say) -> None:
        import mlflow

        self._mlflow, self._say, self._client = mlflow, say, mlflow.MlflowClient()

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        if not self._client.get_experiment_by_name(name):
            try:
                self._client.create_experiment(name)
            except self._mlflow.MlflowException as failure:
                # The tasks of a sweep start together.
                if failure.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return str(self._client.get_experiment_by_name(name).experiment_id)

    def _find_or_create(self, run: Run) -> Any:
        if given := os.environ.get("MLFLOW_RUN_ID"):
            return self._client.get_run(given)
        experiment = self._experiment()
        found = self._client.search_runs([experiment], f"tags.`{self.ID_TAG}` = '{run.id}'", max_results=1)
        return found[0] if found else self._client.create_run(experiment, tags={self.ID_TAG: run.id}, run_name=run.name)

    def open(self, run: Run) -> None:
        entities, found = self._mlflow.entities, self._find_or_create(run)
        self._id, then = found.info.run_id, found.data.params
        self._client.update_run(self._id, status="RUNNING")
        now = {key: str(value)[: self.LONGEST_VALUE] for key, value in run.settings.items()}
        # A parameter can be set only once, so a resumed job's other values become tags.
        changed = {key: value for key, value in now.items() if then.get(key, value) != value}
        self._client.log_batch(
            self._id,
            params=[entities.Param(key, value) for key, value in now.items() if key not in then],
            tags=[entities.RunTag(f"resumed_with.{key}", value) for key, value in changed.items()],
        )
        store = re.sub(r"//[^/]*@", "//", self._client.tracking_uri)
        self._say(f"run {self._id} in {store}")

    def log_metrics(self, step: int, figures: dict[str, float | None]) -> None:
        now = int(time.time() * 1000)
        named = {re.sub(r"[^\w. /-]", "_", key.replace("@", "_at_")): figures[key] for key in figures}
        metrics = [self._mlflow.entities.Metric(key, or_nan(value), now, step) for key, value in named.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def log_completions(self, step: int, of_eval_set: bool, table: Table) -> None:
        """In the form of MLflow's own tables, but a file for each step, since adding to one rewrites all of it."""
        name = f"{'eval_' * of_eval_set}completions/step-{step:06}.json"
        self._client.log_dict(self._id, {"columns": table.columns, "data": table.rows}, name)

    def close(self, end: str) -> None:
        self._client.set_terminated(self._id, {"finished": "FINISHED", "stopped": "KILLED"}.get(end, "FAILED"))


TRACKERS: dict[str, Callable[[Say], Tracker]] = {"wandb": Wandb, "mlflow": Mlflow}
