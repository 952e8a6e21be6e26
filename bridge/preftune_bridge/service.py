"""The bridge's protocol: that of `environment_command`, with two more types of request.

start   Imports everything. Answers `rewards`: the names of the reward functions, and then of the environment classes
        that have `get_reward`.
reset   Begins the episode `id` with a `seed` and a `row`. Answers `tools`, and the whole `prompt` if the environment
        has added to it.
step    Runs the calls in `raw_completion`, unless it is the `last_turn`. Answers the turn as `assistant`, the results
        as `messages`, `done`, and the counts `tool_calls` and `failed_tool_calls`.
close   Has no answer. The episode is kept for its reward.
reward  Scores `samples`, which are whole groups, and ends the `episodes` that they came from. Answers `answers`.

A failure that should end the job is answered with `error`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from typing import Any

from preftune_bridge.callables import Function, import_function
from preftune_bridge.environments import Environments
from preftune_bridge.episodes import Episode, own_reward
from preftune_bridge.rewards import TrainerState, import_reward, names_of, score
from preftune_bridge.server import Handler, Message
from preftune_bridge.tools import Toolbox


class Service:
    def __init__(self, rewards: Sequence[str], tools: Sequence[str], environment: str | None) -> None:
        self._reward_paths = rewards
        self._tool_paths = tools
        self._environment_path = environment
        self._functions: list[Function] = []
        self._toolbox = Toolbox()
        self._environments: Environments | None = None
        self._episodes: dict[int, Episode] = {}

    def handlers(self) -> dict[str, Handler]:
        return {
            "start": self._start,
            "reset": self._reset,
            "step": lambda request: self._episodes[request["id"]].step(request),
            "close": lambda _: None,
            "reward": self._reward,
        }

    def _start(self, _: Message) -> Message:
        self._functions = [import_reward(path) for path in self._reward_paths]
        self._toolbox = Toolbox().extended([import_function(path) for path in self._tool_paths])
        if self._environment_path:
            self._environments = Environments(self._environment_path, self._toolbox)
        return {"rewards": names_of(self._functions + self._own_rewards([]))}

    def _reset(self, request: Message) -> Awaitable[Message]:
        row = request["row"]
        instance = self._environments.take(row) if self._environments else None
        episode = Episode(request["seed"], instance.toolbox if instance else self._toolbox, instance)
        self._episodes[request["id"]] = episode
        return episode.reset(row["prompt"], self._environments.arguments_of(row) if self._environments else {})

    def _reward(self, request: Message) -> Awaitable[Message]:
        episodes = [self._episodes.pop(number) for number in request.get("episodes", [])]
        instances = [episode.instance for episode in episodes if episode.instance]
        more: dict[str, Any] = {"environments": [instance.environment for instance in instances]} if instances else {}
        state = TrainerState(**request.get("trainer_state", {}))
        pending = score(self._functions + self._own_rewards(episodes), request["samples"], state, **more)

        async def finish() -> Message:
            answers = await pending
            for instance in instances:
                instance.in_use = False
            return {"answers": answers}

        return finish()

    def _own_rewards(self, episodes: list[Episode]) -> list[Function]:
        """A reward function for each environment class that has `get_reward`."""
        return [own_reward(kind, episodes) for kind in self._environments.rewarding] if self._environments else []
