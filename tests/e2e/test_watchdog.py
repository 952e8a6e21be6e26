"""A job that hangs ends with status 1 and a diagnosis, and one that is only slow goes on."""

import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest

from harness import (
    BIN,
    ENVIRONMENT,
    MODEL,
    ON_EMULATOR,
    PAIRS,
    PLAIN_TEMPLATE,
    RECIPE,
    checkpoints,
    command,
    execute,
    merge,
    read_lines,
    the_error,
    training,
    write_lines,
)
from online import tune
from unlike_ranks import HOST, needs_emulator, process_of_rank, side_by_side

TIMEOUT = 3
ENDLESS = {"max_steps": 10**6, "save_strategy": "no", "collective_timeout": TIMEOUT}
SHORT_ROWS = {"global_batch_size": 2, "max_length": 16, "max_prompt_length": 8}
SILENT = f"on {HOST}, no sign of life"


def diagnosis_of(job):
    errors = job.communicate(timeout=120)[1]
    assert job.returncode == 1, errors
    return the_error(subprocess.CompletedProcess(job.args, 1, "", errors))


def assert_last_checkpoint_is_whole(output):
    merge(output / f"checkpoint-{checkpoints(output)[-1]}", output / "merged")


@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_rank_that_stops_in_a_step_is_named(tmp_path, rank):
    with training(tmp_path, layout="3x1", **ENDLESS) as job:
        os.kill(process_of_rank(rank, tmp_path), signal.SIGSTOP)
        assert re.search(rf"waited \d+ s in an? .*Not arrived: rank {rank} {SILENT}", diagnosis_of(job))


def test_a_dead_rank_ends_the_job(tmp_path):
    with training(tmp_path, layout="3x1", **ENDLESS) as job:
        os.kill(process_of_rank(2, tmp_path), signal.SIGKILL)
        job.communicate(timeout=120)
    assert job.returncode != 0


@pytest.mark.slow
def test_a_rank_that_stops_in_an_evaluation_is_named(tmp_path):
    rows, output = write_lines(tmp_path / "held.jsonl", read_lines(PAIRS) * 300), tmp_path / "out"
    with training(output, layout="2x1", eval_dataset_name=rows, eval_strategy="steps", eval_steps=1, **ENDLESS) as job:
        time.sleep(0.5)
        os.kill(process_of_rank(1, output), signal.SIGSTOP)
        assert f"(evaluating at step 1). Not arrived: rank 1 {SILENT}" in diagnosis_of(job)
    assert len(read_lines(output / "metrics.jsonl")) == 1


def test_a_rank_that_stops_in_a_save_is_named_and_the_checkpoint_before_is_whole(tmp_path):
    with training(tmp_path, layout="2x1", **ENDLESS | {"save_strategy": "steps", "save_steps": 1}) as job:
        rank = process_of_rank(1, tmp_path)
        while True:
            assert job.poll() is None
            if (tmp_path / "checkpoint-1").exists() and any(tmp_path.glob(".checkpoint-*partial*")):
                os.kill(rank, signal.SIGSTOP)
                time.sleep(0.3)
                if any(tmp_path.glob(".checkpoint-*partial*")):
                    break
                os.kill(rank, signal.SIGCONT)
            time.sleep(0.002)
        assert f"rank 1 {SILENT}" in diagnosis_of(job)
    assert_last_checkpoint_is_whole(tmp_path)


@contextmanager
def loading(tmp_path):
    """A job of two ranks that read their chat templates from pipes. The first has had all of its own."""
    words = command(
        "train", output_dir=tmp_path / "out", chat_template="template", collective_timeout=TIMEOUT, **RECIPE
    )
    for rank in "01":
        (tmp_path / rank).mkdir()
        os.mkfifo(tmp_path / rank / "template")
    words = side_by_side(*(["-wdir", tmp_path / rank, *words] for rank in "01"))
    with subprocess.Popen(words, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as job:
        try:
            template = PLAIN_TEMPLATE.read_bytes()
            (tmp_path / "0/template").write_bytes(template)
            with (tmp_path / "1/template").open("wb", buffering=0) as pipe:
                yield job, pipe, template
        finally:
            job.terminate()


def test_a_rank_whose_file_never_comes_is_named_with_the_file(tmp_path):
    with loading(tmp_path) as (job, _, _):
        assert f"Not arrived: rank 1 on {HOST}, stuck reading {tmp_path}/1/template" in diagnosis_of(job)


@pytest.mark.slow
def test_a_rank_that_stops_while_loading_is_named(tmp_path):
    with loading(tmp_path) as (job, _, _):
        os.kill(process_of_rank(1, tmp_path / "out"), signal.SIGSTOP)
        assert re.search(f"in a barrier of all ranks.*Not arrived: rank 1 {SILENT}", diagnosis_of(job))


def test_a_rank_that_loads_slowly_is_waited_for(tmp_path):
    with loading(tmp_path) as (job, pipe, template):
        for byte in template[:20]:
            pipe.write(bytes([byte]))
            time.sleep(TIMEOUT / 10)
        pipe.write(template[20:])
        pipe.close()
        errors = job.communicate(timeout=120)[1]
    assert job.returncode == 0, errors


@pytest.mark.slow
def test_a_job_may_wait_for_its_user_and_be_suspended(tmp_path):
    (tmp_path / "model").symlink_to(MODEL)
    options = {"model_name_or_path": tmp_path / "model", "max_new_tokens": 1, "collective_timeout": TIMEOUT}
    words, pipes = (
        command("generate", "2x1", device="cpu", **options),
        dict.fromkeys(["stdin", "stdout"], subprocess.PIPE),
    )
    with subprocess.Popen(words, env=ENVIRONMENT, text=True, bufsize=1, **pipes) as job:

        def ask():
            job.stdin.write('{"prompt": "a"}\n')
            assert "completion" in job.stdout.readline()

        ask()
        ranks = [process_of_rank(rank, tmp_path / "model") for rank in (0, 1)]
        for order in (signal.SIGSTOP, signal.SIGCONT):
            for rank in ranks:
                os.kill(rank, order)
            time.sleep(2 * TIMEOUT)
        ask()
    assert job.returncode == 0


@pytest.mark.slow
def test_a_suspension_does_not_count_against_a_reward_program(tmp_path):
    suspends = "read s; kill -STOP $PPID; sleep 6; kill -CONT $PPID; sleep 0.5; echo 1; while read s; do echo 1; done"
    tune(tmp_path, "ppo", reward_command=suspends, reward_workers=1, reward_timeout=5, max_steps=1)


@pytest.mark.slow
def test_a_rank_that_never_starts_mpi_ends_the_job():
    done = execute(side_by_side([BIN / "preftune", "doctor", "--collective_timeout", 1], ["sleep", 500]), status=1)
    assert f"rank 0 on {HOST} waited 15 s in MPI_Init" in the_error(done)


def train_with_nccl_fault(output, fault):
    options = RECIPE | ON_EMULATOR | SHORT_ROWS | ENDLESS | {"save_strategy": "steps", "save_steps": 1}
    words = command("train", output_dir=output, tensor_parallel_size=1, zero_stage=0, **options)
    return execute(side_by_side(words, ["env", f"PREFTUNE_EMULATOR_NCCL={fault}", *words]), status=1)


@needs_emulator
def test_an_nccl_error_is_reported_by_its_rank(tmp_path):
    message = the_error(train_with_nccl_fault(tmp_path, "error=20"))
    assert re.search(rf"on rank 1 \({HOST}\): an NCCL .* failed: .*the emulated network has failed", message)
    assert_last_checkpoint_is_whole(tmp_path)


@needs_emulator
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("hang", "NCCL's start-up of the data group"),
        pytest.param("stall=7", "an NCCL all-reduce of the data group", marks=pytest.mark.slow),
        ("wrong", "an all-reduce among 2 ranks gave a wrong result"),
    ],
)
def test_nccl_that_hangs_or_sums_wrongly_ends_the_job(tmp_path, fault, words):
    assert words in the_error(train_with_nccl_fault(tmp_path, fault))


@needs_emulator
def test_the_only_rank_does_not_wait_for_ever_for_its_gpu(tmp_path):
    words = command("train", output_dir=tmp_path, **RECIPE | ON_EMULATOR | {"collective_timeout": 1})
    message = the_error(execute(["env", "PREFTUNE_EMULATOR_FAULT=hang", *words], status=1))
    assert f"rank 0 on {HOST}, waiting for its GPU" in message
