"""Loads a written folder in transformers, and compares what it means there."""

import statistics

import pytest

from harness import PAIRS, evaluate, read_lines, write_lines
from tiny_models import model_class

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gpt_neox", "phi", "mixtral"]
ROWS = read_lines(PAIRS)[:6]


def load(folder):
    import torch
    from transformers import AutoConfig, AutoTokenizer

    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(folder)


def tokens_of(folder, text):
    """By tokenizer.json as it stands: transformers replaces the tiny models' tokenizer by some families' own."""
    import torch
    from tokenizers import Tokenizer

    return torch.tensor(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids)


def assert_same_logprobs(model, folder, scratch):
    def logprob(prompt, answer):
        ids = tokens_of(folder, prompt + answer + "</s>")
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        return logprobs[len(tokens_of(folder, prompt)) - 1 :].sum().item()

    rows = write_lines(scratch / "rows", ROWS)
    ours = evaluate(objective="dpo", model_name_or_path=folder, ref_model_name_or_path=folder, dataset_name=rows)
    for side in ("chosen", "rejected"):
        theirs = statistics.mean(logprob(row["prompt"], row[side]) for row in ROWS)
        assert ours[f"eval_logps/{side}"] == pytest.approx(theirs, rel=2e-6)
