"""preftune-openenv against OpenEnv's own server, on loopback."""

import random
import socket
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from harness import ROOT
from test_bridge import Program, call, close, contents, reset, step

ADAPTER = ROOT / "bridge/preftune-openenv"


@contextmanager
def serving(app):
    """Yields the URL."""
    import uvicorn

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=2))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                assert thread.is_alive()
                time.sleep(0.02)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def game_app(sessions):
    """Takes any text, and ends after three turns or at the seed's number. A turn earns a tenth of its length."""
    from openenv.core.env_server import Action, Environment, Observation, State, create_app

    class Say(Action):
        text: str
        times: int = 1

    class Reply(Observation):
        reply: str

    class Game(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed=None, topic="a number", **_):
            self.secret, self.turns = random.Random(seed).randrange(1000), 0
            return Reply(reply=f"Guess {topic}.")

        def step(self, action, **_):
            if action.times < 0:
                raise ValueError("Not backwards")
            self.turns += 1
            done = self.turns == 3 or action.text == str(self.secret)
            return Reply(reply=f"Turn {self.turns}.", reward=len(action.text) * action.times / 10, done=done)

    return create_app(Game, Say, Reply, max_concurrent_envs=sessions)


def counter_app():
    from fastmcp import FastMCP
    from openenv.core.env_server import Observation, State, create_app
    from openenv.core.env_server.mcp_environment import MCPEnvironment
    from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

    class Counter(MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def __init__(self):
            tools = FastMCP("counter")

            @tools.tool
            def add(amount: int) -> int:
                """Adds to the total."""
                self.total += amount
                return self.total

            super().__init__(tools)

        def reset(self, seed=None, **_):
            self.total = seed
            return Observation()

        async def step_async(self, action, **more):
            observation = await super().step_async(action, **more)
            observation.reward, observation.done = 0.5, self.total >= 100
            return observation

        def _step_impl(self, action, **_):
            raise NotImplementedError

    return create_app(Counter, CallToolAction, CallToolObservation, max_concurrent_envs=4)


@pytest.fixture
def openenv_url():
    """A server of `game_app`, with room for a whole run's episodes."""
    with serving(game_app(sessions=64)) as url:
        yield url


def adapter(folder, *arguments):
    return Program([sys.executable, ADAPTER, *arguments], folder)


@pytest.mark.peers
def test_each_episode_has_a_seeded_session(tmp_path, openenv_url):
    with adapter(tmp_path, openenv_url, "--reset-column", "topic") as program:
        first, _ = program.ask_all(reset(1, 81, topic="mine"), reset(2, 82, topic="yours"))
        assert first == {"messages": [{"role": "user", "content": "Guess mine."}]}
        secret = str(random.Random(81).randrange(1000))
        answers = program.ask_all(*(step(episode, f"<think>Hm.</think>{secret}") for episode in (1, 2)))
        assert [(contents(one), one["reward"], one["done"]) for one in answers] == [
            (["Turn 1."], len(secret) / 10, done) for done in (True, False)
        ]
        assert "--reset-column is topic" in program.ask(reset(3))["error"]


@pytest.mark.peers
def test_bad_actions_are_observations_and_a_full_or_lost_server_is_an_error(tmp_path):
    server = serving(game_app(sessions=1))
    url = server.__enter__()
    with adapter(tmp_path, url, "--json-action", "--observation-field=reply", "--session-wait=1") as program:
        try:
            program.ask(reset(1))
            for text in ("Well", "[1]", '{"txet": "a"}', '{"text": "a", "times": -1}'):
                answer = program.ask(step(1, text))
                assert contents(answer)[0].startswith("Invalid action") and not answer["done"]
            assert program.ask(step(1, '```json\n{"text": "a", "times": 5}\n```'))["reward"] == 0.5
            assert "max_concurrent_samples" in program.ask(reset(2))["error"]
            program.send(close(1))
            assert contents(program.ask(reset(3))) == ["Guess a number."]
        finally:
            server.__exit__(None, None, None)
        assert "ConnectionClosed" in program.ask(step(3, '{"text": "a"}'))["error"]


@pytest.mark.peers
def test_an_mcp_environment_gives_tools(tmp_path):
    with serving(counter_app()) as url, adapter(tmp_path, url) as program:
        first, _ = program.ask_all(reset(1, 10), reset(2, 20))
        (tool,) = (one["function"] for one in first["tools"])
        assert (tool["name"], tool["description"], "messages" in first) == ("add", "Adds to the total.", False)
        element = "<tool_call><function=add><parameter=amount>2</parameter></function></tool_call>"
        answer = program.ask(step(1, element + call("add", amount="x") + call("absent") + "<tool_call>?"))
        assert contents(answer)[0] == "12"
        assert [answer[key] for key in ("tool_calls", "failed_tool_calls", "reward", "done")] == [4, 3, 1.5, False]
        won, answered = program.ask_all(step(2, call("add", amount=80) * 2), step(1, "I give up."))
        assert (contents(won), won["done"], answered["done"]) == (["100"], True, True)


@pytest.mark.peers
def test_a_server_that_is_down_is_named(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with adapter(tmp_path, f"http://127.0.0.1:{reserved.getsockname()[1]}") as program:
            assert "Start it before the job" in program.ask(reset(1))["error"]


def test_through_a_link_and_without_openenv_it_says_what_to_install(tmp_path):
    (tmp_path / "link").symlink_to(ADAPTER)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with Program([sys.executable, "-S", tmp_path / "link", url], tmp_path) as program:
            assert "pip install openenv" in program.ask(reset(1))["error"]
