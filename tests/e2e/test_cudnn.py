"""When a job's attention goes to cuDNN. The emulator has a stand-in for the library."""

import json
import re

import pytest

from harness import MODELS, ON_EMULATOR, RECIPE, ROOT, command, copy_model, execute, read_lines, read_weights, steps_of
from unlike_ranks import needs_emulator, side_by_side

pytestmark = needs_emulator
SHORT = RECIPE | ON_EMULATOR | {"precision": "fp16", "max_length": 24, "global_batch_size": 2, "max_steps": 2}
SHORT |= {"save_steps": 1, "random_init": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its heads are few and small, since a trial has hundreds of tokens."""
    folder = tmp_path_factory.mktemp("cudnn") / "model"
    return copy_model(folder, num_attention_heads=4, num_key_value_heads=2, head_dim=16)


def words(folder, model, *variables, architecture=90, **options):
    folder.mkdir(exist_ok=True)
    options = SHORT | {"model_name_or_path": model, "output_dir": folder / "output"} | options
    emulator = [f"PREFTUNE_EMULATOR_SM={architecture}", f"PREFTUNE_EMULATOR_COUNTS={folder}", *variables]
    return ["env", *emulator, *command("train", **options)]


def calls_in_steps(folder):
    lines = [line for file in folder.glob("*.jsonl") for line in read_lines(file) if line["range"] == "step"]
    assert lines
    return sum(line["cudnn_calls"] for line in lines)


def curves(folder):
    return [step[key] for step in steps_of(folder / "output") for key in ("loss", "grad_norm")]


@pytest.mark.parametrize("options", [{}, {"layout": "1x2", "use_peft": True, "lora_r": 8, "recompute": "full"}])
def test_it_trains_as_our_own_kernels_do(tmp_path, model, options):
    done = execute(words(tmp_path / "cudnn", model, **options))
    assert re.search(r"attention +cuDNN [\d.]+ agrees with our own kernels in 2 cases", done.stderr)
    execute(words(tmp_path / "own", model, use_cudnn=False, **options))
    assert calls_in_steps(tmp_path / "cudnn") >= 8
    assert calls_in_steps(tmp_path / "own") == 0
    assert curves(tmp_path / "cudnn") == pytest.approx(curves(tmp_path / "own"), rel=2e-3)


def test_a_resume_has_the_same_bits_with_it_and_says_so_without(tmp_path, model):
    execute(words(tmp_path / "first", model))
    resume = {"resume_from_checkpoint": tmp_path / "first/output/checkpoint-1"}
    assert "only to rounding" not in execute(words(tmp_path / "with", model, **resume)).stderr
    assert read_weights(tmp_path / "with/output") == read_weights(tmp_path / "first/output")
    without = execute(words(tmp_path / "without", model, use_cudnn=False, **resume))
    assert re.search("computed with .*cuDNN.*only to rounding", without.stderr)


@pytest.mark.parametrize(
    ("variable", "options", "said"),
    [
        (
            "PREFTUNE_EMULATOR_FAULT=cudnn",
            {},
            r"warning: cuDNN .*failed its check.*forward pass.*row \d+ of the output",
        ),
        ("PREFTUNE_EMULATOR_FAULT=unsteady_cudnn", {}, "warning: cuDNN .*failed its check.*different bits"),
        ("PREFTUNE_EMULATOR_FAULT=stray_cudnn", {}, "warning: cuDNN .*failed its check.*wrote outside q's gradient"),
        ("PREFTUNE_EMULATOR_FAULT=no_cudnn", {}, "not in cuDNN: .*missing"),
        ("UNUSED=1", {"device_memory": "2GiB"}, "not in cuDNN: the plan leaves less than 2"),
        ("UNUSED=1", {"model_name_or_path": MODELS / "gemma2"}, "does not take .*no soft cap"),
        ("UNUSED=1", {"check_gpu": False}, None),
        ("UNUSED=1", {"architecture": 80}, None),
    ],
)
def test_our_own_kernels_run_where_it_may_not(tmp_path, model, variable, options, said):
    done = execute(words(tmp_path, model, variable, max_steps=1, **options))
    assert re.search(said, done.stderr) if said else "cuDNN" not in done.stderr
    assert calls_in_steps(tmp_path) == 0


def test_a_fault_on_one_rank_turns_it_off_on_all(tmp_path, model):
    done = execute(side_by_side(words(tmp_path, model), words(tmp_path, model, "PREFTUNE_EMULATOR_FAULT=cudnn")))
    assert done.stderr.count("failed its check") == 1
    assert calls_in_steps(tmp_path) == 0


@pytest.mark.parametrize("length", [1024, 8192])
def test_the_planner_makes_room_on_a_gpu_that_it_suits(length):
    job = {"model_name_or_path": ROOT / "inputs/llama3-8b", "objective": "sft", "max_length": length}
    job |= {"global_batch_size": 131072 // length, "ranks": 8, "gpu": "H100", "json": True}
    roomy, full = (json.loads(execute(command("plan", **job, use_cudnn=use)).stdout) for use in (True, False))
    assert (roomy["room_for_cudnn"], full["room_for_cudnn"]) == (True, False)
    assert roomy["step_seconds"] <= 1.05 * full["step_seconds"]


def test_the_plan_says_whether_it_has_room(model):
    options = {"objective": "sft", "model_name_or_path": model, "gpu": "H100", "json": True}
    room = [json.loads(execute(command("plan", **options, device_memory=size)).stdout) for size in ("8GiB", "2GiB")]
    assert [plan["room_for_cudnn"] for plan in room] == [True, False]
