"""The model that a run or a merge writes is the one that was trained."""

import json
import shutil
import signal
import struct

import pytest

from harness import (
    CONFORMANCE,
    MODEL,
    MODELS,
    PAIRS,
    RECIPE,
    copy_model,
    evaluate,
    merge,
    read_lines,
    read_weights,
    run,
    the_error,
    train,
    training,
)

# The default rate, at which bf16 loses nearly all of the update.
GENTLE = {"objective": "dpo", "learning_rate": None, "adam_epsilon": None, "save_dtype": None, "max_steps": 8}
GENTLE |= {"max_length": 48, "eval_dataset_name": PAIRS, "eval_steps": 8, "eval_samples": 0}


def dtype_of(folder):
    return json.loads((folder / "config.json").read_text())["dtype"]


def margin_of(folder, reference=MODEL):
    options = {"objective": "dpo", "max_length": 48, "ref_model_name_or_path": reference}
    return evaluate(model_name_or_path=folder, **options)["eval_rewards/margins"]


def logged_margin(folder):
    return read_lines(folder / "metrics.jsonl")[-1]["eval_rewards/margins"]


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("mixtral", {"layout": "1x2"}), ("phi", {"layout": "2x1", "zero_stage": 3})]
)
def test_a_small_update_is_written_and_merged_in_fp32(tmp_path, family, options):
    done = train(tmp_path / "run", model_name_or_path=MODELS / family, **GENTLE | options)
    merged = merge(tmp_path / "run/checkpoint-8", tmp_path / "merged")
    for log, folder in ((done.stderr, tmp_path / "run"), (merged.stderr, tmp_path / "merged")):
        assert "written in fp32" in log and dtype_of(folder) == "float32"
        assert margin_of(folder, MODELS / family) == pytest.approx(logged_margin(tmp_path / "run"), rel=0.03)


def test_an_update_that_the_inputs_type_keeps_is_written_in_that_type(tmp_path):
    done = train(tmp_path / "run", **GENTLE | {"learning_rate": 1e-2})
    merge(tmp_path / "run/checkpoint-8", tmp_path / "merged")
    assert dtype_of(tmp_path / "run") == dtype_of(tmp_path / "merged") == "bfloat16"
    assert "fp32," not in done.stderr
    assert margin_of(tmp_path / "run") == pytest.approx(logged_margin(tmp_path / "run"), rel=0.03)


def test_the_update_is_measured_from_the_start_of_the_run_and_not_from_a_resume(tmp_path):
    options = GENTLE | {"learning_rate": 1e-2, "lr_scheduler_type": "constant"}
    train(tmp_path, **options)
    train(tmp_path, resume_from_checkpoint="auto", **options | {"max_steps": 9, "learning_rate": 1e-7})
    assert dtype_of(tmp_path) == "bfloat16"


def test_a_type_that_is_asked_for_is_honoured(tmp_path):
    assert "rounded to bf16" in train(tmp_path / "run", **GENTLE | {"save_dtype": "bf16"}).stderr
    merge(tmp_path / "run/checkpoint-8", tmp_path / "merged")
    assert dtype_of(tmp_path / "run") == dtype_of(tmp_path / "merged") == "bfloat16"
    train(tmp_path / "run", resume_from_checkpoint="auto", **GENTLE | {"save_dtype": "fp32"})
    assert dtype_of(tmp_path / "run") == "float32"


@pytest.mark.parametrize(
    "options", [{}, {"lora_modules_to_save": "lm_head"}, {"load_in_4bit": True}], ids=["lora", "head", "qlora"]
)
def test_a_merged_adapter_keeps_its_update(tmp_path, options):
    train(tmp_path / "run", use_peft=True, **GENTLE | options | {"learning_rate": 1e-5})
    train(tmp_path / "idle", use_peft=True, **GENTLE | options | {"learning_rate": 0, "max_steps": 1})
    merge(tmp_path / "idle", tmp_path / "start", "--merge_lora")
    assert dtype_of(tmp_path / "start") == ("float32" if "load_in_4bit" in options else "bfloat16")
    for name, source in (("a", "run"), ("b", "run/checkpoint-8")):
        assert "written in fp32" in merge(tmp_path / source, tmp_path / name, "--merge_lora").stderr
        margin = margin_of(tmp_path / name, reference=tmp_path / "start")
        assert margin == pytest.approx(logged_margin(tmp_path / "run"), rel=0.03)


def test_the_plan_counts_a_model_in_fp32_unless_a_type_is_asked_for():
    for dtype, size in ((None, 4), ("bf16", 2)):
        plan = json.loads(run("plan --json", **RECIPE | {"save_dtype": dtype}).stdout)
        sizes = {"checkpoint": 12, "model": size, "total": 12 + size}
        assert plan["disk_bytes"] == {key: each * plan["parameters"] for key, each in sizes.items()}


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"learning_rate": 1e6}, "fp16"),
        ({"learning_rate": 1e6, "layout": "1x2"}, "fp16"),
        ({"learning_rate": 1e6, "use_peft": True}, "fp16"),
    ],
)
def test_weights_that_are_not_finite_are_not_written(tmp_path, options, dtype):
    options = options | {"max_steps": 1, "adam_epsilon": 1e-8, "max_length": 32, "save_dtype": dtype}
    assert "not finite" in the_error(train(tmp_path / "run", status=1, **options))
    assert "not finite" in the_error(merge(tmp_path / "run/checkpoint-1", tmp_path / "merged", status=1))
    assert not [*tmp_path.glob("**/*.safetensors")]
    assert "not finite" in the_error(train(tmp_path / "run", status=1, resume_from_checkpoint="auto", **options))


@pytest.mark.parametrize("dtype", ["auto", "fp32", "bf16"])
def test_a_nan_in_the_base_fails_a_merge(tmp_path, dtype):
    weights = copy_model(tmp_path / "base") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + struct.pack("<H", 0x7FC0))
    words = ("--merge_lora", "--model_name_or_path", weights.parent, "--save_dtype", dtype)
    assert "not finite" in the_error(merge(MODELS / "llama-adapter", tmp_path / "merged", *words, status=1))
    assert not (tmp_path / "merged").exists()


def test_a_tower_is_written_as_it_was_loaded_even_if_its_file_is_overwritten_during_the_run(tmp_path):
    base = shutil.copytree(CONFORMANCE / "current/models/gemma3", tmp_path / "base")
    weights, options = base / "model.safetensors", {"model_name_or_path": base, "max_length": 16}
    train(tmp_path / "calm", **options)
    with training(tmp_path / "run", max_steps=100, **options) as job:
        job.send_signal(signal.SIGSTOP)
        assert not (tmp_path / "run/model.safetensors").exists()
        weights.write_bytes(bytes(weights.stat().st_size))
        job.send_signal(signal.SIGCONT)
        assert job.wait() == 0
    ours, calm = read_weights(tmp_path / "run"), read_weights(tmp_path / "calm")
    tower = [name for name in calm if not name.startswith("language_model")]
    assert tower and all(ours[name] == calm[name] for name in tower)


def test_a_model_that_is_written_again_in_another_type_is_kept(tmp_path):
    options = {"max_steps": 1, "max_length": 16, "resume_from_checkpoint": "auto"}
    train(tmp_path, **options)
    wide = (tmp_path / "model.safetensors").read_bytes()
    train(tmp_path, save_dtype="bf16", **options)
    assert (tmp_path / "earlier-model/model.safetensors").read_bytes() == wide


def test_a_type_that_was_asked_for_does_not_pass_for_the_default(tmp_path):
    options = GENTLE | {"max_steps": 1, "eval_dataset_name": None, "eval_steps": None, "resume_from_checkpoint": "auto"}
    train(tmp_path, **options)
    trained = read_weights(tmp_path)
    train(tmp_path, **options | {"save_dtype": "bf16"})
    assert "already" in train(tmp_path, **options | {"save_dtype": "bf16"}).stderr
    (tmp_path / "checkpoint-1").rename(tmp_path / "away")
    assert "save_dtype bf16, not auto" in the_error(train(tmp_path, status=2, **options))
    (tmp_path / "away").rename(tmp_path / "checkpoint-1")
    assert "already" not in train(tmp_path, **options).stderr
    assert read_weights(tmp_path) == trained
    assert "already" in train(tmp_path, **options).stderr
