"""TRL's reward functions: their names, their arguments and the checks of what they return."""

from __future__ import annotations

import functools
import importlib
import json
import math
import reprlib
import statistics
import sys
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from preftune_bridge.callables import Function, UserError, begin, blamed, import_function, settled, together

KEY = "preftune"
LARGEST_FP32 = 3.4028234e38

# The names that TRL's scripts take, with the arguments that they give to those which make a function.
TRL_REWARDS: dict[str, dict[str, int] | None] = {
    "accuracy_reward": None,
    "reasoning_accuracy_reward": None,
    "think_format_reward": None,
    "get_soft_overlong_punishment": {"max_completion_len": 1280, "soft_punish_cache": 256},
}


@dataclass
class TrainerState:
    """The fields of transformers' class that say where a run stands."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0
    num_input_tokens_seen: int = 0
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True


class Log:
    """What the functions give to `log_metric` and `log_extra` during one batch."""

    def __init__(self, samples: int) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._columns: list[dict[str, Any]] = [{} for _ in range(samples)]

    def log_metric(self, name: str, value: float) -> None:
        if name == "step":
            raise ValueError('"step" numbers the lines of metrics.jsonl, so log_metric needs another name')
        if math.isfinite(value):
            self._metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        # As plain JSON, which has no NaN and no lone surrogates.
        text = json.dumps(list(values), default=str, ensure_ascii=False).encode(errors="replace")
        plain = json.loads(text, parse_constant=lambda _: None)
        if len(plain) != len(self._columns):
            raise ValueError(f"log_extra got {len(plain)} values of {column!r} for {len(self._columns)} completions")
        for index, value in enumerate(plain):
            self._columns[index][str(column)] = value

    def of_sample(self, index: int) -> dict[str, Any]:
        logged: dict[str, Any] = {"metrics": {name: statistics.fmean(one) for name, one in self._metrics.items()}}
        if self._columns[index]:
            logged["columns"] = self._columns[index]
        return logged


def import_reward(path: str) -> Function:
    if "." in path:
        return import_function(path)
    if path not in TRL_REWARDS:
        raise UserError(
            f"{path} is neither a dotted path, such as my_rewards.{path} for a function in my_rewards.py, "
            f"nor one of TRL's rewards: {', '.join(TRL_REWARDS)}."
        )
    advice = f" Install trl for {sys.executable}, or set python to an interpreter that has it."
    with blamed(f"{path} is one of TRL's rewards, and cannot be imported:", advice):
        found = getattr(importlib.import_module("trl.rewards"), path)
        settings = TRL_REWARDS[path]
        return Function(path, found if settings is None else found(**settings))


def names_of(functions: list[Function]) -> list[str]:
    """TRL's names. Functions that would share one go by their paths, and then by their places in the list."""
    names = [function.name for function in functions]
    names = [f.path if names.count(f.name) > 1 or f.name == KEY else f.name for f in functions]
    return [f"{name}_{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


def messages_of(completion: Any) -> list[dict[str, Any]]:
    """From a turn's text, from its fields, or from an episode's messages."""
    if isinstance(completion, list):
        return completion
    return [{"role": "assistant", **({"content": completion} if isinstance(completion, str) else completion)}]


def arguments_of(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """A list for each column, with None where a row lacks it."""
    arguments = {key: [sample.get(key) for sample in samples] for key in dict.fromkeys(k for s in samples for k in s)}
    prompts, texts = arguments.pop("prompt"), arguments.pop("completion")
    completions = [messages_of(text) if isinstance(prompts[i], list) else text for i, text in enumerate(texts)]
    return {**arguments, "prompts": prompts, "completions": completions}


def reward_of(function: Function, value: Any) -> float | None:
    """NumPy's and PyTorch's scalars count as numbers, and NaN as None."""
    if value is None:
        return None
    try:
        reward = math.inf if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        reward = math.inf
    if abs(reward) > LARGEST_FP32:
        raise UserError(f"{function.path} gave the reward {reprlib.repr(value)}. Each must be a finite number or None.")
    return None if math.isnan(reward) else reward


def rewards_of(function: Function, result: Any, count: int) -> list[float | None]:
    advice = "It must return a list with a number or None for each completion."
    if not isinstance(result, Iterable) or isinstance(result, (str, bytes, Mapping)):
        raise UserError(f"{function.path} returned {reprlib.repr(result)}. {advice}")
    with blamed(f"{function.path} raised"):
        values = list(result)
    if len(values) != count:
        raise UserError(f"{function.path} returned {len(values)} rewards for {count} completions. {advice}")
    return [reward_of(function, value) for value in values]


def score(
    functions: list[Function], samples: list[dict[str, Any]], state: TrainerState, **more: Any
) -> Awaitable[list[dict[str, Any]]]:
    """Runs the plain functions now, in turn, and the async ones at once when the result is awaited.

    Each sample's answer has its rewards by name, and under "preftune" what was logged, as `metrics` and `columns`.
    """
    log = Log(len(samples))
    arguments = arguments_of(samples)
    arguments.update(more, trainer_state=state, log_extra=log.log_extra, log_metric=log.log_metric)
    pending = [begin(function.path, functools.partial(function.call, **arguments)) for function in functions]

    async def finish() -> list[dict[str, Any]]:
        answers: list[dict[str, Any]] = [{} for _ in samples]
        for name, function, result in zip(names_of(functions), functions, await settled(together(pending))):
            for answer, reward in zip(answers, rewards_of(function, result, len(samples))):
                answer[name] = reward
        return [{**answer, KEY: log.of_sample(index)} for index, answer in enumerate(answers)]

    return finish()
