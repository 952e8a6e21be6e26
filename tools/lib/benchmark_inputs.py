"""Writes what both sides of tools/benchmark train on: FOLDER/model, with random weights, and FOLDER/pairs.jsonl."""

import argparse
import json
import random
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from statistics import NormalDist

import torch
import transformers

Messages = list[dict[str, str]]
Pair = dict[str, Messages]

# Octiles of the lengths in tokens, from the shortest to the longest, over those of 1,000 UltraFeedback pairs that fit
# 1,024 tokens. The two answers of a pair have nearly one distribution, and their lengths correlate.
PROMPT_LENGTHS = (4, 13, 21, 39, 74, 109, 174, 317, 915)
ANSWER_LENGTHS = (1, 23, 55, 106, 190, 288, 400, 520, 960)
ANSWER_CORRELATION = 0.6
# Each is one token, with the space before it.
WORDS = ("the", "of", "and", "water", "light", "small", "model", "house", "runs", "over", "green", "time", "with")


def text_at(quantile: float, octiles: tuple[int, ...], generator: random.Random) -> str:
    octile, fraction = divmod(quantile * 8, 1)
    low, high = octiles[int(octile)], octiles[int(octile) + 1]
    if octile == 7:
        fraction **= 2  # The top octile is a thinning tail.
    return " ".join(generator.choices(WORDS, k=round(low + fraction * (high - low))))


def generated_pairs() -> Iterator[Pair]:
    generator = random.Random(0)
    while True:
        first = generator.gauss(0, 1)
        second = ANSWER_CORRELATION * first + (1 - ANSWER_CORRELATION**2) ** 0.5 * generator.gauss(0, 1)
        chosen, rejected = (text_at(NormalDist().cdf(z), ANSWER_LENGTHS, generator) for z in (first, second))
        yield {
            "prompt": [{"role": "user", "content": text_at(generator.random(), PROMPT_LENGTHS, generator)}],
            "chosen": [{"role": "assistant", "content": chosen}],
            "rejected": [{"role": "assistant", "content": rejected}],
        }


def pairs_in(path: Path) -> Iterator[Pair]:
    with path.open(encoding="utf-8") as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
                chosen, rejected = row["chosen"], row["rejected"]
                prompt = row["prompt"] if isinstance(row.get("prompt"), list) else []
                pair = {"prompt": prompt + chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]}
            except (KeyError, TypeError, ValueError):
                sys.exit(f'{path}, line {number}: expected a JSON object with messages in "chosen" and "rejected"')
            yield pair


def select(pairs: Iterator[Pair], count: int, max_length: int, length: Callable[[Messages], int]) -> list[Pair]:
    """The first pairs that fit uncut. One token is kept free for the second EOS that TRL's ORPO appends."""
    fitting = (
        pair
        for pair in pairs
        if all(length(pair["prompt"] + pair[side]) < max_length for side in ("chosen", "rejected"))
    )
    selected = list(islice(fitting, count))
    if len(selected) < count:
        sys.exit(f"only {len(selected)} pairs fit {max_length} tokens: lower --pairs")
    return selected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--pairs", type=int, required=True)
    parser.add_argument("--max_length", type=int, required=True)
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)

    def length(messages: Messages, opens_answer: bool = False) -> int:
        return len(tokenizer.apply_chat_template(messages, add_generation_prompt=opens_answer, return_dict=False))

    source = pairs_in(arguments.data) if arguments.data else generated_pairs()
    pairs = select(source, arguments.pairs, arguments.max_length, length)
    (arguments.folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(arguments.model)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        arguments.folder / "model"
    )
    tokenizer.save_pretrained(arguments.folder / "model")

    sides = [[length(pair["prompt"] + pair[side]) for side in ("chosen", "rejected")] for pair in pairs]
    packed = sum(map(sum, sides)) - sum(length(pair["prompt"], opens_answer=True) for pair in pairs)
    print(f"{packed:,} tokens with each prompt counted once; {sum(2 * max(both) for both in sides):,} as padded pairs")


if __name__ == "__main__":
    main()
