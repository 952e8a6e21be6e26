"""The bridge's protocol, spoken to its process without preftune."""

import json
import os
import random
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from harness import ROOT

PROMPT = [{"role": "user", "content": "Go."}]
CODE = '''
import asyncio, os, random, signal
print("noise")
gate = None

def add(a: int, b: int = 1) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return asyncio.run(asyncio.sleep(0, a + b))

async def meet():
    """Returns only when two calls are under way."""
    global gate
    if gate is None:
        gate = asyncio.Event()
        await gate.wait()
        return "first"
    gate.set()
    return "second"

async def hang():
    """Never returns."""
    await asyncio.sleep(600)

def undocumented(a: int):
    """Says nothing of a."""

class Dice:
    made = 0
    def __init__(self):
        self.number = Dice.made = Dice.made + 1
    def reset(self, prompt, note=None):
        self.rolls = [random.random()]
        return note
    def roll(self):
        """Rolls."""
        self.rolls.append(random.random())
        return self.rolls[-1]
    def get_reward(self):
        return len(self.rolls)
    @property
    def unready(self):
        raise RuntimeError

class SlowDice(Dice):
    async def reset(self, **row):
        await asyncio.sleep(0.01)
        return super().reset(**row)
    async def get_reward(self):
        return -1

class Bare: pass
both = {"fast": Dice, "slow": SlowDice}

def instance(environments, completions, log_metric, **kwargs):
    log_metric("messages", len(completions[0]))
    return [one.number for one in environments]

async def length(completions, **kwargs):
    return [len(one) for one in completions]

def broken(**kwargs):
    raise KeyError("mend me")
'''


class Program:
    """A process that speaks the environment protocol. It is killed if it lives for too long."""

    def __init__(self, words, folder):
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([str(word) for word in words], cwd=folder, env=environment, **pipes)
        self.timer = threading.Timer(120, self.process.kill)

    def __enter__(self):
        self.timer.start()
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        rest, status = self.process.stdout.read(), self.process.wait()
        self.process.stdout.close()
        self.timer.cancel()
        assert (rest, status) == (b"", 0)

    def send(self, *requests):
        self.process.stdin.write("".join(json.dumps(request) + "\n" for request in requests).encode())
        self.process.stdin.flush()

    def ask_all(self, *requests):
        """The answers without their ids, in the order of the requests."""
        self.send(*requests)
        answers = [json.loads(self.process.stdout.readline()) for _ in requests]
        by_id = {answer.pop("id"): answer for answer in answers}
        return [by_id[request["id"]] for request in requests]

    def ask(self, request):
        return self.ask_all(request)[0]


def reset(episode, seed=1, **row):
    return {"id": episode, "type": "reset", "seed": seed, "row": {"prompt": PROMPT} | row}


def step(episode, text, **more):
    return {"id": episode, "type": "step", "completion": text, "raw_completion": text + "<|im_end|>"} | more


def close(episode):
    return {"id": episode, "type": "close"}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def reward(*episodes):
    sample = {"prompt": PROMPT, "completion": [{"role": "assistant", "content": ""}] * 3, "completion_ids": [1]}
    return {"id": -5, "type": "reward", "samples": [sample] * len(episodes), "episodes": episodes}


def contents(answer):
    return [message["content"] for message in answer["messages"]]


@pytest.fixture
def start(tmp_path):
    """Starts the bridge without any installed package, and returns it and its answer to `start`."""
    (tmp_path / "tools.py").write_text(CODE)
    with ExitStack() as stack:

        def start_bridge(arguments):
            python = os.environ.get("PREFTUNE_BRIDGE_PYTHON", sys.executable)
            words = [python, "-S", ROOT / "bridge/run_preftune_bridge.py", *arguments.split()]
            bridge = stack.enter_context(Program(words, tmp_path))
            return bridge, bridge.ask({"id": -1, "type": "start"})

        yield start_bridge


def test_calls_are_answered_in_order_and_faults_are_observations(start):
    bridge, _ = start("--tool tools.meet --tool tools.add")
    assert [tool["function"]["name"] for tool in bridge.ask(reset(7))["tools"]] == ["meet", "add"]
    text = call("meet") + call("add", a=2) + call("meet") + call("add", a="\ud800") + call("sub") + "<tool_call>{"
    answer = bridge.ask(step(7, text))
    assert contents(answer)[:3] == ["first", "3", "second"]
    assert "can only concatenate" in contents(answer)[3] and "Malformed" in contents(answer)[5]
    assert answer["messages"][4] == {"role": "tool", "name": "sub", "content": "{'error': 'Tool sub not found.'}"}
    assert answer["assistant"]["tool_calls"][3]["function"]["arguments"] == {"a": "?"}
    assert (answer["done"], answer["tool_calls"], answer["failed_tool_calls"]) == (False, 6, 3)
    for ending in (step(7, "It is 3."), step(7, call("add", a=1), last_turn=True)):
        answer = bridge.ask(ending)
        assert (answer["done"], answer["messages"], answer["tool_calls"]) == (True, [], 0)
    bridge.send(close(7))
    assert bridge.ask(reward(7)) == {"answers": [{"preftune": {"metrics": {}}}]}


def test_episodes_wait_together_and_a_hung_one_does_not_prevent_the_exit(start):
    bridge, _ = start("--tool tools.meet --tool tools.hang")
    bridge.ask_all(reset(1), reset(2), reset(3))
    bridge.send(step(3, call("hang")))
    assert list(map(contents, bridge.ask_all(step(1, call("meet")), step(2, call("meet"))))) == [["first"], ["second"]]


def test_requests_and_answers_may_exceed_the_pipes(start):
    bridge, _ = start("--tool tools.add")
    bridge.ask_all(*map(reset, range(8)))
    answers = bridge.ask_all(*(step(episode, "東" * 100_000) for episode in range(8)))
    assert {answer["assistant"]["content"] for answer in answers} == {"東" * 100_000}


def test_each_episode_has_its_own_random_numbers(start):
    bridge, _ = start("--environment tools.both")
    seeds = {1: 2**63, 2: 2**63, 3: 5, 4: 5}
    bridge.ask_all(*(reset(i, seed, environment="slow" if i % 2 else "fast") for i, seed in seeds.items()))
    for episode in (2, 3, 1, 4):
        generator = random.Random(seeds[episode])
        assert contents(bridge.ask(step(episode, call("roll") * 2))) == [str(generator.random()) for _ in range(3)][1:]


def test_environments_are_kept_for_their_rewards_and_then_reused(start):
    bridge, started = start("--reward tools.instance --tool tools.add --environment tools.both")
    assert started == {"rewards": ["instance", "Dice", "SlowDice"]}
    blocks = [{"type": "text", "text": " Now"}, {"type": "text", "text": "!"}]
    first, second = bridge.ask_all(reset(1, environment="fast"), reset(2, environment="slow", note=blocks))
    assert [tool["function"]["name"] for tool in first["tools"]] == ["add", "roll"] and "prompt" not in first
    assert second["prompt"] == [{"role": "user", "content": "Go. Now!"}]
    bridge.ask(step(1, call("roll")))
    bridge.send(close(1), close(2))
    bridge.ask(reset(3, environment="fast"))
    logged = {"preftune": {"metrics": {"messages": 3}}}
    assert bridge.ask(reward(3, 1, 2))["answers"] == [
        {"instance": 3, "Dice": 1, "SlowDice": None} | logged,
        {"instance": 1, "Dice": 2, "SlowDice": None} | logged,
        {"instance": 2, "Dice": None, "SlowDice": -1} | logged,
    ]
    bridge.ask(reset(4, environment="fast"))
    bridge.ask_all(reward(4), reset(5, environment="fast"))
    assert bridge.ask(reward(5))["answers"][0]["instance"] == 1


def test_rewards_need_no_episodes(start):
    bridge, started = start("--reward tools.length --reward tools.length")
    request = {"id": -2, "type": "reward", "samples": [{"prompt": "a", "completion": "four"}], "trainer_state": {}}
    assert bridge.ask(request)["answers"] == [dict.fromkeys(started["rewards"], 4) | {"preftune": {"metrics": {}}}]


@pytest.mark.parametrize(
    ("arguments", "requests", "message"),
    [
        ("--tool tools.undocumented", [], "tools.undocumented cannot be a tool: its argument a needs a description"),
        ("--tool tools.add --tool tools.add", [], "both tools named add"),
        ("--environment tools.Bare", [], "has no method reset"),
        ("--environment tools.gate", [], "Name a class"),
        ("--tool tools.add", [reset(1, prompt="Go.")], "Write it as a list of messages"),
        ("--environment tools.both", [reset(1)], "must be a key of tools.both: fast, slow"),
        ("--environment tools.SlowDice", [reset(1, level=2)], "tools.SlowDice.reset raised TypeError"),
        ("--environment tools.Dice", [reset(1, note=[{"type": "image"}])], "images are not supported"),
        ("--tool tools.add --reward tools.broken", [reset(1), reward(1)], "tools.broken raised KeyError: 'mend me'"),
    ],
)
def test_what_ends_the_job_is_named(start, arguments, requests, message):
    bridge, started = start(arguments)
    assert message in [started, *bridge.ask_all(*requests)][-1]["error"]


@pytest.mark.peers
def test_numpy_is_seeded_too(tmp_path):
    import numpy

    (tmp_path / "tools.py").write_text(CODE + "from numpy import random")
    with Program([sys.executable, ROOT / "bridge/run_preftune_bridge.py", "--environment=tools.Dice"], tmp_path) as one:
        one.ask_all({"id": -1, "type": "start"}, reset(1, 2**32 + 9), reset(2, 9))
        answers = one.ask_all(step(2, call("roll")), step(1, call("roll")))
    assert list(map(contents, answers)) == [[str(numpy.random.RandomState(9).random(2)[1])]] * 2


def test_the_example_can_be_won_by_bisection(tmp_path):
    with Program([sys.executable, ROOT / "inputs/guessing_environment.py"], tmp_path) as game:
        game.ask(reset(1, 81))
        low, high = 1, 20
        while "done" not in (answer := game.ask(step(1, f"Is it {(guess := (low + high) // 2)}?"))):
            low, high = (guess + 1, high) if contents(answer) == ["higher"] else (low, guess - 1)
            assert low <= high
        assert answer == {"reward": 1, "done": True}
        game.send(close(1))
