#!/usr/bin/env python3
"""An example of an environment program, in which the model guesses a number and is told "higher" or "lower".

    environment_command: python3 inputs/guessing_environment.py

Each line of the input is a JSON object with an episode's `id` and a `type`. Many episodes are open at once.
"""

from __future__ import annotations

import json
import random
import re
import sys
from typing import Any

LARGEST = 20


def say(text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]}


def judge(completion: str, secret: int) -> dict[str, Any]:
    numbers = re.findall(r"\b[0-9]{1,9}\b", completion)
    if not numbers:
        return say("Answer with a number.")
    guess = int(numbers[-1])
    if guess == secret:
        return {"reward": 1, "done": True}
    return say("higher" if guess < secret else "lower")


def main() -> None:
    secrets: dict[int, int] = {}
    for line in sys.stdin:
        request = json.loads(line)
        episode = request["id"]
        if request["type"] == "reset":
            # A group's episodes have the same seed, and so the same number.
            secrets[episode] = random.Random(request["seed"]).randint(1, LARGEST)
            answer = say(f"Guess my number. It is between 1 and {LARGEST}.")
        elif request["type"] == "step":
            answer = judge(request["completion"], secrets[episode])
        else:
            secrets.pop(episode, None)
            continue
        # Without the flush the answer would stay in a buffer, and the job would wait for it.
        print(json.dumps({"id": episode, **answer}), flush=True)


if __name__ == "__main__":
    main()
