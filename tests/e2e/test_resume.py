"""A resumed run is the run that was never stopped."""

import resource
import shutil
import signal
import time

import pytest

from harness import (
    MODEL,
    RECIPE,
    assert_same_run,
    command,
    execute,
    flip_a_byte,
    merge,
    read_weights,
    steps_of,
    the_error,
    train,
    training,
    write_lines,
)

# Shuffled, past the end of an epoch, and with checkpoints between log lines.
RUN = {"objective": "dpo", "max_steps": 7, "save_steps": 2, "logging_steps": 3, "max_length": 64}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, layout="2x2", **RUN)
    return folder


def stopped_after(step, unbroken, folder):
    shutil.copytree(unbroken, folder)
    (folder / "model.safetensors").unlink()
    for checkpoint in folder.glob("checkpoint-*"):
        if int(checkpoint.name.split("-")[1]) > step:
            shutil.rmtree(checkpoint)
    return folder


def test_on_the_same_layout_the_bits_are_the_same_and_each_step_is_logged_once(tmp_path, unbroken):
    folder = stopped_after(4, unbroken, tmp_path / "run")
    done = train(folder, layout="2x2", resume_from_checkpoint="auto", **RUN)
    assert "checkpoint-4" in done.stderr
    assert "scoring" not in done.stderr
    assert read_weights(folder) == read_weights(unbroken)
    assert steps_of(folder) == steps_of(unbroken)


def test_sigusr1_saves_and_exits_75_and_the_run_goes_on_from_there(tmp_path):
    options = {"layout": "2x1", "lr_scheduler_type": "constant", "save_strategy": "no", "max_length": 32}
    with training(tmp_path / "stopped", max_steps=10**6, **options) as job:
        job.send_signal(signal.SIGUSR1)
        assert "resume_from_checkpoint" in job.communicate(timeout=120)[1]
    assert job.returncode == 75
    last = steps_of(tmp_path / "stopped")[-1]["step"]
    assert (
        f"checkpoint-{last}"
        in train(tmp_path / "stopped", resume_from_checkpoint="auto", max_steps=last + 2, **options).stderr
    )
    train(tmp_path / "unbroken", max_steps=last + 2, **options)
    assert read_weights(tmp_path / "stopped") == read_weights(tmp_path / "unbroken")


def test_on_other_ranks_the_global_batch_is_kept(tmp_path, unbroken):
    train(tmp_path, layout="1x3", resume_from_checkpoint=unbroken / "checkpoint-4", global_batch_size=None, **RUN)
    assert_same_run(tmp_path, unbroken, first_step=5)


def test_a_lengthened_run_scores_its_new_rows_with_the_original_reference(tmp_path):
    constant = RUN | {"lr_scheduler_type": "constant", "logging_steps": 1}
    train(tmp_path / "long", **constant)
    assert "scoring 2 batches" in train(tmp_path / "short", **constant | {"max_steps": 2}).stderr
    assert "scoring 3 batches" in train(tmp_path / "short", resume_from_checkpoint="auto", **constant).stderr
    assert_same_run(tmp_path / "short", tmp_path / "long")


def test_an_interrupted_reference_pass_goes_on_where_it_was(tmp_path, unbroken):
    # The scores fit under this limit on a file's size, and the first checkpoint does not.
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    done = execute(command("train", output_dir=tmp_path, **RECIPE | RUN), status=1, preexec_fn=limit_files)
    assert "rank-00000.h5" in the_error(done)
    assert "scoring 5 batches" in done.stderr
    assert not list(tmp_path.glob("checkpoint-*"))
    assert "scoring 1 batch\n" in train(tmp_path, resume_from_checkpoint="auto", **RUN).stderr
    assert_same_run(tmp_path, unbroken)
    assert not (tmp_path / "reference-scores").exists()


def test_auto_passes_over_a_damaged_checkpoint(tmp_path, unbroken):
    folder = stopped_after(6, unbroken, tmp_path / "run")
    shard = folder / "checkpoint-6/rank-00002.h5"
    flip_a_byte(shard)
    assert "rank-00002.h5" in the_error(merge(shard.parent, "--check", status=2))
    assert "rank-00002.h5" in the_error(train(tmp_path / "other", status=2, resume_from_checkpoint=shard.parent, **RUN))
    assert "warning: skipping" in train(folder, layout="2x1", resume_from_checkpoint="auto", **RUN).stderr
    assert_same_run(folder, unbroken)


def test_what_is_in_a_runs_way_is_kept_under_another_name(tmp_path, unbroken):
    folder = stopped_after(6, unbroken, tmp_path / "run")
    (folder / "recipe.yaml").write_text("# mine")
    train(folder, resume_from_checkpoint=folder / "checkpoint-2", **RUN | {"max_steps": 3})
    assert {path.name for path in folder.glob("checkpoint-*")} == {"checkpoint-2", "checkpoint-3"}
    merge(folder / "earlier-checkpoint-6", "--check")
    assert (folder / "earlier-recipe.yaml").read_text() == "# mine"


def test_a_template_that_writes_the_time_does_not_prevent_a_resume(tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{{ strftime_now('%H %M %S') }}{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    row = {"prompt": [{"role": "user", "content": "why"}], "chosen": " good", "rejected": " bad"}
    options = {"dataset_name": write_lines(tmp_path / "rows", [row]), "chat_template": template, "save_steps": 1}
    train(tmp_path / "first", **options)
    time.sleep(1)
    train(tmp_path / "second", resume_from_checkpoint=tmp_path / "first/checkpoint-1", **options)
    assert_same_run(tmp_path / "second", tmp_path / "first", first_step=2)


def test_auto_starts_afresh_and_a_finished_run_stays_finished(tmp_path, unbroken):
    (tmp_path / "checkpoint-2").mkdir()
    for _ in range(2):
        train(tmp_path, resume_from_checkpoint="auto", **RUN)
        assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"objective": "orpo"}, "objective"),
        ({"global_batch_size": 8}, "global_batch_size"),
        ({"seed": 1}, "seed"),
        ({"max_length": 65}, "other rows"),
        ({"max_steps": 1}, "max_steps"),
        ({"random_init": True}, "base_model"),
        ({"ref_model_name_or_path": MODEL}, "reference_model"),
    ],
)
def test_a_change_that_would_repeat_or_skip_rows_is_refused(tmp_path, unbroken, change, named):
    assert named in the_error(
        train(tmp_path, status=2, resume_from_checkpoint=unbroken / "checkpoint-2", **RUN | change)
    )


def test_an_earlier_run_is_replaced_only_on_request(tmp_path, unbroken):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    assert "overwrite_output_dir" in the_error(train(folder, status=2))
    bad_rows = write_lines(tmp_path / "bad", [{}])
    train(folder, status=2, overwrite_output_dir=True, dataset_name=bad_rows)
    train(folder, status=2, overwrite_output_dir=True, objective="dpo", ref_model_name_or_path=tmp_path / "absent")
    inside = shutil.copytree(MODEL, folder / "checkpoint-99")
    assert "would replace" in the_error(train(folder, status=2, overwrite_output_dir=True, model_name_or_path=inside))
    shutil.rmtree(inside)
    assert len(list(folder.glob("checkpoint-*"))) == 4
    assert steps_of(folder) == steps_of(unbroken)
    train(folder, overwrite_output_dir=True)
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-3"]
    assert [row["step"] for row in steps_of(folder)] == [1, 2, 3]
