"""Only what preftune wrote is removed or overwritten, and none of it is read as data."""

import json
import shutil
import signal
import subprocess

import pytest

from harness import (
    BIN,
    MODEL,
    MODELS,
    PAIRS,
    PLAIN_TEMPLATE,
    RECIPE,
    assert_same_run,
    checkpoints,
    merge,
    read_lines,
    run,
    snapshot,
    steps_of,
    the_error,
    train,
    training,
)

SHORT = {"max_length": 32, "max_steps": 2}
REPLACE = SHORT | {"overwrite_output_dir": True}
GRPO = {"objective": "grpo", "num_generations": 2, "global_batch_size": 4, "max_completion_length": 2}


def put(folder, *names):
    """A user's files. Returns their texts."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my own {name}\n")
    return {f"my own {name}\n".encode() for name in names}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    train(folder, save_steps=1, **SHORT)
    return folder


@pytest.fixture
def out(tmp_path, earlier):
    return shutil.copytree(earlier, tmp_path / "out")


@pytest.mark.parametrize("start", [{"overwrite_output_dir": True}, {"resume_from_checkpoint": "auto"}], ids=str)
def test_a_users_files_survive_under_any_name_that_a_run_uses(tmp_path, start):
    logs = ("metrics.jsonl", "samples.jsonl", "timers.json", "trace.json", "recipe.yaml", "metrics.jsonl.old.partial")
    model = ("config.json", "tokenizer.json", "vocab.json", "chat_template.jinja", "adapter_config.json")
    folders = ("checkpoint-1/optimizer.pt", "checkpoint-900/optimizer.pt", "reference-scores/notes", "checkpoint-2")
    texts = put(tmp_path, *logs, *model, *folders, "preftune_model.json")
    options = {"objective": "dpo", "save_steps": 1, "save_total_limit": 1, "profile": True, "eval_fraction": 2}
    train(tmp_path, eval_max_new_tokens=1, **SHORT | options | start)
    assert texts <= set(snapshot(tmp_path).values())
    assert (tmp_path / "checkpoint-900/optimizer.pt").exists()
    assert not (tmp_path / "adapter_config.json").exists()
    merge(tmp_path / "checkpoint-2", "--check")


def test_a_file_that_is_not_in_the_way_keeps_its_name(tmp_path):
    texts = put(tmp_path, "samples.jsonl")
    for _ in range(2):
        train(tmp_path, **REPLACE)
        assert {(tmp_path / "samples.jsonl").read_bytes()} == texts


def test_another_programs_lock_file_is_left_alone(tmp_path):
    texts = put(tmp_path, ".lock")
    assert "another program's file" in the_error(train(tmp_path, status=2))
    assert set(snapshot(tmp_path).values()) == texts


@pytest.mark.parametrize("by", ["train", "merge"])
def test_another_programs_model_is_set_aside_whole(tmp_path, earlier, by):
    folder = shutil.copytree(MODELS / "qwen2", tmp_path / "out")
    if by == "train":
        train(folder, **REPLACE)
    else:
        merge(earlier / "checkpoint-2", folder, "--overwrite_output_dir")
    assert snapshot(folder / "earlier-model") == snapshot(MODELS / "qwen2")


def test_what_a_user_has_changed_or_put_into_our_run_survives_its_replacement(out):
    texts = put(out, "generation_config.json", "checkpoint-1/notes.txt", "checkpoint-2/model/notes.txt", "README.md")
    train(out, seed=1, **REPLACE)
    assert texts <= set(snapshot(out).values())
    assert len([*out.glob("**/manifest.json")]) == len([*out.glob("**/model.safetensors")]) == 1


def test_a_recipe_that_the_user_has_edited_is_kept(out):
    edited = (out / "recipe.yaml").read_text().replace("max_steps: 2", "max_steps: 3  # One more.")
    (out / "recipe.yaml").write_text(edited)
    run(f"train {out}/recipe.yaml", output_dir=out, resume_from_checkpoint="auto")
    assert (out / "earlier-recipe.yaml").read_text() == edited
    assert [row["step"] for row in steps_of(out)] == [1, 2, 3]


def test_what_a_killed_save_has_left_is_removed_whole(out, earlier):
    staging = shutil.copytree(out / "checkpoint-2", out / ".checkpoint-3.0123abcd.partial")
    for name in ("rank-00001.entry", "rank-00002.entry.partial", "manifest.json.77.partial"):
        (staging / name).write_text("half")
    train(out, resume_from_checkpoint="auto", **SHORT)
    assert sorted(path.name for path in out.iterdir()) == sorted(path.name for path in earlier.iterdir())


def test_pruning_leaves_what_a_user_has_put_into_a_checkpoint(out):
    merge(out / "checkpoint-1", out / "checkpoint-1/merged")
    kept = snapshot(out / "checkpoint-1/merged")
    train(out, resume_from_checkpoint="auto", save_total_limit=1, **SHORT | {"max_steps": 3})
    assert [path.name for path in (out / "checkpoint-1").iterdir()] == ["merged"]
    assert snapshot(out / "checkpoint-1/merged") == kept


@pytest.mark.parametrize(
    ("key", "source", "name"),
    [
        ("dataset_name", PAIRS, "samples.jsonl"),
        ("dataset_name", PAIRS, "checkpoint-2/rows.jsonl"),
        ("eval_dataset_name", PAIRS, "metrics.jsonl"),
        ("chat_template", PLAIN_TEMPLATE, "chat_template.jinja"),
    ],
)
@pytest.mark.parametrize("linked", [False, True])
def test_an_input_under_a_name_that_a_run_uses_is_refused(tmp_path, key, source, name, linked):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    shutil.copy(source, path)
    link = tmp_path / source.name
    link.symlink_to(path)
    assert "this job reads" in the_error(train(tmp_path / "out", status=2, **REPLACE | {key: link if linked else path}))
    assert snapshot(tmp_path / "out") == {name: source.read_bytes()}


@pytest.mark.parametrize("spelling", ["new/../model", "link", "new/../link/", "model/."])
@pytest.mark.parametrize("key", ["model_name_or_path", "ref_model_name_or_path", "tokenizer_name_or_path"])
def test_an_input_model_is_spared_however_the_output_is_spelt(tmp_path, spelling, key):
    model = shutil.copytree(MODEL, tmp_path / "model")
    (tmp_path / "link").symlink_to(model)
    done = train(f"{tmp_path}/{spelling}", status=2, objective="dpo", **REPLACE | {key: model})
    assert "this job reads" in the_error(done)
    assert snapshot(model) == snapshot(MODEL)


def test_the_base_of_an_adapter_and_the_target_of_a_models_links_are_inputs_too(tmp_path, out):
    before = snapshot(out)
    train(tmp_path / "adapter", model_name_or_path=out, use_peft=True, **SHORT)
    (tmp_path / "links").mkdir()
    for file in MODEL.iterdir():
        (tmp_path / "links" / file.name).symlink_to(out / file.name)
    for model in ("adapter", "links"):
        assert "this job reads" in the_error(train(out, status=2, model_name_or_path=tmp_path / model, **REPLACE))
    for base in (out, tmp_path / "links"):
        words = (tmp_path / "adapter", tmp_path / "new/../out", "--merge_lora", "--overwrite_output_dir")
        assert "belongs to the base" in the_error(merge(*words, "--model_name_or_path", base, status=2))
    assert snapshot(out) == before


def test_a_run_that_fails_before_it_has_saved_gives_the_old_one_back(out, earlier):
    train(out, status=2, reward_command="exit 3", **REPLACE | GRPO)
    assert snapshot(out) == snapshot(earlier)


def test_a_run_whose_model_cannot_be_written_does_not_remove_the_old_one(out, earlier):
    train(out, status=1, **REPLACE | {"max_steps": 1, "learning_rate": 1e6, "adam_epsilon": 1e-8, "save_dtype": "fp16"})
    assert snapshot(out / ".replaced-run-1") == snapshot(earlier)


def test_a_run_that_keeps_no_weights_does_not_remove_the_old_ones(out, earlier):
    for _ in range(2):
        train(out, save_strategy="no", save_final_model=False, **REPLACE)
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["earlier-run"]
    assert snapshot(out / "earlier-run") == snapshot(earlier)


def test_after_a_kill_the_old_run_is_there_to_be_resumed(out, earlier):
    (out / "metrics.jsonl").unlink()
    with training(out, save_strategy="no", **REPLACE | {"max_steps": 10**6, "seed": 1}) as job:
        job.kill()
    assert snapshot(out / ".replaced-run-1/checkpoint-2") == snapshot(earlier / "checkpoint-2")
    assert "already" in train(out, resume_from_checkpoint="auto", **SHORT).stderr
    assert (out / "model.safetensors").read_bytes() == (earlier / "model.safetensors").read_bytes()


def test_a_kill_in_the_middle_of_the_move_is_undone(out, earlier):
    (out / ".replaced-run-moving").mkdir()
    for name in ("model.safetensors", "checkpoint-2"):
        (out / name).rename(out / ".replaced-run-moving" / name)
    train(out, resume_from_checkpoint="auto", **SHORT)
    assert snapshot(out) == snapshot(earlier)


def test_jobs_that_replace_a_run_resume_their_own_and_remove_the_old_one_once_they_have_saved(tmp_path, out):
    """The first two stop in the reference pass, and the third after a step."""
    options = REPLACE | {"objective": "dpo", "time_limit_minutes": 1e-6}
    train(out, status=75, **options)
    options["resume_from_checkpoint"] = "auto"
    assert "resuming" not in train(out, status=75, **options).stderr
    assert (checkpoints(out), checkpoints(out / ".replaced-run-1")) == ([], [1, 2])
    train(out, status=75, **options)
    assert (checkpoints(out), [*out.glob(".*")], [*out.glob("*.safetensors")]) == ([1], [], [])
    train(out, **options)
    train(tmp_path / "unbroken", objective="dpo", **SHORT)
    assert_same_run(out, tmp_path / "unbroken")


def test_going_back_to_an_earlier_checkpoint_keeps_the_finished_model(out, earlier):
    train(out, resume_from_checkpoint=out / "checkpoint-1", learning_rate=0.1, **SHORT)
    assert (out / "earlier-model/model.safetensors").read_bytes() == (earlier / "model.safetensors").read_bytes()


@pytest.mark.parametrize("key", ["dataset_mixer", "dataset_mixture"])
def test_a_handbook_recipe_resumes_in_spite_of_overwrite_output_dir(tmp_path, out, key):
    data = {str(PAIRS): 1.0} if key == "dataset_mixer" else {"datasets": [{"id": str(PAIRS)}]}
    recipe = RECIPE | REPLACE | {key: data, "output_dir": out, "max_steps": 3, "chat_template": "tokenizer_default"}
    del recipe["dataset_name"]
    (tmp_path / "recipe.json").write_text(json.dumps(recipe, default=str))
    assert "checkpoint-2" in run(f"train {tmp_path}/recipe.json").stderr.split("resuming")[1]
    assert checkpoints(out) == [1, 2, 3]
    assert "resuming" not in run(f"train {tmp_path}/recipe.json", overwrite_output_dir=True).stderr
    assert checkpoints(out) == [3]


def test_of_two_merges_into_one_folder_one_goes_ahead(tmp_path, earlier):
    words = [[BIN / "preftune-merge", earlier / f"checkpoint-{step}", tmp_path] for step in (1, 2)]
    jobs = [subprocess.Popen(line, stderr=subprocess.DEVNULL) for line in words]
    statuses = [job.wait() for job in jobs]
    assert sorted(statuses) == [0, 2]
    assert json.loads((tmp_path / "preftune_model.json").read_text())["step"] == statuses.index(0) + 1


def test_a_merge_keeps_out_of_a_folder_that_is_being_written(tmp_path, earlier):
    """A merge holds the same lock as a run, which is easier to catch in the act."""
    with training(tmp_path, max_steps=10**6, save_strategy="no", max_length=32) as job:
        job.send_signal(signal.SIGSTOP)
        done = merge(earlier / "checkpoint-1", tmp_path, "--overwrite_output_dir", status=2)
        job.kill()
    assert "in use by another job" in the_error(done)


@pytest.mark.parametrize(("pattern", "output"), [("", "out"), ("", "."), ("**/*.json*", "out"), ("*.jsonl", ".")])
def test_a_runs_own_output_is_not_read_as_its_data(tmp_path, pattern, output):
    shutil.copy(PAIRS, tmp_path / "pairs.jsonl")
    options = SHORT | {"dataset_name": tmp_path / pattern, "resume_from_checkpoint": "auto", "eval_fraction": 2}
    train(tmp_path / output, eval_max_new_tokens=1, **options)
    assert read_lines(tmp_path / output / "samples.jsonl")
    train(tmp_path / output, eval_max_new_tokens=1, **options | {"max_steps": 3})
    assert [row["step"] for row in steps_of(tmp_path / output)] == [1, 2, 3]


def test_what_the_user_has_edited_in_a_run_survives_its_replacement(tmp_path):
    train(tmp_path, **SHORT)
    edited = [tmp_path / "metrics.jsonl", tmp_path / "checkpoint-2/model/config.json"]
    for file in edited:
        file.write_text(file.read_text() + "my note\n")
    texts = {file.read_bytes() for file in edited} | put(tmp_path / "checkpoint-2/model", "vocab.json")
    train(tmp_path, **REPLACE, learning_rate=1e-3)
    assert texts <= set(snapshot(tmp_path).values())
    assert len(steps_of(tmp_path)) == 2


def test_a_checkpoint_under_another_steps_number_is_neither_resumed_nor_pruned(tmp_path):
    options = SHORT | {"save_steps": 1}
    train(tmp_path, **options)
    copy = snapshot(shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "checkpoint-100"))
    done = train(tmp_path, resume_from_checkpoint="auto", save_total_limit=1, **options | {"max_steps": 4})
    assert f"resuming   {tmp_path / 'checkpoint-2'}" in done.stderr
    assert checkpoints(tmp_path) == [4, 100]
    assert snapshot(tmp_path / "checkpoint-100") == copy


@pytest.mark.parametrize("place", ["checkpoint-2", "checkpoint-2/model", "checkpoint-2/model/new", "new/../link"])
def test_a_run_does_not_write_into_a_checkpoint(out, place):
    before = snapshot(out)
    (out / "link").symlink_to("checkpoint-2")
    assert "part of a checkpoint" in the_error(train(out / place, status=2, **REPLACE))
    assert snapshot(out) == before


def test_a_merge_does_not_write_into_another_checkpoint(tmp_path):
    train(tmp_path, save_steps=1, use_peft=True, **SHORT)
    before = snapshot(tmp_path)
    (tmp_path / "link").symlink_to("checkpoint-2")
    for spelling in ("checkpoint-2", "new/../link"):
        assert "is a checkpoint" in the_error(merge(tmp_path / "checkpoint-1", tmp_path / spelling, status=2))
    assert snapshot(tmp_path) == before
