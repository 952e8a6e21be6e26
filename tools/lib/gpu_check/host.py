"""The host that is checked: its GPUs, its Python, and the programs and environment for them."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path

from lib.programs import ROOT, built, output_of

IS_BUNDLE = not (ROOT / "tools/setup").exists()
TESTS = ROOT / "build/tests/bin"
# A bundle has TRL and datasets here, for Python 3.12, since a host with PyTorch often lacks them.
WHEELS = ROOT / "wheels"


def printed_by(*command: str | Path, environment: dict[str, str] | None = None) -> str:
    """Empty if the program is missing or hangs."""
    try:
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def gpu_capabilities() -> list[str]:
    """One for each GPU, such as "9.0"."""
    lines = printed_by("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").splitlines()
    return [line for line in lines if line.replace(".", "").isdigit()]


class Host:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.emulated: bool = arguments.emulated
        self.scratch = scratch
        self.model: str = arguments.model or ""
        self.data: Path | None = arguments.data
        capabilities = ["8.0"] if self.emulated else gpu_capabilities()
        self.gpus = len(capabilities)
        self.half = "fp16" if any(each.startswith("7.") for each in capabilities) else "bf16"  # Turing has no bf16.
        self.peer_device = "cpu" if self.emulated else "cuda"
        self.bin = ROOT / ("build/emulated/bin" if self.emulated else "build/bin")
        self.module = self.bin.parent / "lib/preftune/cuda.so"
        if not self.module.exists() or not (ROOT / "build/env.sh").exists():
            sys.exit(f"{self.module} is missing: run tools/setup --tests")

        # The build environment's own python3 has no PyTorch, so the caller's is looked up first. A link is not
        # followed, because a virtual environment's interpreter is one.
        self.python = str(Path(shutil.which(arguments.python) or arguments.python).absolute())
        os.environ["PREFTUNE_PYTHON"] = self.python
        variables = output_of(built("env", "-0")).split("\0")
        self.environment = dict(variable.split("=", 1) for variable in variables if "=" in variable) | {
            "PREFTUNE_CUDA_MODULE": str(self.module),
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        if WHEELS.exists() and printed_by(self.python, "--version").startswith("Python 3.12."):
            self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(WHEELS), os.environ.get("PYTHONPATH")]))

    def describe(self) -> str:
        revision = ROOT / "build/revision"
        commit = (
            revision.read_text()
            if revision.exists()
            else printed_by("git", "-C", ROOT, "describe", "--always", "--dirty")
        )
        lines = [f"preftune {commit.strip()}, {time.strftime('%F %R UTC', time.gmtime())}"]
        lines.append(f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores")
        libraries = printed_by("ldd", self.module, environment=self.environment).splitlines()
        lines += [line for line in libraries if any(word in line for word in ("cublas", "nccl", "not found"))]
        if self.emulated:
            return "\n".join([*lines, "EMULATED: no GPU was used, and the timings mean nothing."])
        return "\n".join([*lines, printed_by("nvidia-smi"), printed_by("nvidia-smi", "topo", "-m")])
