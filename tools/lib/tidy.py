"""Runs clang-tidy over source files in parallel, each once and as the host compiler sees it.

CMake lists a .cu file twice, for nvcc and for the emulator. Only the second entry is one that clang can follow.
Files that CMake compiles as one batch are first read as one text, which parses their headers once. Only if that has a
finding are they read one by one. It is their text and not CMake's list of includes, since some checks skip what is
included.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Unit(NamedTuple):
    """The files of one run of the compiler, and its command without them."""

    files: list[Path]
    compiler: str
    flags: list[str]
    directory: str


def host_units() -> list[Unit]:
    units = []
    for entry in json.loads(Path("build/compile_commands.json").read_text()):
        compiler, *flags = (word for word in shlex.split(entry["command"]) if Path(word).name != "ccache")
        files = [entry["file"]]
        if Path(entry["file"]).parent.name == "Unity":
            files = re.findall(r'^#include "(.*)"$', Path(entry["file"]).read_text(), re.MULTILINE)
        if Path(compiler).name != "nvcc":
            flags.remove(entry["file"])
            units.append(Unit([Path(file).resolve() for file in files], compiler, flags, entry["directory"]))
    return units


@cache
def toolchain_flags(compiler: str) -> list[str]:
    """Points clang at the standard library and system headers that this GCC uses."""

    def ask(*question: str) -> str:
        return subprocess.check_output([compiler, *question], stderr=subprocess.STDOUT, text=True).strip()

    gcc = Path(ask("-print-libgcc-file-name")).parent
    flags = [f"--gcc-install-dir={gcc}", "-Wno-error", "-Wno-unknown-warning-option"]
    if sysroot := ask("-print-sysroot"):
        flags.append(f"--sysroot={sysroot}")
    # CMake leaves out the folders that GCC searches by itself. They go last, so that clang keeps its own intrinsics.
    searched = ask("-xc", "-E", "-v", os.devnull).split("<...> search starts here:")[1].split("End of search")[0]
    return flags + [f"-idirafter{folder.strip()}" for folder in searched.strip().splitlines()]


def findings_in(file: Path, unit: Unit) -> str:
    flags = [*unit.flags, *toolchain_flags(unit.compiler), f"-iquote{unit.files[0].parent}"]
    with tempfile.TemporaryDirectory() as database:
        entry = {"directory": unit.directory, "file": str(file), "arguments": [unit.compiler, *flags, str(file)]}
        Path(database, "compile_commands.json").write_text(json.dumps([entry]))
        command = ["clang-tidy", "-p", database, "--quiet", "--config-file=.clang-tidy", str(file)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    return "" if done.returncode == 0 else done.stdout or f"{file}: clang-tidy ended with {done.returncode}\n"


def joined(files: list[Path]) -> str:
    """An include that an earlier file has is left out, so only one that a file repeats counts as a duplicate."""
    lines: list[str] = []
    for file in files:
        earlier = {line for line in lines if line.startswith("#include ")}
        lines += [line for line in file.read_text().splitlines() if line not in earlier]
    return "\n".join(lines) + "\n"


def is_clean(unit: Unit) -> bool:
    if len(unit.files) > 1:
        with tempfile.TemporaryDirectory() as folder:
            batch = Path(folder, "batch.cpp")
            batch.write_text(joined(unit.files))
            if not findings_in(batch, unit):
                return True
    findings = "".join(findings_in(file, unit) for file in unit.files)
    print(findings, end="", flush=True)
    return not findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", nargs="+", type=Path)
    arguments = parser.parse_args()

    left = {file.resolve() for file in arguments.files}
    units = []
    for unit in host_units():
        if files := [file for file in unit.files if file in left]:
            units.append(unit._replace(files=files))
            left -= set(files)
    for file in sorted(left):
        print(f"{file}: no CMake target compiles this file with the host compiler", flush=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        return 0 if all(list(pool.map(is_clean, units))) and not left else 1


if __name__ == "__main__":
    sys.exit(main())
