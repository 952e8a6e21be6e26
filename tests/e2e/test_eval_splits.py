"""When a data set's split "test" is the eval set."""

import json

import pytest

from harness import PAIRS, RECIPE, command, execute, read_lines, run, train, write_lines
from rows import data
from unlike_ranks import side_by_side

ROWS = read_lines(PAIRS)


def with_splits(folder, prefix=""):
    folder.mkdir(parents=True)
    write_lines(folder / f"{prefix}train.jsonl", ROWS)
    write_lines(folder / f"{prefix}test.jsonl", ROWS[:3])
    return folder


def is_evaluated(output):
    return "eval_loss" in read_lines(output / "metrics.jsonl")[-1]


def test_a_named_split_is_found_in_files_that_only_resemble_it(tmp_path):
    folder = with_splits(tmp_path / "rows", "dpo_")
    assert "dpo_test.jsonl: 3 rows" in data(folder, dataset_test_split="test").stderr
    (folder / "dpo_test.jsonl").unlink()
    assert "eval set" not in data(folder, dataset_test_split="test").stderr


@pytest.mark.parametrize("split", ["test[:2]", "train+test"])
def test_a_split_that_is_trained_on_is_not_held_out_by_default(tmp_path, split):
    assert "eval set" not in data(with_splits(tmp_path / "rows"), dataset_train_split=split).stderr


def test_an_eval_set_does_not_inherit_the_training_files(tmp_path):
    folder = with_splits(tmp_path / "rows")
    for held_out in ({"eval_dataset_name": folder}, {"eval_datasets": json.dumps([{"path": str(folder)}])}):
        assert "test.jsonl: 3 rows" in data(folder, dataset_data_files="train.jsonl", **held_out).stderr


@pytest.mark.parametrize("split", [None, "test"])
def test_several_sources_give_theirs_if_it_is_named_and_the_written_recipe_does_the_same(tmp_path, split):
    sources = json.dumps([{"path": str(with_splits(tmp_path / "rows"))}, {"path": str(PAIRS)}])
    train(tmp_path / "first", dataset_name=None, datasets=sources, dataset_test_split=split, eval_samples=0)
    run(f"train {tmp_path}/first/recipe.yaml", output_dir=tmp_path / "again")
    assert is_evaluated(tmp_path / "first") == is_evaluated(tmp_path / "again") == (split is not None)


def test_all_ranks_evaluate_on_a_split_that_only_the_first_sees(tmp_path):
    with_splits(tmp_path / "0/rows")
    (tmp_path / "1").mkdir()
    words = command("train", output_dir=tmp_path / "out", **RECIPE | {"dataset_name": "rows", "eval_samples": 0})
    execute(side_by_side(*(["-wdir", tmp_path / rank, *words] for rank in "01")))
    assert is_evaluated(tmp_path / "out")
