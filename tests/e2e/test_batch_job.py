"""Where a run starts under jobs/train.sbatch, at its first start and after a requeue. preftune is the real one."""

import re

import pytest

from harness import BIN, ENVIRONMENT, RECIPE, ROOT, checkpoints, execute, read_weights, train, write_scripts

RUN = {"max_steps": 4, "save_steps": 2}
# It stops the job after one step, or in DPO after one batch of the reference pass.
NO_TIME = {"time_limit_minutes": 1e-9}


@pytest.fixture
def sbatch(tmp_path):
    (tmp_path / "bin").mkdir()
    launcher = 'while [ "$1" != sh ]; do shift; done; exec "$@"'
    write_scripts(tmp_path / "bin", {"mpirun": launcher, "scontrol": "", "squeue": ""})

    def start(restarts=0, status=0, recipe=None, **flags):
        """The name of the checkpoint that the job went on from, or None."""
        keys = RECIPE | RUN | {"output_dir": tmp_path / "out"} | (recipe or {})
        (tmp_path / "job.yaml").write_text("".join(f"{key}: {value}\n" for key, value in keys.items()))
        variables = [f"PATH={tmp_path / 'bin'}:{BIN}:{ENVIRONMENT['PATH']}", "SLURM_JOB_ID=12"]
        variables += [f"SLURM_RESTART_COUNT={restarts}"] if restarts else []
        words = [word for key, value in flags.items() for word in (f"--{key}", value)]
        log = execute(["env", *variables, ROOT / "jobs/train.sbatch", tmp_path / "job.yaml", *words], status).stderr
        resumed = re.search(rf"^resuming +{re.escape(str(tmp_path))}/(\S+)", log, re.MULTILINE)
        return resumed and resumed[1]

    return start


def given(place, **keys):
    return {"recipe": keys} if place == "recipe" else keys


def test_a_job_that_says_nothing_goes_on_when_it_is_submitted_again(sbatch):
    assert sbatch(status=75, **NO_TIME) is None
    assert sbatch(overwrite_output_dir="false") == "out/checkpoint-1"


@pytest.mark.parametrize("place", ["flag", "recipe"])
def test_a_named_checkpoint_holds_until_the_job_has_one_of_its_own(tmp_path, sbatch, place):
    train(tmp_path / "first", **RUN)
    keys = given(place, resume_from_checkpoint=tmp_path / "first/checkpoint-2")
    # The job was pre-empted as it started, and has left nothing.
    assert sbatch(restarts=1, status=75, **keys | NO_TIME) == "first/checkpoint-2"
    assert sbatch(restarts=2, **keys) == "out/checkpoint-3"
    assert read_weights(tmp_path / "out") == read_weights(tmp_path / "first")


def test_an_earlier_checkpoint_of_the_same_folder_can_be_named(tmp_path, sbatch):
    train(tmp_path / "out", **RUN)
    keys = {"resume_from_checkpoint": tmp_path / "out/checkpoint-2"}
    assert sbatch(status=75, **keys | NO_TIME) == "out/checkpoint-2"
    assert sbatch(restarts=1, **keys) == "out/checkpoint-3"


@pytest.mark.parametrize("place", ["flag", "recipe"])
def test_a_job_overwrites_the_earlier_run_and_never_its_own(tmp_path, sbatch, place):
    train(tmp_path / "out", **RUN, seed=1)
    keys = given(place, overwrite_output_dir="true")
    assert sbatch(status=75, **keys | NO_TIME) is None
    assert sbatch(restarts=1, **keys) == "out/checkpoint-1"
    train(tmp_path / "unbroken", **RUN)
    assert read_weights(tmp_path / "out") == read_weights(tmp_path / "unbroken")
    assert not list((tmp_path / "out").glob(".checkpoints-before*"))


def test_a_job_that_is_requeued_before_it_has_saved_makes_progress_and_never_resumes_the_earlier_run(tmp_path, sbatch):
    train(tmp_path / "out", **RUN, objective="dpo", seed=1)
    keys = {"objective": "dpo", "overwrite_output_dir": "true", "max_steps": 2}
    # Two jobs score a batch each, and the third takes a step.
    assert [sbatch(restarts, status=75, **keys | NO_TIME) for restarts in range(3)] == [None] * 3
    assert sbatch(restarts=3, **keys) == "out/checkpoint-1"
    assert checkpoints(tmp_path / "out") == [1, 2]
