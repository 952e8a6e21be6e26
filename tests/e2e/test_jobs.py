"""The scripts in jobs/, with stand-ins for Slurm, the launchers and preftune. tools/check-slurm uses the real ones."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from harness import ROOT, write_scripts

LAUNCHER = 'while [ "$1" != sh ]; do shift; done; exec "$@"'
STAND_INS = {"mpirun": LAUNCHER, "srun": LAUNCHER, "scontrol": "", "squeue": "echo 1800000000", "preftune": ""}
# Takes a while to set its handler, and then waits to be stopped. A shell could not, once the signal is ignored.
SLOW_TO_LISTEN = f"""exec {sys.executable} -S -c 'import os, signal, sys, time
open(os.environ["CALLS"] + ".begun", "w").close()
time.sleep(0.8)
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(75))
time.sleep(60)'"""
REQUEUE = "scontrol requeue 12"


class Batch:
    """Runs a copy of a script from another folder, as sbatch does. Each stand-in records its call."""

    def __init__(self, folder, script="train", words=("my recipe.yaml",), variables=None, **stand_ins):
        self.calls_file = folder / "calls"
        self.calls_file.touch()
        bodies = STAND_INS | stand_ins
        write_scripts(folder, {name: f'echo "{name} $*" >>"$CALLS"\n{body}' for name, body in bodies.items()})
        ours = {"PATH": f"{folder}:{os.defpath}", "CALLS": str(self.calls_file), "SLURM_JOB_ID": "12"}
        self.process = subprocess.Popen(
            [shutil.copy(ROOT / f"jobs/{script}.sbatch", folder / "slurm_script"), *words],
            env=ours | (variables or {}),
            cwd=folder if script in ("train", "merge") else ROOT,
            stdout=subprocess.PIPE,
            text=True,
        )

    def signal_once_begun(self, number):
        while not self.calls_file.with_suffix(".begun").exists():
            assert self.process.poll() is None
            time.sleep(0.02)
        self.process.send_signal(number)
        return self

    def finish(self):
        """The exit status, and the calls."""
        self.output = self.process.communicate(timeout=120)[0]
        return self.process.returncode, self.calls_file.read_text().splitlines()


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (75, True), (143, False)])
def test_the_status_is_kept_and_only_a_stop_on_request_requeues(tmp_path, status, requeued):
    ended, calls = Batch(tmp_path, preftune=f"exit {status}").finish()
    assert (ended, REQUEUE in calls) == (status, requeued)
    assert "preftune train my recipe.yaml" in calls


@pytest.mark.parametrize("launcher", ["mpirun", "srun"])
def test_a_warning_that_comes_before_the_program_listens_neither_kills_it_nor_is_lost(tmp_path, launcher):
    batch = Batch(tmp_path, variables={"PREFTUNE_LAUNCHER": launcher}, preftune=SLOW_TO_LISTEN)
    status, calls = batch.signal_once_begun(signal.SIGUSR1).finish()
    assert status == 75
    assert [call.split()[0] for call in calls] == ["squeue", launcher, "preftune", "scontrol"]


def test_a_cancelled_job_saves_and_is_not_requeued(tmp_path):
    status, calls = Batch(tmp_path, preftune=SLOW_TO_LISTEN).signal_once_begun(signal.SIGTERM).finish()
    assert (status, REQUEUE in calls) == (75, False)


@pytest.mark.parametrize(("squeue", "seen"), [("echo 1800000000", "1800000000"), ("echo NONE", ""), ("exit 1", "5")])
def test_the_program_is_told_when_the_allocation_ends(tmp_path, squeue, seen):
    batch = Batch(tmp_path, variables={"SLURM_JOB_END_TIME": "5"}, squeue=squeue, preftune='echo "$SLURM_JOB_END_TIME"')
    assert batch.finish()[0] == 0
    assert batch.output.strip() == seen


@pytest.mark.parametrize(("left", "nodes", "stops"), [(600, 1, False), (1200, 4, False), (3, 1, True)])
def test_a_short_limit_is_used_and_the_stop_comes_before_it(tmp_path, left, nodes, stops):
    program = SLOW_TO_LISTEN if stops else SLOW_TO_LISTEN.replace("sleep(60)", "sleep(2.5)")
    variables = {"SLURM_JOB_NUM_NODES": str(nodes)}
    batch = Batch(tmp_path, variables=variables, squeue=f"echo $(($(date +%s) + {left}))", preftune=program)
    status, calls = batch.finish()
    assert (status, REQUEUE in calls) == ((75, True) if stops else (0, False))


# By `preftune plan` of each script's recipe. A background save needs 12 bytes of host memory for each.
TRAINED_PARAMETERS = {
    "gemma2-27b-qlora-orpo": 228_360_192,
    "llama3-70b-dpo": 70_553_706_496,
    "llama3-8b-qlora-orpo": 41_943_040,
    "mistral-7b-orpo": 7_241_732_096,
    "qwen3-4b-long-sft": 4_022_468_096,
}


def requests_of(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)", script.read_text(), re.MULTILINE))


@pytest.mark.parametrize("script", sorted(ROOT.glob("jobs/*.sbatch")), ids=lambda script: script.stem)
def test_a_script_asks_for_the_host_memory_of_its_job_and_for_no_signal_at_a_fixed_time(script):
    requests = requests_of(script)
    assert "signal" not in requests
    ranks = int(requests.get("ntasks-per-node", 1))
    needed = ranks * 4 * 2**30 + 12 * TRAINED_PARAMETERS.get(script.stem, 0) / int(requests["nodes"])
    assert int(requests["mem"].removesuffix("G")) * 2**30 * 7 / 8 >= needed


def test_a_task_of_an_array_requeues_only_itself(tmp_path):
    task = {"SLURM_ARRAY_JOB_ID": "12", "SLURM_ARRAY_TASK_ID": "3"}
    assert Batch(tmp_path, variables=task, preftune="exit 75").finish()[1][-1] == "scontrol requeue 12_3"


@pytest.mark.slow
def test_an_mpirun_that_outlives_its_ranks_is_killed(tmp_path):
    hangs = LAUNCHER.replace('exec "$@"', '"$@"; exec sleep 100')
    status, calls = Batch(tmp_path, mpirun=hangs, preftune="sleep 3; exit 1").finish()
    assert (status, REQUEUE in calls) == (128 + signal.SIGKILL, False)


@pytest.mark.slow
def test_a_rank_that_becomes_another_program_is_not_taken_for_gone(tmp_path):
    """As when `preftune` is a script that starts a container."""
    waits = LAUNCHER.replace('exec "$@"', '"$@"; exit')
    assert Batch(tmp_path, mpirun=waits, preftune="sleep 2; exec sleep 24").finish()[0] == 0


def test_the_script_for_several_nodes_trains_as_that_for_one(tmp_path):
    status, calls = Batch(tmp_path, "train-multinode", ["r.yaml", "--beta", "1"], preftune="exit 75").finish()
    assert (status, calls[-2:]) == (75, ["preftune train r.yaml --beta 1", REQUEUE])


def test_a_merge_is_one_process_with_its_own_status(tmp_path):
    batch = Batch(tmp_path, "merge", ["from", "to", "--merge_lora"], **{"preftune-merge": "exit 2"})
    assert batch.finish() == (2, ["preftune-merge from to --merge_lora"])


@pytest.mark.parametrize(
    "usage", [{"words": []}, {"script": "merge", "words": []}, {"variables": {"PREFTUNE_LAUNCHER": "ssh"}}], ids=str
)
def test_bad_usage_starts_nothing(tmp_path, usage):
    assert Batch(tmp_path, **usage).finish() == (2, [])
