"""Finds preftune and its job script, in a checkout or an installed prefix, and asks its planner."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from .runs import InputError, Record, parse_record
from .sweep import Study

ROOT = Path(__file__).resolve().parents[3]  # The repository, or PREFIX/share/preftune.
JOB_SCRIPT = ROOT / "jobs/train.sbatch"


def find_preftune(named: str | None) -> Path:
    places = [
        Path(sys.argv[0]).parent,
        ROOT / "build/bin",
        *([ROOT.parents[1] / "bin"] if ROOT.parent.name == "share" else []),
    ]
    found = shutil.which(named or "preftune", path=os.pathsep.join(map(str, [*places, *os.get_exec_path()])))
    if not found or Path(found).name != "preftune":
        raise InputError(
            f"{named or 'preftune'} is not here as a program named preftune. Put it on PATH, or give --preftune."
        )
    return Path(found).absolute()


def error_in(log: str) -> str:
    """preftune's own message, or else the last line."""
    if found := re.search(r"\berror(?: on rank \d+ \(\S*\))?: (.+)", log):
        return found[1]
    return next((line for line in reversed(log.splitlines()) if line.strip("- ")), "it left no message")


def plan(preftune: Path, study: Study, ranks: int, flags: list[str]) -> Record:
    command = [str(preftune), "plan", *study.arguments(), *flags, "--json"]
    command += ["--ranks", str(ranks), "--ranks_per_node", str(study.ranks_per_node)]
    done = subprocess.run(
        command, cwd=study.working_directory, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    record = parse_record(done.stdout)
    if done.returncode != 0 or record is None:
        raise InputError(error_in(done.stderr.decode(errors="replace")))
    if "tokens_per_step" not in record:
        raise InputError(f"{preftune} is older than this tool. Give a newer one with --preftune.")
    return record
