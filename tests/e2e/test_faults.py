"""A disk that is full or read-only, and a damaged checkpoint: the cause is named, and the run is not lost."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import RECIPE, command, execute, flip_a_byte, merge, read_weights, steps_of, the_error

# The reward program is the one place where a test can act at a known point of a run: after the checks at its start,
# and before its next save. At its first sample it runs $FAULT.
REWARD = """import os, sys
for i, line in enumerate(sys.stdin):
    if i == 0: os.system(os.environ.get('FAULT', ''))
    print(sum(line.encode()) % 7, flush=True)"""
RUN = RECIPE | {
    "objective": "grpo",
    "reward_command": shlex.join([sys.executable, "-S", "-c", REWARD]),
    "global_batch_size": 4,
    "num_generations": 2,
    "max_prompt_length": 8,
    "max_completion_length": 4,
    "save_steps": 1,
    "tensor_parallel_size": 1,
    "resume_from_checkpoint": "auto",
}
MIB = 2**20


def train(output, status=0, before=(), fault="", layout="2x1", **options):
    words = command("train", layout=layout, output_dir=output, **RUN | options)
    return execute([*before, "env", f"FAULT={fault}", *words], status)


def works(*words):
    return shutil.which(words[0]) and subprocess.run(words, capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder)
    return folder


def before_the_last_step(unbroken, folder):
    shutil.copytree(unbroken, folder, ignore=shutil.ignore_patterns("checkpoint-3", "model.safetensors"))
    return folder


def assert_nothing_is_lost(folder):
    """What failed has not got its name, and what was there is whole."""
    assert sorted(path.name for path in folder.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]
    assert not (folder / "model.safetensors").exists()
    merge(folder / "checkpoint-2", "--check")


def assert_same_bits(folder, unbroken):
    assert read_weights(folder) == read_weights(unbroken)
    assert steps_of(folder) == steps_of(unbroken)


@dataclass
class SmallDisk:
    """A tmpfs in a mount namespace, which `enter` joins. From outside, `view` shows the folder `output`."""

    output: Path
    view: Path
    enter: list

    def fill(self):
        """A line of shell that leaves room for the logs, and for no shard or model."""
        filler = shlex.quote(str(self.output.with_name("filler")))
        return f"cat /dev/zero >{filler} 2>/dev/null; truncate --size=-100K {filler}"

    def empty(self):
        self.view.with_name("filler").unlink()


@pytest.fixture
def disk(tmp_path):
    as_root = os.geteuid() == 0
    mount = ["unshare", "--mount", *([] if as_root else ["--map-root-user"]), "sh", "-c"]
    line = f'mount -t tmpfs -o size={64 * MIB} small "$0"'
    if not works(*mount, line, tmp_path):
        pytest.skip("this user may not make a mount namespace")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*mount, f"{line} && echo && cat", tmp_path], **pipes) as holder:
        assert holder.stdout.readline()
        enter = [
            "nsenter",
            f"--target={holder.pid}",
            "--mount",
            *([] if as_root else ["--user", "--preserve-credentials"]),
        ]
        yield SmallDisk(tmp_path / "run", Path(f"/proc/{holder.pid}/root{tmp_path}/run"), enter)


@pytest.fixture
def bound_by_modes():
    """What a command needs before it for chmod to bind it, which otherwise root is not."""
    if os.geteuid() != 0:
        return []
    before = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if not works(*before, "true"):
        pytest.skip("root cannot give up its right to write everywhere")
    return before


def test_a_disk_that_is_full_at_the_start_is_refused_before_the_first_step(disk, unbroken):
    before_the_last_step(unbroken, disk.view)
    execute([*disk.enter, "sh", "-c", disk.fill()])
    done = train(disk.output, status=2, before=disk.enter)
    assert str(disk.output) in the_error(done)
    assert "free" in the_error(done)
    assert "step 3" not in done.stderr
    assert_nothing_is_lost(disk.view)


def test_the_room_for_the_model_is_counted_in_fp32_and_beside_a_run_that_is_replaced(disk, unbroken):
    """The model takes 1.3 MiB in fp32, and a checkpoint three times that."""
    shutil.copytree(unbroken, disk.view)
    execute([*disk.enter, "sh", "-c", disk.fill().replace("-100K", "-1000K")])
    options = {"before": disk.enter, "overwrite_output_dir": True, "resume_from_checkpoint": None, "layout": "1x1"}
    assert "earlier run stays" in the_error(train(disk.output, status=2, **options))
    assert "in fp32" in the_error(train(disk.output, status=2, save_strategy="no", save_dtype=None, **options))
    assert_same_bits(disk.view, unbroken)
    train(disk.output, save_strategy="no", save_dtype="bf16", **options)


def test_the_room_for_the_best_checkpoint_is_counted_beside_the_newest(disk):
    """There is room for two checkpoints of 3.9 MiB and the model, but not for three."""
    execute([*disk.enter, "sh", "-c", disk.fill().replace("-100K", "-10000K")])
    options = {"before": disk.enter, "layout": "1x1", "save_total_limit": 1, "eval_fraction": 2, "eval_steps": 1}
    assert "free" in the_error(train(disk.output, status=2, load_best_model_at_end=True, **options))
    train(disk.output, **options)


WRITES = {"checkpoint": ({}, "checkpoint-3"), "model": ({"save_strategy": "no"}, "model.safetensors")}


@pytest.mark.parametrize("write", WRITES)
def test_a_disk_that_fills_up_ends_the_run_which_goes_on_once_there_is_room(disk, unbroken, write):
    options, named = WRITES[write]
    before_the_last_step(unbroken, disk.view)
    message = the_error(train(disk.output, status=1, before=disk.enter, fault=disk.fill(), **options))
    assert named in message
    assert "No space left on device" in message
    assert_nothing_is_lost(disk.view)
    disk.empty()
    train(disk.output, before=disk.enter)
    assert_same_bits(disk.view, unbroken)


@pytest.mark.parametrize("write", WRITES)
def test_a_limit_on_file_sizes_ends_the_run_as_a_full_disk_does(tmp_path, unbroken, write):
    """It needs no privilege. There is one rank, since MPI's shared memory is a file too."""
    options, named = WRITES[write]
    folder = before_the_last_step(unbroken, tmp_path / "run")
    message = the_error(train(folder, status=1, before=["prlimit", f"--fsize={MIB}"], layout="1x1", **options))
    assert named in message
    assert "File too large" in message
    assert_nothing_is_lost(folder)


@pytest.mark.parametrize(("from_the_start", "status"), [(True, 2), (False, 1)])
def test_a_read_only_folder_is_named(tmp_path, unbroken, bound_by_modes, from_the_start, status):
    folder = before_the_last_step(unbroken, tmp_path / "run")
    folder.chmod(0o555 if from_the_start else 0o755)
    try:
        message = the_error(train(folder, status, bound_by_modes, fault=shlex.join(["chmod", "555", str(folder)])))
    finally:
        folder.chmod(0o755)
    assert str(folder) in message
    assert "Permission denied" in message
    assert_nothing_is_lost(folder)


# test_resume.py flips a byte of a shard.
DAMAGE = {
    "flipped": ("manifest.json", flip_a_byte, "damaged"),
    "truncated": ("rank-00001.h5", lambda file: os.truncate(file, file.stat().st_size - 1), "bytes"),
    "missing": ("rank-00001.h5", Path.unlink, "missing"),
    "foreign": (
        "rank-00001.h5",
        lambda file: shutil.copy(file.parents[1] / "checkpoint-1" / file.name, file),
        "another",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_refused_by_name_and_auto_takes_the_one_before(tmp_path, unbroken, damage):
    name, spoil, cause = DAMAGE[damage]
    folder = before_the_last_step(unbroken, tmp_path / "run")
    file = folder / "checkpoint-2" / name
    spoil(file)
    message = the_error(train(folder, status=2, layout="1x1", resume_from_checkpoint=file.parent))
    assert str(file) in message
    assert cause in message.replace(str(file), "")
    merge(folder / "checkpoint-1", "--check")

    log = train(folder).stderr.splitlines()
    assert [line for line in log if "warning: skipping" in line and str(file) in line]
    assert [line for line in log if line.startswith("resuming") and "checkpoint-1" in line]
    assert_same_bits(folder, unbroken)
