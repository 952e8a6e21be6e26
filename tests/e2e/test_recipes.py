"""Other trainers' recipes, run from start to end."""

import json

import pytest

from harness import (
    BIN,
    COMPLETIONS,
    MODEL,
    PAIRS,
    PLAIN_TEMPLATE,
    UNPAIRED,
    execute,
    read_weights,
    run,
    steps_of,
    the_error,
    train,
    write_lines,
)
from online import program, tune

VOTES = [{"ask": f"Is {n} even?", "good": "No" if n % 2 else "Yes", "bad": "Who knows"} for n in range(8)]


def run_recipe(name, recipe, *flags):
    return execute([BIN / "preftune", name, recipe, *flags])


def test_an_axolotl_recipe_runs_on_local_files_and_its_written_recipe_repeats_the_run(tmp_path):
    recipe = tmp_path / "config.yml"
    recipe.write_text("""
base_model: org/large
rl: dpo
adapter: lora
lora_target_linear: true
special_tokens: {pad_token: <only-in-the-large-model>}
datasets:
  - path: org/votes
    split: train_prefs
    type: {field_prompt: ask, field_chosen: good, field_rejected: bad, prompt_format: "Q: {prompt}\\nA:"}
test_datasets: [{path: org/votes, split: test_prefs}]
evals_per_epoch: 2
micro_batch_size: 4
learning_rate: 1e-2
warmup_steps: 0
logging_steps: 1
loss_watchdog_threshold: 0.1
comet_project_name: votes
""")
    write_lines(tmp_path / "votes.jsonl", VOTES)
    first, second = tmp_path / "first", tmp_path / "second"
    flags = ["--base_model", MODEL, "--dataset-name", tmp_path / "votes.jsonl", "--device=cpu"]
    assert "unused here: comet_project_name" in run_recipe("train", recipe, *flags, "--output_dir", first).stderr
    steps = steps_of(first)
    assert len(steps) == 2
    assert steps[0]["loss"] == pytest.approx(0.6931, abs=1e-3)
    assert "warning" not in run_recipe("train", first / "recipe.yaml", "--output_dir", second).stderr
    assert steps_of(second) == steps


def test_the_handbooks_mixer_takes_a_fraction_of_each_file(tmp_path):
    for name in ("a", "b"):
        write_lines(tmp_path / f"{name}.jsonl", VOTES)
    recipe = tmp_path / "orpo.json"
    mixer = {str(tmp_path / "a.jsonl"): 0.25, str(tmp_path / "b.jsonl"): 1.0}
    recipe.write_text(json.dumps({"model_name_or_path": str(MODEL), "dataset_mixer": mixer, "do_eval": True}))
    done = run_recipe("data", recipe, "--dump", "--dataset_columns", "prompt=ask,chosen=good,rejected=bad")
    rows = done.stdout.splitlines()
    assert len(rows) == 10
    assert rows[:2] == rows[2:4]


def test_special_tokens_close_the_answers_and_reach_the_tuned_model(tmp_path):
    tokens = {"special_tokens": "eos_token=<|done|>,pad_token=<|gap|>"}
    train(tmp_path, max_steps=1, **tokens)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert (config["eos_token"], config["pad_token"]) == ("<|done|>", "<|gap|>")
    added = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    (done,) = (token["id"] for token in added if token["content"] == "<|done|>")
    assert done < json.loads((tmp_path / "config.json").read_text())["vocab_size"]
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": "a", "chosen": " b", "rejected": " c"}])
    for model in ({"model_name_or_path": MODEL} | tokens, {"model_name_or_path": tmp_path}):
        assert json.loads(run("data --dump", dataset_name=rows, **model).stdout)["chosen_ids"][-1] == done


def test_total_episodes_sets_the_length_of_a_run(tmp_path):
    sampling = {"objective": "ppo", "reward_command": "while read -r _; do echo 1; done", "max_completion_length": 2}
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "a"}] * 4)
    train(tmp_path / "out", dataset_name=prompts, max_steps=None, total_episodes=9, global_batch_size=4, **sampling)
    assert len(steps_of(tmp_path / "out")) == 3


def test_only_the_listed_columns_of_a_data_set_are_read(tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"text": "meant", "prompt": "other", "completion": " wrong"}])
    options = {"objective": "sft", "model_name_or_path": MODEL}
    selected = run("data --dump", datasets=json.dumps([{"path": str(rows), "columns": ["text"]}]), **options)
    alone = run("data --dump", dataset_name=write_lines(tmp_path / "alone.jsonl", [{"text": "meant"}]), **options)
    assert selected.stdout == alone.stdout != run("data --dump", dataset_name=rows, **options).stdout
    misspelt = run("data", status=2, dataset_name=rows, dataset_select_columns="txet", **options)
    assert '"txet", a selected column, is missing' in misspelt.stderr


def test_a_data_sets_system_message_is_dropped_and_its_tools_are_found(tmp_path):
    turns = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Yes"}]
    system, tools = {"from": "system", "value": "Be brief"}, [{"name": "clock"}]
    template = tmp_path / "chat.jinja"
    template.write_text("{% for tool in tools or [] %}{{ tool.name }}{% endfor %}" + PLAIN_TEMPLATE.read_text())

    def tokens(row, **keys):
        source = {"path": str(write_lines(tmp_path / "rows.jsonl", [row]))} | keys
        options = {"objective": "sft", "model_name_or_path": MODEL, "chat_template": template}
        return run("data --dump", datasets=json.dumps([source]), dataset_cache_dir="off", **options).stdout

    plain, instructed = tokens({"conversations": turns}), {"conversations": [system, *turns]}
    assert tokens(instructed, drop_system_message=True) == plain != tokens(instructed)
    named = tokens({"conversations": turns, "functions": tools}, field_tools="functions")
    assert named == tokens({"conversations": turns, "tools": tools}) != plain


def test_the_corrected_kl_changes_grpo_and_a_resumed_run_keeps_its_choice(tmp_path):
    tune(tmp_path / "corrected", "grpo")
    tune(tmp_path / "plain", "grpo", use_bias_correction_kl=False)
    assert steps_of(tmp_path / "plain")[-1]["kl"] != steps_of(tmp_path / "corrected")[-1]["kl"]
    resumed = {"resume_from_checkpoint": tmp_path / "plain/checkpoint-1"}
    refused = tune(tmp_path / "resumed", "grpo", status=2, use_bias_correction_kl=True, **resumed)
    assert "use_bias_correction_kl" in the_error(refused)
    tune(tmp_path / "resumed", "grpo", **resumed)
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "plain")
    assert "use_bias_correction_kl: false" in (tmp_path / "resumed/recipe.yaml").read_text()


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "data"), [("SFT", COMPLETIONS), ("DPO", PAIRS), ("KTO", UNPAIRED), ("Reward", PAIRS), ("GRPO", PAIRS)]
)
def test_the_defaults_that_trl_writes_out_are_taken(tmp_path, name, data):
    import trl

    recipe = tmp_path / f"{name}.json"
    recipe.write_text(getattr(trl, f"{name}Config")(use_cpu=True).to_json_string())
    flags = ["--model_name_or_path", MODEL, "--dataset_name", data, "--max_steps", 1, "--output_dir", tmp_path / "out"]
    if name == "GRPO":
        flags += ["--reward_command", program(), "--max_completion_length", 4]
    run_recipe("train", recipe, *flags)
    assert f"objective: {name.lower()}\n" in (tmp_path / "out/recipe.yaml").read_text()
    assert len(steps_of(tmp_path / "out")) == 1
