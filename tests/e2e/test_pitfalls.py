"""Ways in which preference tuning goes wrong, where no test of a single feature follows the whole case."""

import json
import math
import struct

import pytest

from harness import (
    MODEL,
    MODELS,
    PAIRS,
    UNPAIRED,
    assert_same_run,
    copy_model,
    merge,
    read_lines,
    read_weights,
    run,
    steps_of,
    the_error,
    train,
    write_lines,
)
from in_transformers import load
from online import samples_of, tune
from rows import data, dump, turns

START, END, VOCABULARY = 0, 1, 301
PAIR = {"prompt": turns("why"), "chosen": "good", "rejected": "bad"}


def json_in(path):
    return json.loads(path.read_text())


def shown(rows, **options):
    """The texts of the first row, as the model sees them."""
    lines = data(rows, **options).stdout.split("\n\n")[0].splitlines()
    return [json.loads(line[line.index('"') :]) for line in lines if '"' in line]


def test_a_history_with_a_tool_call_reaches_the_template_whole_or_is_refused_by_role(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    history = [*turns("a", "b", "c"), call, {"role": "tool", "name": "f", "content": "7"}]
    sides = {side: [*history, {"role": "assistant", "content": PAIR[side]}] for side in ("chosen", "rejected")}
    rows = write_lines(tmp_path / "rows", [sides])
    template = "{% for m in messages %}{{ m.name }}{{ m.content or m.tool_calls[0].function.name }}</s>{% endfor %}"
    assert shown(rows, chat_template=template) == ["a</s>b</s>c</s>f</s>f7</s>", "good</s>", "bad</s>"]
    deaf = template.replace("in messages", "in messages if m.role != 'tool'")
    message = the_error(data(rows, chat_template=deaf, status=2))
    assert "rows, line 1" in message and '"tool"' in message


def test_a_start_token_that_template_and_tokenizer_both_write_comes_once(tmp_path):
    assert dump(PAIRS)[0]["prompt_ids"][0] == START
    (row,) = dump(write_lines(tmp_path / "rows", [PAIR]), chat_template="mistral")
    for side in ("chosen_ids", "rejected_ids"):
        assert [at for at, token in enumerate(row["prompt_ids"] + row[side]) if token == START] == [0]


def test_reasoning_that_a_template_rewrites_or_opens_is_all_trained(tmp_path):
    rows = write_lines(tmp_path / "rows", [PAIR | {"chosen": "<think>fast</think>good"}])
    prompt, chosen, rejected = shown(rows, chat_template="qwen3")
    assert prompt.endswith("assistant\n")
    assert (chosen, rejected) == tuple(
        f"<think>\n{a}\n</think>\n\n{b}<|im_end|>\n" for a, b in (("fast", "good"), ("", "bad"))
    )


def test_generated_answers_are_trained_as_sampled_though_their_text_would_encode_otherwise(tmp_path):
    # Random bytes decode to replacement characters of three tokens each, so encoding them again would show.
    tune(tmp_path, "ppo", min_new_tokens=8, max_steps=1, num_ppo_epochs=1, num_mini_batches=1, temperature=5)
    assert any("\ufffd" in sample["completion"] for sample in samples_of(tmp_path))
    (step,) = steps_of(tmp_path)
    assert (step["completions/mean_length"], step["val/ratio"]) == (8, pytest.approx(1))


def test_each_answer_is_cut_on_its_own_budget_and_the_cuts_are_counted(tmp_path):
    long_answer = {"prompt": "7" * 4, "chosen": "88", "rejected": "9" * 99}
    rows = write_lines(tmp_path / "rows", [long_answer, {"prompt": "7" * 39, "chosen": "88", "rejected": "9"}])
    assert [[len(ids) for ids in row.values()] for row in dump(rows, max_length=32)] == [[5, 3, 27], [29, 3, 2]]
    assert "the prompt of 1 row, a completion of 1 row" in data(rows, max_length=32).stderr


def test_a_base_model_gains_the_templates_tokens_and_stops_at_its_end_of_turn(tmp_path):
    options = {"dataset_name": write_lines(tmp_path / "rows", [PAIR]), "global_batch_size": 1}
    quick = {"max_steps": 25, "adam_epsilon": 1e-8, "learning_rate": 5e-3}
    done = train(tmp_path / "run", chat_template="chatml", **options | quick)
    assert "<|im_end|> <|im_start|> added" in done.stderr
    assert json_in(tmp_path / "run/config.json")["vocab_size"] == VOCABULARY + 2
    assert json_in(tmp_path / "run/generation_config.json")["eos_token_id"] == [END, VOCABULARY]
    assert json_in(tmp_path / "run/tokenizer_config.json")["eos_token"] == "<|im_end|>"
    assert dump(tmp_path / "rows", model_name_or_path=tmp_path / "run") == dump(
        tmp_path / "rows", chat_template="chatml"
    )
    answer = run("generate", model_name_or_path=tmp_path / "run", stdin=json.dumps(PAIR), temperature=0, device="cpu")
    assert json.loads(answer.stdout)["completion"] == "good"
    assert json.loads(answer.stdout)["completion_ids"][-1] == VOCABULARY


def test_a_frozen_embedding_ends_answers_with_the_token_that_it_has(tmp_path):
    rows = write_lines(tmp_path / "rows", [PAIR])
    assert shown(rows, chat_template="chatml", use_peft=True)[1] == "good<|im_end|></s>\n"
    assert "stay plain text" in data(rows, chat_template="chatml", use_peft=True).stderr
    unclosed = "{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"
    assert shown(rows, chat_template=unclosed)[1] == "good<|im_end|></s>"
    remedy = 'set special_tokens: {eos_token: "<|im_end|>"}'
    assert remedy in data(rows, chat_template=unclosed).stderr
    assert remedy not in data(rows, chat_template=unclosed, special_tokens='{eos_token: "<|im_end|>"}').stderr


@pytest.mark.peers
@pytest.mark.parametrize("options", [{}, {"use_peft": True, "lora_modules_to_save": "embed_tokens,lm_head"}])
def test_a_tied_model_that_gained_tokens_has_the_same_logits_in_transformers(tmp_path, options):
    import torch

    rows = write_lines(tmp_path / "rows", [PAIR])
    train(
        tmp_path / "run", chat_template="chatml", dataset_name=rows, eval_dataset_name=rows, objective="cpo", **options
    )
    merge(tmp_path / "run/checkpoint-3", tmp_path / "out", "--save_dtype", "fp32", *["--merge_lora"] * bool(options))
    model, tokenizer = load(tmp_path / "out")
    assert model.config.tie_word_embeddings == (not options)
    assert (len(tokenizer), tokenizer.eos_token) == (model.config.vocab_size, "<|im_end|>")
    ids = torch.tensor(tokenizer.apply_chat_template(turns("why", "good"))["input_ids"])
    (row,) = dump(rows, chat_template="chatml")
    assert ids.tolist() == row["prompt_ids"] + row["chosen_ids"]
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[-len(row["chosen_ids"]) :]
    trained = read_lines(tmp_path / "run/metrics.jsonl")[-1]["eval_logps/chosen"]
    assert trained == pytest.approx(logprobs.sum().item(), rel=1e-5)


def test_a_step_that_is_not_finite_on_one_rank_leaves_weights_and_moments_untouched(tmp_path):
    model = copy_model(tmp_path / "model", "gpt_neox")
    raw = bytearray((model / "model.safetensors").read_bytes())
    start = 8 + struct.unpack_from("<Q", raw)[0]
    embedding = json.loads(raw[8:start])["gpt_neox.embed_in.weight"]
    spoilt = json_in(model / "tokenizer.json")["model"]["vocab"]["7"]
    struct.pack_into("<H", raw, start + embedding["data_offsets"][0] + 2 * spoilt * embedding["shape"][1], 0x7FC0)
    (model / "model.safetensors").write_bytes(raw)
    sound = {"prompt": "why:", "chosen": " good", "rejected": " bad"}
    options = {"model_name_or_path": model, "layout": "2x1", "use_peft": True, "lr_scheduler_type": "constant"}
    options |= {"shuffle": False, "global_batch_size": 2}
    rows = write_lines(tmp_path / "rows", [sound] * 3 + [sound | {"prompt": "7"}] + [sound] * 2)
    assert "step 2 is skipped" in train(tmp_path / "spoilt", dataset_name=rows, **options).stderr
    assert [step["loss"] is None for step in steps_of(tmp_path / "spoilt")] == [False, True, False]
    train(tmp_path / "sound", dataset_name=write_lines(tmp_path / "rows", [sound] * 4), max_steps=2, **options)
    assert read_weights(tmp_path / "spoilt") == read_weights(tmp_path / "sound")


def test_kto_takes_one_class_in_a_batch_or_on_a_rank_and_warns_of_imbalance(tmp_path):
    rows = read_lines(UNPAIRED)[:8]
    rows = write_lines(tmp_path / "rows", [row | {"label": i < 7} for i, row in enumerate(rows)])
    options = {"objective": "kto", "dataset_name": rows, "shuffle": False, "global_batch_size": 2, "max_steps": 4}
    done = train(tmp_path / "run", layout="2x1", max_length=32, **options)
    assert "desirable_weight" in done.stderr
    steps = steps_of(tmp_path / "run")
    assert all(math.isfinite(step["loss"]) and math.isfinite(step["grad_norm"]) for step in steps)
    assert ["rewards/rejected" in step for step in steps] == [False, False, False, True]


def test_a_hundred_tiny_updates_in_bf16_track_fp32_across_a_checkpoint(tmp_path):
    tiny = {"adam_epsilon": 1e-8, "learning_rate": 5e-7, "max_length": 8, "global_batch_size": 2, "max_steps": 100}
    train(tmp_path / "start", **tiny | {"learning_rate": 0, "max_steps": 1})
    train(tmp_path / "fp32", **tiny)
    train(tmp_path / "half", precision="bf16", save_steps=50, **tiny)
    train(tmp_path / "bf16", precision="bf16", resume_from_checkpoint=tmp_path / "half/checkpoint-50", **tiny)
    name = "model.layers.0.mlp.up_proj.weight"
    start, exact, rounded = (read_weights(tmp_path / folder)[name] for folder in ("start", "fp32", "bf16"))
    assert math.dist(rounded, exact) < 0.1 * math.dist(exact, start)


def test_one_global_batch_gives_one_update_however_it_is_divided(tmp_path):
    def divided(name, rows, accumulation, **layout):
        batch = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation}
        train(tmp_path / name, global_batch_size=None, max_steps=2, **batch | layout)
        return tmp_path / name

    whole = divided("whole", 8, 1)
    assert_same_run(divided("accumulated", 2, 4), whole)
    assert_same_run(divided("ranks", 4, 1, layout="2x1"), whole)


def test_the_reference_of_a_continued_adapter_includes_it_and_the_log_says_so(tmp_path):
    adapter = {"objective": "dpo", "lora_model_dir": MODELS / "llama-adapter", "max_steps": 1, "max_length": 32}
    log = train(tmp_path / "own", **adapter).stderr
    assert any(line.startswith("reference") and "adapter" in line for line in log.splitlines())
    assert steps_of(tmp_path / "own")[0]["loss"] == pytest.approx(math.log(2), abs=1e-12)
    train(tmp_path / "bare", ref_model_name_or_path=MODEL, **adapter)
    assert steps_of(tmp_path / "bare")[0]["loss"] != pytest.approx(math.log(2), abs=1e-3)


def test_a_reward_is_read_at_the_last_token_though_padding_ends_earlier_turns(tmp_path):
    padded = copy_model(tmp_path / "padded", "llama-reward", pad_token_id=END)
    rows = write_lines(tmp_path / "rows", [{"text": f"why</s>{last}"} for last in ("good", "bad")])
    scores = [
        run("score", model_name_or_path=model, dataset_name=rows).stdout for model in (padded, MODELS / "llama-reward")
    ]
    assert scores[0] == scores[1]
    assert len({json.loads(line)["reward"] for line in scores[0].splitlines()}) == 2


def test_rollouts_ignore_the_models_own_sampling_settings(tmp_path):
    narrow = copy_model(tmp_path / "narrow")
    settings = {"do_sample": True, "top_k": 1, "top_p": 0.1, "temperature": 0.1, "min_new_tokens": 7}
    (narrow / "generation_config.json").write_text(json.dumps(json_in(narrow / "generation_config.json") | settings))
    for name, model in (("own", narrow), ("plain", MODEL)):
        tune(tmp_path / name, "ppo", model_name_or_path=model, max_steps=1)
    assert samples_of(tmp_path / "own") == samples_of(tmp_path / "plain") != []


def test_a_merge_says_which_base_it_starts_from(tmp_path):
    train(tmp_path / "run", use_peft=True, load_in_4bit=True, max_steps=1, max_length=16)
    assert "dequantized" in merge(tmp_path / "run/checkpoint-1", tmp_path / "out", "--merge_lora").stderr


@pytest.mark.parametrize("ranks", [2, pytest.param(6, marks=pytest.mark.slow)])
def test_a_run_that_stopped_mid_epoch_on_four_ranks_goes_on_with_others(tmp_path, ranks):
    options = {"max_steps": 6, "max_length": 24, "warmup_steps": 3, "save_steps": 2}
    train(tmp_path / "four", layout="4x1", **options)
    train(tmp_path / "resumed", layout=f"{ranks}x1", resume_from_checkpoint=tmp_path / "four/checkpoint-2", **options)
    assert_same_run(tmp_path / "resumed", tmp_path / "four", first_step=3)


def test_memory_does_not_grow_with_the_held_out_rows_and_an_evaluation_that_cannot_fit_is_refused(tmp_path):
    row = {"prompt": "7" * 20, "chosen": "8" * 40, "rejected": "9" * 40}
    options = {"dataset_name": write_lines(tmp_path / "rows", [row]), "global_batch_size": 1, "max_steps": 2}
    options |= {"eval_steps": 1, "per_device_eval_batch_size": 1}
    last = {}
    for count in (2, 40):
        train(tmp_path / f"run{count}", eval_dataset_name=write_lines(tmp_path / f"{count}", [row] * count), **options)
        last[count] = [line for line in read_lines(tmp_path / f"run{count}/metrics.jsonl") if "loss" in line][-1]
    assert last[2]["peak_memory_bytes"] == last[40]["peak_memory_bytes"]
    options |= {"device_memory": f"{last[2]['reserved_memory_bytes'] * 2}B", "max_length": 4096}
    train(tmp_path / "fits", eval_dataset_name=tmp_path / "2", **options)
    long = write_lines(tmp_path / "long", [row | {"chosen": "8" * 4000, "rejected": "9" * 4000}])
    assert "does not fit" in the_error(train(tmp_path / "none", eval_dataset_name=long, status=2, **options))
    assert not (tmp_path / "none").exists()
