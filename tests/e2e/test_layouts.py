"""Every layout and every way of cutting a batch gives the run of one rank."""

import pytest

from harness import (
    MODEL,
    MODELS,
    ON_EMULATOR,
    assert_same_run,
    copy_model,
    read_lines,
    read_weights,
    run,
    steps_of,
    the_error,
    train,
)

# Biases, an untied head, one key-value head for all, and sizes that leave some of five ranks with nothing.
AWKWARD = {
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": False,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "hidden_size": 36,
    "intermediate_size": 21,
    "initializer_range": 0.2,
}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    options = {"model_name_or_path": copy_model(folder / "model", **AWKWARD), "random_init": True, "max_length": 48}
    train(folder / "alone", **options)
    return folder / "alone", options


@pytest.mark.parametrize(
    "variant",
    [
        {"layout": "1x5"},
        {"layout": "2x2", "per_device_train_batch_size": 1},
        {"micro_batch_tokens": 100},
        {"layout": "1x5", **ON_EMULATOR},
        {"layout": "2x2", **ON_EMULATOR, "collectives": "mpi", "zero_stage": 3},
        {"layout": "1x3", "sequence_parallel": "false", "logit_chunk_tokens": 7},
        {"layout": "8x1", "zero_stage": 2},
        {"layout": "8x1", "zero_stage": 1, "zero_group_size": 2},
        {"layout": "4x1", "zero_stage": 3, "zero_group_size": 2, "per_device_train_batch_size": 1},
        {"layout": "4x1", "zero_stage": 2, "zero_group_size": 2, **ON_EMULATOR},
    ],
    ids=lambda variant: "-".join(f"{key}={value}" for key, value in variant.items() if key != "folder"),
)
def test_an_awkward_model_trains_alike(tmp_path, awkward, variant):
    alone, options = awkward
    train(tmp_path, **options | variant)
    assert_same_run(tmp_path, alone)


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("gemma2", {"precision": "bf16", "residual_dropout": 0.1}),
        ("phi", {"residual_dropout": 0.1, "layout": "1x2"}),
        (
            "mixtral",
            {"objective": "dpo", "use_peft": "true", "lora_target_modules": "all-linear", "disable_dropout": "false"},
        ),
        ("qwen3", {"precision": "bf16", **ON_EMULATOR, "max_length": 24}),
    ],
)
def test_recomputation_changes_no_bit_and_saves_memory(tmp_path, family, more):
    ways = ("none", "selective", "full")
    for way in ways:
        options = {"model_name_or_path": MODELS / family, "max_steps": 2, "save_strategy": "no"} | more
        train(tmp_path / way, recompute=way, **options)
        assert read_weights(tmp_path / way) == read_weights(tmp_path / "none")
    none, selective, full = (read_lines(tmp_path / way / "metrics.jsonl")[-1]["peak_memory_bytes"] for way in ways)
    assert none > selective > full


def test_in_fp16_an_overflow_is_redone_and_the_scale_is_resumed(tmp_path):
    options = {"precision": "fp16", "objective": "dpo", "beta": 20, "save_steps": 2, "max_steps": 3, "max_length": 48}
    done = train(tmp_path / "whole", layout="2x2", zero_stage=2, **options)
    steps = steps_of(tmp_path / "whole")
    assert "skipped" not in done.stderr
    assert steps[0]["loss_scale"] < 2**15, "it must have overflowed more than once"
    train(tmp_path / "fp32", **options | {"precision": "fp32", "max_steps": 1})
    assert steps[0]["grad_norm"] == pytest.approx(steps_of(tmp_path / "fp32")[0]["grad_norm"], rel=0.01)
    resumed = {"resume_from_checkpoint": tmp_path / "whole/checkpoint-2"}
    train(tmp_path / "resumed", layout="2x2", zero_stage=2, **options | resumed)
    assert steps_of(tmp_path / "resumed") == steps[2:]
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "whole")


@pytest.mark.parametrize("more", [{}, {"use_peft": "true", "load_in_4bit": "true", "lora_modules_to_save": "lm_head"}])
def test_stage_3_resumes_on_stage_0_with_another_layout_and_the_reverse(tmp_path, more):
    options = {"objective": "dpo", "max_steps": 4, "save_steps": 2, "max_length": 48} | more
    sharded, plain = {"layout": "3x1", "zero_stage": 3}, {"layout": "1x2", "zero_stage": 0}
    for name, first, second in (("a", sharded, plain), ("b", plain, sharded)):
        train(tmp_path / name, **options | first)
        train(tmp_path / f"{name}2", resume_from_checkpoint=tmp_path / name / "checkpoint-2", **options | second)
        assert_same_run(tmp_path / f"{name}2", tmp_path / name, first_step=3)


def test_a_resumed_run_keeps_the_planners_choices_on_the_same_hardware(tmp_path):
    train(tmp_path / "first", layout="2x1", zero_stage=3, recompute="full", max_steps=1)
    train(tmp_path / "same", layout="2x1", resume_from_checkpoint=tmp_path / "first/checkpoint-1", max_steps=2)
    assert "zero_stage: 3\n" in (tmp_path / "same/recipe.yaml").read_text()
    train(tmp_path / "other", resume_from_checkpoint=tmp_path / "first/checkpoint-1", max_steps=2)
    assert "recompute: none\n" in (tmp_path / "other/recipe.yaml").read_text()


def test_tensor_parallelism_divides_the_memory(tmp_path):
    peaks = []
    for layout in ("1x1", "1x3"):
        train(tmp_path / layout, layout=layout, max_steps=1)
        peaks.append(read_lines(tmp_path / layout / "metrics.jsonl")[0]["peak_memory_bytes"])
    assert peaks[1] < 0.6 * peaks[0]


def test_the_default_global_batch_follows_the_ranks(tmp_path):
    sizes = {"global_batch_size": None, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    train(tmp_path, layout="2x1", max_steps=1, **sizes)
    assert "global_batch_size: 12\n" in (tmp_path / "recipe.yaml").read_text()


def test_a_tensor_size_that_does_not_divide_is_refused():
    done = run("generate", status=2, layout="3x1", model_name_or_path=MODEL, tensor_parallel_size=2)
    assert "one of 1, 3" in the_error(done)
