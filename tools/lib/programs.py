"""Runs programs for the Python tools, and measures their memory."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
# For PyTorch. By default glibc hands each large tensor back to the kernel, and its pages are then paid for again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def in_project_shell(line: str, *arguments: str) -> list[str]:
    """A command that runs a line of shell with the functions of tools/lib/environments.sh."""
    library = f"{ROOT}/tools/lib/environments.sh"
    return ["bash", "-c", f'source "$1" && shift && {line}', str(Path(sys.argv[0]).resolve()), library, *arguments]


def built(*command: str) -> list[str]:
    """The command, with build/env.sh's PATH and MPI settings."""
    return in_project_shell('source build/env.sh && exec "$@"', *command)


def output_of(command: list[str], environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, env=os.environ | (environment or {}), stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.returncode)
    return done.stdout.strip()


def peers_python() -> str:
    """An interpreter that has PyTorch and TRL for CPUs. They are installed the first time."""
    return output_of(in_project_shell("peers_environment")) + "/bin/python"


def on_ranks(ranks: int) -> list[str]:
    """What goes before a program to run it on so many ranks of this host, however few its cores."""
    return ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)] if ranks > 1 else []


def wait_for_peak_bytes(process: subprocess.Popen[bytes]) -> int:
    """Waits as process.wait() does, and returns the peak resident bytes of the largest among it and its children."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss * 1024


def write_recipe(recipe: dict[str, Any], folder: Path) -> str:
    """Writes the recipe beside `folder`, which becomes its output_dir, and returns the file's name."""
    file = folder.with_suffix(".yaml")
    file.write_text(json.dumps(recipe | {"output_dir": str(folder)}))  # JSON is YAML too.
    return str(file)


def train(
    command: list[str], environment: dict[str, str], recipe: dict[str, Any], folder: Path
) -> tuple[list[dict[str, Any]], int]:
    """Runs `command RECIPE`. Returns each step's metrics, and the peak resident bytes of its largest process."""
    log_file = folder.with_suffix(".log")
    with log_file.open("w") as log:
        words = [*command, write_recipe(recipe, folder)]
        process = subprocess.Popen(words, env=os.environ | environment, stdout=log, stderr=log)
        peak_bytes = wait_for_peak_bytes(process)
    if process.returncode != 0:
        sys.exit(f"{log_file.read_text()[-4000:]}\n{folder.name} ended with status {process.returncode}")
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    steps = [line for line in lines if "loss" in line]
    if len(steps) != recipe["max_steps"]:
        sys.exit(f"{folder.name} logged {len(steps)} steps, not {recipe['max_steps']}")
    return steps, peak_bytes


def verdict(passed: bool, text: str) -> bool:
    print(f"{'ok' if passed else 'MISS':<6}{text}", flush=True)
    return passed
