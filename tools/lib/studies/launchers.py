"""Starts a point of a sweep, through mpirun or sbatch."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from .program import JOB_SCRIPT, error_in
from .runs import InputError
from .sweep import Point, Study

# Nothing but the steps: no evaluation, no saving, and no earlier run. None takes a recipe's value back.
BARE_RUN = {
    "logging_steps": "1",
    "save_strategy": "no",
    "save_final_model": "false",
    "save_minutes": "None",
    "save_in_background": "auto",
    "resume_from_checkpoint": "None",
    "eval_strategy": "no",
    "eval_on_start": "false",
    "load_best_model_at_end": "false",
    "early_stopping_patience": "None",
    "early_stopping_threshold": "0",
}
BARE_FLAGS = [word for key, value in BARE_RUN.items() for word in (f"--{key}", value)]


def log_of(folder: Path, point: Point) -> Path:
    return folder / f"{point.name}.log"


def is_queued(job: str) -> bool:
    """Also if Slurm does not answer, so that no job is ever submitted twice."""
    if not shutil.which("squeue"):
        return False
    done = subprocess.run(["squeue", "--noheader", "--jobs", job], capture_output=True, text=True, check=False)
    return bool(done.stdout.strip()) if done.returncode == 0 else "Invalid job id" not in done.stderr


class Launcher:
    def __init__(self, preftune: Path, study: Study, options: list[str], folder: Path) -> None:
        if not shutil.which(study.launcher):
            raise InputError(
                f"{study.launcher} is not on PATH. Load its module, or in a checkout run `. build/env.sh`."
            )
        self.preftune, self.study, self.options, self.folder = preftune, study, options, folder
        path = os.pathsep.join([str(preftune.parent), *os.get_exec_path()])
        self.environment = os.environ | {"OMP_NUM_THREADS": str(study.threads or 1), "PATH": path}

    def start(self, point: Point) -> None:
        """Under mpirun, it returns when the run has ended."""
        output = self.folder / point.name
        if output.exists():
            shutil.rmtree(output)
        log_of(self.folder, point).write_text("")
        steps = self.study.warm_up + self.study.steps
        arguments = [*self.study.arguments(), *BARE_FLAGS, *point.flags(), "--max_steps", str(steps)]
        (self.submit if self.study.launcher == "sbatch" else self.run)(point, [*arguments, "--output_dir", str(output)])

    def run(self, point: Point, arguments: list[str]) -> None:
        binding = [] if any(word.startswith("--bind-to") for word in self.options) else ["--bind-to", "none"]
        command = ["mpirun", *binding, *self.options, "-np", str(point.ranks), str(self.preftune), "train", *arguments]
        with log_of(self.folder, point).open("a") as log:
            job = subprocess.Popen(command, env=self.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            try:
                job.wait()
            finally:
                job.terminate()  # If this tool is interrupted.
                job.wait()

    def submit(self, point: Point, arguments: list[str]) -> None:
        # The job script starts a rank in every slot, so all nodes must have equally many.
        each = max(count for count in range(1, self.study.ranks_per_node + 1) if point.ranks % count == 0)
        log = log_of(self.folder, point)
        command = ["sbatch", "--parsable", f"--job-name=scale-{point.name}", f"--output={str(log).replace('%', '%%')}"]
        command += [f"--nodes={point.ranks // each}", f"--ntasks-per-node={each}", f"--gpus-per-node={each}"]
        command += [f"--cpus-per-task={self.study.threads}"] if self.study.threads else []
        command += [*self.options, str(JOB_SCRIPT), *arguments]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, check=False)
        if done.returncode == 0 and done.stdout.strip():
            point.job = done.stdout.split()[-1].partition(";")[0]
        else:
            log.write_text(f"error: sbatch refused it: {error_in(done.stderr)}\n")
