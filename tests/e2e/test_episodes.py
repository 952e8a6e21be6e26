"""Episodes of several turns with an environment_command."""

import collections
import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from episodes import ROWS, environment, episode_words, play
from harness import (
    CONFORMANCE,
    ENVIRONMENT,
    ON_GPUS,
    ROOT,
    checkpoints,
    execute,
    read_lines,
    steps_of,
    the_error,
    write_lines,
)
from online import assert_same_rounds, program, samples_of
from test_openenv import ADAPTER, game_app, serving

DELTA_NET = CONFORMANCE / "current/models/qwen3_5"
GAP = "sampling/sampling_logp_difference/max"


def requests_by_id(folder):
    episodes = collections.defaultdict(list)
    for request in read_lines(folder / "requests.jsonl"):
        episodes[request["id"]].append(request)
    return [episodes[id_] for id_ in sorted(episodes)]


def test_an_episode_follows_the_protocol_and_only_sampled_tokens_are_trained(tmp_path):
    judge = program("(open('judged.jsonl', 'a').write(line), 10)[1]")
    play(tmp_path, max_steps=2, shuffle=False, reward_command=judge, environment_command=environment(delay=0.01))
    episodes = requests_by_id(tmp_path)
    assert len(episodes) == 12 + 4
    seeds = [episode[0]["seed"] for episode in episodes]
    assert len(set(seeds)) == 4 and all(seed == seeds[i - i % 4] for i, seed in enumerate(seeds))
    assert [episode[0]["row"] for episode in episodes[::4]] == ROWS
    assert {len(episode) - 2 for episode in episodes} == {1, 2, 3, 4}

    judged = read_lines(tmp_path / "judged.jsonl")
    samples = [one for one in samples_of(tmp_path / "run") if one["step"] == 1]
    for number, (reset, *steps, close) in enumerate(episodes[:12]):
        assert (reset["type"], {step["type"] for step in steps}, close["type"]) == ("reset", {"step"}, "close")
        assert [step["last_turn"] for step in steps] == [False, False, False, True][: len(steps)]
        sample = samples[number % 4 * 3 + number // 4]
        said = [message["content"] for message in sample["messages"] if message["role"] == "assistant"]
        assert said == [step["completion"] for step in steps]
        assert sample["messages"][:2] == [
            *reset["row"]["prompt"],
            {"role": "user", "content": f"world {reset['seed'] % 100}"},
        ]
        earned = sum((sum(step["completion_ids"]) + reset["seed"]) % 4 / 4 for step in steps)
        assert (sample["reward"], sample["rewards"]) == (earned + 10, {"environment": earned, "reward_command": 10})
        (line,) = (one for one in judged if one["messages"] == sample["messages"])
        assert (line["completion"], line["size"]) == (said[-1], reset["row"]["size"]) and len(
            line["completion_ids"]
        ) <= 90

    first = steps_of(tmp_path / "run")[0]
    turns = [step["completion_ids"] for episode in episodes[:12] for step in episode[1:-1]]
    assert first["completions/mean_length"] == pytest.approx(sum(map(len, turns)) / 12)
    assert first["completions/mean_turns"] == pytest.approx(len(turns) / 12)
    assert first[GAP] < 1e-4 and first["grad_norm"] > 0
    execute([ROOT / "tools/report", tmp_path / "run", "--output", tmp_path / "report.html"])
    assert "<p>tool</p>" in (tmp_path / "report.html").read_text()


def kill_after_a_checkpoint(folder, /, **options):
    words = episode_words(folder, output="killed", **options)
    with subprocess.Popen(words, env=ENVIRONMENT, cwd=folder, stderr=subprocess.DEVNULL, start_new_session=True) as job:
        while not (folder / "killed/checkpoint-1").exists() and job.poll() is None:
            time.sleep(0.005)
        os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("layouts", "options"),
    [
        (("3x1", "2x2"), {}),
        (("3x1", "2x2"), {"model_name_or_path": DELTA_NET, "objective": "rloo", "max_concurrent_samples": 6}),
        (("3x1",), {"zero_stage": 3, "ds3_gather_for_generation": False, "global_batch_size": 4, "use_peft": True}),
        (
            ("3x1", "2x2"),
            {"model_name_or_path": DELTA_NET, "max_completion_length": 40, "num_iterations": 1, **ON_GPUS},
        ),
    ],
    ids=["llama", "delta-net", "lockstep", "cuda"],
)
def test_random_delays_change_no_episode_on_any_layout_and_no_bit_after_a_kill(tmp_path, layouts, options):
    options = options | {"environment_command": environment(delay=0.03), "max_steps": 2}
    play(tmp_path, output="one", **options)
    assert steps_of(tmp_path / "one")[0][GAP] < 1e-4
    for layout in layouts:
        play(tmp_path, output=layout, layout=layout, reward_workers=2, **options)
        assert_same_rounds(tmp_path / layout, tmp_path / "one")
    kill_after_a_checkpoint(tmp_path, **options)
    assert checkpoints(tmp_path / "killed") == [1]
    play(tmp_path, output="killed", resume_from_checkpoint="auto", **options)
    (weights,) = (tmp_path / "one").glob("*model.safetensors")
    assert (tmp_path / "killed" / weights.name).read_bytes() == weights.read_bytes()
    assert samples_of(tmp_path / "killed") == samples_of(tmp_path / "one")


def test_a_reward_program_with_a_memory_sees_one_order_whatever_the_timing(tmp_path):
    for output, delay in (("quick", 0), ("slow", 0.05)):
        options = {"reward_command": program("i % 5"), "environment_command": environment(delay=delay)}
        play(tmp_path, output=output, layout="3x1", max_steps=2, **options)
    assert samples_of(tmp_path / "slow") == samples_of(tmp_path / "quick")


def test_cohorts_change_no_episode_and_open_episodes_are_bounded(tmp_path):
    play(tmp_path, output="two", max_steps=1)
    for cohorts, most in ((1, 12), (5, 12), (2, 3)):
        (tmp_path / "requests.jsonl").unlink()
        output = f"{cohorts}-{most}"
        play(tmp_path, output=output, max_steps=1, environment_cohorts=cohorts, max_concurrent_samples=most)
        assert samples_of(tmp_path / output) == samples_of(tmp_path / "two")
        is_open, peak = 0, 0
        for request in read_lines(tmp_path / "requests.jsonl"):
            is_open += {"reset": 1, "step": 0, "close": -1}[request["type"]]
            peak = max(peak, is_open)
        assert (is_open, peak) == (0, most)


def test_one_cohort_is_sampled_while_the_others_answers_are_owed(tmp_path):
    # No step is answered until all twelve episodes have had a turn, which takes both cohorts.
    wait = (
        "say(answer) if turn > 1 else held.append(answer) or len(held) == 12 and list(map(say, held)) and None or None"
    )
    words = episode_words(tmp_path, max_steps=1, environment_command=environment(wait), reward_timeout=20)
    source = (tmp_path / "environment.py").read_text()
    (tmp_path / "environment.py").write_text("held = []\n" + source)
    execute(words, cwd=tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("None", "gave no answer within 1 s"),
        ("os._exit(3)", "ended with status 3"),
        ("'well'", 'wrote "well", which is not a JSON object'),
        ("answer | {'id': 999}", '"id" awaits no answer'),
        ("answer | {'error': 'the world broke'}", "environment_command: the world broke"),
        ("answer | {'reward': 'much'}", 'as its "reward", where a number is needed'),
        ("answer | {'messages': [{'content': 'x'}]}", 'not an object with a "role"'),
    ],
)
def test_an_environment_that_fails_leaves_a_checkpoint_and_the_transcript(tmp_path, change, message):
    # The second step's episodes have the ids from 12 on.
    broken = environment(f"({change}) if episode == 17 else answer")
    layout = "2x2" if "reward" in change or change == "None" else "1x1"
    options = {"save_strategy": "no", "layout": layout, "shuffle": False, "global_batch_size": 12, "max_steps": 2}
    words = episode_words(tmp_path, environment_command=broken, reward_timeout=1, **options)
    write_lines(tmp_path / "rows.jsonl", ROWS * 2)
    done = execute(words, 2, cwd=tmp_path)
    assert message in the_error(done)
    assert "The episode, with id" in done.stderr and '{"role":"user","content":"world ' in done.stderr
    if "exit" not in change and "well" not in change and "999" not in change:  # Those name the oldest request.
        assert "with id 17, of row 5" in done.stderr
    assert checkpoints(tmp_path / "run") == [1]
    words = episode_words(tmp_path, resume_from_checkpoint="auto", **options)
    write_lines(tmp_path / "rows.jsonl", ROWS * 2)
    execute(words, cwd=tmp_path)


def test_an_environment_may_be_slower_than_the_collective_timeout(tmp_path):
    slow = environment("time.sleep(3 * (episode == 0 and turn == 1)) or answer")
    play(tmp_path, layout="2x2", max_steps=1, collective_timeout=2, environment_command=slow)


def test_a_group_whose_prompts_differ_trains_as_it_sampled(tmp_path):
    words = episode_words(tmp_path, max_steps=1, layout="2x1")
    source = (tmp_path / "environment.py").read_text()
    (tmp_path / "environment.py").write_text(source.replace("request['seed'] % 100", "episode % 3"))
    execute(words, cwd=tmp_path)
    assert {sample["messages"][1]["content"] for sample in samples_of(tmp_path / "run")} == {
        "world 0",
        "world 1",
        "world 2",
    }
    assert all(sample["messages"][1]["content"] in sample["prompt"] for sample in samples_of(tmp_path / "run"))
    assert steps_of(tmp_path / "run")[0][GAP] < 1e-4


def test_a_prompt_that_is_a_string_is_continued_as_text(tmp_path):
    rows = write_lines(tmp_path / "plain.jsonl", [{"prompt": "the job "}, {"prompt": "a rank "}])
    play(tmp_path, max_steps=1, dataset_name=rows, chat_template=None)
    assert {sample["prompt"].split("world")[0] for sample in samples_of(tmp_path / "run")} == {
        "<s>the job ",
        "<s>a rank ",
    }
    assert steps_of(tmp_path / "run")[0][GAP] < 1e-4


def test_a_long_row_is_cut_and_keeps_what_the_environment_adds(tmp_path):
    rows = write_lines(tmp_path / "long.jsonl", [{"prompt": [{"role": "user", "content": "x" * 200}]}])
    play(tmp_path, max_steps=1, dataset_name=rows, max_prompt_length=60)
    for sample in samples_of(tmp_path / "run"):
        assert "world" in sample["prompt"] and sample["prompt"].endswith("assistant:\n") and len(sample["prompt"]) < 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_reset_length": 3}, "max_reset_length allows 3"),
        ({"tools": "my.add"}, "environment_command serves the episodes"),
        ({"stop_token": "none", "stop_token_id": None}, "no turn of an episode would end"),
        ({"environment_command": None, "reward_command": "cat"}, "max_turns is 4, but there are no tools"),
        ({"environment_command": "./no-such-program"}, "ended with status 127"),
        ({"objective": "ppo"}, "ppo"),
    ],
)
def test_what_cannot_be_played_is_refused(tmp_path, options, message):
    assert message in the_error(play(tmp_path, status=2, **options))


@pytest.mark.parametrize("leak", ["{'error': secret}", "{'reward': 'x'} if turn > 1 else {'messages': [tool]}"])
def test_a_secret_reaches_the_environment_and_nothing_else(tmp_path, leak):
    leak = leak.replace("tool", "{'role': 'tool', 'content': secret}").replace("secret", "os.environ['GAME_KEY']")
    leaking = "GAME_KEY=made-up-1234 " + environment(f"answer | ({leak}) if episode > 11 else answer")
    done = play(tmp_path, status=2, environment_command=leaking)
    assert done.stderr.count("<redacted>") > 1 and "made-up" not in done.stderr
    assert not any(b"made-up" in file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())


def test_the_plan_counts_whole_episodes(tmp_path):
    # Every prompt is as long as it may be, and every episode runs to the limit in two turns.
    rows = write_lines(tmp_path / "long.jsonl", [{"prompt": [{"role": "user", "content": "7" * 200}]}] * 3)
    long = "answer | {'done': False, 'messages': [{'role': 'tool', 'content': '7' * 230}]}"
    options = {"environment_command": environment(long), "max_turns": None, "environment_cohorts": 1}
    options |= {"dataset_name": rows, "max_prompt_length": 100, "max_reset_length": 16, "max_steps": 1}
    options |= {"max_completion_length": 600, "min_new_tokens": 250, "micro_batch_tokens": 716}
    play(tmp_path, **options)
    words = episode_words(tmp_path, "plan", ranks=1, device_memory="4GiB", json="true", **options)
    planned = json.loads(execute(words, cwd=tmp_path).stdout)["bytes_per_rank"]["total"]
    (line,) = read_lines(tmp_path / "run/metrics.jsonl")
    assert line["completions/mean_turns"] == 2
    assert 0.95 * planned <= line["peak_memory_bytes"] <= planned


def test_the_example_plays(tmp_path):
    example = shlex.join([sys.executable, str(ROOT / "inputs/guessing_environment.py")])
    play(tmp_path, environment_command=example, max_reset_length=None, max_steps=1)
    assert "Guess my number" in samples_of(tmp_path / "run")[0]["prompt"]


@pytest.mark.peers
def test_openenvs_own_server_plays(tmp_path):
    with serving(game_app(sessions=64)) as url:
        adapter = shlex.join([sys.executable, str(ADAPTER), url])
        play(tmp_path, layout="2x1", environment_command=adapter, max_steps=2, max_completion_length=200)
    samples = samples_of(tmp_path / "run")
    assert all(sample["messages"][1]["content"].startswith("Guess") for sample in samples)
    assert any(sample["messages"][-1]["content"] == "Turn 3." and sample["reward"] > 0 for sample in samples)
