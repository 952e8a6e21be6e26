"""The card beside each written model, and the result on which a run ends."""

import json
import re
import shutil
from pathlib import Path

import pytest

from harness import MODEL, PAIRS, RECIPE, copy_model, merge, read_lines, train
from mock_hub import NAME, contents
from online import tune

EVALUATED = {"eval_fraction": 0.1, "eval_samples": 0, "max_length": 48}


def card_of(folder):
    return (folder / "README.md").read_text()


def test_the_card_has_the_base_data_recipe_and_results_but_no_folder_and_a_merge_keeps_them(tmp_path):
    done = train(tmp_path / "tuned", use_peft="true", **EVALUATED)
    loss = read_lines(tmp_path / "tuned/metrics.jsonl")[-1]["eval_loss"]
    card = card_of(tmp_path / "tuned")
    facts = ["llama, trained with", "- Data: pairs.jsonl", "- Steps: 3", "learning_rate: 0.003", "use_peft: true"]
    for fact in [*facts, "library_name: peft", "A LoRA adapter for", f"| eval_loss | {loss:.4g} |"]:
        assert fact in card
    assert "base_model" not in card
    assert str(PAIRS.parent) not in card and str(MODEL.parent) not in card and str(tmp_path) not in card
    result, last = done.stderr.splitlines()[-2:]
    assert result.startswith(f"result     eval set at step 3: loss {loss:.4f}")
    assert last == f"done: the tuned adapter is in {tmp_path}/tuned"
    assert result in train(tmp_path / "tuned", use_peft="true", resume_from_checkpoint="auto", **EVALUATED).stderr

    merge(tmp_path / "tuned", tmp_path / "merged", "--merge_lora")
    merge(tmp_path / "tuned/checkpoint-3", tmp_path / "of-checkpoint", "--merge_lora")
    for folder in ("merged", "of-checkpoint"):
        assert all(fact in card_of(tmp_path / folder) for fact in [*facts, "library_name: transformers"])
    assert f"| eval_loss | {loss:.4g} |" in card_of(tmp_path / "merged")


@pytest.mark.parametrize("relative", [True, False])
def test_no_path_of_a_setting_keeps_its_folders(tmp_path, monkeypatch, relative):
    monkeypatch.chdir(tmp_path)
    folder = (Path() if relative else tmp_path) / "secret client" / "project"
    folder.mkdir(parents=True)
    rows = shutil.copy(PAIRS, folder / "rows.jsonl")
    (folder / "chat.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    sources = [{"path": str(rows)}, {"path": "json", "data_files": [str(folder / "row*.jsonl"), str(rows)]}]
    train(
        tmp_path / "run",
        model_name_or_path=copy_model(folder / "base"),
        dataset_name=None,
        datasets=json.dumps(sources),
        chat_template=folder / "chat.jinja",
    )
    card = card_of(tmp_path / "run")
    assert "client" not in card and "project" not in card
    settings = re.sub(r'[" ]', "", card.partition("```yaml")[2]).splitlines()
    assert {"model_name_or_path:base", "chat_template:chat.jinja"} <= set(settings)
    assert "datasets:[{path:rows.jsonl},{path:json,data_files:[row*.jsonl,rows.jsonl]}]" in settings


def test_a_templates_text_is_no_path(tmp_path):
    template = "{% for message in messages %}<a/b>{{ message.content }}</s>{% endfor %}"
    train(tmp_path, chat_template=template)
    assert template in card_of(tmp_path)


def test_the_results_are_those_of_the_model_that_is_written(tmp_path):
    best = {"load_best_model_at_end": "true", "greater_is_better": "true", "eval_steps": 1}
    done = train(tmp_path, **EVALUATED | best)
    worst = max(
        (line for line in read_lines(tmp_path / "metrics.jsonl") if "eval_loss" in line),
        key=lambda line: line["eval_loss"],
    )
    assert worst["step"] < 3
    assert f"On the eval set at step {worst['step']}:" in card_of(tmp_path)
    assert f"result     eval set at step {worst['step']}: loss {worst['eval_loss']:.4f}" in done.stderr


def test_the_untuned_models_evaluation_is_no_result(tmp_path):
    done = train(tmp_path, eval_on_start="true", eval_strategy="no", **EVALUATED)
    assert "eval set at step 0" in done.stderr
    assert "result     training at step 3" in done.stderr
    assert "eval_loss" not in card_of(tmp_path)


def test_an_early_stop_ends_on_its_evaluation(tmp_path):
    stopping = {"eval_steps": 1, "early_stopping_patience": 1, "learning_rate": 0, "logging_steps": 10}
    assert "result     eval set at step 2" in train(tmp_path, **EVALUATED | stopping).stderr


def test_commands_stay_out_of_the_card_and_names_stay_text(tmp_path):
    model = copy_model(tmp_path / "<img src=x>[a](b)")
    line = """while read -r x; do echo '{"a|<b>": 1}'; done # judge.internal"""
    done = tune(tmp_path / "run", "grpo", model_name_or_path=model, reward_command=line, max_steps=1)
    text, _, recipe = card_of(tmp_path / "run").partition("```yaml")
    assert "judge.internal" not in text + recipe
    assert "&#60;img src=x&#62;&#91;a&#93;(b)" in text
    assert "| rewards/a&#124;&#60;b&#62;/mean | 1 |" in text
    assert "result     training at step 1: reward 1.0000" in done.stderr


def test_a_users_readme_stays_and_an_edited_card_is_kept(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "README.md is not preftune's" in train(tmp_path).stderr
    train(tmp_path, overwrite_output_dir="true")
    assert card_of(tmp_path) == "mine"

    (tmp_path / "README.md").unlink()
    for steps in (1, 2):
        train(tmp_path, overwrite_output_dir="true", max_steps=steps)
    assert not list(tmp_path.glob("earlier-*"))
    edited = card_of(tmp_path) + "License: MIT"
    (tmp_path / "README.md").write_text(edited)
    train(tmp_path, overwrite_output_dir="true")
    assert (tmp_path / "earlier-README.md").read_text() == edited
    assert "- Steps: 3" in card_of(tmp_path)


@pytest.mark.peers
def test_the_hubs_library_reads_a_card_that_names_a_base_on_the_hub(hub, client):
    from huggingface_hub import ModelCard

    hub.files = contents(MODEL)
    client.run("train", 0, None, **RECIPE | {"model_name_or_path": NAME, "output_dir": "out"})
    data = ModelCard.load(client.home / "out/README.md").data
    assert (data.base_model, data.library_name, data.tags) == (NAME, "transformers", ["preftune", "orpo"])
    assert (data.pipeline_tag, data.datasets) == ("text-generation", None)
    assert NAME in card_of(client.home / "out").partition("```yaml")[2]


def test_timers_are_printed_only_if_asked_for(tmp_path):
    assert "\ntimers " not in train(tmp_path / "quiet").stderr
    assert (tmp_path / "quiet/timers.json").is_file()
    assert "\ntimers " in train(tmp_path / "asked", log_timers="true").stderr
