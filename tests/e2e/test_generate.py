"""`preftune generate`."""

import json
import subprocess

import pytest

from harness import EMULATED_BIN, ENVIRONMENT, MODEL, PAIRS, command, read_lines, run, the_error, train, write_lines

PROMPTS = [row["prompt"] for row in read_lines(PAIRS)[:5]]
OPTIONS = {"model_name_or_path": MODEL, "device": "cpu", "precision": "fp32", "max_new_tokens": 12}


def generate(prompts=PROMPTS, **options):
    lines = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    return [json.loads(line) for line in run("generate", stdin=lines, **OPTIONS | options).stdout.splitlines()]


@pytest.mark.parametrize("variant", [{"layout": "2x2"}, {"layout": "1x2", "folder": EMULATED_BIN, "device": "cuda"}])
def test_samples_depend_on_the_seed_and_not_on_the_layout(variant):
    alone = generate()
    assert len(alone) == len(PROMPTS)
    assert generate(**variant) == alone
    assert generate(seed=1) != alone


def test_a_tuned_model_gives_the_chosen_answer_and_stops(tmp_path):
    rows = write_lines(tmp_path / "rows", [{"prompt": "why:", "chosen": " good model", "rejected": " bad"}])
    train(tmp_path / "run", dataset_name=rows, max_steps=30, adam_epsilon=1e-8)
    greedy = {"model_name_or_path": tmp_path / "run", "temperature": 0}
    answer, _ = generate(["why:", "slow queue"], **greedy)
    assert answer["completion"] == " good model"
    assert answer["completion_ids"][-1] == 1
    assert run("generate", prompt="why:", **OPTIONS | greedy).stdout == " good model\n"


def test_each_line_is_answered_without_waiting_for_the_next():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("generate", **OPTIONS), env=ENVIRONMENT, **pipes) as program:
        for prompt, expected in zip(PROMPTS, generate(), strict=True):
            print(json.dumps({"prompt": prompt}), file=program.stdin, flush=True)
            assert json.loads(program.stdout.readline()) == expected


@pytest.mark.parametrize("line", ["{", '{"text": "a"}', '{"prompt": [{"role": "user", "content": "a"}]}'])
def test_a_bad_line_is_named(line):
    assert "line 2" in the_error(run("generate", status=2, stdin=f"\n{line}\n", **OPTIONS))
