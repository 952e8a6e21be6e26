"""Held-out metrics, sample answers, the best model, early stopping, and which checkpoints stay."""

import json
import shutil

import pytest

from harness import (
    COMPLETIONS,
    MODELS,
    PAIRS,
    PLAIN_TEMPLATE,
    UNPAIRED,
    checkpoints,
    copy_model,
    evaluate,
    read_lines,
    read_weights,
    run,
    steps_of,
    the_error,
    train,
    write_lines,
)


def evaluations(output):
    return [line for line in read_lines(output / "metrics.jsonl") if "eval_loss" in line]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    train(folder, save_strategy="no")
    return folder


@pytest.mark.parametrize(
    ("objective", "rows", "more"),
    [
        ("orpo", PAIRS, {}),
        ("dpo", PAIRS, {"loss_type": "aot", "ref_model_name_or_path": MODELS / "llama"}),
        ("kto", UNPAIRED, {"ref_model_name_or_path": MODELS / "llama"}),
        ("sft", COMPLETIONS, {}),
        ("reward", PAIRS, {"model_name_or_path": MODELS / "llama-reward"}),
    ],
)
def test_metrics_agree_on_1_3_and_4_ranks(tmp_path, tuned, objective, rows, more):
    options = {"objective": objective, "model_name_or_path": tuned, "per_device_eval_batch_size": 2} | more
    options["dataset_name"] = write_lines(tmp_path / "rows.jsonl", read_lines(rows)[:13])
    alone = evaluate(**options)
    assert alone["eval_loss"] > 0
    for layout in ({"layout": "3x1"}, {"layout": "4x1", "zero_stage": 3}):
        assert evaluate(**options | layout) == pytest.approx(alone, rel=1e-5, abs=1e-5)


def test_a_fraction_is_held_out_alike_on_any_layout_and_its_prompts_are_answered(tmp_path):
    options = {"objective": "kto", "dataset_name": UNPAIRED, "eval_fraction": 7, "eval_steps": 0.5, "max_steps": 4}
    options |= {"eval_samples": 2, "eval_max_new_tokens": 6}
    train(tmp_path / "alone", **options)
    train(tmp_path / "sharded", layout="2x2", zero_stage=3, **options)
    assert [line["step"] for line in evaluations(tmp_path / "alone")] == [2, 4]
    for ours, theirs in zip(evaluations(tmp_path / "sharded"), evaluations(tmp_path / "alone"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-4)
    samples = read_lines(tmp_path / "alone/samples.jsonl")
    assert [sample["step"] for sample in samples] == [2, 2, 4, 4]
    assert samples == read_lines(tmp_path / "sharded/samples.jsonl")
    prompt = json.dumps({"prompt": samples[-1]["prompt"].removeprefix("<s>")})
    answer = run(
        "generate",
        stdin=prompt,
        model_name_or_path=tmp_path / "alone",
        precision="fp32",
        temperature=0,
        max_new_tokens=6,
    )
    assert json.loads(answer.stdout)["completion"] == samples[-1]["completion"] != ""


def test_a_metric_that_some_steps_lack_is_the_mean_of_those_that_have_it(tmp_path):
    options = {"objective": "kto", "dataset_name": UNPAIRED, "global_batch_size": 1, "max_steps": 6}
    train(tmp_path / "each", **options)
    train(tmp_path / "once", logging_steps=6, **options)
    values = [step["logps/chosen"] for step in steps_of(tmp_path / "each") if "logps/chosen" in step]
    assert 0 < len(values) < 6
    assert steps_of(tmp_path / "once")[0]["logps/chosen"] == pytest.approx(sum(values) / len(values))


@pytest.fixture
def overfitting(tmp_path):
    """Four rows, learnt by heart: the held-out loss falls, and then rises."""
    rows = read_lines(COMPLETIONS)
    return {
        "objective": "sft",
        "dataset_name": write_lines(tmp_path / "few.jsonl", rows[:4]),
        "eval_dataset_name": write_lines(tmp_path / "others.jsonl", rows[4:12]),
        "learning_rate": 0.02,
        "adam_epsilon": 1e-8,
        "lr_scheduler_type": "constant",
        "eval_steps": 1,
        "eval_samples": 0,
        "max_steps": 30,
        "logging_steps": 100,
    }


def test_the_run_stops_early_and_leaves_the_best_model_also_across_a_resume(tmp_path, overfitting):
    options = overfitting | {"load_best_model_at_end": "true", "early_stopping_patience": 3, "save_total_limit": 1}
    whole = tmp_path / "whole"
    assert "stopping early" in train(whole, **options).stderr
    losses = [line["eval_loss"] for line in evaluations(whole)]
    best = losses.index(min(losses)) + 1
    assert 1 < best == len(losses) - 3
    assert checkpoints(whole) == [best, best + 3]
    assert steps_of(whole)[-1]["step"] == best + 3
    written = evaluate(**overfitting | {"model_name_or_path": whole})
    assert written["eval_loss"] == pytest.approx(min(losses), rel=1e-5)

    first, second = tmp_path / "first", tmp_path / "second"
    train(first, **options | {"max_steps": best + 1})
    train(second, resume_from_checkpoint=first / f"checkpoint-{best + 1}", **options | {"max_steps": best + 2})
    for folder in (second, first):
        train(folder, resume_from_checkpoint="auto", **options)
        assert evaluations(folder)[-2:] == evaluations(whole)[-2:]
        assert read_weights(folder) == read_weights(whole)


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_best_is_kept_under_another_seed_but_not_under_another_model(tmp_path, overfitting, is_kept):
    change = {"seed": 7} if is_kept else {"model_name_or_path": copy_model(tmp_path / "model", rms_norm_eps=1e-3)}
    options = overfitting | {"load_best_model_at_end": "true", "greater_is_better": "true"}
    train(tmp_path / "out", **options | {"max_steps": 2})
    options |= {"max_steps": 4, "resume_from_checkpoint": "auto", "changed_resume": "allow"}
    done = train(tmp_path / "out", **options | change)
    assert ("was the best under the earlier settings" not in done.stderr) == is_kept
    assert f"at step {1 if is_kept else 3}\n" in done.stderr


def test_ktos_best_is_kept_under_another_batch(tmp_path):
    options = {"objective": "kto", "dataset_name": UNPAIRED, "eval_fraction": 8, "eval_steps": 1, "eval_samples": 0}
    options |= {"load_best_model_at_end": "true", "max_length": 32, "resume_from_checkpoint": "auto"}
    train(tmp_path, max_steps=1, **options)
    done = train(tmp_path, max_steps=2, global_batch_size=6, changed_resume="allow", **options)
    assert "other mismatched rows" in done.stderr
    assert "was the best under the earlier settings" not in done.stderr


def test_a_best_by_another_criterion_is_not_compared_with(tmp_path, overfitting):
    options = overfitting | {"load_best_model_at_end": "true"}
    train(tmp_path / "out", **options | {"max_steps": 2})
    options |= {"max_steps": 4, "greater_is_better": "true", "resume_from_checkpoint": "auto"}
    done = train(tmp_path / "out", **options)
    assert "was the best by the lowest eval_loss" in done.stderr
    assert "loading the best model" in done.stderr and "at step 3\n" in done.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "kto", "dataset_name": UNPAIRED, "metric_for_best_model": "rewards/margins"},
        {"objective": "dpo", "loss_type": "aot_unpaired"},
        {"objective": "dpo", "model_name_or_path": MODELS / "mixtral", "metric_for_best_model": "aux_loss"},
    ],
)
def test_any_metric_of_any_objective_can_choose_the_best(tmp_path, options):
    train(
        tmp_path, eval_fraction=8, eval_samples=0, load_best_model_at_end="true", max_steps=1, max_length=32, **options
    )
    assert checkpoints(tmp_path) == [1]


def test_whole_conversations_are_asked_for_their_last_turn(tmp_path):
    turns = [("user", "the sky"), ("assistant", "is blue"), ("user", "the sea"), ("assistant", "is too")]
    rows = [{"messages": [{"role": role, "content": f"{i} {text}"} for role, text in turns]} for i in range(2)]
    file = write_lines(tmp_path / "rows.jsonl", rows)
    options = {"dataset_name": file, "eval_dataset_name": file, "chat_template": PLAIN_TEMPLATE}
    train(tmp_path / "out", objective="sft", max_steps=1, eval_samples=100000, eval_max_new_tokens=2, **options)
    prompts = [sample["prompt"] for sample in read_lines(tmp_path / "out/samples.jsonl")]
    assert len(prompts) == 2
    assert (
        "1 the sea" in prompts[1] and "is too" not in prompts[1] and prompts[1].rstrip().lower().endswith("assistant:")
    )


def test_the_best_may_be_the_greatest_of_another_metric(tmp_path, overfitting):
    options = overfitting | {"load_best_model_at_end": "true", "max_steps": 5}
    train(tmp_path / "out", metric_for_best_model="entropy", **options)
    entropies = [line["eval_entropy"] for line in evaluations(tmp_path / "out")]
    assert max(entropies) > entropies[-1]
    assert evaluate(**overfitting | {"model_name_or_path": tmp_path / "out"})["eval_entropy"] == pytest.approx(
        max(entropies)
    )
    error = the_error(train(tmp_path / "none", status=2, metric_for_best_model="acuracy", **options))
    assert "eval_mean_token_accuracy" in error
    assert not (tmp_path / "none").exists()


def test_only_the_newest_checkpoints_stay_and_epochs_may_be_fractions(tmp_path):
    options = {"num_train_epochs": 1.3, "max_steps": None, "warmup_ratio": 0.2, "min_lr_rate": 0.5, "max_length": 16}
    train(tmp_path, save_steps=1, save_total_limit=2, **options)
    assert checkpoints(tmp_path) == [6, 7]
    assert [step["learning_rate"] / 3e-3 for step in steps_of(tmp_path)] == pytest.approx(
        [0, 0.5, 1, 0.9, 0.8, 0.7, 0.6]
    )


def test_a_model_whose_checkpoint_is_gone_survives_a_longer_run(tmp_path):
    options = {"eval_dataset_name": PAIRS, "eval_steps": 1, "eval_samples": 0, "max_length": 32}
    train(tmp_path, max_steps=2, load_best_model_at_end=True, greater_is_better=True, **options)
    best = (tmp_path / "model.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "checkpoint-1")
    train(tmp_path, max_steps=3, resume_from_checkpoint="auto", **options)
    assert (tmp_path / "earlier-model/model.safetensors").read_bytes() == best
    assert (tmp_path / "model.safetensors").read_bytes() != best
