"""LoRA and QLoRA."""

import json
import math
import shutil

import pytest

from harness import (
    CONFORMANCE,
    MODEL,
    MODELS,
    ON_EMULATOR,
    PAIRS,
    assert_same_run,
    command,
    copy_model,
    evaluate,
    execute,
    merge,
    read_lines,
    read_weights,
    run,
    steps_of,
    the_error,
    train,
    write_lines,
)

LORA = {"use_peft": True, "lora_r": 5, "lora_target_modules": "all-linear", "max_length": 64, "learning_rate": 0.01}
DROPOUT = {"lora_dropout": 0.1, "disable_dropout": False}
DOUBLE = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mixtral"])
def test_dropout_and_double_quantisation_are_the_same_on_every_layout(tmp_path, family):
    options = LORA | DROPOUT | DOUBLE | {"model_name_or_path": MODELS / family, "router_aux_loss_coef": 0.1}
    train(tmp_path / "alone", **options)
    train(tmp_path / "mesh", layout="2x2", per_device_train_batch_size=2, **options)
    assert_same_run(tmp_path / "mesh", tmp_path / "alone")
    train(tmp_path / "gpus", layout="1x3", **ON_EMULATOR, **options)
    assert_same_run(tmp_path / "gpus", tmp_path / "alone")
    for name, change in {
        "no dropout": {"disable_dropout": True},
        "single": {"bnb_4bit_use_double_quant": False},
    }.items():
        train(tmp_path / name, **options | change)
        assert steps_of(tmp_path / name)[-1]["loss"] != pytest.approx(
            steps_of(tmp_path / "alone")[-1]["loss"], rel=1e-6
        )


@pytest.mark.parametrize(
    ("pattern", "targets"),
    [
        (r"model.layers.[0-9]{1,2}.self_attn.(q|v)_proj", ["q_proj", "v_proj"]),
        (r".*\.1\.mlp\.(?!gate).*", ["model.layers.1.mlp.down_proj", "model.layers.1.mlp.up_proj"]),
    ],
)
def test_a_pattern_adapts_the_modules_whose_whole_names_it_matches(tmp_path, pattern, targets):
    first = tmp_path / "pattern"
    train(first, **LORA | {"lora_target_modules": pattern})
    train(tmp_path / "names", **LORA | {"lora_target_modules": ",".join(targets)})
    assert read_weights(first) == read_weights(tmp_path / "names")
    config = json.loads((first / "adapter_config.json").read_text())
    assert sorted(config["target_modules"]) == targets

    (first / "adapter_config.json").write_text(json.dumps(config | {"target_modules": pattern}))
    train(tmp_path / "further", lora_model_dir=first, **LORA | {"lora_target_modules": pattern})
    assert read_weights(tmp_path / "further").keys() == read_weights(first).keys()


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("(q|v)_proj", "must match a whole name"), (".*(q_proj|lm_head)", "matches lm_head"), ("a)(b", "cannot compile")],
)
def test_a_pattern_that_cannot_be_followed_is_refused(tmp_path, pattern, cause):
    assert cause in the_error(train(tmp_path, status=2, **LORA | {"lora_target_modules": pattern}))


def test_the_gradient_under_dropout_is_that_of_the_loss(tmp_path):
    """With no momentum and a huge epsilon, a step is plain gradient descent, and lowers the loss by rate * norm^2."""
    descent = {"adam_beta1": 0, "adam_epsilon": 1e6, "max_grad_norm": 0, "max_steps": 1, "max_length": 64}
    options = descent | DROPOUT | {"lora_model_dir": MODELS / "llama-adapter", "lora_dropout": 0.3}
    train(tmp_path / "before", learning_rate=1e6 * 2e-4, **options)
    train(tmp_path / "after", **options | {"lora_model_dir": tmp_path / "before"})
    (before,), (after,) = steps_of(tmp_path / "before"), steps_of(tmp_path / "after")
    assert before["loss"] - after["loss"] == pytest.approx(2e-4 * before["grad_norm"] ** 2, rel=0.01)


def test_a_run_holds_and_leaves_only_the_adapter(tmp_path):
    train(tmp_path / "full", max_length=8)
    train(tmp_path / "lora", use_peft=True, lora_r=2, max_length=8)
    full, lora = (read_lines(tmp_path / name / "metrics.jsonl")[-1]["peak_memory_bytes"] for name in ("full", "lora"))
    assert lora < full / 2
    assert not (tmp_path / "lora/model.safetensors").exists()
    assert json.loads((tmp_path / "lora/adapter_config.json").read_text())["base_model_name_or_path"] == str(MODEL)
    stored = json.loads((tmp_path / "lora/checkpoint-3/manifest.json").read_text())["sections"]["weights"]
    assert {f"base_model.model.{name}" for name in stored} == read_weights(tmp_path / "lora").keys()
    assert {name.split(".")[-3] for name in stored} == {"q_proj", "v_proj"}


def test_the_written_recipe_reruns_a_continued_adapter(tmp_path):
    train(tmp_path / "first", lora_model_dir=MODELS / "llama-adapter", objective="dpo")
    assert steps_of(tmp_path / "first")[0]["loss"] == pytest.approx(math.log(2), abs=1e-12)
    run(f"train {tmp_path}/first/recipe.yaml", output_dir=tmp_path / "second")
    assert_same_run(tmp_path / "second", tmp_path / "first")


@pytest.mark.parametrize(
    "options",
    [{"use_rslora": True}, DOUBLE, {"lora_modules_to_save": "embed_tokens"}, {"lora_modules_to_save": "lm_head,norm"}],
    ids=["rslora", "qlora", "embedding", "head-and-norms"],
)
def test_the_adapter_and_the_merged_model_score_as_the_run_did(tmp_path, options):
    train(tmp_path / "run", layout="1x2", eval_dataset_name=PAIRS, **LORA | options)
    trained = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    del trained["step"]
    assert evaluate(model_name_or_path=tmp_path / "run", **LORA | options) == pytest.approx(trained, rel=1e-5, abs=1e-5)
    for source in ("run/checkpoint-3", "run"):
        merge(tmp_path / source, tmp_path / "merged", "--merge_lora", "--save_dtype", "fp32")
        assert evaluate(model_name_or_path=tmp_path / "merged", max_length=64) == pytest.approx(
            trained, rel=1e-5, abs=1e-5
        )
        shutil.rmtree(tmp_path / "merged")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_peft": True, "lora_target_modules": "q_proj,fc1"}, ["fc1", "gate_proj", "all-linear"]),
        ({"use_peft": True, "lora_modules_to_save": "score"}, ["score", "embed_tokens"]),
        ({"lora_model_dir": MODELS / "gemma2-adapter"}, ["adapter", "models/gemma2"]),
        ({"lora_model_dir": MODELS / "llama-adapter", "lora_r": 4}, ["lora_r", "adapter_config.json"]),
        ({"lora_r": 4}, ["lora_r", "use_peft"]),
        ({"load_in_4bit": True}, ["load_in_4bit", "use_peft"]),
        ({"use_peft": True, "load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, ["fp4", "nf4"]),
    ],
)
def test_bad_settings_are_refused_with_what_would_work(tmp_path, options, words):
    message = the_error(train(tmp_path, status=2, **options))
    assert [word for word in words if word not in message] == []


def test_a_checkpoint_is_resumed_only_on_its_own_base(tmp_path):
    train(tmp_path / "run", save_steps=1, **LORA)
    resume = LORA | {"resume_from_checkpoint": tmp_path / "run/checkpoint-1"}
    moved = copy_model(tmp_path / "moved")
    train(tmp_path / "same", model_name_or_path=moved, **resume)
    assert_same_run(tmp_path / "same", tmp_path / "run", first_step=2)
    for change in ({"random_init": True}, {"load_in_4bit": True}):
        assert "base_model" in the_error(train(tmp_path / "other", status=2, **resume | change))
    assert "adapter" in the_error(train(tmp_path / "other", status=2, **resume | {"lora_alpha": 1}))


def test_added_tokens_get_embeddings_where_those_are_trained(tmp_path):
    model = copy_model(tmp_path / "model", "phi")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": 301, "content": "<new>"})
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    rows = write_lines(tmp_path / "rows", [{"prompt": "why:", "chosen": " good<new>", "rejected": " bad"}])
    options = {"model_name_or_path": model, "dataset_name": rows, "eval_dataset_name": rows}

    assert "lora_modules_to_save" in the_error(train(tmp_path / "frozen", status=2, use_peft=True, **options))
    train(tmp_path / "alone", **options)
    train(tmp_path / "full", layout="1x3", **options)
    assert_same_run(tmp_path / "full", tmp_path / "alone")
    train(tmp_path / "lora", use_peft=True, lora_modules_to_save="embed_tokens,lm_head", **options)
    merge(tmp_path / "lora/checkpoint-3", tmp_path / "merged", "--merge_lora", "--save_dtype", "fp32")
    for tuned, trained in (("full", "full"), ("lora", "lora"), ("merged", "lora")):
        expected = read_lines(tmp_path / trained / "metrics.jsonl")[-1]["eval_loss"]
        assert evaluate(**options | {"model_name_or_path": tmp_path / tuned})["eval_loss"] == pytest.approx(
            expected, rel=1e-5
        )
    assert json.loads((tmp_path / "merged/config.json").read_text())["vocab_size"] == 302


def test_weights_of_several_tiles_give_the_same_run_as_their_shares_of_one(tmp_path):
    """Alone, gate and up are expanded in two tiles, with the cut inside up. On two ranks, each share is one tile."""
    model = copy_model(tmp_path / "model", intermediate_size=22001, num_hidden_layers=1)
    options = LORA | {"model_name_or_path": model, "random_init": True, "max_length": 8, "global_batch_size": 2}
    for name, storage in {"narrow": {}, "nf4": DOUBLE}.items():
        train(tmp_path / name, **options | storage)
        train(tmp_path / f"{name}-split", layout="1x2", **options | storage)
        assert_same_run(tmp_path / f"{name}-split", tmp_path / name)


def test_dpo_with_lora_on_experts_in_bf16_follows_fp32_when_no_choice_of_experts_can_flip(tmp_path):
    model = copy_model(tmp_path / "model", "mixtral", num_experts_per_tok=4)
    options = {"model_name_or_path": model, "device": "cpu"}
    for precision, layout in (("fp32", "1x1"), ("bf16", "2x2")):
        recipe = "train cases/lora-dpo-mixtral.yaml --global_batch_size 8"
        words = command(recipe, layout, output_dir=tmp_path / precision, precision=precision, **options)
        execute(words, cwd=CONFORMANCE)
    for rounded, exact in zip(steps_of(tmp_path / "bf16"), steps_of(tmp_path / "fp32"), strict=True):
        for key in ("loss", "grad_norm", "rewards/chosen", "rewards/rejected"):
            assert rounded[key] == pytest.approx(exact[key], rel=0.05, abs=0.1), (exact["step"], key)


def test_a_plan_takes_an_adapter_from_its_config_or_else_from_the_recipe(tmp_path):
    def plan(adapter, **options):
        options |= {"objective": "dpo", "model_name_or_path": MODEL, "ranks": 1, "device_memory": "24GiB"}
        done = run("plan", json=True, lora_model_dir=adapter, **options)
        return json.loads(done.stdout)["trained_parameters"], "stand in" in done.stderr

    whole, warned = plan(MODELS / "llama-adapter")
    assert not warned
    (tmp_path / "adapter_config.json").write_text((MODELS / "llama-adapter/adapter_config.json").read_text())
    assert plan(tmp_path) == (whole, False)
    assert plan(tmp_path / "later", lora_r=4, lora_target_modules="all-linear") == (whole // 2, True)


def test_a_models_own_dropout_is_refused_only_if_the_user_asks_for_dropout(tmp_path):
    options = {"model_name_or_path": copy_model(tmp_path / "model", attention_dropout=0.1), "max_steps": 1}
    assert "attention_dropout" in the_error(train(tmp_path / "asked", status=2, disable_dropout=False, **options))
    rows = write_lines(tmp_path / "rows", [{"text": "good layer"}])
    assert "attention_dropout" in train(tmp_path / "default", objective="sft", dataset_name=rows, **options).stderr


def test_mistakes_between_stages_are_told_their_remedy(tmp_path):
    base, adapter = copy_model(tmp_path / "base"), tmp_path / "adapter"
    train(adapter, model_name_or_path=base, max_steps=1, **LORA)
    further = {"model_name_or_path": adapter, "status": 2}
    assert f"preftune-merge {adapter} OUT" in the_error(train(tmp_path / "out", use_peft="false", **further))
    assert "first merge this one" in the_error(train(tmp_path / "out", lora_r=3, **further))
    assert "rounded to bf16" in merge(adapter, tmp_path / "half", "--merge_lora", "--save_dtype", "bf16").stderr
    assert "rounded to" not in merge(adapter, tmp_path / "full", "--merge_lora", "--save_dtype", "fp32").stderr
    assert "needs no merge" in the_error(merge(base, tmp_path / "out", "--merge_lora", status=2))
    shutil.rmtree(base)
    assert f"its base model {base} is gone" in the_error(train(tmp_path / "out", **further))
    assert "Run the program preftune-merge" in the_error(run("merge", status=2))
    assert "train --objective sft" in the_error(run("sft", status=2))
