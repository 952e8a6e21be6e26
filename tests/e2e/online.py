"""Small PPO and GRPO runs, with a reward program."""

import shlex
import sys

from harness import read_lines, train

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
    return shared | sampling | OBJECTIVES[objective] | options


def tune(output, objective, **options):
    return train(output, **recipe(objective, tensor_parallel_size=1, **options))


def samples_of(output, held_out=False):
    return [line for line in read_lines(output / "samples.jsonl") if line["held_out"] == held_out]
