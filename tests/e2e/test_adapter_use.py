"""An adapter is used as it was trained, and a folder is the model that it is in transformers."""

import json
import shutil
import struct

import pytest

from harness import (
    MODEL,
    MODELS,
    PAIRS,
    assert_same_run,
    assert_same_weights,
    copy_model,
    evaluate,
    flip_a_byte,
    merge,
    read_lines,
    read_weights,
    run,
    steps_of,
    the_error,
    train,
)

DOUBLE = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}
QLORA = {"use_peft": True, "max_length": 32, "learning_rate": 0.01} | DOUBLE
HELD_OUT = {"eval_dataset_name": PAIRS, "eval_samples": 0}


@pytest.fixture(scope="module")
def qlora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qlora")
    train(folder, objective="dpo", **QLORA | HELD_OUT)
    return folder


def last_evaluation(folder):
    return {key: value for key, value in read_lines(folder / "metrics.jsonl")[-1].items() if key != "step"}


@pytest.mark.parametrize("more", [{}, {"ref_model_name_or_path": MODEL}, {"layout": "2x1", "zero_stage": 3}])
def test_eval_quantises_the_base_which_is_also_the_reference(qlora, more):
    scored = evaluate(objective="dpo", model_name_or_path=qlora, max_length=32, **more)
    assert scored == pytest.approx(last_evaluation(qlora), rel=1e-4, abs=1e-4)


def test_eval_refuses_dpo_where_it_cannot_know_the_reference(tmp_path, qlora):
    train(tmp_path, objective="dpo", model_name_or_path=qlora, max_length=32, max_steps=1)
    for model in (MODEL, tmp_path):
        done = run("eval", status=2, objective="dpo", model_name_or_path=model, dataset_name=PAIRS)
        assert "ref_model_name_or_path" in the_error(done)


def test_generate_and_plan_quantise_the_base(qlora):
    assert "in NF4, doubly" in run("generate", model_name_or_path=qlora, prompt="Hi", max_new_tokens=1).stderr
    plans = [run("plan --json", objective="sft", model_name_or_path=qlora, **more).stdout for more in ({}, DOUBLE)]
    assert plans[0] == plans[1]


def test_further_training_quantises_the_base_and_its_recipe_says_so(tmp_path, qlora):
    train(tmp_path / "told", model_name_or_path=qlora, max_length=32, **DOUBLE)
    train(tmp_path / "untold", lora_model_dir=qlora, max_length=32)
    run(f"train {tmp_path}/untold/recipe.yaml", output_dir=tmp_path / "again")
    assert_same_run(tmp_path / "untold", tmp_path / "told")
    assert_same_run(tmp_path / "again", tmp_path / "told")


@pytest.mark.parametrize("key", DOUBLE)
def test_a_setting_that_contradicts_its_quantisation_is_refused(tmp_path, qlora, key):
    assert f"{key} is false" in the_error(train(tmp_path, status=2, model_name_or_path=qlora, **{key: False}))


def test_score_and_a_reward_model_quantise_the_base(tmp_path):
    train(tmp_path / "reward", objective="reward", **QLORA)
    merge(tmp_path / "reward/checkpoint-3", tmp_path / "merged", "--merge_lora")
    scores = [
        run("score", model_name_or_path=tmp_path / "reward", dataset_name=PAIRS, precision="fp32", **more).stdout
        for more in ({}, DOUBLE)
    ]
    assert scores[0] == scores[1]
    grpo = {"objective": "grpo", "num_generations": 2, "global_batch_size": 4, "max_completion_length": 4}
    for name in ("reward", "merged"):
        train(tmp_path / f"by-{name}", reward_model_path=tmp_path / name, max_steps=1, max_length=32, **grpo)
    ours, theirs = (steps_of(tmp_path / f"by-{name}")[0]["reward"] for name in ("reward", "merged"))
    assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mixtral", "phi"])
def test_its_folder_merges_as_its_checkpoint_does(tmp_path, family):
    train(tmp_path / "run", model_name_or_path=MODELS / family, max_steps=1, **QLORA)
    merge(tmp_path / "run", tmp_path / "folder", "--merge_lora")
    merge(tmp_path / "run/checkpoint-1", tmp_path / "checkpoint", "--merge_lora")
    assert_same_weights(tmp_path / "folder", tmp_path / "checkpoint")


def test_an_adapter_beside_its_model_is_applied_to_that_model(tmp_path):
    both = shutil.copytree(MODELS / "llama-adapter", copy_model(tmp_path / "both"), dirs_exist_ok=True)
    expected = evaluate(lora_model_dir=MODELS / "llama-adapter")
    assert evaluate(model_name_or_path=both) == expected != evaluate()
    merge(both, tmp_path / "merged", "--merge_lora", "--save_dtype", "fp32")
    assert evaluate(model_name_or_path=tmp_path / "merged") == pytest.approx(expected, rel=1e-5, abs=1e-5)
    two = {"model_name_or_path": both, "lora_model_dir": MODELS / "llama-adapter"}
    assert "also holds an adapter" in the_error(train(tmp_path / "out", status=2, **two))


def test_an_adapter_beside_a_config_alone_goes_on_the_base_that_it_names(tmp_path, qlora):
    adapter = shutil.copytree(qlora, tmp_path / "adapter")
    shutil.copy(MODEL / "config.json", adapter)
    assert evaluate(model_name_or_path=adapter, max_length=32) == evaluate(model_name_or_path=qlora, max_length=32)


def test_mistrals_layer_types_say_which_layers_have_a_window(tmp_path):
    def loss(name, **config):
        return evaluate(model_name_or_path=copy_model(tmp_path / name, "mistral", **config))["eval_loss"]

    full, sliding = "full_attention", "sliding_attention"
    assert loss("full", sliding_window=4, layer_types=[full, full]) == loss("none", sliding_window=None)
    windowed = loss("all", sliding_window=4)
    assert loss("sliding", sliding_window=4, layer_types=[sliding, sliding]) == windowed
    assert loss("mixed", sliding_window=4, layer_types=[full, sliding]) != windowed
    unknown = copy_model(tmp_path / "unknown", "mistral", layer_types=[full, "chunked_attention"])
    assert "layer_types" in the_error(train(tmp_path / "out", status=2, model_name_or_path=unknown))


def test_a_tied_head_that_is_stored_with_other_values_is_refused(tmp_path):
    model = copy_model(tmp_path / "model", "gpt_neox", tie_word_embeddings=True)
    assert "tie_word_embeddings" in the_error(train(tmp_path / "out", status=2, model_name_or_path=model))


@pytest.mark.parametrize("changed_row", [None, 1, -2])
def test_a_tied_head_may_be_stored_only_if_every_row_is_the_embeddings(tmp_path, changed_row):
    model = tmp_path / "model"
    train(model, max_steps=1, save_dtype="fp32", save_strategy="no")
    (model / "preftune_model.json").unlink()
    width = json.loads((model / "config.json").read_text())["hidden_size"]
    head = read_weights(model)["model.embed_tokens.weight"]
    if changed_row is not None:
        head[changed_row * width] += 1
    file = model / "model.safetensors"
    add_zeros(file, {"lm_head.weight": [len(head) // width, width]})
    file.write_bytes(file.read_bytes()[: -4 * len(head)] + head.tobytes())
    done = train(tmp_path / "out", status=0 if changed_row is None else 2, model_name_or_path=model, max_steps=1)
    assert ("tie_word_embeddings" in done.stderr) == (changed_row is not None)


def test_an_adapters_config_that_nests_too_deep_is_refused(tmp_path):
    adapter = shutil.copytree(MODELS / "llama-adapter", tmp_path / "adapter")
    file = adapter / "adapter_config.json"
    file.write_text(file.read_text().replace("{", '{"x": ' + "[" * 200_000 + "]" * 200_000 + ",", 1))
    assert "adapter_config.json: is nested" in the_error(train(tmp_path / "out", status=2, lora_model_dir=adapter))


def add_zeros(file, shapes):
    """Adds tensors to a safetensors file."""
    raw = file.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    header, values = json.loads(raw[8:start]), raw[start:]
    for name, shape in shapes.items():
        size = 4 * shape[0] * shape[1] * (shape[2] if len(shape) > 2 else 1)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(values), len(values) + size]}
        values += bytes(size)
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + values)


def test_lora_on_the_head_is_told_to_merge_and_that_works(tmp_path):
    adapter = shutil.copytree(MODELS / "llama-adapter", tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["target_modules"].append("lm_head")
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    factors = {"lora_A": [config["r"], 96], "lora_B": [301, config["r"]]}
    add_zeros(
        adapter / "adapter_model.safetensors",
        {f"base_model.model.lm_head.{name}.weight": shape for name, shape in factors.items()},
    )
    assert "--merge_lora" in the_error(train(tmp_path / "out", status=2, lora_model_dir=adapter))
    merge(adapter, tmp_path / "merged", "--merge_lora", "--model_name_or_path", MODEL, "--save_dtype", "fp32")
    expected = evaluate(lora_model_dir=MODELS / "llama-adapter")
    assert evaluate(model_name_or_path=tmp_path / "merged") == pytest.approx(expected, rel=1e-5, abs=1e-5)


def test_experts_that_are_stored_both_fused_and_apart_are_refused(tmp_path):
    model = copy_model(tmp_path / "model", "mixtral")
    add_zeros(model / "model.safetensors", {"model.layers.0.mlp.experts.down_proj": [4, 2, 2]})
    assert "name one tensor" in the_error(train(tmp_path / "out", status=2, model_name_or_path=model))


@pytest.mark.parametrize(("targets", "dropout"), [("all-linear", 0), ("q_proj", 0.05)])
def test_an_adapter_on_experts_is_written_without_the_dropout_that_peft_refuses(tmp_path, targets, dropout):
    options = {"use_peft": True, "lora_target_modules": targets, "max_steps": 1, "max_length": 16}
    train(tmp_path, model_name_or_path=MODELS / "mixtral", **options)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_dropout"] == dropout


def test_an_adapter_that_has_changed_since_training_does_not_pass_for_the_runs_result(tmp_path):
    adapter, record = tmp_path / "run", tmp_path / "merged/preftune_model.json"
    train(adapter, use_peft=True, max_steps=1, max_length=16)
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1}))
    assert "edited since training: adapter_config.json" in merge(adapter, record.parent, "--merge_lora").stderr
    assert json.loads(record.read_text())["identity"] == {}

    flip_a_byte(adapter / "adapter_model.safetensors")
    assert "has changed since step 1" in the_error(merge(adapter, tmp_path / "other", "--merge_lora", status=2))
    assert "has changed since step 1" in the_error(train(tmp_path / "more", model_name_or_path=adapter, status=2))


def test_a_merge_does_not_drop_a_stored_head_that_config_json_calls_tied(tmp_path):
    base = copy_model(tmp_path / "base", "mistral", tie_word_embeddings=True)
    words = [MODELS / "llama-adapter", tmp_path / "merged", "--merge_lora", "--model_name_or_path", base]
    assert "tie_word_embeddings" in the_error(merge(*words, status=2))
