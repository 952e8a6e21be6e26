"""Runs clang-tidy over source files in parallel, each once and as the host compiler sees it.

CMake lists a .cu file twice, for nvcc and for the emulator. Only the second entry is one that clang can follow.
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

Entry = dict[str, str]


def compiler_of(entry: Entry) -> str:
    return next(word for word in shlex.split(entry["command"]) if Path(word).name != "ccache")


def one_for_each_file(entry: Entry) -> list[Entry]:
    batch = entry["file"]
    if Path(batch).parent.name != "Unity":
        return [entry]
    files = re.findall(r'^#include "(.*)"$', Path(batch).read_text(), re.MULTILINE)
    return [entry | {"file": file, "command": entry["command"].replace(batch, file)} for file in files]


def host_entries() -> dict[Path, Entry]:
    listed: list[Entry] = json.loads(Path("build/compile_commands.json").read_text())
    entries = [entry for batch in listed for entry in one_for_each_file(batch)]
    return {Path(entry["file"]).resolve(): entry for entry in entries if Path(compiler_of(entry)).name != "nvcc"}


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
    flags += [f"-idirafter{folder.strip()}" for folder in searched.strip().splitlines()]
    return [f"--extra-arg={flag}" for flag in flags]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", nargs="+", type=Path)
    arguments = parser.parse_args()
    entries = host_entries()

    with tempfile.TemporaryDirectory() as database:
        Path(database, "compile_commands.json").write_text(json.dumps(list(entries.values())))

        def is_clean(file: Path) -> bool:
            entry = entries.get(file.resolve())
            if entry is None:
                print(f"{file}: no CMake target compiles this file with the host compiler", flush=True)
                return False
            command = ["clang-tidy", "-p", database, "--quiet", *toolchain_flags(compiler_of(entry)), entry["file"]]
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
            if done.returncode != 0:
                print(done.stdout, end="", flush=True)
            return done.returncode == 0

        with ThreadPoolExecutor(arguments.jobs) as pool:
            return 0 if all(list(pool.map(is_clean, arguments.files))) else 1


if __name__ == "__main__":
    sys.exit(main())
