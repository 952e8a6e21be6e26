"""What a run has trained outlives a divergence at its end, and is never taken for another run's."""

import json
import shutil

import pytest

from harness import PAIRS, PLAIN_TEMPLATE, checkpoints, merge, read_lines, read_weights, run, snapshot, the_error, train

SHORT = {"max_length": 32, "max_steps": 2}
AGAIN = SHORT | {"resume_from_checkpoint": "auto"}
EVALUATED = SHORT | {"eval_dataset_name": PAIRS, "eval_samples": 0}
# The loss falls, so the first step's is the highest.
FIRST_IS_BEST = EVALUATED | {"eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
FIRST_IS_BEST |= {"metric_for_best_model": "eval_loss"}


def test_a_best_checkpoint_that_another_run_has_replaced_is_refused(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    train(first, **FIRST_IS_BEST)
    train(second, **FIRST_IS_BEST | {"resume_from_checkpoint": first / "checkpoint-2", "max_steps": 3})
    best = read_weights(second)
    assert best == read_weights(first)
    train(first, **SHORT | {"seed": 1, "save_steps": 1, "overwrite_output_dir": True})
    longer = FIRST_IS_BEST | AGAIN | {"max_steps": 4}
    assert "checkpoint-1, which now holds another" in the_error(train(second, status=2, **longer))
    assert read_weights(second) == best


def test_a_best_checkpoint_that_was_set_aside_is_found(tmp_path):
    train(tmp_path, **FIRST_IS_BEST)
    best = read_weights(tmp_path)
    (tmp_path / "checkpoint-1").rename(tmp_path / "earlier-checkpoint-1")
    train(tmp_path, **FIRST_IS_BEST | AGAIN | {"max_steps": 3})
    assert read_weights(tmp_path) == best


def test_a_last_update_that_the_evaluation_shows_to_diverge_costs_nothing(tmp_path):
    options = EVALUATED | AGAIN | {"save_total_limit": 1, "lr_scheduler_type": "constant", "precision": "fp16"}
    train(tmp_path, **options)
    sound = read_weights(tmp_path)
    for _ in range(2):
        done = train(tmp_path, status=1, **options | {"max_steps": 3, "learning_rate": 1e6})
        assert "eval loss after the last step, 3, is not finite" in the_error(done)
        assert (read_weights(tmp_path), checkpoints(tmp_path)) == (sound, [2, 3])


@pytest.mark.parametrize(
    "failing",
    [{"learning_rate": 1e9, "max_steps": 11}, {"learning_rate": 10, "max_steps": 6, "loss_watchdog_threshold": 20}],
    ids=["not finite", "too high"],
)
def test_a_run_that_gave_up_at_its_last_step_is_not_done_when_it_is_submitted_again(tmp_path, failing):
    options = AGAIN | {"save_total_limit": 1, "lr_scheduler_type": "constant", "save_final_model": False}
    train(tmp_path, **options | failing | {"learning_rate": 1e-3, "max_steps": 2})
    options |= failing | {"save_final_model": True}
    assert "steps in a row" in the_error(train(tmp_path, status=1, **options))
    assert "is not written" in the_error(train(tmp_path, status=1, **options))
    assert checkpoints(tmp_path) == [2, failing["max_steps"]]
    assert not (tmp_path / "model.safetensors").exists()


def test_the_limit_on_checkpoints_spares_those_of_another_run(tmp_path):
    train(tmp_path / "other", **SHORT | {"max_steps": 1})
    train(tmp_path / "own", **SHORT)
    shutil.move(tmp_path / "other/checkpoint-1", tmp_path / "own")
    train(tmp_path / "own", **AGAIN | {"max_steps": 4, "save_total_limit": 1})
    assert checkpoints(tmp_path / "own") == [1, 4]


@pytest.mark.parametrize(("name", "more"), [("tokenizer.json", {}), ("adapter_config.json", {"use_peft": True})])
def test_a_result_whose_files_are_missing_or_changed_is_written_again(tmp_path, name, more):
    train(tmp_path, **AGAIN | more)
    written = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    train(tmp_path, **AGAIN | more)
    assert (tmp_path / name).read_bytes() == written
    (tmp_path / name).write_bytes(written + b" ")
    train(tmp_path, **AGAIN | more)
    assert (tmp_path / name).read_bytes() == written
    assert (tmp_path / "earlier-model" / name).read_bytes() == written + b" "


def test_a_merge_does_not_write_into_another_checkpoints_files(tmp_path):
    train(tmp_path, **SHORT | {"save_steps": 1})
    before = snapshot(tmp_path)
    done = merge(tmp_path / "checkpoint-1", tmp_path / "checkpoint-2/model", "--overwrite_output_dir", status=2)
    assert "part of a checkpoint" in the_error(done)
    assert snapshot(tmp_path) == before


def test_another_template_is_a_change_though_the_rows_are_plain(tmp_path):
    train(tmp_path, **AGAIN)
    before = snapshot(tmp_path)
    for steps in (2, 3):
        done = train(tmp_path, status=2, **AGAIN | {"chat_template": PLAIN_TEMPLATE, "max_steps": steps})
        assert "another tokenizer or chat template" in the_error(done)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("start", [{"random_init": True}, {"use_peft": True, "load_in_4bit": True}])
def test_a_runs_recipe_evaluates_its_result(tmp_path, start):
    output = model = tmp_path / "run"
    train(output, **EVALUATED | start)
    if "use_peft" in start:
        merge(output, model := tmp_path / "merged", "--merge_lora")
    got = json.loads(run(f"eval {output / 'recipe.yaml'}", model_name_or_path=model).stdout)
    assert got["eval_loss"] == pytest.approx(read_lines(output / "metrics.jsonl")[-1]["eval_loss"], rel=1e-4)


def test_the_best_checkpoint_is_still_found_two_resumes_after_its_folder_moved(tmp_path):
    options = AGAIN | FIRST_IS_BEST
    train(tmp_path / "first", **options)
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    train(tmp_path / "next", **options | {"max_steps": 3, "resume_from_checkpoint": moved / "checkpoint-2"})
    train(tmp_path / "next", **options | {"max_steps": 4})
    assert read_weights(tmp_path / "next") == read_weights(moved)
