"""pass@k, answers written with their rows, and commands that run straight from a checkpoint."""

import json
import math
import shutil

import pytest

from harness import (
    CONFORMANCE,
    MODEL,
    PAIRS,
    evaluate,
    flip_a_byte,
    read_lines,
    run,
    the_error,
    train,
    write_lines,
)
from online import evaluations_of, program, recipe, tune

SOMETIMES = program("json.dumps({'odd': sample['completion_ids'][0] % 2, 'other': 5})")
PASSING = {"reward_command": SOMETIMES, "pass_at_k": "1,3", "pass_reward": "odd"}
CURRENT = CONFORMANCE / "current/models"


@pytest.fixture
def rows(tmp_path):
    return write_lines(
        tmp_path / "rows.jsonl",
        [{"prompt": row["prompt"], "number": i, "reward": "mine"} for i, row in enumerate(read_lines(PAIRS)[:9])],
    )


def test_pass_at_k_is_the_unbiased_estimate_from_the_answers_in_the_file(tmp_path, rows):
    options = recipe("grpo", dataset_name=rows, max_prompt_length=None, **PASSING)
    metrics = evaluate(answers_file=tmp_path / "answers.jsonl", **options)
    answers = read_lines(tmp_path / "answers.jsonl")
    assert [(one["number"], one["greedy"]) for one in answers] == [(i // 5, i % 5 == 0) for i in range(45)]
    assert {one["row_reward"] for one in answers} == {"mine"}
    passed = [sum(one["rewards"]["odd"] for one in answers[i + 1 : i + 5]) for i in range(0, 45, 5)]
    for k in (1, 3):
        expected = sum(1 - math.comb(4 - int(count), k) / math.comb(4, k) for count in passed) / 9
        assert metrics[f"eval_pass@{k}"] == pytest.approx(expected)
    assert metrics["eval_pass@1"] < metrics["eval_pass@3"]
    assert metrics["eval_greedy_pass@1"] == pytest.approx(sum(one["rewards"]["odd"] for one in answers[::5]) / 9)

    sampling = {key: options[key] for key in ("max_completion_length", "stop_token_id")}
    sampling |= {"model_name_or_path": MODEL, "device": "cpu", "precision": "fp32", "temperature": 0}
    lines = run("generate", stdin=rows.read_text(), keep_columns="true", **sampling).stdout.splitlines()
    for line, answer in zip(map(json.loads, lines), answers[::5], strict=True):
        assert (line["number"], line["completion_ids"]) == (answer["number"], answer["completion_ids"])
    assert evaluate(layout="2x2", **options) == pytest.approx(metrics)

    before = (tmp_path / "answers.jsonl").read_text()
    for path, message in ((tmp_path / "answers.jsonl", "exists already"), (tmp_path / "absent/a.jsonl", "no folder")):
        refused = run("eval", status=2, model_name_or_path=MODEL, answers_file=path, **options)
        assert message in the_error(refused)
    assert (tmp_path / "answers.jsonl").read_text() == before


def test_the_best_model_may_go_by_pass_at_k(tmp_path, rows):
    options = PASSING | {"eval_dataset_name": rows, "eval_steps": 1, "load_best_model_at_end": True}
    done = tune(tmp_path / "run", "grpo", metric_for_best_model="greedy_pass@1", max_steps=2, **options)
    assert all("eval_pass@3" in line for line in evaluations_of(tmp_path / "run")) and "done:" in done.stderr
    for key, value, message in (("pass_at_k", 5, "from 1 to num_generations"), ("pass_reward", "od", "Check the name")):
        assert message in the_error(tune(tmp_path / key, "grpo", status=2, **options | {key: value}))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_peft": True, "load_in_4bit": True, "lora_modules_to_save": "lm_head"},
        {"objective": "reward"},
        {"model_name_or_path": CURRENT / "gpt_oss"},
        {
            "model_name_or_path": CURRENT / "gpt_oss",
            "use_peft": True,
            "lora_target_modules": "q_proj,down_proj,gate_up_proj",
        },
        {"model_name_or_path": CURRENT / "qwen3_5", "use_peft": True, "lora_target_modules": "all-linear"},
    ],
    ids=["full", "qlora", "reward", "experts", "experts-lora", "delta-net-lora"],
)
def test_a_checkpoint_is_evaluated_and_sampled_as_the_model_of_its_step(tmp_path, options):
    train(tmp_path, layout="2x1", max_steps=2, save_steps=1, **options)
    objective = {"objective": options.get("objective", "orpo")}
    expected = evaluate(model_name_or_path=tmp_path, **objective)
    assert evaluate(model_name_or_path=tmp_path / "checkpoint-2", **objective) == expected
    assert evaluate(model_name_or_path=tmp_path / "checkpoint-1", layout="1x2", **objective) != pytest.approx(expected)
    if "objective" in options:
        return
    sampling = {"prompt": "The job", "device": "cpu", "precision": "fp32", "max_new_tokens": 20}
    texts = [
        run("generate", model_name_or_path=path, **sampling).stdout for path in (tmp_path, tmp_path / "checkpoint-2")
    ]
    assert texts[0] == texts[1] != ""


def test_a_damaged_checkpoint_is_not_evaluated_and_none_is_a_start_for_training(tmp_path):
    train(tmp_path / "run", max_steps=1)
    saved = tmp_path / "run/checkpoint-1"
    assert "is a checkpoint" in the_error(train(tmp_path / "next", model_name_or_path=saved, status=2))
    flip_a_byte(saved / "model/config.json")
    assert "config.json" in the_error(run("generate", status=2, model_name_or_path=saved, prompt="a"))


def test_answers_in_a_runs_folder_are_data_only_when_named(tmp_path):
    shutil.copy(PAIRS, tmp_path / "pairs.jsonl")
    train(tmp_path / "run", max_steps=1)
    answers = tmp_path / "run/answers.jsonl"
    evaluate(answers_file=answers, **recipe("grpo", reward_command=SOMETIMES))

    def rows_in(data):
        return len(run("data", model_name_or_path=MODEL, dataset_name=data, dump=True).stdout.splitlines())

    assert rows_in(tmp_path) == rows_in(PAIRS)
    assert rows_in(answers) > rows_in(PAIRS)
