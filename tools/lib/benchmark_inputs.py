"""Writes what both sides of tools/benchmark train on, and prints its sizes as JSON.

FOLDER gets model, reward-model, agent and each further shape, with random weights, and pairs, prompts,
long-prompt, rankings and unshared-rankings as .jsonl.
"""

import argparse
import importlib.resources
import json
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from statistics import NormalDist
from typing import Any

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
RANKING_PROMPT_LENGTH = 768
RANKING_REPLY_LENGTHS = (48, 64, 80, 60)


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
        sys.exit(f"only {len(selected)} pairs fit {max_length} tokens: lower --pairs or --steps")
    return selected


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_rankings(folder: Path, count: int) -> None:
    """The same texts twice. Only a row's prompt is shared, so in the second file that is the first word alone."""
    generator = random.Random(0)

    def words(length: int) -> str:
        return "".join(f" {word}" for word in generator.choices(WORDS, k=length))

    rows = [
        (words(1), words(RANKING_PROMPT_LENGTH - 1), [words(length) for length in RANKING_REPLY_LENGTHS])
        for _ in range(count)
    ]
    shared = ({"prompt": first + rest, "replies": replies} for first, rest, replies in rows)
    unshared = ({"prompt": first, "replies": [rest + reply for reply in replies]} for first, rest, replies in rows)
    write_lines(folder / "rankings.jsonl", shared)
    write_lines(folder / "unshared-rankings.jsonl", unshared)


def write_model(folder: Path, config: Any, tokenizer: Any) -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def write_agent(folder: Path, name: str) -> None:
    """A model that ends its turn as soon as it may, with Qwen2.5's template for tools.

    Every token's embedding has the same large first feature, which dominates the last hidden state. The end token's is
    larger, and the head is tied, so its logit leads by far.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = (importlib.resources.files("trl") / "chat_templates/qwen2_5.jinja").read_text()
    config = transformers.AutoConfig.from_pretrained(name, tie_word_embeddings=True)
    model = write_model(folder, config, tokenizer)
    embedding = model.get_input_embeddings().weight.data
    embedding[:, 0] = 8
    embedding[tokenizer.eos_token_id, 0] = 24
    model.save_pretrained(folder)


def write_models(folder: Path, name: str, tokenizer: Any) -> dict[str, int]:
    """Returns the sizes that decoding's limit follows from."""
    config = transformers.AutoConfig.from_pretrained(name)
    model = write_model(folder / "model", config, tokenizer)

    config.num_labels, config.pad_token_id = 1, tokenizer.pad_token_id
    classifier = transformers.AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16)
    classifier.save_pretrained(folder / "reward-model")
    tokenizer.save_pretrained(folder / "reward-model")

    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return {
        "matrix_weights": sum(part.weight.numel() for part in model.modules() if isinstance(part, torch.nn.Linear)),
        "query_values": config.num_hidden_layers * heads * head_size,
        "key_values": config.num_hidden_layers * getattr(config, "num_key_value_heads", heads) * head_size,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True)
    for count in ("--pairs", "--prompts", "--rankings", "--max_length", "--long_prompt"):
        parser.add_argument(count, type=int, required=True)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--shapes", nargs="*", type=Path, default=[], help="folders with a config.json")
    parser.add_argument("--agent", action="store_true")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)

    def length(messages: Messages, opens_answer: bool = False) -> int:
        return len(tokenizer.apply_chat_template(messages, add_generation_prompt=opens_answer, return_dict=False))

    def prompt_length(pair: Pair) -> int:
        return length(pair["prompt"], opens_answer=True)

    source = pairs_in(arguments.data) if arguments.data else generated_pairs()
    selected = select(source, max(arguments.pairs, arguments.prompts), arguments.max_length, length)
    pairs = selected[: arguments.pairs]
    # TRL pads a step's prompts to the longest, so it is given neighbours in length.
    prompts = sorted(selected[: arguments.prompts], key=prompt_length)
    write_lines(arguments.folder / "pairs.jsonl", pairs)
    write_lines(arguments.folder / "prompts.jsonl", ({"prompt": pair["prompt"]} for pair in prompts))
    long_prompt = "".join(f" {word}" for word in random.Random(0).choices(WORDS, k=arguments.long_prompt))
    write_lines(arguments.folder / "long-prompt.jsonl", [{"prompt": long_prompt}])
    write_rankings(arguments.folder, arguments.rankings)

    sides = [[length(pair["prompt"] + pair[side]) for side in ("chosen", "rejected")] for pair in pairs]
    sizes = {
        "packed_tokens": sum(map(sum, sides)) - sum(map(prompt_length, pairs)),
        "padded_tokens": sum(2 * max(both) for both in sides),
        "prompt_lengths": list(map(prompt_length, prompts)),
    }
    if arguments.agent:
        write_agent(arguments.folder / "agent", arguments.model)
    for shape in arguments.shapes:
        write_model(arguments.folder / shape.name, transformers.AutoConfig.from_pretrained(shape), tokenizer)
    print(json.dumps(sizes | write_models(arguments.folder, arguments.model, tokenizer)))


if __name__ == "__main__":
    main()
