"""Checkpoints without the optimiser's state: small, good for a merge, and never resumed in silence."""

import signal

import pytest

from harness import checkpoints, merge, read_weights, the_error, train, training

ONLY = {"save_only_model": "true", "save_steps": 1}


def bytes_of(checkpoint):
    return sum(file.stat().st_size for file in checkpoint.glob("*.h5"))


@pytest.mark.parametrize("more", [{"save_in_background": "false"}, {"layout": "2x2", "zero_stage": 3}])
def test_they_are_a_third_of_the_size_and_hold_the_same_model(tmp_path, more):
    train(tmp_path / "whole", **more)
    train(tmp_path / "only", **ONLY | more)
    assert bytes_of(tmp_path / "only/checkpoint-3") < 0.36 * bytes_of(tmp_path / "whole/checkpoint-3")
    merge(tmp_path / "only/checkpoint-3", tmp_path / "merged")
    assert read_weights(tmp_path / "merged") == read_weights(tmp_path / "whole")


def test_a_resume_needs_leave_to_start_the_optimiser_afresh_unless_no_step_is_left(tmp_path):
    options = ONLY | {"resume_from_checkpoint": "auto"}
    train(tmp_path, **options)
    weights = read_weights(tmp_path)
    assert "already" in train(tmp_path, **options).stderr
    (tmp_path / "model.safetensors").unlink()
    train(tmp_path, **options)
    assert read_weights(tmp_path) == weights

    assert "set changed_resume to allow" in the_error(train(tmp_path, status=2, learning_rate=0.5, **options))
    assert "saved with save_only_model" in the_error(train(tmp_path, status=2, max_steps=4, **options))
    assert "starts afresh" in train(tmp_path, max_steps=4, changed_resume="allow", **options).stderr
    assert read_weights(tmp_path) != weights


def test_a_stop_saves_all_so_that_a_requeued_job_has_the_bits_of_an_unbroken_one(tmp_path):
    options = ONLY | {"lr_scheduler_type": "constant", "save_total_limit": 2, "resume_from_checkpoint": "auto"}
    with training(tmp_path / "stopped", max_steps=10**6, **options) as job:
        job.send_signal(signal.SIGUSR1)
        job.communicate(timeout=120)
    assert job.returncode == 75
    options["max_steps"] = checkpoints(tmp_path / "stopped")[-1] + 2
    train(tmp_path / "stopped", **options)
    train(tmp_path / "unbroken", **options)
    assert read_weights(tmp_path / "stopped") == read_weights(tmp_path / "unbroken")


def test_a_failed_reward_saves_all_over_the_steps_own_checkpoint(tmp_path):
    options = ONLY | {"objective": "grpo", "num_generations": 2, "global_batch_size": 2, "max_completion_length": 2}
    options["resume_from_checkpoint"] = "auto"
    train(tmp_path, status=2, reward_command="for i in 1 2; do read -r x; echo $i; done; read -r x", **options)
    assert checkpoints(tmp_path) == [1]
    assert "afresh" not in train(tmp_path, reward_command="while read -r x; do echo 1; done", **options).stderr
