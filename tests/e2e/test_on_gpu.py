"""Whole jobs on the CUDA back end, against the CPU's. tools/gpu-check runs these on a real GPU."""

import pytest

import harness
from harness import CONFORMANCE, CUDA_BIN, MODEL, ON_GPUS, assert_same_run, merge, read_weights, run, steps_of, train
from online import samples_of, tune

pytestmark = pytest.mark.skipif(not CUDA_BIN.exists(), reason="the emulated CUDA module is not built")
SHORT = {"max_length": 32, "global_batch_size": 3}


@pytest.mark.parametrize("objective", ["ppo", "grpo"])
def test_a_round_samples_and_learns_as_on_the_cpu(tmp_path, objective):
    options = {"max_steps": 2, "global_batch_size": 4, "max_prompt_length": 5, "max_completion_length": 4}
    tune(tmp_path / "cpu", objective, **options)
    tune(tmp_path / "gpu", objective, **options | ON_GPUS)
    on_gpu, on_cpu = ([line["completion"] for line in samples_of(tmp_path / name)] for name in ("gpu", "cpu"))
    assert on_gpu == on_cpu != []
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu")


def test_a_resume_in_16_bits_ends_on_the_same_bits_and_merges(tmp_path):
    options = SHORT | ON_GPUS | {"objective": "dpo", "precision": "auto", "save_steps": 1}
    train(tmp_path / "unbroken", **options)
    done = train(tmp_path / "resumed", resume_from_checkpoint=tmp_path / "unbroken/checkpoint-1", **options)
    assert "only to rounding" not in done.stderr
    assert steps_of(tmp_path / "resumed") == steps_of(tmp_path / "unbroken")[1:]
    merge(tmp_path / "resumed/checkpoint-3", tmp_path / "merged")
    assert read_weights(tmp_path / "merged") == read_weights(tmp_path / "unbroken")


def test_a_resume_with_other_libraries_names_the_earlier_ones(tmp_path):
    train(tmp_path / "gpu", **SHORT | ON_GPUS | {"save_steps": 2})
    done = train(tmp_path / "cpu", resume_from_checkpoint=tmp_path / "gpu/checkpoint-2", **SHORT)
    (line,) = (line for line in done.stderr.splitlines() if "only to rounding" in line)
    assert all(name in line for name in ("driver", "cuBLASLt", "NCCL"))


@pytest.mark.parametrize(("layout", "more"), [("2x1", {"zero_stage": 2}), ("1x2", {})])
def test_two_ranks_on_one_gpu_equal_one_on_the_cpu(tmp_path, monkeypatch, layout, more):
    monkeypatch.setitem(harness.ENVIRONMENT, "PREFTUNE_EMULATOR_GPU", "0")
    monkeypatch.setitem(
        harness.ENVIRONMENT, "CUDA_VISIBLE_DEVICES", harness.ENVIRONMENT.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    )
    train(tmp_path / "cpu", **SHORT)
    done = train(tmp_path / "gpu", layout=layout, collectives="mpi", **SHORT | ON_GPUS | more)
    assert " 2 x " in done.stderr
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu")


def test_answers_from_4_bit_weights_are_the_cpus():
    """They pass through the decode kernels, the 4-bit product and graph replay."""
    options = {"model_name_or_path": MODEL, "load_in_4bit": True, "precision": "fp32", "prompt": "good", "top_k": 20}
    options |= {"max_new_tokens": 24, "num_generations": 3}
    assert run("generate", **options | ON_GPUS).stdout == run("generate", device="cpu", **options).stdout != ""


def test_a_delta_nets_answers_are_the_cpus():
    """A prompt of several chunks fills the cache, and replayed decode steps go on from it."""
    options = {"model_name_or_path": CONFORMANCE / "current/models/qwen3_5", "precision": "fp32", "top_k": 20}
    options |= {"prompt": "06789" * 15, "max_new_tokens": 12, "num_generations": 3}
    assert run("generate", **options | ON_GPUS).stdout == run("generate", device="cpu", **options).stdout != ""
