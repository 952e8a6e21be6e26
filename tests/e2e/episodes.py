"""Small runs of several turns: a scripted environment, and tiny models whose tokens are whole tool calls."""

import json
import shlex
import sys

from harness import MODEL, PLAIN_TEMPLATE, RECIPE, command, copy_model, execute, write_lines
from online import recipe

# It answers from threads, after random delays, and so in any order. The expression in its first argument may replace
# the answer to a step: it sees the `request`, the `answer` and the episode's `turn`. It logs all that it reads.
ENVIRONMENT = """
import json, os, random, sys, threading, time
change, longest_delay = sys.argv[1], float(sys.argv[2])
worlds, turns, lock = {}, {}, threading.Lock()

def say(answer):
    with lock:
        print(answer if isinstance(answer, str) else json.dumps(answer), flush=True)

for line in sys.stdin:
    with open("requests.jsonl", "a") as log:
        log.write(line)
    request = json.loads(line)
    episode = request["id"]
    if request["type"] == "close":
        del worlds[episode]
        continue
    if request["type"] == "reset":
        worlds[episode], turns[episode] = request["seed"], 0
        answer = {"id": episode, "messages": [{"role": "user", "content": f"world {request['seed'] % 100}"}]}
    else:
        turn = turns[episode] = turns[episode] + 1
        key = sum(request["completion_ids"]) + worlds[episode]
        answer = {"id": episode, "reward": key % 4 / 4, "done": key % 5 == 0}
        answer["messages"] = [{"role": "tool", "content": "x" * (key % 7)}][: key % 3]
        answer = eval(change)
    if answer is not None:
        threading.Timer(random.uniform(0, longest_delay), say, [answer]).start()
"""
ROWS = [{"prompt": [{"role": "user", "content": word}], "size": len(word)} for word in ("a", "job", "rank", "of it")]


def environment(change="answer", delay=0.0):
    return shlex.join([sys.executable, "-S", "environment.py", change, str(delay)])


def episode_words(folder, /, name="train", output="run", objective="grpo", **options):
    """The command runs in `folder`."""
    (folder / "environment.py").write_text(ENVIRONMENT)
    own = {
        "dataset_name": write_lines(folder / "rows.jsonl", ROWS),
        "chat_template": PLAIN_TEMPLATE,
        "environment_command": environment(),
        "reward_command": None,
        "max_prompt_length": None,
        "max_reset_length": 24,
        "max_completion_length": 90,
        "max_turns": 4,
    }
    return command(name, output_dir=folder / output, **RECIPE | recipe(objective, **own | options))


def play(folder, /, status=0, **options):
    return execute(episode_words(folder, **options), status, cwd=folder)


def model_with_tokens(folder, plain=(), special=(), base=MODEL):
    """A tiny model whose tokenizer has these tokens in place of its merges. Returns their ids too."""
    copy_model(folder, base)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = {token: id_ for token, id_ in tokenizer["model"]["vocab"].items() if id_ < 259}
    ids = {}
    for text in (*plain, *special):
        ids[text] = len(vocabulary) + len(ids)
        tokenizer["added_tokens"].append(
            tokenizer["added_tokens"][0] | {"id": ids[text], "content": text, "special": text in special}
        )
    tokenizer["model"] |= {"vocab": vocabulary, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return ids
