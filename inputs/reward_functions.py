"""Examples of reward functions, as TRL takes them too.

    reward_funcs: [inputs.reward_functions.brevity, inputs.reward_functions.correctness]

Each gets a list for each of `prompts`, `completions`, `completion_ids` and the rows' other columns, and returns a list.
"""

from __future__ import annotations

from typing import Any

TOKENS_FOR_FREE = 24


def text_of(completion: str | list[dict[str, str]]) -> str:
    """A completion is a list of one message where its prompt is a list of messages."""
    return completion if isinstance(completion, str) else completion[0]["content"]


def brevity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [min(1.0, TOKENS_FOR_FREE / len(ids)) for ids in completion_ids]


def ends_a_sentence(completions: list[Any], **_: Any) -> list[float]:
    return [float(text_of(completion).rstrip().endswith((".", "!", "?"))) for completion in completions]


async def correctness(completions: list[Any], answer: list[Any] | None = None, **_: Any) -> list[float | None]:
    """None for a row that has no `answer`. It is async as a function that asks a judge over the network would be."""
    rewards: list[float | None] = [None] * len(completions)
    for index, expected in enumerate(answer or []):
        if expected is not None:
            rewards[index] = float(str(expected).casefold() in text_of(completions[index]).casefold())
    return rewards
