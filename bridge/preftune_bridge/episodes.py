"""One episode with TRL's tools and environments."""

from __future__ import annotations

import copy
import functools
import reprlib
from collections.abc import Awaitable
from typing import Any

from preftune_bridge.callables import Function, UserError, begin, settled, together
from preftune_bridge.environments import Instance, path_of
from preftune_bridge.randomness import RandomState
from preftune_bridge.server import Message
from preftune_bridge.tools import Toolbox
from preftune_bridge.turns import answer_to, parse_turn


def text_of(content: Any, source: str) -> str:
    """Of a string, or of a list of text blocks."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str)
        for block in content
    ):
        return "".join(block["text"] for block in content)
    raise UserError(
        f"{source} {reprlib.repr(content)}. It must be a string or a list of text blocks: images are not supported."
    )


class Episode:
    def __init__(self, seed: int, toolbox: Toolbox, instance: Instance | None) -> None:
        self.instance = instance
        self._toolbox = toolbox
        self._random = RandomState(seed)

    def reset(self, prompt: Any, arguments: dict[str, Any]) -> Awaitable[Message]:
        if not isinstance(prompt, list) or not prompt:
            raise UserError(
                f"tools and environment_factory need a conversation, but a row's prompt is {reprlib.repr(prompt)}. "
                'Write it as a list of messages, such as [{"role": "user", "content": "..."}].'
            )
        if self.instance is None:
            return settled({"tools": self._toolbox.schemas})
        path = f"{path_of(self.instance.kind)}.reset"
        call = functools.partial(self.instance.environment.reset, **copy.deepcopy(arguments))
        pending = begin(path, lambda: self._random.run(call))

        async def finish() -> Message:
            answer: Message = {"tools": self._toolbox.schemas}
            if (observation := await settled(pending)) is not None:
                content = text_of(prompt[-1].get("content") or "", "The prompt's last message has the content")
                content += text_of(observation, f"{path} returned")
                answer["prompt"] = [*prompt[:-1], {**prompt[-1], "content": content}]
            return answer

        return finish()

    def step(self, request: Message) -> Awaitable[Message]:
        """Runs the turn's plain tools now, in turn, and its async ones at once when the result is awaited."""
        turn = parse_turn(request, self._toolbox.schemas)
        calls = [] if request.get("last_turn") else turn.calls
        pending = [self._toolbox.begin(call, self._random) for call in calls]

        async def finish() -> Message:
            return {**answer_to(turn, await settled(together(pending))), "done": not calls}

        return finish()

    def begin_reward(self, kind: type) -> Any:
        """None unless the environment is of exactly this class, so that a subclass is not counted twice."""
        if self.instance is None or self.instance.kind is not kind:
            return None
        get_reward = self.instance.environment.get_reward
        return begin(f"{path_of(kind)}.get_reward", lambda: self._random.run(get_reward))


def own_reward(kind: type, episodes: list[Episode]) -> Function:
    """The `get_reward` of a class of environments, as a reward function for a batch of these episodes."""

    def call(prompts: list[Any], **_: Any) -> Any:
        return together([episode.begin_reward(kind) for episode in episodes]) if episodes else [None] * len(prompts)

    call.__name__ = kind.__name__
    return Function(f"{path_of(kind)}.get_reward", call)
