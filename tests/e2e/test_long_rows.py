"""Context parallelism, MLP tiles and activation offloading change no result, save memory, and are planned for."""

import json
import os
import re
import signal

import pytest

from harness import (
    CONFORMANCE,
    MODELS,
    ON_EMULATOR,
    RECIPE,
    ROOT,
    assert_same_run,
    copy_model,
    evaluate,
    read_lines,
    read_weights,
    run,
    the_error,
    train,
    training,
    write_lines,
)
from unlike_ranks import needs_emulator, process_of_rank

CURRENT = CONFORMANCE / "current/models"
LORA = {"use_peft": "true", "lora_target_modules": "all-linear", "lora_dropout": 0.1, "disable_dropout": "false"}
ONLINE = {
    "global_batch_size": 6,
    "max_completion_length": 6,
    "reward_command": """while read -r x; do echo ${#x}; done""",
}
# Only the shape of Qwen3-8B.
QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": False,
    "max_position_embeddings": 2**20,
    "dtype": "bfloat16",
}


def in_context(layout, size=None):
    """The layout's first number counts data x context ranks."""
    return {"layout": layout, "context_parallel_size": size or int(layout.split("x")[0])}


@pytest.mark.parametrize(
    ("job", "variant"),
    [
        # Seven ranks for six heads, and one of them has no target.
        ({"objective": "reward", "per_device_train_batch_size": 1}, in_context("7x1")),
        (
            {"objective": "dpo", "model_name_or_path": MODELS / "mixtral", "router_aux_loss_coef": 0.5, **LORA},
            in_context("2x2") | {"mlp_tile_tokens": 9},
        ),
        ({"objective": "kto", "global_batch_size": 3}, in_context("4x1", 2) | {"zero_stage": 3, "zero_group_size": 2}),
        ({"objective": "grpo", "num_generations": 2, "beta": 0.1, **ONLINE}, in_context("2x2") | {"zero_stage": 3}),
        ({"objective": "ppo", "num_ppo_epochs": 2, **ONLINE}, in_context("4x1", 2) | {"mlp_tile_tokens": 16}),
        (
            {"model_name_or_path": CURRENT / "qwen3_5", "max_steps": 2},
            in_context("3x1") | ON_EMULATOR | {"activation_offloading": "true", "mlp_tile_tokens": 50},
        ),
        ({"max_steps": 1}, in_context("3x1") | ON_EMULATOR | {"collectives": "mpi"}),
    ],
    ids=["idle-ranks", "experts-dropout", "rank-without-rows", "grpo", "ppo", "delta-net-by-nccl", "staged-by-mpi"],
)
def test_divided_rows_train_as_whole_ones_do(tmp_path, job, variant):
    options = {"max_length": 48, "eval_fraction": 0.1} | job
    if "reward_command" in job:
        options["max_prompt_length"] = 16
    elif job.get("objective") != "reward":
        options["eval_max_new_tokens"] = 4
    train(tmp_path / "whole", **options)
    train(tmp_path / "divided", **options | variant)
    assert_same_run(tmp_path / "divided", tmp_path / "whole")
    whole, divided = (read_lines(tmp_path / name / "metrics.jsonl")[-1] for name in ("whole", "divided"))
    keys = [key for key in whole if key.startswith("eval_") and not re.search("second|runtime", key)]
    assert {key: divided[key] for key in keys} == pytest.approx({key: whole[key] for key in keys}, abs=1e-4) != {}


def test_a_checkpoint_goes_from_divided_rows_to_whole_ones_and_back(tmp_path):
    options = {"objective": "dpo", "max_length": 48, "save_steps": 1}
    train(tmp_path / "a", **options | in_context("3x1"), zero_stage=2)
    assert "context_parallel_size: 3\n" in (tmp_path / "a/recipe.yaml").read_text()
    train(tmp_path / "b", resume_from_checkpoint=tmp_path / "a/checkpoint-1", **options)
    train(tmp_path / "c", resume_from_checkpoint=tmp_path / "b/checkpoint-2", **options | in_context("2x2"))
    assert_same_run(tmp_path / "c", tmp_path / "a", first_step=3)


def test_a_resumed_run_keeps_its_way_with_long_rows_and_so_its_bits(tmp_path):
    lean = {"context_parallel_size": 2, "mlp_tile_tokens": 20, "activation_offloading": "true"}
    train(tmp_path / "a", layout="2x1", save_steps=1, **lean)
    done = train(tmp_path / "b", layout="2x1", resume_from_checkpoint=tmp_path / "a/checkpoint-1")
    assert re.search("1 data x 2 context x 1 tensor, .*MLP tiles of 20, activations offloaded", done.stderr)
    assert read_weights(tmp_path / "b") == read_weights(tmp_path / "a")


def test_eval_divides_rows_too():
    whole, divided = (evaluate(**more) for more in ({}, in_context("3x1") | {"mlp_tile_tokens": 8}))
    assert divided["eval_logps/chosen"] == pytest.approx(whole["eval_logps/chosen"], rel=1e-5)


@pytest.mark.parametrize(
    "more",
    [{"model_name_or_path": MODELS / "phi"}, pytest.param(ON_EMULATOR, marks=needs_emulator)],
    ids=["cpu", "cuda"],
)
def test_offloading_changes_no_bit(tmp_path, more):
    for offloads in ("true", "false"):
        train(tmp_path / offloads, recompute="full", activation_offloading=offloads, max_length=32, **more)
    assert read_weights(tmp_path / "true") == read_weights(tmp_path / "false")


def plan(**options):
    return json.loads(run("plan", json="true", **options).stdout)


def test_each_way_saves_what_the_plan_says(tmp_path):
    model = copy_model(tmp_path / "model", num_hidden_layers=16, intermediate_size=384, head_dim=16)
    rows = write_lines(tmp_path / "rows.jsonl", [{"text": " ".join(map(str, range(600)))}])
    options = RECIPE | {"objective": "sft", "model_name_or_path": model, "random_init": "true", "dataset_name": rows}
    options |= {"max_length": 512, "global_batch_size": 1, "max_steps": 1, "recompute": "full", "zero_stage": 0}
    options |= {"logit_chunk_tokens": 32, "tensor_parallel_size": 1}
    ways = {
        "whole": (1, {}),
        "lean": (1, {"mlp_tile_tokens": 32, "activation_offloading": "true"}),
        "divided": (4, {"context_parallel_size": 4}),
    }
    held = {}
    for name, (ranks, more) in ways.items():
        planned = plan(ranks=ranks, **options | more)["bytes_per_rank"]
        train(tmp_path / name, layout=f"{ranks}x1", **options | more)
        peak = read_lines(tmp_path / name / "metrics.jsonl")[0]["peak_memory_bytes"]
        held[name] = peak - (planned["total"] - planned["activations"])
        assert planned["activations"] == pytest.approx(held[name], rel=0.05)
    assert held["lean"] < held["whole"] / 3
    assert held["divided"] < held["whole"] * 0.3


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    folder = copy_model(tmp_path_factory.mktemp("8b") / "model", "qwen3", without=["layer_types"], **QWEN3_8B)
    return {"model_name_or_path": folder, "gpu": "H100"}


def test_the_planner_tiles_and_offloads_a_long_pair_within_the_hosts_memory(qwen3_8b):
    options = qwen3_8b | {"objective": "dpo", "use_peft": "true", "max_length": 131072}
    planned = plan(host_memory="256GiB", **options)
    assert planned["fits"]
    assert planned["layout"]["mlp_tile_tokens"] > 0
    assert planned["layout"]["activation_offloading"]
    assert 0 < planned["pinned_host_bytes"] < 256 * 2**30

    forced = run("plan", status=2, host_memory="32GiB", activation_offloading="true", **options)
    assert "offloading must pin" in forced.stderr

    short = plan(host_memory="32GiB", **options)
    longest = short["longest_that_fits"]
    assert not short["fits"]
    assert plan(host_memory="32GiB", **options | {"max_length": longest})["fits"]
    assert not plan(host_memory="32GiB", **options | {"max_length": longest * 17 // 16})["fits"]


def test_the_planner_divides_only_rows_that_are_long(qwen3_8b):
    options = qwen3_8b | {"objective": "sft", "ranks": 16, "tensor_parallel_size": 1, "zero_stage": 3}
    short, long = (plan(max_length=length, global_batch_size=2, **options) for length in (4096, 2**20))
    assert short["layout"]["context_parallel_size"] == 1
    assert short["pinned_host_bytes"] == 0
    assert long["fits"]
    assert long["layout"]["context_parallel_size"] >= 8
    assert long["bytes_sent_per_step"]["context"] > 0


def test_a_rank_that_never_comes_to_an_all_to_all_is_named(tmp_path):
    """With so many layers, nearly all of a step lies before one."""
    model = copy_model(tmp_path / "model", num_hidden_layers=400, hidden_size=12, head_dim=16, intermediate_size=8)
    options = {"model_name_or_path": model, "random_init": "true", "max_steps": 10**6, "save_strategy": "no"}
    options |= {"collective_timeout": 2, "micro_batch_tokens": 1, "max_length": 128, **in_context("2x1")}

    def is_named(output):
        with training(output, **options) as job:
            os.kill(process_of_rank(1, output), signal.SIGSTOP)
            errors = job.communicate(timeout=120)[1]
        assert "Not arrived: rank 1 " in errors
        return "in an all-to-all of the context group" in errors

    assert any(is_named(tmp_path / f"run-{attempt}") for attempt in range(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_parallel_size": 2}, "context_parallel_size 2 does not divide the job's 1 rank. Use one of 1, or"),
        (in_context("2x2", 4), "does not divide the job's 2 tensor groups. Use one of 1, 2, or start 8 ranks."),
        ({"activation_offloading": "true", "recompute": "selective"}, "but recompute is selective"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, options, message):
    assert message in the_error(train(tmp_path, status=2, **options))


def test_the_long_recipe_fits_its_script(tmp_path):
    shape = QWEN3_8B | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}
    model = copy_model(
        tmp_path / "model", "qwen3", without=["layer_types"], **shape | {"max_position_embeddings": 2**18}
    )
    words = f"plan {ROOT}/inputs/qwen3-4b-long-sft.yaml"
    planned = json.loads(run(words, model_name_or_path=model, gpu="H100", ranks=16, json="true").stdout)
    assert (planned["fits"], planned["parameters"], planned["pinned_host_bytes"]) == (True, 4_022_468_096, 0)


@pytest.mark.parametrize(("positions", "is_short"), [(25, True), (26, False)])
def test_samples_beyond_the_models_positions_are_named(tmp_path, positions, is_short):
    options = ONLINE | {
        "model_name_or_path": copy_model(tmp_path / "model", max_position_embeddings=positions),
        "objective": "grpo",
        "num_generations": 2,
        "max_prompt_length": 20,
        "max_steps": 1,
    }
    named = f"the model's max_position_embeddings of {positions}"
    report = run("plan", **RECIPE | options).stdout
    assert (named in report, "no positions beyond" in report) == (is_short, not is_short)
    assert (named in train(tmp_path / "out", **options).stderr) == is_short
