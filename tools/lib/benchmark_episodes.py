"""The episodes of tools/benchmark's multi-turn work, and as a program their environment_command.

Every turn is answered with the same result of one tool, after the delay in seconds that the command line gives.
"""

import json
import sys
import threading
from typing import Any

TURNS = 4
TURN_TOKENS = 24  # With the end token.
RESULT = " ".join(["the water runs over the small green house"] * 3)
SCHEMA = {
    "type": "function",
    "function": {
        "name": "look",
        "description": "Looks around.",
        "parameters": {"type": "object", "properties": {}},
        "return": {"type": "string"},
    },
}


def look() -> str:
    """Looks around."""
    return RESULT


def reward_of(first_token: int) -> float:
    return first_token % 7 / 7


def main() -> None:
    delay = float(sys.argv[1])
    lock = threading.Lock()

    def say(answer: dict[str, Any]) -> None:
        with lock:
            print(json.dumps(answer), flush=True)

    for request in map(json.loads, sys.stdin):
        if request["type"] == "reset":
            say({"id": request["id"], "tools": [SCHEMA]})
        elif request["type"] == "step":
            answer = {"id": request["id"], "reward": reward_of(request["completion_ids"][0])}
            answer["messages"] = [{"role": "tool", "name": "look", "content": RESULT}]
            threading.Timer(delay, say, [answer]).start()


if __name__ == "__main__":
    main()
