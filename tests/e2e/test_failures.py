"""Bad input exits 2 with one message before anything is written, and no failure leaves a rank hanging."""

import re
import shutil
import struct

import pytest

from harness import (
    BIN,
    ON_EMULATOR,
    PAIRS,
    PLAIN_TEMPLATE,
    RECIPE,
    command,
    copy_model,
    execute,
    read_lines,
    the_error,
    train,
    write_lines,
)
from unlike_ranks import HOST, needs_emulator, side_by_side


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


def train_words(tmp_path, **options):
    return command("train", output_dir=tmp_path / "out", **RECIPE | options)


def refusal_of(tmp_path, *ranks):
    message = the_error(execute(side_by_side(*ranks), status=2))
    assert not (tmp_path / "out").exists()
    return message


def test_ranks_with_another_recipe_are_named(tmp_path):
    usual, other = train_words(tmp_path), train_words(tmp_path, max_steps=4)
    assert f'for ranks 1, 3 on {HOST}, max_steps is "4", not "3"' in refusal_of(tmp_path, usual, other, usual, other)


def test_a_rank_with_another_build_is_named(tmp_path):
    program = bytearray((BIN / "preftune").read_bytes())
    program[program.index(b"\3\0\0\0GNU\0") + 8] ^= 1
    (tmp_path / "preftune").write_bytes(program)
    (tmp_path / "preftune").chmod(0o755)
    message = refusal_of(tmp_path, train_words(tmp_path), train_words(tmp_path, folder=tmp_path))
    assert f"for rank 1 on {HOST}, the build id is" in message


def test_a_rank_that_sees_other_files_is_named(tmp_path):
    (copy_model(tmp_path / "0/model") / "notes.json").write_text("{}")
    weights = copy_model(tmp_path / "1/model", rms_norm_eps=0.5) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\1\1")
    for rank in "01":
        (tmp_path / rank / "model/additional_chat_templates").mkdir()
        (tmp_path / rank / "model/additional_chat_templates/tool_use.jinja").write_text(rank)
    words = train_words(tmp_path, model_name_or_path="model")
    message = refusal_of(tmp_path, *(["-wdir", tmp_path / rank, *words] for rank in "01"))
    assert f"for rank 1 on {HOST}, config.json is" in message
    assert re.findall(r"(\S+) is [\d,]+ bytes", message) == ["config.json", "model.safetensors", "tool_use.jinja"]


def test_all_ranks_take_the_commit_that_the_first_finds(tmp_path):
    def rank_with(commit):
        repository = tmp_path / commit / "models--owner--model"
        shutil.copy(PLAIN_TEMPLATE, copy_model(repository / "snapshots" / commit) / "chat_template.jinja")
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        words = train_words(tmp_path, model_name_or_path="owner/model")
        return ["env", f"HF_HUB_CACHE={repository.parent}", "HF_HUB_OFFLINE=1", *words]

    new, old = "a" * 40, "b" * 40
    ranks = rank_with(new), rank_with(old)
    assert f"lacks some or all of its revision {new}" in refusal_of(tmp_path, *ranks)
    shutil.copytree(tmp_path / new, tmp_path / old, ignore=shutil.ignore_patterns("refs"), dirs_exist_ok=True)
    execute(side_by_side(*ranks))


@needs_emulator
def test_ranks_that_share_a_gpu_under_nccl_are_named(tmp_path):
    ranks = (["env", f"PREFTUNE_EMULATOR_GPU={gpu}", *train_words(tmp_path, **ON_EMULATOR)] for gpu in (1, 2, 1))
    assert f"ranks 0, 2 on {HOST} would share the GPU" in refusal_of(tmp_path, *ranks)
