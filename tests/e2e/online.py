"""Small PPO, GRPO and RLOO runs, with a reward program or reward functions."""

import shlex
import sys

import pytest

from harness import RECIPE, assert_same_weights, command, execute, read_lines, steps_of, train

LETTERS = "sum(map(str.islower, text)) / 10"
EVERY_SAMPLE = 100
OBJECTIVES = {
    "ppo": {"global_batch_size": 5, "num_ppo_epochs": 2, "num_mini_batches": 2, "adap_kl_ctrl": True, "horizon": 10},
    "grpo": {"global_batch_size": 12, "num_generations": 4, "num_iterations": 2, "beta": 0.1},
}


def program(reward=LETTERS):
    """A reward_command. The expression sees the `sample`, its completion as `text`, and its number `i`."""
    source = "import json, sys, time\nfor i, line in enumerate(sys.stdin):\n"
    source += f" sample = json.loads(line); text = sample['completion']; print({reward}, flush=True)"
    return shlex.join([sys.executable, "-S", "-c", source])


def recipe(objective, **options):
    # A tenth of the tokens end an answer, so that the answers differ in length.
    ends = ",".join(map(str, range(1, 300, 10)))
    sampling = {"max_prompt_length": 12, "max_completion_length": 8, "stop_token_id": ends}
    shared = {"objective": objective, "reward_command": program(), "eval_samples": EVERY_SAMPLE, "save_steps": 1}
    return shared | sampling | OBJECTIVES["grpo" if objective == "rloo" else objective] | options


def tune(output, objective, **options):
    return train(output, **recipe(objective, tensor_parallel_size=1, **options))


def tune_with(folder, objective, functions, output="run", status=0, **options):
    """In `folder`, from which the functions are imported. Their interpreter has only the standard library."""
    rewards = {"reward_command": None, "reward_funcs": ",".join(functions) or None, "python": f"{sys.executable} -S"}
    words = command("train", output_dir=folder / output, **RECIPE | recipe(objective, **rewards | options))
    return execute(words, status, cwd=folder)


def samples_of(output, held_out=False):
    return [line for line in read_lines(output / "samples.jsonl") if line["held_out"] == held_out]


def evaluations_of(output):
    return [line for line in read_lines(output / "metrics.jsonl") if "eval_reward" in line]


def assert_same_rounds(got, expected):
    assert samples_of(got) == samples_of(expected) != []
    assert samples_of(got, held_out=True) == samples_of(expected, held_out=True)
    lines = [steps_of(output) + evaluations_of(output) for output in (got, expected)]
    for ours, theirs in zip(*lines, strict=True):
        ours["decode_steps"] = theirs["decode_steps"] = 0  # It depends on how many samples run at once.
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-4)
    assert_same_weights(got, expected)
