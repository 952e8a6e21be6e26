"""TRL's reward functions as a reward program: a line in and a line out for each sample.

The key "preftune" extends that protocol. In the first line of a batch it has the number of `samples`, which are read
before any is answered, and the `trainer_state`. A batch of no samples is one line, and asks only whether the functions
could be imported. In an answer it has what the functions logged, as `metrics` and `columns`, or else an `error`. A
`completion` whose reasoning has been set apart is an object with `reasoning_content` and `content`.
"""

from __future__ import annotations

import importlib
import json
import math
import reprlib
import statistics
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from preftune_bridge.callables import Caller, Function, UserError, blamed, import_function
from preftune_bridge.channel import Channel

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


def message_of(completion: Any) -> dict[str, str]:
    """From its text, or from its fields."""
    return {"role": "assistant", **({"content": completion} if isinstance(completion, str) else completion)}


def arguments_of(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """A list for each column, with None where a row lacks it."""
    arguments = {key: [sample.get(key) for sample in samples] for key in dict.fromkeys(k for s in samples for k in s)}
    prompts, texts = arguments.pop("prompt"), arguments.pop("completion")
    completions = [[message_of(text)] if isinstance(prompts[i], list) else text for i, text in enumerate(texts)]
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
    caller: Caller, functions: list[Function], samples: list[dict[str, Any]], state: TrainerState
) -> list[dict[str, Any]]:
    log = Log(len(samples))
    arguments = arguments_of(samples)
    arguments.update(trainer_state=state, log_extra=log.log_extra, log_metric=log.log_metric)
    results = caller.call_all(functions, arguments)
    answers: list[dict[str, Any]] = [{} for _ in samples]
    for place, name in enumerate(names_of(functions)):
        for index, reward in enumerate(rewards_of(functions[place], results[place], len(samples))):
            answers[index][name] = reward
    return [{**answer, KEY: log.of_sample(index)} for index, answer in enumerate(answers)]


def serve(channel: Channel, paths: list[str]) -> None:
    caller = Caller()
    functions: list[Function] = []
    while (first := channel.receive()) is not None:
        batch = first.pop(KEY, {})
        count = batch.get("samples", 1)
        samples = [first]
        while len(samples) < count:
            if (sample := channel.receive()) is None:
                return
            samples.append(sample)
        try:
            functions = functions or [import_reward(path) for path in paths]
            state = TrainerState(**batch.get("trainer_state", {}))
            channel.send(*(score(caller, functions, samples, state) if count > 0 else [{}]))
        except UserError as error:
            channel.send({KEY: {"error": str(error).encode(errors="replace").decode()}})
            sys.exit(1)
