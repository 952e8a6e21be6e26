"""What a run does, says and leaves."""

import json
import math
import shutil
import statistics

import pytest

from harness import (
    MODEL,
    PAIRS,
    assert_same_run,
    checkpoints,
    evaluate,
    merge,
    read_lines,
    read_weights,
    run,
    steps_of,
    train,
    write_lines,
)


def test_a_run_reports_itself_and_leaves_a_model_folder(tmp_path):
    done = train(tmp_path, layout="1x2", save_dtype=None, max_length=64)
    for words in (
        "1 data x 2 tensor",
        "cpu, in fp32",
        "33 rows",
        "truncated to max_length 64",
        "step 2/3",
        "tokens/s",
        "left",
    ):
        assert words in done.stderr
    assert done.stdout == ""
    left = {path.name for path in tmp_path.iterdir()}
    records = {"checkpoint-3", "metrics.jsonl", "preftune_model.json", "recipe.yaml", "timers.json", "README.md"}
    assert left == {path.name for path in MODEL.iterdir()} | records
    assert len(list((tmp_path / "checkpoint-3").glob("*.h5"))) == 2
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"
    for row in read_lines(tmp_path / "metrics.jsonl"):
        assert row["samples_per_second"] * row["step_seconds"] == pytest.approx(7)
        assert min(row["tokens_per_second"], row["mfu"], row["peak_memory_bytes"]) > 0


def test_the_written_recipe_reruns_the_job_on_other_ranks(tmp_path):
    train(tmp_path / "first", layout="2x1", global_batch_size=None, per_device_train_batch_size=3, objective="dpo")
    run(f"train {tmp_path}/first/recipe.yaml", output_dir=tmp_path / "second")
    assert_same_run(tmp_path / "second", tmp_path / "first")


def test_merging_the_last_checkpoint_gives_the_written_model(tmp_path):
    train(tmp_path / "run", layout="2x2")
    merge(tmp_path / "run/checkpoint-3", "--check")
    merge(tmp_path / "run/checkpoint-3", tmp_path / "merged")
    assert read_weights(tmp_path / "merged") == read_weights(tmp_path / "run")
    assert "already holds a model" in merge(tmp_path / "run/checkpoint-3", tmp_path / "merged", status=2).stderr


def test_a_log_line_holds_the_means_since_the_one_before(tmp_path):
    train(tmp_path / "each", max_steps=5)
    train(tmp_path / "some", max_steps=5, logging_steps=3)
    each, some = steps_of(tmp_path / "each"), steps_of(tmp_path / "some")
    assert [row["step"] for row in some] == [3, 5]
    assert some[0]["loss"] == pytest.approx(statistics.mean(row["loss"] for row in each[:3]))
    assert some[1]["nll_loss"] == pytest.approx(statistics.mean(row["nll_loss"] for row in each[3:]))
    assert (some[0]["grad_norm"], some[0]["learning_rate"]) == (each[2]["grad_norm"], each[2]["learning_rate"])


@pytest.mark.parametrize(
    ("options", "saved"),
    [({"save_steps": 3}, {3, 6, 8}), ({"save_strategy": "epoch"}, {5, 8}), ({"save_strategy": "no"}, set())],
)
def test_checkpoints_come_when_asked(tmp_path, options, saved):
    train(tmp_path, max_steps=None, num_train_epochs=1.5, **options)
    assert set(checkpoints(tmp_path)) == saved
    assert steps_of(tmp_path)[-1]["step"] == 8
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("objective", ["orpo", "dpo"])
def test_held_out_rows_are_evaluated_as_the_written_model_would_be(tmp_path, objective):
    options = {"objective": objective, "eval_dataset_name": write_lines(tmp_path / "held", read_lines(PAIRS)[:5])}
    train(tmp_path / "run", layout="2x1", eval_steps=2, eval_on_start=True, **options)
    train(tmp_path / "plain", objective=objective)
    assert_same_run(tmp_path / "run", tmp_path / "plain")
    rows = {row.pop("step"): row for row in read_lines(tmp_path / "run/metrics.jsonl") if "eval_loss" in row}
    assert list(rows) == [0, 2, 3]
    assert rows[3]["eval_loss"] < rows[0]["eval_loss"]
    reference = MODEL if objective == "dpo" else None
    after = evaluate(model_name_or_path=tmp_path / "run", ref_model_name_or_path=reference, **options)
    assert after == pytest.approx(rows[3], rel=1e-4, abs=1e-4)


def test_dpo_starts_at_exactly_log_two_in_bf16(tmp_path):
    train(tmp_path, objective="dpo", precision="bf16", layout="2x2", max_steps=1)
    (row,) = steps_of(tmp_path)
    assert row["loss"] == pytest.approx(math.log(2), abs=1e-12)
    assert row["rewards/chosen"] == row["rewards/rejected"] == 0


def test_updates_far_below_a_bf16_rounding_step_add_up(tmp_path):
    tiny = {"adam_epsilon": 1e-8, "max_steps": 20, "max_length": 32, "save_strategy": "no"}
    train(tmp_path / "start", **tiny | {"learning_rate": 0, "max_steps": 1})
    for precision in ("fp32", "bf16"):
        train(tmp_path / precision, precision=precision, learning_rate=5e-7, **tiny)
    name = "model.layers.0.mlp.up_proj.weight"
    start, exact, rounded = (read_weights(tmp_path / folder)[name] for folder in ("start", "fp32", "bf16"))
    assert math.dist(rounded, exact) < 0.1 * math.dist(exact, start)


def test_random_init_needs_only_the_config(tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(MODEL / "config.json", tmp_path / "model")
    done = train(tmp_path / "run", model_name_or_path=tmp_path / "model", random_init=True, max_length=64)
    assert "each byte is a token" in done.stderr
    assert steps_of(tmp_path / "run")[0]["nll_loss"] == pytest.approx(math.log(301), abs=0.3)
    assert evaluate(model_name_or_path=tmp_path / "run", max_length=64)["eval_nll_loss"] < math.log(301)


def test_a_given_template_is_used_and_exported_with_its_end_of_turn_token(tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.role }}:{{ m.content }}<pad>{% endfor %}")
    row = {"prompt": [{"role": "user", "content": "why"}], "chosen": " good", "rejected": " bad"}
    options = {"dataset_name": write_lines(tmp_path / "rows", [row]), "chat_template": template}
    dumped = json.loads(run("data --dump", model_name_or_path=MODEL, **options).stdout)
    assert dumped["chosen_ids"][-1] == dumped["rejected_ids"][-1] == 2
    train(tmp_path / "run", **options)
    assert (tmp_path / "run/chat_template.jinja").read_text() == template.read_text()
    assert json.loads((tmp_path / "run/generation_config.json").read_text())["eos_token_id"] == [1, 2]
    assert json.loads((tmp_path / "run/tokenizer_config.json").read_text())["eos_token"] == "<pad>"


def test_bad_rows_can_be_skipped_and_are_named(tmp_path):
    rows = read_lines(PAIRS)
    dirty = write_lines(tmp_path / "dirty.jsonl", [*rows[:20], {"prompt": "alone"}, *rows[20:]])
    done = train(tmp_path / "skipping", dataset_name=dirty, skip_bad_rows=True, layout="2x1")
    assert "dirty.jsonl, line 21" in done.stderr
    train(tmp_path / "clean")
    assert_same_run(tmp_path / "skipping", tmp_path / "clean")


def test_rows_whose_prompt_is_in_an_unknown_column_get_a_warning(tmp_path):
    rows = write_lines(tmp_path / "rows", [{"riddle": "why:", "chosen": "good", "rejected": "bad"}])
    assert "1 row has no prompt" in run("data", model_name_or_path=MODEL, dataset_name=rows).stderr
