"""Users' Python reward functions, and reward programs that answer with null or with named rewards."""

import json
import statistics
import sys

import pytest

from harness import (
    PLAIN_TEMPLATE,
    RECIPE,
    ROOT,
    command,
    copy_model,
    execute,
    read_lines,
    steps_of,
    the_error,
    write_lines,
)
from online import assert_same_rounds, evaluations_of, program, recipe, samples_of, tune, tune_with

FUNCTIONS = """
import asyncio, ctypes, functools, json, os, sys
print("noise at import")

def letters(completions, **kwargs):
    print("noise of print"); os.system("echo noise of a child"); ctypes.CDLL(None).write(1, b"noise of C\\n", 11)
    assert sys.stdin.read() == ""
    return [sum(map(str.islower, text)) / 10 for text in completions]

class Odd:
    loops = set()
    async def __call__(self, completion_ids, **kwargs):
        self.loops.add(asyncio.get_running_loop())
        assert len(self.loops) == 1
        await asyncio.sleep(0)
        return [ids[0] / 100 if ids[0] % 2 else None for ids in completion_ids]
odd = Odd()

def _constant(value, prompts, **kwargs):
    return [value] * len(prompts)
never = functools.partial(_constant, None)
infinite = functools.partial(_constant, float("inf"))
text = functools.partial(_constant, "1")
not_a_function = 3

def recorder(trainer_state, log_metric, log_extra, **kwargs):
    with open("calls.jsonl", "a") as calls:
        print(json.dumps(kwargs | {"state": vars(trainer_state)}), file=calls)
    log_metric("done", trainer_state.global_step)
    log_extra("length", map(len, kwargs["completion_ids"]))
    return [len(ids) for ids in kwargs["completion_ids"]]

def usurper(completions, log_metric, **kwargs):
    for name in "loss reward reward_std pass@1 mfu tokens_per_second peak_memory_bytes mine".split():
        log_metric(name, 777)
    return letters(completions)

def short(completions, **kwargs): return [1.0]
def scalar(**kwargs): return 1.0
def dies(**kwargs): os._exit(7)
async def hangs(**kwargs): await asyncio.sleep(600)
async def leaks(**kwargs): raise ValueError(os.environ["JUDGE_KEY"])

def fragile(trainer_state, completions, **kwargs):
    if trainer_state.global_step == 1:
        raise KeyError("mend me")
    return letters(completions)
"""


def with_functions(folder, names, source=FUNCTIONS, **options):
    # The bridge has a module of this name too, which must not hide the user's.
    (folder / "rewards.py").write_text(source)
    return tune_with(folder, "grpo", [f"rewards.{name}" for name in names.split()], **options)


def test_functions_have_weights_and_curves_and_may_print(tmp_path):
    done = with_functions(tmp_path, "letters odd never", reward_weights="2,0.5,9")
    for noise in ("at import", "of print", "of a child", "of C"):
        assert f"reward_funcs: noise {noise}" in done.stderr
    samples = samples_of(tmp_path / "run")
    assert {"Odd" in sample["rewards"] for sample in samples} == {True, False}
    for sample in samples:
        letters = sum(map(str.islower, sample["completion"])) / 10
        assert sample["reward"] == pytest.approx(2 * letters + 0.5 * sample["rewards"].get("Odd", 0))
    for line in steps_of(tmp_path / "run"):
        for name in ("letters", "Odd"):
            given = [one["rewards"][name] for one in samples if one["step"] == line["step"] and name in one["rewards"]]
            assert line[f"rewards/{name}/mean"] == pytest.approx(statistics.mean(given))
            assert line[f"rewards/{name}/std"] == pytest.approx(statistics.stdev(given))
        assert "rewards/_constant/mean" not in line


def test_a_logged_metric_never_takes_the_place_of_one_of_ours(tmp_path):
    options = {"eval_fraction": 4, "pass_at_k": 1}
    with_functions(tmp_path, "usurper", **options)
    rewards = {"reward_command": None, "reward_funcs": "rewards.usurper", "python": sys.executable}
    printed = execute(command("eval", **RECIPE | recipe("grpo", **rewards | options)), cwd=tmp_path).stdout

    def usurped(line):
        return {name.removeprefix("eval_") for name, value in line.items() if value == 777}

    assert usurped(steps_of(tmp_path / "run")[-1]) == {"mine", "pass@1"}
    for line in (evaluations_of(tmp_path / "run")[-1], json.loads(printed)):
        assert "mine" in usurped(line)
        assert not usurped(line) & {"reward", "reward_std", "pass@1"}


def test_any_layout_and_number_of_workers_gives_the_same_run(tmp_path):
    with_functions(tmp_path, "letters odd", output="one")
    with_functions(tmp_path, "letters odd", output="four", layout="2x2", reward_workers=2)
    assert_same_rounds(tmp_path / "four", tmp_path / "one")


def test_functions_get_whole_groups_with_what_trl_passes(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": word}], "level": len(word)} for word in ("a", "of", "job")]
    rows[1]["hint"] = "東京"
    options = {"dataset_name": write_lines(tmp_path / "rows.jsonl", rows), "chat_template": PLAIN_TEMPLATE}
    with_functions(tmp_path, "recorder", max_steps=2, shuffle=False, max_prompt_length=None, **options)
    first, second = read_lines(tmp_path / "calls.jsonl")
    assert first.keys() == {"prompts", "completions", "completion_ids", "level", "hint", "state"}
    for key, column in (("prompts", "prompt"), ("level", "level"), ("hint", "hint")):
        assert first[key] == [row.get(column) for row in rows for _ in range(4)]
    samples = samples_of(tmp_path / "run")
    assert first["completions"][0] == [{"role": "assistant", "content": samples[0]["completion"]}]
    assert samples[0]["extra"] == {"length": len(first["completion_ids"][0])}
    assert [second["state"][key] for key in ("global_step", "max_steps", "epoch")] == [1, 2, 1]
    assert [line["done"] for line in steps_of(tmp_path / "run")] == [0, 1]


def test_samples_with_no_reward_have_no_advantage(tmp_path):
    done = with_functions(tmp_path, "never", beta=0)
    assert done.stderr.count("every reward of a sample is None") == 1
    assert [(line["grad_norm"], "reward" in line) for line in steps_of(tmp_path / "run")] == [(0, False)] * 3
    assert {sample["reward"] for sample in samples_of(tmp_path / "run")} == {None}
    refused = tune(tmp_path / "ppo", "ppo", reward_command=program("'null'"), status=2)
    assert "ppo needs a number for each" in the_error(refused)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("absent.score", {"layout": "2x1"}, "absent.score cannot be imported: ModuleNotFoundError"),
        ("rewards.absent", {}, "rewards.absent cannot be imported: AttributeError"),
        ("rewards.not_a_function", {}, "rewards.not_a_function is of type int"),
        ("accuracy", {}, "accuracy is neither a dotted path"),
        ("think_format_reward", {}, "Install trl"),
        ("rewards.letters", {"python": "./no-such-python"}, "(rewards.letters) ended with status 127"),
        ("rewards.letters", {"reward_weights": "1,2", "reward_funcs": "a.b,a.c,a.d"}, "needs 3, in this order: a.b"),
    ],
)
def test_what_cannot_run_is_refused_before_training(tmp_path, path, options, message):
    (tmp_path / "rewards.py").write_text(FUNCTIONS)
    assert message in the_error(tune_with(tmp_path, "grpo", [path], status=2, **options))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("short", {}, "rewards.short returned 1 rewards for 12 completions"),
        ("scalar", {}, "rewards.scalar returned 1.0. It must return a list"),
        ("infinite", {}, "rewards.infinite gave the reward inf"),
        ("text", {}, "rewards.text gave the reward '1'"),
        ("dies", {"layout": "2x1"}, "rewards.dies) ended with status 7"),
        ("hangs", {"reward_timeout": 5}, "rewards.hangs) gave no answer within 5 s"),
    ],
)
def test_a_function_that_fails_is_named(tmp_path, name, options, message):
    assert message in the_error(with_functions(tmp_path, f"letters {name}", status=2, **options))


def test_a_secret_reaches_the_function_and_nothing_else(tmp_path):
    done = with_functions(tmp_path, "leaks", python=f"JUDGE_KEY=made-up-1234 {sys.executable} -S", status=2)
    assert "rewards.leaks raised ValueError: <redacted>" in the_error(done)
    assert "made-up-1234" not in done.stdout + done.stderr
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert files and not any(b"made-up-1234" in path.read_bytes() for path in files)
    again = execute([*command("train", output_dir="again"), "run/recipe.yaml"], status=2, cwd=tmp_path)
    assert "Give --python again" in the_error(again)


def test_an_edit_is_noticed_on_the_path_that_the_key_python_gives(tmp_path):
    (tmp_path / "lib").mkdir()
    options = {"python": f"PYTHONPATH=lib {sys.executable}", "resume_from_checkpoint": "auto"}
    for value, status in ((1, 0), (-7, 2)):
        (tmp_path / "lib/far.py").write_text(f"def f(completions, **_):\n    return [{value}] * len(completions)\n")
        done = tune_with(tmp_path, "grpo", ["far.f"], status=status, **options)
    assert "modules of reward_funcs" in the_error(done)


def test_a_mended_function_goes_on_to_the_same_bits_and_another_is_refused(tmp_path):
    failed = with_functions(tmp_path, "fragile", status=2)
    assert "rewards.fragile raised KeyError: 'mend me'" in the_error(failed)
    assert "in fragile" in failed.stderr and "checkpoint-1" in failed.stderr
    other = with_functions(tmp_path, "letters", resume_from_checkpoint="auto", status=2)
    assert 'reward_funcs "rewards.fragile", not "rewards.letters"' in the_error(other)
    mended = FUNCTIONS.replace("global_step == 1", "global_step == -1")
    assert (
        "modules of reward_funcs" in with_functions(tmp_path, "fragile", mended, resume_from_checkpoint="auto").stderr
    )
    with_functions(tmp_path, "fragile", mended, output="whole")
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_a_program_gets_the_ids_and_may_name_its_rewards(tmp_path):
    answer = "json.dumps({'length': len(sample['completion_ids']), 'even': None if i % 2 else 1})"
    with_functions(tmp_path, "letters", reward_command=program(answer), reward_weights="3,2,even=0.25")
    samples = samples_of(tmp_path / "run")
    for sample in samples:
        given = sample["rewards"]
        assert sample["reward"] == pytest.approx(3 * given["letters"] + 2 * given["length"] + given.get("even", 0) / 2)
    assert sum("even" in sample["rewards"] for sample in samples) == len(samples) / 2
    for line in steps_of(tmp_path / "run"):
        assert line["rewards/length/mean"] == pytest.approx(line["completions/mean_length"])
        assert line["rewards/even/mean"] == 1


def test_the_example_runs_in_eval():
    names = ("brevity", "ends_a_sentence", "correctness")
    options = RECIPE | recipe("grpo", reward_command=None, python=sys.executable)
    words = command("eval", reward_funcs=",".join(f"inputs.reward_functions.{name}" for name in names), **options)
    metrics = json.loads(execute(["env", "PYTHONDONTWRITEBYTECODE=1", *words], cwd=ROOT).stdout)
    assert metrics["eval_rewards/brevity/mean"] == 1
    assert metrics["eval_reward"] == pytest.approx(1 + metrics["eval_rewards/ends_a_sentence/mean"])


@pytest.mark.peers
def test_trls_own_rewards_go_by_their_names(tmp_path):
    options = {"dataset_name": ROOT / "inputs/demo/train.jsonl", "chat_template": PLAIN_TEMPLATE, "max_steps": 1}
    names = ["think_format_reward", "get_soft_overlong_punishment"]
    tune_with(tmp_path, "grpo", names, python=sys.executable, max_prompt_length=None, **options)
    (line,) = steps_of(tmp_path / "run")
    assert line["rewards/think_format_reward/mean"] == line["rewards/soft_overlong_punishment_reward/mean"] == 0


def test_with_a_response_template_functions_get_the_reasoning_apart(tmp_path):
    """The prompt opens the reasoning, and a random model never closes it."""
    model = copy_model(tmp_path / "model")
    config = json.loads((model / "tokenizer_config.json").read_text()) | {"response_template": {"fields": {}}}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<think>\n{% endif %}"
    )
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": [{"role": "user", "content": f"Q{i}"}]} for i in range(8)])
    options = {"model_name_or_path": model, "dataset_name": rows, "output_dir": tmp_path / "run", "max_steps": 1}
    options |= {"objective": "grpo", "reward_funcs": "mine.recorder", "python": sys.executable}
    execute(command("train", **RECIPE | options | {"global_batch_size": 8, "max_completion_length": 6}), cwd=tmp_path)
    messages = [message for (message,) in read_lines(tmp_path / "calls.jsonl")[0]["completions"]]
    assert [message["content"] for message in messages] == [""] * 8
    assert any(message["reasoning_content"] for message in messages)
