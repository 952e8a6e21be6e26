"""What earlier releases have stored still resumes and merges. tests/formats/README.md says how it was made."""

import json
import shutil

import pytest

from harness import (
    PAIRS,
    ROOT,
    assert_same_run,
    assert_same_weights,
    command,
    evaluate,
    execute,
    merge,
    steps_of,
    the_error,
    train,
)

RELEASE = ROOT / "tests/formats/release-0.1.0"
RUNS = ["full", "experts", "qlora", "ppo"]
BASE = ("--merge_lora", "--model_name_or_path", RELEASE / "llama")


def resume(name, folder, status=0, **options):
    """In a copy of the run's folder, and by the recipe that the release wrote there."""
    if not folder.exists():
        shutil.copytree(RELEASE / name, folder, ignore=shutil.ignore_patterns("merged-*", "adapter"))
    words = command(f"train {RELEASE / name}/recipe.yaml", output_dir=folder, resume_from_checkpoint="auto", **options)
    return execute(words, status, cwd=ROOT)


@pytest.mark.parametrize("fixture", sorted((ROOT / "tests/formats").glob("version-*")), ids=lambda path: path.name)
def test_a_checkpoint_of_every_released_format_resumes(tmp_path, fixture):
    options = {"objective": "dpo", "max_steps": 7, "save_steps": 2, "max_length": 64}
    options |= {"model_name_or_path": ROOT / "tests/formats/version-1/model", "random_init": True}
    merge(fixture / "checkpoint-2", "--check")
    train(tmp_path / "unbroken", **options)
    train(tmp_path / "resumed", resume_from_checkpoint=fixture / "checkpoint-2", **options)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken", first_step=3)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_of_the_first_release_goes_on_as_it_did_there(tmp_path, name):
    log = resume(name, tmp_path / "run").stderr
    assert "checkpoint-2" in log.split("resuming")[1] and "was trained with" not in log
    for ours, theirs in zip(steps_of(tmp_path / "run"), steps_of(RELEASE / name), strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-4)
    merge(tmp_path / "run/checkpoint-4", tmp_path / "merged", "--save_dtype", "fp32", *BASE * (name == "qlora"))
    assert_same_weights(tmp_path / "merged", RELEASE / name / "merged-4")


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_of_the_first_release_merges_in_fp32(tmp_path, name):
    assert "in fp32" in merge(RELEASE / name / "checkpoint-2", tmp_path, *BASE * (name == "qlora")).stderr
    assert_same_weights(tmp_path, RELEASE / name / "merged-2")


def test_a_qlora_adapter_of_the_first_release_is_used_on_its_quantised_base(tmp_path):
    merge(RELEASE / "qlora/adapter", tmp_path / "merged", *BASE)
    assert_same_weights(tmp_path / "merged", RELEASE / "qlora/merged-4")
    loaded = evaluate(model_name_or_path=RELEASE / "llama", lora_model_dir=RELEASE / "qlora/adapter", max_length=32)
    assert loaded == pytest.approx(evaluate(model_name_or_path=tmp_path / "merged", max_length=32), rel=1e-5, abs=1e-5)

    # The adapter that a merge makes of such a checkpoint knows as much.
    merge(RELEASE / "qlora/checkpoint-2", tmp_path / "adapter")
    merge(tmp_path / "adapter", tmp_path / "sum", *BASE)
    assert_same_weights(tmp_path / "sum", RELEASE / "qlora/merged-2")


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("full", {"beta": 0.2}, "beta"),
        ("full", {"seed": 1}, "seed"),
        ("full", {"dataset_name": PAIRS, "max_length": 31}, "other rows"),
        ("full", {"random_init": True, "seed": 1}, "base_model"),
        ("qlora", {"bnb_4bit_use_double_quant": False}, "quantization"),
        ("ppo", {"temperature": 0.5}, "temperature"),
    ],
)
def test_it_is_checked_as_far_as_it_recorded(tmp_path, name, change, named):
    assert named in the_error(resume(name, tmp_path / "run", status=2, **change))


def test_its_recipe_tells_what_its_checkpoint_does_not(tmp_path):
    refusal = the_error(resume("full", tmp_path / "run", status=2, max_steps=2, learning_rate=0.1))
    assert 'learning_rate "0.003", not "0.1"' in refusal


def test_an_adapter_of_the_first_release_is_refused_on_another_base(tmp_path):
    train(tmp_path / "other", model_name_or_path=RELEASE / "llama", learning_rate=1, max_length=32)
    for source in ("adapter", "checkpoint-2"):
        words = (
            RELEASE / "qlora" / source,
            tmp_path / "out",
            "--merge_lora",
            "--model_name_or_path",
            tmp_path / "other",
        )
        assert "has other weights" in the_error(merge(*words, status=2))


def test_the_fingerprint_that_stored_adapters_hold_never_changes(tmp_path):
    train(tmp_path, model_name_or_path=RELEASE / "llama", max_steps=1, max_length=16)
    identity = json.loads((tmp_path / "preftune_model.json").read_text())["identity"]
    assert identity["base_model"] == "336bebd1d6824706c465a4ba85a33fdaede26717a89e5ab8f3d7571b407cda46"
