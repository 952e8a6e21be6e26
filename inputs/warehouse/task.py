#!/usr/bin/env python3
"""A task that only a tool can solve: questions about a warehouse whose figures are hashes.

The tools and the reward of inputs/warehouse/grpo.yaml are here. Run as a program, it writes the rows to the folder that
it is given. The demonstrations for SFT show only the form of a call: they pick their tool at random, and so are wrong
four times in five. Which tool answers which question is left to GRPO.
"""

from __future__ import annotations

import itertools
import json
import random
import re
import sys
import zlib
from pathlib import Path
from typing import Any

COLOURS = ("red", "green", "blue", "black", "white", "yellow", "small", "large", "old", "new", "round", "steel")
THINGS = ("lamp", "chair", "table", "kettle", "clock", "mirror", "basket", "ladder", "pillow", "bottle", "drum", "rope")
QUESTIONS = {
    "price": ("How much does the {} cost?", "What would I pay for the {}?", "How expensive is the {}?"),
    "stock": ("How many of the {} are left?", "How many of the {} do we have?", "Count the {} for me."),
    "weight": ("How heavy is the {}?", "What does the {} weigh?", "How many grams is the {}?"),
    "shelf": ("Where is the {}?", "Where can I find the {}?", "Where do we keep the {}?"),
    "year": ("When was the {} made?", "When did we get the {}?", "Since when have we had the {}?"),
}


def look_up(figure: str, item: str) -> int:
    return 100 + zlib.crc32(f"{figure} of {item}".encode()) % 900


def price(item: str) -> int:
    """Its price.

    Args:
        item: The item's name.
    """
    return look_up("price", item)


def stock(item: str) -> int:
    """Its quantity.

    Args:
        item: The item's name.
    """
    return look_up("stock", item)


def weight(item: str) -> int:
    """Its weight.

    Args:
        item: The item's name.
    """
    return look_up("weight", item)


def shelf(item: str) -> int:
    """Its place.

    Args:
        item: The item's name.
    """
    return look_up("shelf", item)


def year(item: str) -> int:
    """Its date.

    Args:
        item: The item's name.
    """
    return look_up("year", item)


def correct(completions: list[list[dict[str, Any]]], answer: list[int], **_: Any) -> list[float]:
    """1 if the model's last turn has the right number, and no other."""
    said = (re.findall(r"[0-9]+", messages[-1]["content"]) for messages in completions)
    return [float(numbers == [str(right)]) for numbers, right in zip(said, answer, strict=True)]


def question(item: str, figure: str, generator: random.Random) -> dict[str, Any]:
    text = generator.choice(QUESTIONS[figure]).format(item)
    return {"prompt": [{"role": "user", "content": text}], "answer": look_up(figure, item)}


def demonstration(item: str, generator: random.Random) -> dict[str, Any]:
    tools = (price, stock, weight, shelf, year)
    tool = generator.choice(tools)
    call = {"type": "function", "function": {"name": tool.__name__, "arguments": {"item": item}}}
    parameters = {"type": "object", "properties": {"item": {"type": "string"}}}
    summaries = {one.__name__: str(one.__doc__).splitlines()[0] for one in tools}
    return {
        "messages": [
            *question(item, generator.choice(list(QUESTIONS)), generator)["prompt"],
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": tool.__name__, "content": str(tool(item))},
            {"role": "assistant", "content": f"{tool(item)}."},
        ],
        "tools": [
            {"type": "function", "function": {"name": name, "description": summary, "parameters": parameters}}
            for name, summary in summaries.items()
        ],
    }


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} FOLDER")
    generator = random.Random(0)
    items = [" ".join(words) for words in itertools.product(COLOURS, THINGS)]
    generator.shuffle(items)
    held_out, known = items[:12], items[12:]
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in {
        "demonstrations": [demonstration(item, generator) for item in known * 3],
        "train": [question(item, figure, generator) for item in known for figure in QUESTIONS],
        "held-out": [question(item, figure, generator) for item in held_out for figure in QUESTIONS],
    }.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
