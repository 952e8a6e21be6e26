"""An `environment_command` that plays each episode in a session of an OpenEnv server."""

from __future__ import annotations

import argparse
import asyncio
import http.client
import sys
from dataclasses import dataclass, field
from typing import Any

from preftune_bridge.callables import UserError
from preftune_bridge.calls import Call, Result
from preftune_bridge.channel import Channel
from preftune_bridge.openenv_schema import Actions, fetch_schemas, text_of_observation, text_of_tool_result
from preftune_bridge.openenv_session import RefusedError, Session, import_client, unreachable
from preftune_bridge.server import Message, Server
from preftune_bridge.turns import answer_to, parse_turn
from preftune_bridge.values import MalformedError


def user_message(text: str) -> Message:
    return {"role": "user", "content": text}


@dataclass
class Episode:
    session: Session
    actions: Actions
    observation_field: str | None
    tools: list[Message] = field(default_factory=list)

    async def reset(self, arguments: dict[str, Any], patience: float) -> Message:
        first = await self.session.reset(arguments, patience)
        text = text_of_observation(first.observation, self.observation_field)
        answer: Message = {"messages": [user_message(text)]} if text else {}
        if self.actions.are_tools:
            self.tools = answer["tools"] = await self._list_tools()
        return answer

    async def step(self, request: Message) -> Message:
        return await (self._call_tools(request) if self.actions.are_tools else self._act(request))

    async def _list_tools(self) -> list[Message]:
        try:
            listed = (await self.session.step({"type": "list_tools"})).observation["tools"]
        except (RefusedError, KeyError) as error:
            raise UserError(f"The server lists no tools ({error}). Give --action-field or --json-action.") from None
        return [
            {
                "type": "function",
                "function": {"name": one["name"], "description": one["description"], "parameters": one["input_schema"]},
            }
            for one in listed
        ]

    async def _act(self, request: Message) -> Message:
        turn = parse_turn(request, None)
        try:
            outcome = await self.session.step(self.actions.of_text(turn.content))
        except (MalformedError, RefusedError) as error:
            text = f"Invalid action: {str(error).rstrip('.')}."
            if isinstance(error, RefusedError) and error.code == "EXECUTION_ERROR":
                print(f"The environment raised an error, which the model is shown: {error}", file=sys.stderr)
            else:
                text += f" {self.actions.expected()}"
            return {"assistant": turn.message(), "messages": [user_message(text)], "reward": 0.0, "done": False}
        text = text_of_observation(outcome.observation, self.observation_field)
        return {
            "assistant": turn.message(),
            "messages": [user_message(text)] if text or not outcome.done else [],
            "reward": float(outcome.reward or 0),
            "done": bool(outcome.done),
        }

    async def _call_tools(self, request: Message) -> Message:
        """The last turn's calls are run too, since they may earn a reward."""
        turn = parse_turn(request, self.tools)
        results, reward, done = [], 0.0, not turn.calls
        for call in turn.calls:
            result, earned, done = await self._call(call)
            results.append(result)
            reward += earned
            if done:
                break
        return {**answer_to(turn, results), "reward": reward, "done": done}

    async def _call(self, call: Call) -> tuple[Result, float, bool]:
        """The result, the reward, and whether the episode is done."""
        if call.fault:
            return Result.failure(call.fault), 0.0, False
        try:
            outcome = await self.session.step(
                {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
            )
        except RefusedError as error:
            return Result.failure(str(error)), 0.0, False
        value, failure = outcome.observation.get("result"), outcome.observation.get("error")
        if failure:
            result = Result.failure(str(failure.get("message", failure) if isinstance(failure, dict) else failure))
        elif isinstance(value, dict) and value.get("is_error"):
            result = Result.failure(text_of_tool_result(value))
        elif "result" in outcome.observation:
            result = Result(text_of_tool_result(value))
        else:
            result = Result(text_of_observation(outcome.observation, None))
        return result, float(outcome.reward or 0), bool(outcome.done)


class Adapter:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._actions: Actions | None = None
        self._episodes: dict[int, Episode] = {}

    def reset(self, request: Message) -> Any:
        options, row = self._options, request.get("row", {})
        if missing := [column for column in options.reset_column if column not in row]:
            raise UserError(f"--reset-column is {missing[0]}, but a row has the columns {', '.join(row)}.")
        self._actions = self._actions or self._choose_actions()
        episode = Episode(Session(options.url), self._actions, options.observation_field)
        self._episodes[request["id"]] = episode
        # NumPy's legacy generator, which many environments seed, takes only 32 bits.
        arguments = {"seed": request["seed"] % 2**32, **{column: row[column] for column in options.reset_column}}
        return episode.reset(arguments, options.session_wait)

    def step(self, request: Message) -> Any:
        return self._episodes[request["id"]].step(request)

    def close(self, request: Message) -> Any:
        episode = self._episodes.pop(request["id"], None)
        return episode.session.close() if episode else None

    async def close_all(self) -> None:
        await asyncio.gather(*(episode.session.close() for episode in self._episodes.values()))

    def _choose_actions(self) -> Actions:
        import_client()
        try:
            schema = fetch_schemas(self._options.url)["action"]
        except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
            raise unreachable(self._options.url, error) from None
        return Actions.choose(schema, self._options.action_field, self._options.json_action)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="preftune-openenv", description=__doc__)
    parser.add_argument("url", metavar="URL", help="the server, such as http://localhost:8000")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--action-field", metavar="NAME", help="the action's field that takes the model's text")
    action.add_argument("--json-action", action="store_true", help="the model writes the whole action as JSON")
    parser.add_argument("--observation-field", metavar="NAME", help="the observation's field that the model is shown")
    parser.add_argument(
        "--reset-column", metavar="NAME", action="append", default=[], help="a column to pass to reset; may be repeated"
    )
    parser.add_argument(
        "--session-wait", metavar="SECONDS", type=float, default=5, help="how long to try a full server (default: 5)"
    )
    options = parser.parse_args()
    if not options.url.startswith(("http://", "https://", "ws://", "wss://")):
        parser.error("URL must begin with http://, https://, ws:// or wss://")
    return options


def main() -> None:
    adapter = Adapter(parse_options())
    Server(Channel(), {"reset": adapter.reset, "step": adapter.step, "close": adapter.close}).run(adapter.close_all)
