"""Text of the user's: secrets are neither shown nor kept, control characters are escaped, and ~ is the home folder."""

import json
import shutil

import pytest

from harness import (
    BIN,
    MODEL,
    MODELS,
    PAIRS,
    PLAIN_TEMPLATE,
    RECIPE,
    command,
    execute,
    read_weights,
    run,
    train,
    write_lines,
)
from online import program, recipe, tune
from unlike_ranks import side_by_side

SECRET = "made-up-1234"
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b\x7f\r"


def files_with(folder, text):
    return [path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_secret_reaches_the_program_and_nothing_else(tmp_path):
    line = f'export Judge_Password="{SECRET}"; echo "got $Judge_Password" >&2; {program()} --api-key={SECRET}'
    done = tune(tmp_path / "out", "grpo", reward_command=line, max_steps=1, report_to="tensorboard", profile=True)
    assert "got <redacted>" in done.stderr and SECRET not in done.stderr
    assert files_with(tmp_path / "out", SECRET) == []

    again = ["train", tmp_path / "out/recipe.yaml", "--output_dir", tmp_path / "again"]
    assert "Give --reward_command again" in execute([BIN / "preftune", *again], status=2).stderr
    execute([BIN / "preftune", *again, "--reward_command", line, "--logging_dir", tmp_path / "events"])
    assert read_weights(tmp_path / "again") == read_weights(tmp_path / "out")


def test_a_recipe_that_names_the_secrets_variable_runs_again(tmp_path):
    line = f'API_KEY=$MINE; test "$API_KEY" = "$(cat {tmp_path}/expected)" && {program()}'
    (tmp_path / "expected").write_text(SECRET)
    words = command("train", output_dir=tmp_path / "out", **RECIPE | recipe("grpo", reward_command=line, max_steps=1))
    execute(["env", f"MINE={SECRET}", *words])
    assert files_with(tmp_path / "out", SECRET) == []
    execute(["env", f"MINE={SECRET}", *command(f"train {tmp_path}/out/recipe.yaml", output_dir=tmp_path / "again")])


def test_no_refusal_shows_a_secret(tmp_path):
    def words(objective="grpo", line=f"A_TOKEN={SECRET} false"):
        return command(
            "train", output_dir=tmp_path / "out", **RECIPE | {"objective": objective, "reward_command": line}
        )

    (tmp_path / "listed.yaml").write_text(f"reward_command: [A_TOKEN={SECRET}, judge]\n")
    for refused in (
        words("dpo"),
        [*words(line="env"), "B=1", f"A_TOKEN={SECRET}", "judge"],
        command(f"train {tmp_path}/listed.yaml"),
        side_by_side(words(), words(line=f"A_TOKEN={SECRET} true")),
        [*words(), "--global_batch_size", 8, "--max_completion_length", 2],
    ):
        log = execute(refused, status=2).stderr
        assert "A_TOKEN=<redacted>" in log and SECRET not in log


def assert_escaped(text):
    assert "\\u001b" in text
    assert not set(text) & set("\x1b\x07\x9b\x7f")


def test_control_characters_are_escaped_in_messages_and_in_shown_rows(tmp_path):
    odd = write_lines(tmp_path / f"rows{ESCAPES}.jsonl", [{"prompt": ESCAPES, ESCAPES: 1}])
    assert_escaped(train(tmp_path / "out", status=2, dataset_name=odd).stderr)
    assert_escaped(train(tmp_path / "out", status=2, lr_scheduler_type=ESCAPES).stderr)
    assert_escaped(execute([BIN / "preftune-merge", ESCAPES, "--check"], status=2).stderr)
    noisy = f"printf '\\033[2J\\n' >&2; {program()}"
    assert_escaped(tune(tmp_path / "noisy", "grpo", reward_command=noisy, max_steps=1).stderr)
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": f"a{ESCAPES}:", "chosen": " b", "rejected": " c"}])
    assert_escaped(run("data", model_name_or_path=MODEL, dataset_name=rows).stdout)


def test_escaped_json_keeps_its_meaning():
    done = run("tokenize", tokenizer=MODEL, stdin=json.dumps({"text": ESCAPES}))
    assert_escaped(done.stdout)
    assert json.loads(done.stdout)["decoded"].endswith(ESCAPES)


@pytest.fixture
def at_home(tmp_path):
    home, work = tmp_path / "my home", tmp_path / "work"
    work.mkdir()
    shutil.copytree(MODEL, home / "model")
    shutil.copytree(MODELS / "llama-reward", home / "reward")
    shutil.copy(PAIRS, home / "pairs.jsonl")
    shutil.copy(PLAIN_TEMPLATE, home / "chat.jinja")
    yield home, lambda *words: execute(["env", f"HOME={home}", *words], cwd=work)
    assert list(work.iterdir()) == []


def test_a_tilde_is_the_home_folder_in_every_path(at_home):
    home, start = at_home
    paths = dict.fromkeys(["model_name_or_path", "ref_model_name_or_path", "tokenizer_name_or_path"], "~/model")
    paths |= {"dataset_name": "~/pairs.jsonl", "eval_dataset_name": "~/pairs.jsonl", "chat_template": "~/chat.jinja"}
    paths |= {"output_dir": "~/out", "logging_dir": "~/events", "dataset_cache_dir": "~/tokens"}
    options = RECIPE | paths | {"objective": "dpo", "use_peft": True, "report_to": "tensorboard", "eval_samples": 0}
    start(*command("train", **options))
    assert all(any((home / name).iterdir()) for name in ("out", "events", "tokens"))
    start(*command("train ~/out/recipe.yaml", output_dir="~/next", resume_from_checkpoint="~/out/checkpoint-3"))
    start(BIN / "preftune-merge", "~/next", "~/merged", "--merge_lora", "--model_name_or_path=~/model")
    assert (home / "merged/model.safetensors").exists()
    online = recipe("grpo", reward_model_path="~/reward", reward_model_chat_template="~/chat.jinja")
    start(*command("eval", **RECIPE | online | {"lora_model_dir": "~/out", "dataset_train_split": "train[:2]"}))


@pytest.mark.parametrize(
    "text",
    [
        "model_name_or_path: ~/model\ndatasets: [{path: ~/pairs.jsonl}]",
        "model_name_or_path: ~/model\ndataset_name: ~/pairs*.jsonl",
        "model_name_or_path: ~/model\ndataset_name: json\ndata_files: [~/pairs.jsonl]",
        "base_model: ~/model\nrl: dpo\ndatasets: [{path: json, data_files: ~/pairs.jsonl}]",
        "model_name_or_path: ~/model\ndataset_mixer: {~/pairs.jsonl: 1.0}",
    ],
    ids=["list", "glob", "data_files", "axolotl", "handbook"],
)
def test_a_tilde_is_the_home_folder_in_any_dialect(at_home, text):
    home, start = at_home
    (home / "dpo.yaml").write_text(text)
    assert len(start(*command("data ~/dpo.yaml --dump")).stdout.splitlines()) == len(PAIRS.read_text().splitlines())
