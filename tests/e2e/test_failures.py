"""Bad input exits 2 with one message before anything is written, and no failure leaves a rank hanging."""

import os
import signal
import struct
from pathlib import Path

import pytest

from harness import (
    BIN,
    PAIRS,
    RECIPE,
    command,
    copy_model,
    execute,
    read_lines,
    the_error,
    train,
    training,
    write_lines,
)


def with_config(**config):
    return lambda folder: {"model_name_or_path": copy_model(folder / "model", **config)}


def with_file(name, keep):
    def spoil(folder):
        path = copy_model(folder / "model") / name
        if keep is None:
            path.unlink()
        else:
            path.write_bytes(path.read_bytes()[:keep])
        return {"model_name_or_path": path.parent}

    return spoil


def with_rows(*rows):
    return lambda folder: {"dataset_name": write_lines(folder / "rows.jsonl", rows)}


GOOD = read_lines(PAIRS)
BAD_INPUTS = {
    "unknown key": (lambda _: {"learnig_rate": 1}, ["learnig_rate", "learning_rate"]),
    "no model": (lambda folder: {"model_name_or_path": folder / "absent"}, ["absent"]),
    "no weights": (with_file("model.safetensors", None), ["model.safetensors"]),
    "no tokenizer": (with_file("tokenizer.json", None), ["tokenizer.json"]),
    "short weights": (with_file("model.safetensors", 500_000), ["model.safetensors"]),
    "short tokenizer": (with_file("tokenizer.json", 500), ["tokenizer.json"]),
    "short config": (with_file("config.json", 50), ["config.json"]),
    "wrong shape": (with_config(intermediate_size=168), ["gate_proj", "168", "160"]),
    "missing tensor": (with_config(tie_word_embeddings=False), ["lm_head.weight"]),
    "spare tensor": (with_config(num_hidden_layers=1), ["model.layers.1."]),
    "architecture": (with_config(model_type="mamba"), ["mamba", "llama"]),
    "no rows file": (lambda folder: {"dataset_name": folder / "absent.jsonl"}, ["absent.jsonl"]),
    "no rows": (with_rows(), ["rows.jsonl", "no rows"]),
    "last row": (with_rows(*GOOD, {"chosen": "a"}), ["rows.jsonl, line 34", "rejected", "skip_bad_rows"]),
    "held-out row": (lambda folder: {"eval_dataset_name": write_lines(folder / "held", [1])}, ["held, line 1"]),
    "no checkpoint": (lambda folder: {"resume_from_checkpoint": folder / "checkpoint-9"}, ["checkpoint-9"]),
    "nccl on cpus": (lambda _: {"collectives": "nccl"}, ["nccl", "mpi"]),
}


@pytest.mark.parametrize("name", BAD_INPUTS)
def test_bad_input_is_refused_once_by_all_ranks(tmp_path, name):
    spoil, words = BAD_INPUTS[name]
    message = the_error(train(tmp_path / "out", status=2, layout="1x2", **spoil(tmp_path)))
    assert [word for word in words if word not in message] == []
    assert not (tmp_path / "out").exists()


def test_an_output_folder_that_cannot_serve_is_refused(tmp_path):
    model = copy_model(tmp_path / "model")
    assert "not a folder" in the_error(train(model / "config.json/out", status=2))
    assert "which this job reads" in the_error(
        train(model, status=2, model_name_or_path=model, overwrite_output_dir=True)
    )


def test_cuda_without_a_gpu_is_refused_and_auto_says_what_it_chose(tmp_path):
    hidden = ["env", "CUDA_VISIBLE_DEVICES="]
    cuda, auto = (command("train", output_dir=tmp_path, **RECIPE | {"device": device}) for device in ("cuda", "auto"))
    assert "no GPU can be used" in the_error(execute(hidden + cuda, status=2))
    assert "cpu, in fp32 (no GPU" in execute(hidden + auto).stderr


def test_tasks_that_mpi_does_not_join_are_refused():
    done = execute(["env", "SLURM_STEP_NUM_TASKS=4", BIN / "preftune", "train"], status=2)
    assert "--mpi=pmix" in the_error(done)


def test_steps_that_are_not_finite_are_named_and_end_the_run(tmp_path):
    weights = copy_model(tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + struct.pack("<H", 0x7FC0))
    done = train(tmp_path / "out", status=1, layout="2x1", model_name_or_path=weights.parent, max_steps=9)
    assert "step 1 is skipped" in done.stderr
    assert "not finite" in the_error(done)
    assert read_lines(tmp_path / "out/metrics.jsonl")[0]["loss"] is None
    assert not (tmp_path / "out/model.safetensors").exists()


def process_of_rank(rank, output):
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            words, variables = ((folder / name).read_bytes().split(b"\0") for name in ("cmdline", "environ"))
        except OSError:
            continue
        if os.fsencode(output) in words and f"OMPI_COMM_WORLD_RANK={rank}".encode() in variables:
            return int(folder.name)
    raise AssertionError(f"rank {rank} is not running")


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=lambda fault: fault.name)
def test_a_stuck_or_dead_rank_ends_the_job(tmp_path, fault):
    with training(tmp_path, layout="3x1", max_steps=10**6, save_strategy="no", collective_timeout=3) as job:
        os.kill(process_of_rank(2, tmp_path), fault)
        errors = job.communicate(timeout=120)[1]
    assert job.returncode != 0
    if fault == signal.SIGSTOP:
        assert job.returncode == 1
        assert "Not arrived: rank 2 on" in errors
