"""Runs checks within their part's time, so that a hang leaves the other parts theirs, and keeps the report."""

import shlex
import shutil
import subprocess
import sys
import tarfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lib.gpu_check.host import Host
from lib.programs import ROOT

Grade = Literal["ok", "FAILED", "skipped"]
Command = Sequence[object]
TIMED_OUT = (124, -9)  # As `timeout` ends. Its SIGKILL reaches itself too.


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str
    seconds: float

    def lines_with(self, *words: str) -> list[str]:
        return [line.strip() for line in self.output.splitlines() if any(word in line for word in words)]


class Checker:
    def __init__(self, host: Host, out: Path, seconds: float) -> None:
        self.host = host
        self._report, self._profiles = out / "gpu-check.txt", out / "gpu-check-profiles.tar.gz"
        self._deadline = self._part_deadline = time.monotonic() + seconds
        self._part = ""
        self._summary: list[str] = []
        self._counts: Counter[Grade] = Counter()
        self._python_lacks: dict[str, str] = {}
        self._report.write_text(host.describe() + "\n")
        self._profiles.unlink(missing_ok=True)

    def begin_part(self, name: str, share: float) -> None:
        """`share` is of the time that is left."""
        self._part = name
        self._part_deadline = time.monotonic() + (self._deadline - time.monotonic()) * share

    def guarded(self, part: Callable[["Checker"], None]) -> None:
        """A mistake in one part must not cost the others their turn on the GPU."""
        try:
            part(self)
        except Exception as error:
            self.write(traceback.format_exc())
            self.record("FAILED", f"the rest of the part {self._part}: {error!r}")

    def write(self, text: str) -> None:
        """To the report alone."""
        with self._report.open("a") as report:
            print(text, file=report)

    def note(self, text: str) -> None:
        """To the summary, under the last check."""
        self._show(f"{'':10}{text}")

    def record(self, grade: Grade, text: str) -> None:
        self._counts[grade] += 1
        self._show(f"{grade:8} {text}")

    def run(self, name: str, command: Command, share: float = 1) -> Outcome:
        """With `share` of the time that the part has left. The output goes to the report, and no grade is recorded."""
        words, start = [str(word) for word in command], time.monotonic()
        limit = round((self._part_deadline - start) * share)
        self.write(f"\n===== {name}\n$ {shlex.join(words)}")
        if limit < 1:
            return Outcome(TIMED_OUT[0], "", 0)
        # A file, because a pipe would stay open for as long as any stray child lived.
        log = self.host.scratch / "output"
        with log.open("w") as output:
            status = subprocess.run(
                ["timeout", "--kill-after", "3", str(limit), *words],
                cwd=ROOT,
                env=self.host.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                check=False,
            ).returncode
        outcome = Outcome(status, log.read_text(errors="replace"), time.monotonic() - start)
        self.write(outcome.output)
        return outcome

    def grade(self, name: str, outcome: Outcome) -> bool:
        if outcome.status == 0:
            self.record("ok", f"{name} ({outcome.seconds:.0f} s)")
        elif outcome.status in TIMED_OUT:
            remedy = f"raise --seconds, or run --only {self._part}"
            self.record("FAILED", f"{name}: stopped after {outcome.seconds:.0f} s; {remedy}")
        else:
            self.record("FAILED", f"{name}: exit status {outcome.status}")
            for line in outcome.lines_with("error", "Error", "FAIL")[:5]:
                self.note(line[:300])
        return outcome.status == 0

    def check(self, name: str, command: Command, share: float = 1, quote: Sequence[str] = ()) -> bool:
        """The summary also gets the lines of the output that have one of the words in `quote`."""
        outcome = self.run(name, command, share)
        passed = self.grade(name, outcome)
        for line in outcome.lines_with(*quote):
            self.note(line)
        return passed

    def python_has(self, name: str, modules: str) -> bool:
        """Whether Python has these, with a PyTorch for the device. If not, the check `name` is recorded as skipped."""
        if modules not in self._python_lacks:
            probe = f"import {modules}\nfor each in [{modules}]: print(each.__version__, each.__file__)"
            if "torch" in modules and self.host.peer_device == "cuda":
                probe += "\nassert torch.cuda.is_available(), 'PyTorch finds no GPU'"
            outcome = self.run(f"Python's {modules}", [self.host.python, "-c", probe])
            last_line = (outcome.output.strip().splitlines() or ["it did not answer in time"])[-1]
            self._python_lacks[modules] = last_line if outcome.status != 0 else ""
        if reason := self._python_lacks[modules]:
            self.record("skipped", f"{name}: {self.host.python} will not do ({reason}); name another with --python")
        return not reason

    def keep_profile(self, file: Path, name: str) -> None:
        """The archive is written at once, since the host may be taken away at any time."""
        folder = self.host.scratch / "profiles"
        folder.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)
        with tarfile.open(self._profiles, "w:gz", compresslevel=3) as archive:
            archive.add(folder, "gpu-check-profiles")

    def finish(self) -> bool:
        totals = f"{self._counts['ok']} passed, {self._counts['FAILED']} failed, {self._counts['skipped']} skipped"
        self.write("\n".join(["", "===== Summary", *self._summary, totals]))
        print(totals)
        print(f"The report is {self._report}", file=sys.stderr)
        if self._profiles.exists():
            print(f"The profiles are in {self._profiles}", file=sys.stderr)
        return self._counts["FAILED"] == 0

    def _show(self, line: str) -> None:
        self._summary.append(line)
        self.write(line)
        print(line, flush=True)
