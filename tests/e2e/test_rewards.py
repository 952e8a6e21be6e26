"""Reward models: training them, scoring with them, and what transformers and PEFT make of their folders."""

import json
import statistics
import sys

import pytest

from harness import (
    MODEL,
    MODELS,
    PAIRS,
    PLAIN_TEMPLATE,
    ROOT,
    assert_same_run,
    copy_model,
    evaluate,
    execute,
    merge,
    read_lines,
    read_weights,
    run,
    steps_of,
    the_error,
    train,
    write_lines,
)
from in_transformers import FAMILIES

REWARD_MODEL = MODELS / "llama-reward"
ROWS = read_lines(PAIRS)[:5]
RANKINGS = [
    {"prompt": row["prompt"], "replies": [row["chosen"], row["rejected"], " fast node", " slow"][: 2 + i % 3]}
    for i, row in enumerate(read_lines(PAIRS)[:9])
]
QUICK = {"objective": "reward", "max_steps": 2, "global_batch_size": 3, "max_length": 48}


def score(model, rows, scratch, **options):
    file = write_lines(scratch / "rows.jsonl", rows)
    done = run("score", model_name_or_path=model, dataset_name=file, device="cpu", precision="fp32", **options)
    return [json.loads(line) for line in done.stdout.splitlines()]


def rewards_of(model, scratch, **options):
    return [reward for line in score(model, ROWS, scratch, **options) for reward in line["rewards"]]


def same(rewards):
    return pytest.approx(rewards, rel=1e-4, abs=2e-5)


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def padded_with_its_end(folder, family="llama", spare_tokens=True, **config):
    """Without spare tokens it has, like GPT-2's tokenizer, no special token but its end token."""
    copy_model(folder, family, pad_token_id=1, **config)
    edit(folder / "tokenizer_config.json", pad_token="</s>")
    if not spare_tokens:
        edit(folder / "tokenizer_config.json", bos_token="</s>")
        added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
        edit(folder / "tokenizer.json", added_tokens=[added[1]], post_processor=None)
    return folder


def test_rankings_and_residual_dropout_are_the_same_on_every_layout(tmp_path):
    options = QUICK | {"dataset_name": write_lines(tmp_path / "rankings.jsonl", RANKINGS), "global_batch_size": 5}
    for name, dropout in (("plain", 0), ("dropped", 0.2)):
        for layout in ("1x1", "2x2"):
            done = train(tmp_path / name / layout, layout=layout, residual_dropout=dropout, **options)
            assert "a new one is drawn" in done.stderr
        assert_same_run(tmp_path / name / "2x2", tmp_path / name / "1x1")
    plain, dropped = (steps_of(tmp_path / name / "1x1")[0]["loss"] for name in ("plain", "dropped"))
    assert abs(plain - dropped) > 1e-3


def test_a_new_head_follows_the_seed_and_the_initializer_range(tmp_path):
    model = copy_model(tmp_path / "model", initializer_range=0.5)
    heads = []
    for seed in (1, 2):
        train(tmp_path / str(seed), model_name_or_path=model, seed=seed, learning_rate=0, **QUICK | {"max_steps": 1})
        heads.append(read_weights(tmp_path / str(seed))["score.weight"])
        assert statistics.pstdev(heads[-1]) == pytest.approx(0.5, rel=0.25)
    assert heads[0] != heads[1]


def test_score_gives_a_text_one_reward_in_any_shape_of_row_and_on_any_layout(tmp_path):
    prompt, good, bad = (ROWS[1][key] for key in ("prompt", "chosen", "rejected"))
    question, answer = {"role": "user", "content": prompt}, {"role": "assistant", "content": good}
    rows = [
        ROWS[1],
        {"prompt": prompt, "replies": [bad, bad, good] * 2, "scores": [0, 0, 1] * 2},
        {"prompt": prompt, "completion": good, "label": True},
        {"text": prompt + bad},
        {"question": prompt},
        {"messages": [question, answer]},
        {"prompt": [question], "completion": good},
    ]
    options = {"chat_template": PLAIN_TEMPLATE, "skip_bad_rows": True}
    first = None
    for layout in ("1x1", "3x1", "1x2"):
        lines = score(REWARD_MODEL, rows, tmp_path, layout=layout, **options)
        first = first or lines
        chosen, rejected = first[0]["rewards"]
        assert abs(chosen - rejected) > 1e-2
        assert [line["line"] for line in lines] == [1, 2, 3, 4, 5, 6, 7]
        assert lines[0]["rewards"] + lines[1]["rewards"] == same([chosen, rejected, *[rejected, rejected, chosen] * 2])
        assert [lines[i]["reward"] for i in (2, 3, 5, 6)] == same([chosen, rejected, *[first[5]["reward"]] * 2])
        assert "the row has question" in lines[4]["error"]
    done = run("score", status=2, model_name_or_path=REWARD_MODEL, dataset_name=tmp_path / "rows.jsonl")
    assert "rows.jsonl, line 5" in the_error(done)


def test_a_reward_adapter_is_continued_and_merged_with_its_head(tmp_path):
    tuned, base = tmp_path / "run", MODELS / "phi"
    train(tuned, model_name_or_path=base, use_peft=True, lora_task_type="seq_cls", **QUICK)
    config = json.loads((tuned / "adapter_config.json").read_text())
    assert (config["task_type"], config["modules_to_save"]) == ("SEQ_CLS", ["score"])
    rewards = rewards_of(tuned, tmp_path)
    margin = evaluate(objective="reward", model_name_or_path=tuned, dataset_name=tmp_path / "rows.jsonl")["eval_margin"]
    assert margin == same(statistics.mean(rewards[::2]) - statistics.mean(rewards[1::2]))

    train(tmp_path / "continued", model_name_or_path=base, lora_model_dir=tuned, learning_rate=0, seed=5, **QUICK)
    merge(tuned / "checkpoint-2", tmp_path / "adapter")
    assert read_weights(tmp_path / "continued") == read_weights(tmp_path / "adapter") == read_weights(tuned)
    for name, source in (("from-checkpoint", tuned / "checkpoint-2"), ("from-folder", tuned)):
        merge(source, tmp_path / name, "--merge_lora", "--save_dtype", "fp32")
        assert not any("lm_head" in tensor for tensor in read_weights(tmp_path / name))
        assert rewards_of(tmp_path / name, tmp_path) == same(rewards)
    assert "reward model" in the_error(run("generate", status=2, model_name_or_path=tuned, prompt="a"))


def test_a_model_without_the_head_that_a_job_needs_is_refused(tmp_path):
    def scoring(model, **options):
        return the_error(run("score", status=2, model_name_or_path=model, dataset_name=PAIRS, **options))

    assert "no reward head" in scoring(MODEL)
    assert "neither has its adapter" in scoring(MODEL, lora_model_dir=MODELS / "llama-adapter")
    assert "2 labels" in scoring(copy_model(tmp_path / "two", "llama-reward", without=["id2label", "label2id"]))
    done = train(tmp_path / "run", status=2, model_name_or_path=MODELS / "gpt_neox-reward")
    assert "no head that predicts tokens" in the_error(done)
    assert "seq_cls" in the_error(train(tmp_path / "run", status=2, use_peft=True, lora_task_type="seq_cls"))


def load(folder, **options):
    import torch
    from transformers import AutoModelForSequenceClassification

    options |= {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, **options)
    return model.requires_grad_(False), report


def tokenizer_of(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def their_rewards(model, folder, batched=True):
    texts = [row["prompt"] + row[side] + "</s>" for row in ROWS for side in ("chosen", "rejected")]
    tokenizer = tokenizer_of(folder)
    batches = [texts] if batched else [[text] for text in texts]
    inputs = [tokenizer(batch, padding=batched, return_tensors="pt") for batch in batches]
    return [reward for batch in inputs for reward in model(**batch).logits[:, 0].tolist()]


def assert_transformers_agrees(folder, rewards, batched=True):
    model, report = load(folder)
    assert not any(report.values()), report
    assert model.config.architectures == [type(model).__name__]
    assert model.config.pad_token_id == tokenizer_of(folder).pad_token_id
    assert their_rewards(model, folder, batched) == same(rewards)


@pytest.mark.peers
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_gives_the_same_rewards_though_the_input_pads_with_its_end(tmp_path, family):
    train(tmp_path / "run", model_name_or_path=padded_with_its_end(tmp_path / "model", family), **QUICK)
    assert_transformers_agrees(tmp_path / "run", rewards_of(tmp_path / "run", tmp_path))


@pytest.mark.peers
def test_a_model_with_nothing_to_pad_with_gains_a_token_if_its_embedding_is_trained(tmp_path):
    model = padded_with_its_end(tmp_path / "model", spare_tokens=False)
    train(tmp_path / "run", model_name_or_path=model, **QUICK)
    merge(tmp_path / "run/checkpoint-2", tmp_path / "merged")
    assert tokenizer_of(tmp_path / "merged").pad_token_id == 301
    assert_transformers_agrees(tmp_path / "merged", rewards_of(tmp_path / "run", tmp_path))

    assert "one text at a time" in train(tmp_path / "lora", model_name_or_path=model, use_peft=True, **QUICK).stderr
    merge(tmp_path / "lora", tmp_path / "sum", "--merge_lora", "--save_dtype", "fp32")
    assert_transformers_agrees(tmp_path / "sum", rewards_of(tmp_path / "lora", tmp_path), batched=False)


@pytest.mark.peers
@pytest.mark.parametrize(("family", "saved"), [("llama", "embed_tokens"), ("gpt_neox-reward", None)])
def test_peft_gives_the_same_rewards_and_its_own_copy_is_read(tmp_path, family, saved):
    from peft import PeftModel

    base, tuned = padded_with_its_end(tmp_path / "model", family), tmp_path / "run"
    train(tuned, layout="1x2", model_name_or_path=base, use_peft=True, lora_modules_to_save=saved, **QUICK)
    rewards = rewards_of(tuned, tmp_path)
    model = PeftModel.from_pretrained(load(base, num_labels=1, pad_token_id=tokenizer_of(tuned).pad_token_id)[0], tuned)
    assert their_rewards(model, tuned) == same(rewards)

    model.save_pretrained(tmp_path / "theirs")
    assert rewards_of(tmp_path / "theirs", tmp_path) == same(rewards)
    for name, source in (("from-checkpoint", tuned / "checkpoint-2"), ("from-theirs", tmp_path / "theirs")):
        merge(source, tmp_path / name, "--merge_lora", "--save_dtype", "fp32")
        assert_transformers_agrees(tmp_path / name, rewards)


@pytest.mark.peers
def test_an_open_assistant_model_scores_with_its_bias(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    plain = MODELS / "gpt_neox-reward"
    config = {"model_type": "gpt_neox_reward_model", "architectures": ["GPTNeoXRewardModel"], "pooling": "last"}
    model = copy_model(tmp_path / "model", plain.name, **config)
    weights = load_file(plain / "model.safetensors")
    weights |= {"out_proj.weight": weights["score.weight"], "out_proj.bias": torch.tensor([1.5])}
    del weights["score.weight"]
    save_file(weights, model / "model.safetensors")
    expected = [reward + 1.5 for reward in their_rewards(load(plain)[0], plain)]
    assert rewards_of(model, tmp_path, layout="1x2") == same(expected)

    train(tmp_path / "run", model_name_or_path=model, use_peft=True, **QUICK)
    merge(tmp_path / "run", tmp_path / "merged", "--merge_lora", "--save_dtype", "fp32")
    assert rewards_of(tmp_path / "merged", tmp_path) == same(rewards_of(tmp_path / "run", tmp_path))


def test_the_example_program_prefers_short_finished_and_correct_answers():
    completions = ["", "word " * 40, "It is Lyon", "It is Lyon.", "It is Paris."]
    lines = "".join(json.dumps({"prompt": "?", "answer": "paris", "completion": text}) + "\n" for text in completions)
    rewards = execute([sys.executable, ROOT / "inputs/brevity_reward.py"], stdin=lines).stdout.split()
    assert list(map(float, rewards)) == [-1, 0.5, 1, 1.5, 2.5]
