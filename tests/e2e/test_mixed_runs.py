"""A folder may come to hold the work of several runs. A job removes only its own, or what it was told to replace."""

import os
import shutil
import signal

import pytest

from harness import checkpoints, command, execute, merge, read_weights, snapshot, steps_of, the_error, train, training

SHORT = {"max_length": 16, "max_steps": 2, "save_steps": 1}
AGAIN = SHORT | {"resume_from_checkpoint": "auto"}
REPLACE = SHORT | {"overwrite_output_dir": True, "seed": 1}
OTHER = SHORT | {"max_steps": 4, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(folder / "own", **SHORT)
    train(folder / "other", **OTHER)
    return folder


@pytest.fixture
def own(tmp_path, runs):
    return shutil.copytree(runs / "own", tmp_path / "own")


@pytest.fixture
def other(tmp_path, runs):
    return shutil.copytree(runs / "other", tmp_path / "other")


def move_checkpoint(step, source, to):
    """Returns its files."""
    shutil.rmtree(to / f"checkpoint-{step}", ignore_errors=True)
    return snapshot((source / f"checkpoint-{step}").rename(to / f"checkpoint-{step}"))


@pytest.mark.parametrize("step", [1, 2, 4])
def test_overwriting_keeps_another_runs_checkpoint_and_removes_the_folders_own(own, other, step):
    files = move_checkpoint(step, other, own)
    train(own, **REPLACE)
    assert [path.name for path in own.glob("earlier-*")] == [f"earlier-checkpoint-{step}"]
    assert snapshot(own / f"earlier-checkpoint-{step}") == files


def test_overwriting_keeps_a_checkpoint_that_is_alone_in_the_folder(tmp_path, other):
    files = move_checkpoint(2, other, tmp_path)
    train(tmp_path, **REPLACE)
    assert snapshot(tmp_path / "earlier-checkpoint-2") == files


def test_overwriting_keeps_a_run_whole_if_its_recipe_does_not_name_it(own):
    (own / "recipe.yaml").unlink()
    before = snapshot(own)
    train(own, **REPLACE)
    assert set(before.values()) <= set(snapshot(own).values())


def test_a_run_that_went_on_elsewhere_is_another_run(tmp_path, own):
    train(tmp_path / "fork", resume_from_checkpoint=own / "checkpoint-1", **OTHER)
    files = move_checkpoint(3, tmp_path / "fork", own)
    train(own, **REPLACE)
    assert snapshot(own / "earlier-checkpoint-3") == files


@pytest.mark.parametrize("job", [AGAIN | {"max_steps": 4, "save_total_limit": 1}, REPLACE], ids=["prune", "replace"])
def test_a_copy_of_the_folder_that_went_on_is_another_run(tmp_path, own, job):
    copy = shutil.copytree(own, tmp_path / "copy")
    train(copy, **AGAIN | {"max_steps": 3, "learning_rate": 0.01})
    files = move_checkpoint(3, copy, own)
    assert f"resuming   {own / 'checkpoint-3'}" not in train(own, **job).stderr
    assert snapshot(own / "earlier-checkpoint-3") == files


def test_what_a_job_saved_after_its_folder_was_copied_is_not_the_copys(tmp_path, other):
    copy = shutil.copytree(other, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoint-[234]", "*.safetensors"))
    train(copy, **AGAIN | OTHER | {"learning_rate": 0.1})
    files = move_checkpoint(3, other, copy)
    train(copy, **AGAIN | {"max_steps": 5, "save_total_limit": 1})
    assert (checkpoints(copy), snapshot(copy / "checkpoint-3")) == ([3, 5], files)


def test_the_work_of_all_a_runs_jobs_is_its_own_after_a_move(tmp_path, own):
    train(own, **AGAIN | {"max_steps": 3})
    moved = own.rename(tmp_path / "moved")
    train(moved, **AGAIN | {"max_steps": 4, "save_total_limit": 2})
    assert checkpoints(moved) == [3, 4]
    kept = set(moved.glob("earlier-*"))
    train(moved, **REPLACE)
    assert (checkpoints(moved), set(moved.glob("earlier-*"))) == ([1, 2], kept)


def test_a_job_is_listed_though_the_recipe_is_edited_before_it_saves(own):
    longer = AGAIN | {"max_steps": 60, "save_steps": 60}
    (own / "metrics.jsonl").unlink()
    with training(own, **longer) as job:
        job.send_signal(signal.SIGSTOP)
        assert checkpoints(own) == [1, 2]
        edited = (own / "recipe.yaml").read_text() + "# A note.\n"
        (own / "recipe.yaml").write_text(edited)
        job.send_signal(signal.SIGCONT)
        assert job.wait() == 0
    assert (own / "earlier-recipe.yaml").read_text() == edited
    assert "already" in train(own, **longer).stderr


def move_model(source, to):
    """Returns the bytes of its weights."""
    (weights,) = source.glob("*.safetensors")
    (source / "preftune_model.json").rename(to / "preftune_model.json")
    return weights.rename(to / weights.name).read_bytes()


@pytest.mark.parametrize("use_peft", [False, True])
def test_overwriting_keeps_another_runs_model(tmp_path, use_peft):
    own, other = tmp_path / "own", tmp_path / "other"
    train(own, use_peft=use_peft, **SHORT)
    train(other, use_peft=use_peft, seed=9, save_strategy="no", **SHORT)
    weights = move_model(other, own)
    train(own, use_peft=use_peft, **REPLACE)
    assert weights in snapshot(own / "earlier-model").values()


def test_a_resubmitted_job_says_that_the_model_is_another_runs(own, other):
    trained = read_weights(own)
    weights = move_model(other, own)
    assert "another run's model" in the_error(train(own, status=2, **SHORT))
    assert "is another run's" in train(own, **AGAIN).stderr
    assert (read_weights(own), (own / "earlier-model/model.safetensors").read_bytes()) == (trained, weights)


def test_another_runs_model_is_not_the_result_of_a_run_without_checkpoints(own, other):
    move_model(other, own)
    for step in (1, 2):
        shutil.rmtree(own / f"checkpoint-{step}")
    before = snapshot(own)
    refusal = the_error(train(own, status=2, **AGAIN))
    assert "another run's model" in refusal and "overwrite_output_dir" not in refusal
    assert snapshot(own) == before


def test_overwriting_keeps_a_model_that_was_merged_into_the_folder(own, other):
    merge(other / "checkpoint-3", own, "--overwrite_output_dir")
    merged = read_weights(own)
    shutil.rmtree(other)
    train(own, **REPLACE)
    assert read_weights(own / "earlier-2-model") == merged


def test_auto_goes_on_with_the_folders_run_though_another_has_come_further(own, other):
    files = move_checkpoint(4, other, own)
    assert "already" in train(own, **AGAIN).stderr
    assert f"resuming   {own / 'checkpoint-2'}" in train(own, **AGAIN | {"max_steps": 4}).stderr
    assert snapshot(own / "earlier-checkpoint-4") == files


def test_a_checkpoint_that_arrives_during_a_run_is_neither_saved_over_nor_pruned(tmp_path, other):
    out = tmp_path / "out"
    train(other, **OTHER | AGAIN | {"max_steps": 60, "save_steps": 30})
    with training(out, save_total_limit=1, **SHORT | {"max_steps": 60, "save_steps": 60}) as job:
        job.send_signal(signal.SIGSTOP)
        assert checkpoints(out) == []
        files = [move_checkpoint(step, other, out) for step in (30, 60)]
        job.send_signal(signal.SIGCONT)
        assert job.wait() == 0
    assert [snapshot(out / name) for name in ("checkpoint-30", "earlier-checkpoint-60")] == files


def test_a_run_is_not_done_for_a_named_checkpoint_that_its_model_did_not_come_from(own, other):
    (other / "checkpoint-2").rename(own / "best")
    done = train(own, status=2, resume_from_checkpoint=own / "best", **SHORT)
    assert "learning_rate" in the_error(done)


def test_going_back_keeps_the_logs_and_the_recipe_of_the_steps_beyond(own):
    before = snapshot(own)
    train(own, resume_from_checkpoint=own / "checkpoint-1", learning_rate=0.1, **SHORT)
    for name in ("metrics.jsonl", "recipe.yaml"):
        assert (own / f"earlier-{name}").read_bytes() == before[name]
    assert [row["step"] for row in steps_of(own)] == [1, 2]


def test_a_new_run_keeps_the_logs_of_one_whose_weights_have_been_taken_away(tmp_path, own):
    before = snapshot(own)
    for path in [*own.glob("checkpoint-*"), own / "model.safetensors"]:
        path.rename(tmp_path / path.name)
    train(own, **OTHER)
    for name in ("metrics.jsonl", "recipe.yaml"):
        assert (own / f"earlier-{name}").read_bytes() == before[name]


def test_a_resume_sets_nothing_aside_but_the_shorter_runs_model(own):
    train(own, **AGAIN | {"max_steps": 3})
    assert [path.name for path in own.glob("earlier-*")] == ["earlier-model"]


def test_a_merge_keeps_the_model_of_a_run(own, other):
    trained = read_weights(own)
    merge(other / "checkpoint-2", own, "--overwrite_output_dir")
    assert read_weights(own / "earlier-model") == trained != read_weights(own)


@pytest.mark.parametrize("flags", [[], ["--merge_lora"]], ids=str)
def test_a_merge_removes_an_earlier_one_only_while_that_can_be_made_again(tmp_path, flags):
    lora, out = tmp_path / "lora", tmp_path / "out"
    train(lora, use_peft=True, **SHORT)
    for step in (1, 2):
        merge(lora / f"checkpoint-{step}", out, "--overwrite_output_dir", *flags)
    assert not (out / "earlier-model").exists()
    second = snapshot(out)
    train(lora, use_peft=True, **REPLACE)
    merge(lora / "checkpoint-2", out, "--overwrite_output_dir", *flags)
    assert snapshot(out / "earlier-model") == second


def test_a_merge_keeps_an_earlier_one_whose_adapter_was_replaced_by_files_of_the_same_size_and_time(tmp_path):
    first, second, out = tmp_path / "first", tmp_path / "second", tmp_path / "out"
    for seed, folder in enumerate((first, second)):
        train(folder, use_peft=True, **SHORT | {"seed": seed})
        for file in folder.iterdir():
            os.utime(file, (1e9, 1e9))
    merge(first, out, "--merge_lora")
    weights = (out / "model.safetensors").read_bytes()
    for name in ("adapter_model.safetensors", "preftune_model.json"):
        shutil.copy2(second / name, first / name)
    merge(first, out, "--merge_lora", "--overwrite_output_dir")
    assert (out / "earlier-model/model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("edit", [lambda text: text + "a note\n", lambda text: text.replace('"name"', '"mine"', 1)])
def test_edited_timers_and_traces_are_kept(tmp_path, edit):
    for steps in (2, 3):
        train(tmp_path, **AGAIN | {"max_steps": steps, "profile": True})
    assert not list(tmp_path.glob("earlier-*.json"))
    edited = {name: edit((tmp_path / name).read_text()) for name in ("timers.json", "trace.json")}
    for name, text in edited.items():
        (tmp_path / name).write_text(text)
    train(tmp_path, **AGAIN | {"max_steps": 4, "profile": True})
    assert {name: (tmp_path / f"earlier-{name}").read_text() for name in edited} == edited


def test_timers_that_a_user_writes_while_the_job_runs_are_kept(tmp_path):
    with training(tmp_path, **SHORT | {"max_steps": 10**6, "save_steps": 10**6}) as job:
        (tmp_path / "timers.json").write_text("mine")
        job.send_signal(signal.SIGUSR1)
        job.communicate(timeout=60)
    assert (tmp_path / "earlier-timers.json").read_text() == "mine"


def test_the_written_recipe_passes_on_no_permission(tmp_path):
    train(tmp_path, **REPLACE | {"changed_resume": "allow"})
    before, again = snapshot(tmp_path), [*command("train"), tmp_path / "recipe.yaml", "--beta", 0.9]
    assert "already holds a model" in the_error(execute(again, status=2))
    more = execute([*again, "--max_steps", 3, "--resume_from_checkpoint", "auto"], status=2)
    assert "set changed_resume to allow" in the_error(more)
    assert snapshot(tmp_path) == before


def test_a_finished_run_that_lost_its_last_checkpoint_says_how_many_steps_it_has(own):
    shutil.rmtree(own / "checkpoint-2")
    assert "beyond its 2 steps" in the_error(train(own, status=2, **AGAIN | {"learning_rate": 0.5}))
