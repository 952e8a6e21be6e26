"""What preftune writes loads in transformers, and means the same there."""

import json
import statistics

import pytest

from harness import PAIRS, copy_model, evaluate, merge, read_lines, run, train, write_lines

pytestmark = pytest.mark.peers

SHAPES = {
    "pretrained": None,
    "biases-untied-gelu": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": False,
        "hidden_act": "gelu",
    },
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 3.0}},
    "yarn": {
        "hidden_act": "gelu_pytorch_tanh",
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
}


def load(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(folder)


def answer_logprob(model, tokenizer, prompt, answer):
    import torch

    start = len(tokenizer(prompt).input_ids)
    ids = torch.tensor(tokenizer(prompt + answer + tokenizer.eos_token).input_ids)
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return logprobs[start - 1 :].sum().item()


@pytest.mark.parametrize("shape", SHAPES)
def test_transformers_gets_the_same_log_probabilities(tmp_path, shape):
    options = {}
    if SHAPES[shape]:
        model = copy_model(tmp_path / "model", initializer_range=0.1, **SHAPES[shape])
        options = {"model_name_or_path": model, "random_init": True}
    train(tmp_path / "run", layout="2x2", adam_epsilon=1e-8, save_dtype=None, **options)
    merge(tmp_path / "run/checkpoint-3", tmp_path / "merged", "--save_dtype", "fp16")
    rows = read_lines(PAIRS)[:8]
    for folder in (tmp_path / "run", tmp_path / "merged"):
        ours = evaluate(objective="dpo", model_name_or_path=folder, dataset_name=write_lines(tmp_path / "rows", rows))
        model, tokenizer = load(folder)
        for side in ("chosen", "rejected"):
            theirs = statistics.mean(answer_logprob(model, tokenizer, row["prompt"], row[side]) for row in rows)
            assert ours[f"eval_logps/{side}"] == pytest.approx(theirs, rel=2e-6)


def test_transformers_generates_the_same_tokens(tmp_path):
    train(tmp_path)
    model, tokenizer = load(tmp_path)
    prompts = [row["prompt"] for row in read_lines(PAIRS)[:4]]
    lines = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    options = {"model_name_or_path": tmp_path, "precision": "fp32", "do_sample": False, "max_new_tokens": 20}
    for prompt, line in zip(prompts, run("generate", stdin=lines, **options).stdout.splitlines(), strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        theirs = model.generate(ids, do_sample=False, max_new_tokens=20)[0, ids.shape[1] :]
        assert json.loads(line)["completion_ids"] == theirs.tolist()
