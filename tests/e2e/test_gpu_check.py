"""Before its first step, a job checks its own operations on its GPU, and takes only the memory that is free."""

import json
import re

import pytest

from harness import (
    MODELS,
    ON_EMULATOR,
    PAIRS,
    RECIPE,
    command,
    copy_model,
    execute,
    read_lines,
    the_error,
)
from online import recipe
from unlike_ranks import HOST, needs_emulator, side_by_side

pytestmark = needs_emulator
SHORT = RECIPE | ON_EMULATOR | {"precision": "bf16", "max_length": 24, "global_batch_size": 2, "max_steps": 1}
QLORA = {"use_peft": True, "load_in_4bit": True, "lora_target_modules": "all-linear", "lora_r": 8}


def words(folder, *variables, name="train", **options):
    """A job with a cache of its own in `folder`."""
    options = SHORT | {"output_dir": folder / "output", "overwrite_output_dir": True} | options
    return ["env", f"XDG_CACHE_HOME={folder / 'cache'}", *variables, *command(name, **options)]


def cases_run(done):
    return int(re.search(r"GPU check .* \((\d+) run now", done.stderr)[1])


@pytest.mark.parametrize(
    ("fault", "precision", "named"),
    [
        ("product", "bf16", r"matmul_\w+/bf16/\d+x\d+x\d+.* is .*, not "),
        ("product", "fp32", r"matmul_\w+/fp32/\d+x\d+x\d+.* is .*, not "),
        ("unsteady", "bf16", r"matmul_\w+/bf16/.*two runs on the same input gave different bits"),
        ("attention", "bf16", r"attention_forward/bf16/\w+_\dx64.* is .*, not "),
        ("attention", "fp32", r"attention_forward/fp32/\w+_\dx64.* is .*, not "),
    ],
)
def test_a_faulty_gpu_stops_the_job_before_its_first_step(tmp_path, fault, precision, named):
    done = execute(words(tmp_path, f"PREFTUNE_EMULATOR_FAULT={fault}", precision=precision), status=1)
    assert re.search(named, the_error(done))
    assert re.search(r"GPU: Emulated GPU .*GPU-.*\n *Libraries: driver .*cuBLASLt \d.*NCCL \d", done.stderr)
    assert not (tmp_path / "output/metrics.jsonl").exists()
    assert not list(tmp_path.glob("cache/preftune/gpu-checks/*"))


def test_the_rank_with_the_faulty_gpu_is_named(tmp_path):
    done = execute(side_by_side(words(tmp_path), words(tmp_path, "PREFTUNE_EMULATOR_FAULT=product")), status=1)
    assert "matmul_" in the_error(done)
    assert f"(on rank 1, {HOST})" in done.stderr


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("eval", {"objective": "orpo", "model_name_or_path": MODELS / "llama", "dataset_name": PAIRS}),
        ("score", {"model_name_or_path": MODELS / "llama-reward", "dataset_name": PAIRS, "max_length": 24}),
        ("generate", {"model_name_or_path": MODELS / "llama", "prompt": "good"}),
    ],
)
def test_every_command_that_computes_checks_its_gpu(name, options):
    done = execute(["env", "PREFTUNE_EMULATOR_FAULT=attention", *command(name, **ON_EMULATOR | options)], status=1)
    assert re.search("attention_(forward|decode)/bf16/", the_error(done))
    assert done.stdout == ""


def test_a_product_that_falls_back_is_named_by_every_job(tmp_path):
    for _ in range(2):
        done = execute(words(tmp_path, "PREFTUNE_EMULATOR_FAULT=no_algorithm"))
        assert re.search(r"warning: .*much slower kernel.*matmul_forward/bf16/\d+x304x96_to_fp32", done.stderr)


def test_a_pass_is_remembered_for_that_gpu_and_those_shapes(tmp_path):
    everything = cases_run(execute(words(tmp_path)))
    assert everything > 40
    assert cases_run(execute(words(tmp_path))) == 0
    assert 0 < cases_run(execute(words(tmp_path, max_length=32))) < everything
    assert cases_run(execute(words(tmp_path, "PREFTUNE_EMULATOR_GPU=7"))) == everything
    assert "GPU check" not in execute(words(tmp_path, "PREFTUNE_EMULATOR_GPU=8", check_gpu=False)).stderr


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "cache/preftune").mkdir(parents=True)
    (tmp_path / "cache/preftune/gpu-checks").touch()
    assert "the cache cannot be written" in execute(words(tmp_path)).stderr


@pytest.mark.parametrize(
    "options",
    [
        {"model_name_or_path": MODELS / "mixtral", "router_aux_loss_coef": 0.1, "optim": "adamw_bnb_8bit"},
        {"model_name_or_path": MODELS.parent / "current/models/gpt_oss"},
        {"model_name_or_path": MODELS.parent / "current/models/gemma4-moe"},
        {"model_name_or_path": MODELS / "phi", "objective": "dpo", "residual_dropout": 0.1, "precision": "fp16"},
        QLORA | {"model_name_or_path": MODELS / "mixtral", "lora_dropout": 0.1, "disable_dropout": False},
        QLORA | {"model_name_or_path": MODELS / "mixtral", "load_in_4bit": False, "load_in_8bit": True},
        QLORA | recipe("grpo", model_name_or_path=MODELS / "qwen3", global_batch_size=4, top_k=5, max_length=None),
        recipe("ppo", global_batch_size=2, max_length=None),
        {"objective": "distill", "teacher_model_name_or_path": MODELS / "gemma2", "max_completion_length": 2},
    ],
)
def test_every_operation_that_a_job_runs_was_checked(tmp_path, options):
    execute(words(tmp_path, **options))
    (passed,) = tmp_path.glob("cache/preftune/gpu-checks/*")
    checked = {line.split("/")[0] for line in passed.read_text().splitlines()}
    ran = {operation["name"] for operation in json.loads((tmp_path / "output/timers.json").read_text())["operations"]}
    assert "attention_backward" in ran
    assert ran - checked == {"upload", "download"}


def test_the_plan_counts_the_free_memory_and_says_who_has_the_rest(tmp_path):
    done = execute(words(tmp_path, "PREFTUNE_EMULATOR_TAKEN_MIB=14336", check_gpu=False))
    assert re.search(r"other processes hold about 13\.5 GiB.*of 2\.5 GiB reserved", done.stderr, re.DOTALL)
    large = copy_model(tmp_path / "large", vocab_size=2_000_000)
    job = words(tmp_path, "PREFTUNE_EMULATOR_TAKEN_MIB=14336", model_name_or_path=large, random_init=True)
    assert re.search("does not fit.*because other processes hold about 13.5 GiB", the_error(execute(job, status=2)))


def test_nccl_is_warmed_up_at_the_size_of_the_jobs_largest_message(tmp_path):
    wide = copy_model(tmp_path / "wide", vocab_size=16384)
    options = {"model_name_or_path": wide, "random_init": True, "check_gpu": False, "save_strategy": "no"}
    execute(words(tmp_path, f"PREFTUNE_EMULATOR_COUNTS={tmp_path}", layout="2x1", **options))
    for file in tmp_path.glob("*.jsonl"):
        (warm_up,) = [line for line in read_lines(file) if line["range"] == "loading/warm_up"]
        assert (warm_up["collectives"], warm_up["collective_bytes"]) == (3, 3 * 16384 * 96 * 4)
    assert len(list(tmp_path.glob("*.jsonl"))) == 2
