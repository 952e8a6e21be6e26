"""Every shape of row, as `preftune data` shows it."""

import json
import math
import shutil

import pytest

from harness import (
    COMPLETIONS,
    CONFORMANCE,
    MODEL,
    MODELS,
    PAIRS,
    PLAIN_TEMPLATE,
    UNPAIRED,
    read_lines,
    run,
    steps_of,
    the_error,
    train,
    write_lines,
)
from rows import data, dump, turns

MARKED_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role + ':\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + eos_token }}{% endgeneration %}{% else %}{{ m.content + '\n' }}{% endif %}"
    "{% endfor %}{{ 'assistant:\n' if add_generation_prompt }}"
)
ROWS = read_lines(PAIRS)
RANKING = {"prompt": "why:", "replies": [" good", " slow", " bad"]}


CHATS = [{"messages": turns(row["prompt"], row["chosen"], "why", row["rejected"])} for row in ROWS]


@pytest.mark.parametrize(
    ("objective", "row", "keys"),
    [
        ("dpo", ROWS[0], ["chosen_ids", "rejected_ids"]),
        ("reward", RANKING, ["replies_ids"]),
        ("kto", {"prompt": "why:", "completion": " bad", "label": False}, ["completion_ids", "label"]),
        ("sft", {"text": "the job"}, ["completion_ids", "loss_mask"]),
        ("grpo", {"prompt": "why:", "solution": 4}, []),
    ],
)
def test_without_an_objective_the_shape_is_detected(tmp_path, objective, row, keys):
    rows = write_lines(tmp_path / "rows", [row])
    (detected,) = dump(rows)
    assert list(detected) == ["prompt_ids", *keys]
    assert dump(rows, objective=objective) == [detected]


@pytest.mark.parametrize(
    ("objective", "row", "found", "takers"),
    [
        ("sft", ROWS[0], "a pair", "cpo, distill, dpo, grpo, kto, orpo, ppo, reward, rloo"),
        ("dpo", RANKING, "a ranking", "distill, grpo, ppo, reward, rloo"),
        ("dpo", read_lines(UNPAIRED)[0], "a labelled completion", "distill, grpo, kto, ppo, rloo, sft"),
        ("kto", read_lines(COMPLETIONS)[0], "a prompt with a completion", "distill, grpo, ppo, rloo, sft"),
        ("dpo", CHATS[0], "a conversation", "distill, grpo, ppo, rloo, sft"),
        ("ppo", {"text": "the job"}, "a text", "sft"),
    ],
)
def test_a_row_of_another_shape_names_the_objectives_that_take_it(tmp_path, objective, row, found, takers):
    message = the_error(data(write_lines(tmp_path / "rows", [row]), objective=objective, status=2))
    assert f"rows, line 1: this is {found}," in message
    assert f"take such a row: {takers}." in message
    assert ("dataset_columns: completion=chosen" in message) == (found == "a pair")


def test_pairs_and_rankings_do_not_mix_even_across_ranks(tmp_path):
    rows = write_lines(tmp_path / "rows", [ROWS[0], RANKING])
    message = the_error(data(rows, objective="reward", layout="2x1", status=2))
    assert "line 2: this is a ranking, but line 1 is a pair" in message


def test_ties_single_replies_and_identical_answers_are_reported(tmp_path):
    tied, single = RANKING | {"scores": [2, 1, 1]}, RANKING | {"replies": [" good"]}
    done = data(write_lines(tmp_path / "ranked", [RANKING, single, tied, single]), objective="reward")
    assert "ranked: 2 rows" in done.stderr
    assert "1 row has a tie between replies (line 3)" in done.stderr
    assert "2 rows have only one reply to rank, or none (lines 2, 4)" in done.stderr
    pair = {"prompt": "why:", "chosen": " good" * 9, "rejected": " bad"}
    changes = [{"rejected": " good" * 9}, {"rejected": " good" * 10}, {"score_chosen": 7, "score_rejected": 7.0}]
    done = data(write_lines(tmp_path / "pairs", [pair | change for change in changes]), objective="dpo", max_length=12)
    assert "pairs: 3 rows" in done.stderr
    assert "1 row has identical completions (line 1)" in done.stderr
    assert "1 row has completions that are identical after truncation (line 2)" in done.stderr
    assert "1 row has a tie between the two completions (line 3)" in done.stderr
    assert "only one reply" in the_error(data(write_lines(tmp_path / "none", [single]), status=2))


def test_trained_tokens_are_starred(tmp_path):
    rows = write_lines(tmp_path / "rows", [{"dialogue": turns("why", "good", "how", "fast")}])
    shown = data(rows, chat_template=PLAIN_TEMPLATE, dataset_text_field="dialogue", assistant_only_loss=True).stdout
    starred = [json.loads(line[line.index('"') :]) for line in shown.splitlines() if line[:1] == "*" and '"' in line]
    assert starred == ["good</s>", "fast</s>"]


def test_lengths_and_their_bias_are_reported(tmp_path):
    rows = [{"prompt": "7", "chosen": "8" * a, "rejected": "9" * b} for a, b in ((3, 1), (4, 1), (2, 2), (1, 29))]
    lines = [line.split() for line in data(write_lines(tmp_path / "rows", rows)).stdout.splitlines()]
    assert ["chosen", "2", "3", "5", "5"] in lines
    assert {int(line[0]): int(line[3]) for line in lines if line[1:2] == ["to"] and line[3] != "0"} == {
        5: 2,
        7: 1,
        31: 1,
    }
    assert "longer one in 2 of 4 pairs (50.0%), and the shorter in 1" in " ".join(lines[-1])


@pytest.mark.parametrize("good", [0, 1])
def test_every_bad_row_is_named(tmp_path, good):
    rows = write_lines(tmp_path / "rows", [{"chosen": 1, "rejected": ""}] * 15 + ROWS[:good])
    done = data(rows, status=2)
    assert "rows, line 1:" in the_error(done)
    assert all(f"rows, line {line}:" in done.stderr for line in range(1, 16))
    assert data(rows, dump=True, status=2).stdout == ""
    assert "rows, line 15:" in data(rows, skip_bad_rows=True, status=0 if good else 2).stderr


def test_tokenize_cuts_words_as_training_does(tmp_path):
    model, text = CONFORMANCE / "current/models/qwen3_5", "in 2024 cafe\u0301.\n\nThe"
    ids = json.loads(run("tokenize", stdin=json.dumps({"text": text}), tokenizer=model).stdout)["ids"]
    (row,) = dump(write_lines(tmp_path / "rows", [{"text": text}]), model_name_or_path=model, objective="sft")
    assert (row["prompt_ids"] + row["completion_ids"])[:-1] == ids


def test_further_special_tokens_may_stand_in_the_older_file_alone(tmp_path):
    shutil.copy(MODEL / "tokenizer.json", tmp_path)
    (tmp_path / "special_tokens_map.json").write_text('{"additional_special_tokens": ["<a>", {"content": "<b>"}]}')

    def count(config):
        (tmp_path / "tokenizer_config.json").write_text(config)
        return len(json.loads(run("tokenize", stdin='{"text": "<a><b>"}', tokenizer=tmp_path).stdout)["ids"])

    assert count('{"added_tokens_decoder": {}}') == count("{}") + 4


def test_an_empty_template_file_is_called_one(tmp_path):
    (tmp_path / "chat.jinja").write_text("\n")
    assert "chat.jinja is empty" in the_error(data(PAIRS, chat_template=tmp_path / "chat.jinja", status=2))


@pytest.mark.parametrize("mode", ["keep_end", "keep_start"])
@pytest.mark.parametrize("history", [[], ["old " * 40, "reply"]])
def test_truncation_keeps_a_system_message_that_the_template_has_no_role_for(tmp_path, mode, history):
    template = (
        "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
        "[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    row = {"system": "THE RULE", "prompt": turns(*history, "word " * 200), "chosen": "yes", "rejected": "no"}
    done = data(write_lines(tmp_path / "rows", [row]), chat_template=template, max_length=80, truncation_mode=mode)
    assert "truncated to max_length 80" in done.stderr
    assert "[user] THE RULE\\n\\n" in done.stdout and done.stdout.count("THE RULE") == 1
    assert "word" in done.stdout and "old" not in done.stdout


def test_a_form_is_announced_and_scored_as_its_turns_are(tmp_path):
    orca = write_lines(tmp_path / "orca", [{"system": "", "question": "why", "chosen": "good", "rejected": "bad"}])
    assert "read as Orca's pairs" in data(orca).stderr
    compared = {"question": {"full_text": "why"}, "answer_0": "good", "answer_1": "bad", "score_0": -1, "score_1": 1}
    rows = [*read_lines(orca), compared, {"prompt": turns("why"), "chosen": "good", "rejected": "bad"}]
    options = {"model_name_or_path": MODELS / "llama-reward", "chat_template": "mistral"}
    scores = run("score", dataset_name=write_lines(tmp_path / "rows", rows), **options).stdout
    *others, expected = (json.loads(line)["rewards"] for line in scores.splitlines())
    assert others == [pytest.approx(expected, abs=1e-4)] * 2
    swapped = run("score", dataset_name=orca, dataset_columns="chosen=rejected,rejected=chosen", **options).stdout
    assert json.loads(swapped)["rewards"] == pytest.approx(expected[::-1], abs=1e-4)


def test_a_named_reference_gains_the_tokens_that_a_template_adds(tmp_path):
    rows = write_lines(tmp_path / "rows", [{"prompt": turns("why"), "chosen": "good", "rejected": "bad"}])
    options = {"objective": "dpo", "chat_template": "gemma", "ref_model_name_or_path": MODEL, "max_steps": 1}
    train(tmp_path / "run", dataset_name=rows, global_batch_size=1, **options)
    assert steps_of(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2))


@pytest.mark.parametrize(("options", "length"), [({}, 2001), ({"max_length": 600}, 600), ({"max_prompt_length": 9}, 9)])
def test_the_longest_prompt_follows_the_recipe(tmp_path, options, length):
    (row,) = dump(write_lines(tmp_path / "rows", [{"prompt": "7" * 2000}]), objective="grpo", **options)
    assert len(row["prompt_ids"]) == length


def test_a_folder_gives_its_splits_in_order_on_any_ranks(tmp_path):
    write_lines(tmp_path / "train-00000-of-00002.jsonl", ROWS[:20])
    write_lines(tmp_path / "train-00001-of-00002.jsonl", ROWS[20:])
    write_lines(tmp_path / "dev.jsonl", ROWS[:3])
    assert dump(tmp_path, layout="3x1", objective="kto") == dump(PAIRS, objective="kto")
    assert "held out" not in data(tmp_path).stderr
    assert "dev.jsonl: 3 rows" in data(tmp_path, dataset_test_split="dev").stderr
    assert len(dump(tmp_path, dataset_train_split="dev")) == 3
    write_lines(tmp_path / "test.jsonl", ROWS[:1])
    assert "test.jsonl: 1 row," in data(tmp_path).stderr
    drawn = data(tmp_path, val_set_size=0.1).stderr
    assert ": 29 rows" in drawn
    assert ": 4 rows" in drawn


@pytest.mark.parametrize(
    "options",
    [
        {"eval_fraction": 0.1, "eval_dataset_name": PAIRS},
        {"eval_fraction": 0.1, "dataset_test_split": "dev"},
        {"dataset_test_split": "dev"},
        {"dataset_train_split": "dev"},
        {"max_replies": 1},
        {"objective": "dpo", "assistant_only_loss": True},
    ],
)
def test_keys_that_cannot_be_honoured_are_refused(options):
    message = the_error(data(PAIRS, status=2, **options))
    assert [key for key in options if key not in message] == []


def prepared_by_trl(name, rows, folder, model=MODEL, **config):
    import datasets
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = MARKED_TEMPLATE
    arguments = getattr(trl, f"{name}Config")(str(folder), use_cpu=True, bf16=False, report_to="none", **config)
    dataset = datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{name}Trainer")
    return list(trainer(str(model), args=arguments, train_dataset=dataset, processing_class=tokenizer).train_dataset)


def as_conversation(row):
    answers = {key: turns("", row[key])[1:] for key in ("chosen", "rejected", "completion") if key in row}
    return row | answers | {"prompt": turns(row["prompt"])}


@pytest.mark.peers
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (read_lines(COMPLETIONS), {}),
        (read_lines(COMPLETIONS), {"completion_only_loss": False}),
        ([as_conversation(row) for row in read_lines(COMPLETIONS)], {}),
        ([{"text": row["rejected"]} for row in ROWS], {"max_length": 20}),
        (CHATS, {}),
        (CHATS, {"assistant_only_loss": True, "max_length": 60}),
    ],
)
def test_sft_has_the_tokens_and_labels_of_trl(tmp_path, rows, options):
    theirs = [(row["input_ids"], row["labels"][1:]) for row in prepared_by_trl("SFT", rows, tmp_path, **options)]
    marked = tmp_path / "marked.jinja"
    marked.write_text(MARKED_TEMPLATE)
    for template in (marked, PLAIN_TEMPLATE):
        ours = []
        for row in dump(write_lines(tmp_path / "rows", rows), objective="sft", chat_template=template, **options):
            labels = [token if on else -100 for token, on in zip(row["completion_ids"], row["loss_mask"], strict=True)]
            ours.append((row["prompt_ids"] + row["completion_ids"], [-100] * (len(row["prompt_ids"]) - 1) + labels))
        assert ours == theirs != []


@pytest.mark.peers
@pytest.mark.parametrize("rows", [read_lines(UNPAIRED), ROWS, [as_conversation(row) for row in ROWS]])
def test_kto_has_the_tokens_and_order_of_trl(tmp_path, rows):
    ours = dump(write_lines(tmp_path / "rows", rows), objective="kto", chat_template=PLAIN_TEMPLATE)
    import datasets

    # TRL shuffles its rows once, by its default seed.
    shuffled = list(datasets.Dataset.from_list(ours).shuffle(seed=42))
    assert shuffled == [{key: row[key] for key in ours[0]} for row in prepared_by_trl("KTO", rows, tmp_path)]


@pytest.mark.peers
@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [as_conversation(row) for row in ROWS],
        [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in ROWS],
    ],
)
def test_a_reward_model_sees_the_texts_of_trl(tmp_path, rows):
    sides = ("chosen_ids", "rejected_ids")
    ours = dump(write_lines(tmp_path / "rows", rows), objective="reward", chat_template=PLAIN_TEMPLATE)
    theirs = prepared_by_trl("Reward", rows, tmp_path, model=MODELS / "llama-reward")
    assert [[row["prompt_ids"] + row[side] for side in sides] for row in ours] == [
        [row[side] for side in sides] for row in theirs
    ]
