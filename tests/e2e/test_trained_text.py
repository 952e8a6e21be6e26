"""The tokens that are trained are the ones that the user meant, and that the written model is served with."""

import json
import shutil
import sys

import pytest

from harness import BIN, MODELS, ROOT, copy_model, execute, run, steps_of, the_error, train, write_lines
from rows import data, dump, turns

CHAT = "{% for m in messages %}{{ m.role }}:{{ m.content }}<pad>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
SFT = {"objective": "sft", "max_steps": 1, "global_batch_size": 2}
TEXTS = ["good", " two  spaces\n\nand 12345", "</s> a <think>naïve</think> 東京"]


def edit(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def chat_model(folder, template=CHAT):
    model = copy_model(folder)
    edit(model / "tokenizer_config.json", chat_template=template)
    (model / "chat_template.jinja").unlink(missing_ok=True)
    return model


def tokenize(model, *lines):
    done = run("tokenize", tokenizer=model, stdin="".join(json.dumps(line) + "\n" for line in lines))
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_end_of_a_turn_in_the_models_own_template_is_saved_as_an_end_token(tmp_path):
    rows = write_lines(tmp_path / "rows", [{"messages": turns("why", "good")}] * 2)
    train(tmp_path / "tuned", model_name_or_path=chat_model(tmp_path / "model"), dataset_name=rows, **SFT)
    assert json.loads((tmp_path / "tuned/generation_config.json").read_text())["eos_token_id"] == [1, 2]


def test_rows_with_tools_take_the_template_for_tools(tmp_path):
    model = chat_model(
        tmp_path / "model", [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    )
    asked = [{"messages": turns("why")}, {"messages": turns("why"), "tools": [{"name": "tide"}]}]
    assert [line["text"] for line in tokenize(model, *asked)] == ["A", "B"]
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("C")
    assert [line["text"] for line in tokenize(model, *asked)] == ["A", "C"]


def test_a_rows_variables_override_the_recipes(tmp_path):
    model = chat_model(tmp_path / "model", "{{ messages[0].content }}{{ [thinks, effort] | tojson }}")
    rows = [{"prompt": turns("why")}, {"prompt": turns("why"), "chat_template_kwargs": {"effort": 2, "thinks": None}}]
    options = {"objective": "grpo", "model_name_or_path": model, "chat_template_kwargs": "{thinks: false, effort: low}"}
    expected = tokenize(model, {"text": 'why[false, "low"]'}, {"text": "why[false, 2]"})
    got = dump(write_lines(tmp_path / "rows", rows), **options)
    assert [row["prompt_ids"] for row in got] == [line["ids"][1:] for line in expected]


def test_nothing_is_cut_without_a_limit_and_long_rows_are_named(tmp_path):
    rows = write_lines(tmp_path / "rows", [{"prompt": text, "completion": " good"} for text in ("why", "7" * 1500)])
    for options in ({"objective": "grpo"}, {"objective": "sft", "max_length": "none"}):
        assert len(dump(rows, **options)[1]["prompt_ids"]) == 1501
        assert "max_position_embeddings (line 2)" in data(rows, **options).stderr
    train(tmp_path / "tuned", dataset_name=rows, max_length="none", **SFT)
    assert steps_of(tmp_path / "tuned")[0]["num_tokens"] > 1500
    plans = [
        run(
            "plan --json",
            model_name_or_path=MODELS / "llama",
            objective="sft",
            ranks=1,
            device_memory="1GiB",
            max_length=length,
        ).stdout
        for length in ("none", 512)
    ]
    assert plans[0] == plans[1]


def test_kto_pairs_no_row_with_itself(tmp_path):
    rows = [{"prompt": f"case {i}:", "completion": " good" + " layer" * i, "label": True} for i in range(8)]
    options = {"objective": "kto", "global_batch_size": 1, "shuffle": False, "max_steps": 5, "beta": 0.1}
    train(tmp_path / "run", dataset_name=write_lines(tmp_path / "rows", rows), **options)
    moved = [line for line in steps_of(tmp_path / "run") if line["kl"] > 0.01]
    assert moved
    assert all(abs(line["kl"] - line["rewards/chosen"] / 0.1) > 0.01 for line in moved)
    alone = write_lines(tmp_path / "row", rows[:1])
    assert "another row's completion" in the_error(train(tmp_path / "alone", status=2, dataset_name=alone, **options))


def test_a_trl_recipe_cuts_as_trl_does(tmp_path):
    rows = [{"prompt": "7" * length, "chosen": "1" * 9, "rejected": "2"} for length in (12, 15)]
    (tmp_path / "dpo.yaml").write_text("max_length: 16\ntruncation_mode: keep_start\n")
    options = {"objective": "dpo", "model_name_or_path": MODELS / "llama", "dump": True}
    done = run(f"data {tmp_path / 'dpo.yaml'}", dataset_name=write_lines(tmp_path / "rows", rows), **options)
    (row,) = map(json.loads, done.stdout.splitlines())
    assert (len(row["prompt_ids"]), len(row["chosen_ids"])) == (13, 3)
    assert "cannot be truncated to fit (line 2)" in done.stderr


def assert_served_as_trained(tuned, model, conversation=None):
    from transformers import AutoTokenizer

    served = AutoTokenizer.from_pretrained(tuned)
    assert served(TEXTS)["input_ids"] == [line["ids"] for line in tokenize(model, *({"text": text} for text in TEXTS))]
    assert served.eos_token is not None
    if conversation:
        (row,) = dump(
            write_lines(tuned / "row", [{"messages": conversation}]), objective="sft", model_name_or_path=model
        )
        assert served.apply_chat_template(conversation)["input_ids"] == row["prompt_ids"] + row["completion_ids"]


@pytest.mark.peers
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "LlamaTokenizer"),
        ("qwen2", "Qwen2Tokenizer"),
        ("gemma2", "GemmaTokenizer"),
        ("gpt_neox", "GPTNeoXTokenizer"),
        ("mistral", "LlamaTokenizerFast"),
        ("phi", "CodeGenTokenizer"),
        ("qwen3", None),
    ],
)
def test_the_written_tokenizer_gives_trainings_tokens_whatever_its_class_was(tmp_path, family, name):
    model = copy_model(tmp_path / "model", family)
    declared = {"301": {"content": "<think>", "special": False}, "302": {"content": "</think>", "special": False}}
    edit(model / "tokenizer_config.json", tokenizer_class=name, add_bos_token=False, added_tokens_decoder=declared)
    train(tmp_path / "tuned", model_name_or_path=model, max_steps=1, max_length=16)
    assert 302 in tokenize(model, {"text": TEXTS[2]})[0]["ids"]
    assert_served_as_trained(tmp_path / "tuned", model)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "end"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", 2), ("openai-community/gpt2", 50256), ("FacebookAI/roberta-base", 2)],
)
def test_published_tokenizers_are_served_as_they_are_trained(tmp_path, name, end):
    from huggingface_hub import hf_hub_download

    model = copy_model(tmp_path / "model")
    (model / "generation_config.json").unlink()
    (model / "chat_template.jinja").unlink(missing_ok=True)
    try:
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download(name, file), model / file)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    edit(model / "config.json", vocab_size=50304, eos_token_id=end)
    rows = write_lines(tmp_path / "rows", [{"text": "good"}] * 2)
    train(tmp_path / "tuned", model_name_or_path=model, dataset_name=rows, random_init=True, save_strategy="no", **SFT)
    has_template = "chat_template" in json.loads((model / "tokenizer_config.json").read_text())
    assert_served_as_trained(tmp_path / "tuned", model, turns("why?", "good", "how?", "so") if has_template else None)


@pytest.mark.peers
def test_every_template_of_trls_loses_no_text():
    done = execute([sys.executable, "-B", "-m", "lib.check_templates", BIN / "preftune"], cwd=ROOT / "tools")
    assert " 0 failed" in done.stdout
