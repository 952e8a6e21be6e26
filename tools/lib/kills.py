"""Starts a training job, signals it at a chosen moment, and reads from what it left where the signal found it."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from lib.processes import Process, living_processes, send
from lib.runs import CheckError, environment, expect, lines_logged, text_of, wait_until

SECONDS_TO_RUN = 300
# After a signal. It is below collective_timeout, so a job that only the watchdog would end counts as hung.
SECONDS_TO_END = 90


class Moment(Enum):
    START = "start-up"
    REFERENCE = "reference pass"
    STEP = "step"
    SAVE = "save"
    PRUNING = "pruning"
    EXPORT = "export"


class Target(Enum):
    RANK = "a rank"
    LAUNCHER = "the launcher"
    ALL = "the whole job"


# The hidden folder that exists for as long as each of these takes.
STAGING = {
    Moment.EXPORT: re.compile(r"\.model\.partial"),
    Moment.SAVE: re.compile(r"\.checkpoint-\d+\.\w+\.partial"),
    Moment.PRUNING: re.compile(r"\.removed-checkpoint-\d+"),
}


@dataclass(frozen=True)
class Fault:
    moment: Moment
    occurrence: int  # Of a step, a save or a pruning, counted from 1 in this job.
    delay: float  # Seconds after the moment began.
    number: signal.Signals
    target: Target
    rank: int

    def __str__(self) -> str:
        target = f"rank {self.rank}" if self.target is Target.RANK else self.target.value
        return f"{self.number.name} to {target}, {self.delay:.3f} s into {self.moment.value} {self.occurrence}"


def hidden_entries(output: Path) -> set[tuple[str, int]]:
    """Each with its time of change, which tells a folder that is in use from one that an earlier job left."""
    entries = set()
    with contextlib.suppress(FileNotFoundError), os.scandir(output) as listing:
        for entry in listing:
            if entry.name.startswith("."):
                with contextlib.suppress(FileNotFoundError):
                    entries.add((entry.name, entry.stat().st_ctime_ns))
    return entries


class Job:
    """A command and all that it starts, which share a session."""

    def __init__(self, process: subprocess.Popen[bytes], output: Path, log: Path, left_before: set[tuple[str, int]]):
        self._process, self._output, self._log, self._left_before = process, output, log, left_before

    def log(self) -> str:
        return text_of(self._log)

    def is_training(self) -> bool:
        return self._has_said("training ")

    def _has_said(self, start: str) -> bool:
        return f"\n{start}" in self.log()

    def members(self) -> list[Process]:
        return [process for process in living_processes() if process.session == self._process.pid]

    def _staged(self, moment: Moment) -> set[str]:
        fresh = hidden_entries(self._output) - self._left_before
        return {name for name, _ in fresh if STAGING[moment].fullmatch(name)}

    def _has_ended(self) -> bool:
        return self._process.poll() is not None

    def _watch(self) -> Iterator[None]:
        """Yields often enough to see a save of a tiny model, for as long as the job runs."""
        deadline = time.monotonic() + SECONDS_TO_RUN
        while not self._has_ended():
            expect(time.monotonic() < deadline, f"the job was still running after {SECONDS_TO_RUN} s")
            yield
            time.sleep(0.001)

    def _await_moment(self, fault: Fault) -> None:
        """Returns at the export at the latest, so that a job with fewer saves ahead of it is still struck."""
        first_line, seen, staged = lines_logged(self._output), 0, set[str]()
        for _ in self._watch():
            if fault.moment in STAGING:
                before, staged = staged, self._staged(fault.moment)
                seen += len(staged - before)
            elif fault.moment is Moment.STEP:
                seen = lines_logged(self._output) - first_line
            elif self._has_said("reference ") or self._has_said("step "):
                return
            if seen >= fault.occurrence or self._staged(Moment.EXPORT):
                return

    def _targets(self, fault: Fault) -> list[int]:
        members = self.members()
        if fault.target is Target.ALL:
            return [process.pid for process in sorted(members, key=lambda process: process.rank() is None)]
        ranks = [process.pid for process in members if process.name == "preftune" and process.rank() == fault.rank]
        return ranks if fault.target is Target.RANK and ranks else [self._process.pid]

    def strike(self, fault: Fault) -> bool:
        """Returns whether the signal was sent before the job had ended."""
        if fault.moment is Moment.START:
            time.sleep(fault.delay)
            targets = self._targets(fault)
        else:
            wait_until(lambda: self.is_training() or self._has_ended(), "start-up", SECONDS_TO_RUN, pause=0.005)
            targets = self._targets(fault)  # Finding them takes longer than some moments last.
            self._await_moment(fault)
            time.sleep(fault.delay)
        return not self._has_ended() and send(targets, fault.number) > 0

    def wait(self, seconds: float) -> int:
        """Returns the exit status, once no process of the job is left."""
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise CheckError(f"the job had not ended after {seconds} s") from None
        wait_until(lambda: not self.members(), "ranks that outlived their launcher", SECONDS_TO_END)
        return status

    def ended_in(self) -> Moment:
        """By what is on the disk and in the log, whatever the fault was aimed at."""
        if not self.is_training():
            return Moment.START
        for moment in STAGING:
            if self._staged(moment):
                return moment
        return Moment.REFERENCE if self._has_said("reference ") and not self._has_said("step ") else Moment.STEP


@contextlib.contextmanager
def started(command: list[str], output: Path, log: Path) -> Iterator[Job]:
    left_before = hidden_entries(output)
    with (
        log.open("w") as file,
        subprocess.Popen(
            command,
            env=environment(log.parent),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        ) as process,
    ):
        job = Job(process, output, log, left_before)
        try:
            yield job
        finally:
            send((member.pid for member in job.members()), signal.SIGKILL)
