#!/usr/bin/env python3
"""An example of a reward program, which prefers short answers that end as a sentence does.

    reward_command: python3 inputs/brevity_reward.py

Each line of the input is a JSON object: `prompt` as the data set has it, `completion` as text, and the row's other
columns. This program uses one such column, `answer`, where a row has it.
"""

from __future__ import annotations

import json
import sys

WORDS_FOR_FREE = 20


def reward(completion: str, answer: str | None) -> float:
    words = len(completion.split())
    if words == 0:
        return -1.0
    brevity = min(1.0, WORDS_FOR_FREE / words)
    finished = completion.rstrip().endswith((".", "!", "?"))
    correct = answer is not None and answer.casefold() in completion.casefold()
    return brevity + 0.5 * finished + 1.0 * correct


def main() -> None:
    for line in sys.stdin:
        sample = json.loads(line)
        answer = sample.get("answer")
        # Without the flush the number would stay in a buffer, and the job would wait for it.
        print(reward(sample["completion"], None if answer is None else str(answer)), flush=True)


if __name__ == "__main__":
    main()
