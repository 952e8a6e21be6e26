"""A run has one identity, which a resume, a job that finds its work done, a merge and an adapter all compare."""

import json
import shutil
import struct
import time

import pytest

from harness import (
    ENVIRONMENT,
    MODEL,
    MODELS,
    PAIRS,
    assert_same_run,
    copy_model,
    evaluate,
    merge,
    read_lines,
    read_weights,
    run,
    snapshot,
    steps_of,
    the_error,
    train,
    write_lines,
)

RUN = {"objective": "dpo", "max_length": 32, "max_steps": 2, "resume_from_checkpoint": "auto"}
GRPO = {"objective": "grpo", "num_generations": 2, "global_batch_size": 4, "max_completion_length": 2}


def change_one_value(folder, tensor):
    """By its last bit."""
    (file,) = folder.glob("*.safetensors")
    raw = bytearray(file.read_bytes())
    start = 8 + struct.unpack_from("<Q", raw)[0]
    (entry,) = [entry for name, entry in json.loads(raw[8:start]).items() if name.endswith(tensor)]
    raw[start + entry["data_offsets"][0] + 20] ^= 1
    file.write_bytes(raw)


def change_config(folder, **keys):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))


def identity_of(folder):
    return json.loads((folder / "preftune_model.json").read_text())["identity"]


@pytest.mark.parametrize(
    ("key", "model", "tensor", "more", "named"),
    [
        ("model_name_or_path", "llama", "layers.0.mlp.up_proj.weight", {"use_peft": True}, "base_model"),
        ("model_name_or_path", "llama", "layers.1.input_layernorm.weight", {}, "base_model"),
        ("lora_model_dir", "llama-adapter", "layers.0.self_attn.v_proj.lora_B.weight", {}, "starting adapter"),
        ("ref_model_name_or_path", "llama", "layers.0.self_attn.v_proj.weight", {}, "reference_model"),
        ("reward_model_path", "llama-reward", "score.weight", GRPO, "reward_model"),
    ],
)
def test_one_changed_bit_in_any_model_is_named(tmp_path, key, model, tensor, more, named):
    first, moved = (shutil.copytree(MODELS / model, tmp_path / name) for name in ("first", "moved"))
    train(tmp_path / "out", **RUN | more | {key: first})
    assert "already" in train(tmp_path / "out", **RUN | more | {key: moved}).stderr
    change_one_value(first, tensor)
    for steps in (2, 3):
        assert named in the_error(train(tmp_path / "out", status=2, **RUN | more | {key: first, "max_steps": steps}))


@pytest.mark.parametrize("key", ["model_name_or_path", "ref_model_name_or_path"])
def test_a_changed_config_is_named_by_its_key_and_one_that_is_only_saved_again_is_the_same(tmp_path, key):
    options = RUN | {key: copy_model(tmp_path / "model")}
    train(tmp_path / "out", **options)
    change_config(tmp_path / "model", transformers_version="9", use_cache=False, pretraining_tp=1.0)
    assert "was trained with" not in train(tmp_path / "out", **options).stderr
    change_config(tmp_path / "model", rms_norm_eps=0.5)
    assert "rms_norm_eps 1e-06, not 0.5" in the_error(train(tmp_path / "out", status=2, **options | {"max_steps": 3}))


def test_the_fingerprint_is_of_the_values_whatever_the_ranks_and_the_stored_type(tmp_path):
    train(tmp_path / "fp32", learning_rate=0, **RUN)
    train(tmp_path / "again", layout="3x1", model_name_or_path=tmp_path / "fp32", **RUN)
    assert identity_of(tmp_path / "again")["base_model"] == identity_of(tmp_path / "fp32")["base_model"]


def test_a_large_models_fingerprint_is_cached_until_its_file_is_touched(tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "XDG_CACHE_HOME", str(tmp_path / "cache"))
    large = copy_model(tmp_path / "config", intermediate_size=16000, num_hidden_layers=1)
    options = {"max_length": 8, "max_steps": 1, "global_batch_size": 1, "save_strategy": "no"}
    train(tmp_path / "model", model_name_or_path=large, random_init=True, **options)
    time.sleep(3)  # A file that has just been written is not trusted to stay as it is.

    def fingerprint(name):
        train(tmp_path / name, model_name_or_path=tmp_path / "model", use_peft=True, **options)
        return identity_of(tmp_path / name)["base_model"]

    first = fingerprint("first")
    (cached,) = (tmp_path / "cache/preftune/fingerprints").iterdir()
    assert cached.read_text() == first
    cached.write_text("0" * 64)
    assert fingerprint("second") == "0" * 64
    change_one_value(tmp_path / "model", "down_proj.weight")
    assert fingerprint("third") not in (first, "0" * 64)


@pytest.fixture(scope="module", params=["steps", "no"])
def finished(request, tmp_path_factory):
    """With its last checkpoint, and without any."""
    folder, options = tmp_path_factory.mktemp("finished"), RUN | {"save_strategy": request.param}
    train(folder, **options)
    return folder, options


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 0.5},
        {"weight_decay": 0.1},
        {"lr_scheduler_type": "cosine"},
        {"optim": "adamw_8bit"},
        {"precision": "bf16"},
        {"loss_type": "ipo"},
        {"shuffle": False},
        {"max_steps": 1},
        {"eval_dataset_name": PAIRS},
        {"beta": 0.3, "changed_resume": "allow"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_finished_run_does_not_pass_for_one_with_other_settings(finished, change):
    folder, options = finished
    before = snapshot(folder)
    refusal = the_error(train(folder, status=2, **options | change))
    assert "finished run" in refusal and next(iter(change)) in refusal
    assert snapshot(folder) == before


def test_a_finished_run_does_not_pass_for_one_on_other_rows(tmp_path, finished):
    folder, options = finished
    rows = write_lines(tmp_path / "rows", read_lines(PAIRS)[1:])
    assert "other rows (their contents" in the_error(train(folder, status=2, dataset_name=rows, **options))


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_result_is_written_again_when_a_small_file_of_the_input_changes_comes_or_goes(tmp_path, use_peft):
    model, out = copy_model(tmp_path / "model"), tmp_path / "out"
    options = RUN | {"model_name_or_path": model, "use_peft": use_peft}
    train(out, **options)
    weights = read_weights(out)
    generation = model / "generation_config.json"
    generation.write_text(json.dumps(json.loads(generation.read_text()) | {"do_sample": True, "temperature": 0.5}))
    (model / "merges.txt").write_text("a b\n" * 5_000_000)  # So large that its checksum is of a sample.
    assert "generation_config.json, merges.txt" in train(out, **options).stderr
    assert "already" in train(out, **options).stderr
    assert json.loads((out / generation.name).read_text())["temperature"] == 0.5
    (model / "merges.txt").unlink()
    train(out, **options)
    assert not (out / "merges.txt").exists() and read_weights(out) == weights
    assert "already" in train(out, **options).stderr


def test_a_changed_small_file_is_named_where_no_checkpoint_is_left(tmp_path):
    options = RUN | {"model_name_or_path": copy_model(tmp_path / "model"), "save_strategy": "no"}
    train(tmp_path / "out", **options)
    before = snapshot(tmp_path / "out")
    change_config(tmp_path / "model", use_cache=False)
    assert "differs in config.json" in the_error(train(tmp_path / "out", status=2, **options))
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("then", "now"),
    [({}, {"use_peft": True}), ({"use_peft": True}, {}), ({"use_peft": True}, {"use_peft": True, "lora_r": 2})],
    ids=["to LoRA", "from LoRA", "rank"],
)
def test_a_switch_to_other_tensors_is_not_offered_a_way_to_go_on(tmp_path, then, now):
    train(tmp_path, **RUN | then)
    for more in ({}, {"max_steps": 3}, {"max_steps": 3, "changed_resume": "allow"}):
        refusal = the_error(train(tmp_path, status=2, **RUN | now | more))
        assert "cannot switch" in refusal and "changed_resume" not in refusal


def test_the_same_run_is_done_however_it_is_spelt_or_laid_out_and_nothing_is_written(finished):
    folder, options = finished
    before = snapshot(folder)
    same = {"learning_rate": "0.0030", "layout": "2x1", "logging_steps": 5, "precision": "fp32"}
    assert "already" in train(folder, **options | same).stderr
    assert "already" in run(f"train {folder}/recipe.yaml").stderr
    assert snapshot(folder) == before


def test_another_batch_is_noticed_though_a_resume_keeps_the_global_one(tmp_path):
    options = RUN | {"global_batch_size": None, "per_device_train_batch_size": 2}
    train(tmp_path, **options)
    assert "gradient_accumulation" in the_error(train(tmp_path, status=2, gradient_accumulation_steps=2, **options))
    longer = options | {"max_steps": RUN["max_steps"] + 1}
    assert "stays at" in train(tmp_path, gradient_accumulation_steps=2, **longer).stderr
    assert "already" in train(tmp_path, **longer).stderr
    error = the_error(train(tmp_path, status=2, gradient_accumulation_steps=2, **longer))
    assert '"2", not "4"' in error and "set global_batch_size" in error
    assert "already" in train(tmp_path, layout="2x1", **longer | {"per_device_train_batch_size": 1}).stderr


def test_more_steps_go_on_and_the_recipe_tells_what_the_earlier_ones_had(tmp_path):
    train(tmp_path, **RUN)
    for steps, rate in ((3, 1e-4), (4, 1e-5)):
        train(tmp_path, **RUN | {"max_steps": steps, "learning_rate": rate})
    assert [row["step"] for row in steps_of(tmp_path)] == [1, 2, 3, 4]
    recipe = (tmp_path / "recipe.yaml").read_text()
    assert '# Up to step 2, it was trained with learning_rate "0.003", not "0.0001"' in recipe
    assert '# Up to step 3, it was trained with learning_rate "0.0001", not "1e-05"' in recipe
    assert "\nmax_steps: 4\n" in recipe


def test_more_steps_need_a_checkpoint(tmp_path):
    train(tmp_path, save_strategy="no", **RUN)
    assert "no checkpoint" in the_error(train(tmp_path, status=2, **RUN | {"max_steps": 3}))


def test_a_job_that_saves_nothing_leaves_the_recipe_of_the_steps_that_were_taken(tmp_path):
    options = RUN | {"global_batch_size": 2}
    train(tmp_path, **options)
    before = (tmp_path / "recipe.yaml").read_text()
    done = train(tmp_path, status=75, time_limit_minutes=1e-6, **options | {"max_steps": 9, "learning_rate": 0.1})
    assert "scoring" in done.stderr
    assert (tmp_path / "recipe.yaml").read_text() == before


def test_a_run_that_lacks_only_its_model_writes_it_but_not_for_other_settings(tmp_path):
    train(tmp_path / "out", **RUN)
    whole = shutil.copytree(tmp_path / "out", tmp_path / "whole")
    (tmp_path / "out/model.safetensors").unlink()
    assert "learning_rate" in the_error(train(tmp_path / "out", status=2, learning_rate=0.5, **RUN))
    train(tmp_path / "out", **RUN)
    assert_same_run(tmp_path / "out", whole)


def test_a_model_that_was_merged_from_the_middle_is_not_taken_for_the_end(tmp_path):
    train(tmp_path, save_steps=1, **RUN)
    shutil.rmtree(tmp_path / "checkpoint-2")
    merge(tmp_path / "checkpoint-1", tmp_path, "--overwrite_output_dir")
    assert "step 2/2" in train(tmp_path, save_steps=1, **RUN).stderr


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda base: change_one_value(base, "layers.0.mlp.gate_proj.weight"), "has other weights"),
        (lambda base: change_config(base, rms_norm_eps=0.5), "rms_norm_eps"),
    ],
    ids=["weights", "config"],
)
def test_an_adapter_is_refused_on_a_base_that_has_changed(tmp_path, spoil, named):
    base, lora = copy_model(tmp_path / "base"), tmp_path / "lora"
    train(lora, model_name_or_path=base, use_peft=True, **RUN)
    merge(lora / "checkpoint-2", tmp_path / "converted")
    spoil(base)
    for source in (lora / "checkpoint-2", lora, tmp_path / "converted"):
        words = (source, tmp_path / "merged", "--merge_lora", "--overwrite_output_dir")
        assert named in the_error(merge(*words, status=2))
        assert named in the_error(merge(*words, "--model_name_or_path", base, status=2))
        assert "warning" not in merge(*words, "--model_name_or_path", MODEL).stderr
    assert named in the_error(run("generate", status=2, model_name_or_path=lora, prompt="Hi"))
    assert named in the_error(train(tmp_path / "further", status=2, model_name_or_path=base, lora_model_dir=lora))
    assert named in the_error(train(tmp_path / "against", status=2, ref_model_name_or_path=lora, **RUN))

    (lora / "preftune_model.json").unlink()
    assert evaluate(model_name_or_path=lora, max_length=32)["eval_loss"] > 0


def test_the_reward_commands_secrets_are_no_part_of_it(tmp_path):
    options = RUN | GRPO | {"reward_command": "API_KEY=made-up-1 sh -c 'while read -r x; do echo 1; done'"}
    train(tmp_path, **options)
    assert "made-up-1" not in json.dumps(identity_of(tmp_path)) + (tmp_path / "checkpoint-2/manifest.json").read_text()
    options["reward_command"] = options["reward_command"].replace("made-up-1", "made-up-2")
    assert "already" in train(tmp_path, **options).stderr
    options["reward_command"] = options["reward_command"].replace("echo 1", "echo 2")
    assert "reward_command" in the_error(train(tmp_path, status=2, **options))


@pytest.mark.parametrize("line", ["MAX_TOKENS={} sh -c '{}'", "sh -c '{1}' --answer_key={0}"])
def test_a_setting_whose_name_reads_like_a_secrets_is_part_of_it(tmp_path, line):
    first, second = (line.format(value, "while read -r x; do echo 1; done") for value in ("made-up-1", "made-up-2"))
    train(tmp_path, **RUN | GRPO | {"reward_command": first})
    assert "already" in train(tmp_path, **RUN | GRPO | {"reward_command": first}).stderr
    refusal = the_error(train(tmp_path, status=2, **RUN | GRPO | {"reward_command": second}))
    assert "reward_command" in refusal and "made-up" not in refusal + json.dumps(identity_of(tmp_path))


def test_the_balancing_loss_has_the_weight_that_the_model_declares_and_keeps_it_on_a_resume(tmp_path):
    options = {"objective": "dpo", "max_length": 32, "max_steps": 2, "save_steps": 1}
    options |= {"model_name_or_path": copy_model(tmp_path / "model", "mixtral", router_aux_loss_coef=0.02)}
    train(tmp_path / "asked", router_aux_loss_coef=0.02, **options)
    train(tmp_path / "default", **options)
    train(tmp_path / "resumed", resume_from_checkpoint=tmp_path / "default/checkpoint-1", **options)
    assert steps_of(tmp_path / "default") == steps_of(tmp_path / "asked")
    assert steps_of(tmp_path / "resumed")[-1] == steps_of(tmp_path / "asked")[-1]


def test_a_run_that_is_done_names_the_files_that_have_joined_its_model(tmp_path):
    train(tmp_path, **RUN)
    assert "did not write" not in train(tmp_path, **RUN).stderr
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert "part of its model: chat_template.jinja" in train(tmp_path, **RUN).stderr


def test_eval_says_when_its_reference_is_not_the_one_of_training(tmp_path):
    options = {"objective": "dpo", "dataset_name": PAIRS, "max_length": 16, "device": "cpu"}
    train(tmp_path, max_steps=1, **options)
    for reference, warns in ((MODEL, False), (tmp_path, True)):
        done = run("eval", model_name_or_path=tmp_path, ref_model_name_or_path=reference, **options)
        assert ("not the reference" in done.stderr) == warns


def test_eval_knows_a_reference_by_its_adapter_and_config_too(tmp_path):
    options = {"objective": "dpo", "dataset_name": PAIRS, "max_length": 16, "device": "cpu"}
    first, second, tuned = tmp_path / "first", tmp_path / "second", tmp_path / "tuned"
    train(first, max_steps=1, use_peft=True, **options)
    train(second, max_steps=1, model_name_or_path=first, **options)
    train(tuned, max_steps=1, ref_model_name_or_path=first, **options)
    for model, reference, named in (
        (second, first, None),
        (second, MODEL, "another adapter"),
        (tuned, first, None),
        (tuned, second, "another adapter"),
        (first, copy_model(tmp_path / "edited", rms_norm_eps=0.5), "rms_norm_eps"),
    ):
        said = run("eval", model_name_or_path=model, ref_model_name_or_path=reference, **options).stderr
        assert (named in said) if named else ("not the reference" not in said)


def test_a_reference_whose_tokens_differ_only_in_parts_of_characters_is_refused(tmp_path):
    reference = copy_model(tmp_path / "reference")
    tokenizer = json.loads((reference / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["\xc3"], vocabulary["\xe6"] = vocabulary["\xe6"], vocabulary["\xc3"]
    (reference / "tokenizer.json").write_text(json.dumps(tokenizer))
    done = train(tmp_path / "run", objective="dpo", ref_model_name_or_path=reference, status=2)
    assert "has other tokens" in the_error(done)
