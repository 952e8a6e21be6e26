"""Data sets on the hub, against a stand-in for it."""

import os
import shutil

import pytest

from mock_hub import NAME, contents, status

CARD = b"""---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
  - {split: extra, path: data/extra-*}
- config_name: other
  data_dir: other
---
"""
SHARDS = ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"]
HELD_OUT = "data/test-00000-of-00001.jsonl"


@pytest.fixture
def dataset(hub):
    row = b'{"prompt": "One and one?", "chosen": " Two.", "rejected": " Three."}\n'
    hub.api, hub.prefix = "/api/datasets", "/datasets"
    hub.files = {"README.md": CARD, SHARDS[0]: row, SHARDS[1]: row * 2, HELD_OUT: row * 4}
    hub.files |= {"data/extra-00000-of-00001.jsonl": row * 5, "other/train.jsonl": row * 6}
    return hub


def test_a_data_set_is_fetched_by_split_and_then_needs_no_network(dataset, client, dead_end):
    snapshot = client.fetch(NAME, "--dataset")
    assert snapshot == client.cache / "datasets--owner--tiny/snapshots" / dataset.commit
    assert set(contents(snapshot)) == {"README.md", *SHARDS, HELD_OUT}
    client.fetch(NAME, "--dataset", "--dataset_config", "other")
    dataset.tokens.clear()
    assert client.data(0, HF_ENDPOINT=dead_end) == 3
    assert client.data(0, NAME, "--dataset_config", "other", HF_HUB_OFFLINE="1") == 6
    assert "HF_HUB_OFFLINE" in client.data(2, NAME, "--dataset_train_split", "extra", HF_HUB_OFFLINE="1")
    assert not dataset.tokens


def test_a_job_downloads_only_its_split(dataset, client):
    assert client.data(0, NAME, "--dataset_train_split", "extra[:40%]") == 2
    assert [name for name, _ in dataset.downloads] == ["README.md", "data/extra-00000-of-00001.jsonl"]


def test_a_broken_update_leaves_the_old_rows_in_use(dataset, client):
    old = client.fetch(NAME, "--dataset")
    dataset.commit, dataset.files[SHARDS[1]], dataset.faults[SHARDS[1]] = "2" * 40, b"{}", [status(400)]
    client.fail(1, NAME, "--dataset")
    assert client.fetch(NAME, "--dataset", HF_HUB_OFFLINE=1) == old


def test_a_job_follows_a_branch_that_has_moved(dataset, client, dead_end):
    assert client.data(0) == 3
    dataset.commit, dataset.files[SHARDS[0]] = "2" * 40, dataset.files[HELD_OUT]
    assert client.data(0, HF_HUB_OFFLINE="1") == 3
    assert client.data(0) == 6
    assert client.data(0, HF_ENDPOINT=dead_end) == 6


def test_files_that_the_short_list_leaves_out_are_found(dataset, client):
    dataset.most_siblings = 2
    assert client.data(0) == 3


def test_a_shard_that_is_cut_short_is_refused_or_fetched_again(dataset, client):
    os.truncate(client.fetch(NAME, "--dataset") / SHARDS[1], len(dataset.files[SHARDS[0]]))
    assert f"{SHARDS[1]} is missing or cut short" in client.data(2, HF_HUB_OFFLINE="1")
    assert client.data(0) == 3


@pytest.mark.parametrize(
    "names",
    [
        ["train/a.jsonl", "train/b.jsonl"],
        ["train.jsonl", "train-1.jsonl"],
        ["train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"],
        ["train/part-1-0-of-1.jsonl", "train/part-2-0-of-1.jsonl"],
    ],
    ids=lambda names: names[0],
)
def test_part_of_a_split_that_another_program_cached_is_refused_or_completed(dataset, client, dead_end, names):
    dataset.files = dict.fromkeys(names, dataset.files[SHARDS[0]])
    snapshot = client.fetch(NAME, "--dataset")
    shutil.rmtree(snapshot.parents[1] / ".preftune")
    (snapshot / names[1]).unlink()
    for no_hub in ({"HF_HUB_OFFLINE": "1"}, {"HF_ENDPOINT": dead_end}):
        assert f"preftune fetch {NAME} --dataset" in client.data(2, **no_hub)
    assert client.data(0, NAME, "--dataset_data_files", names[0], HF_HUB_OFFLINE="1") == 1
    assert client.data(0) == 2


def test_a_test_split_that_may_only_be_missing_from_the_cache_is_not_taken_for_none(dataset, client):
    snapshot = client.fetch(NAME, "--dataset")
    shutil.rmtree(snapshot.parents[1] / ".preftune")
    for name in ("README.md", HELD_OUT):
        (snapshot / name).unlink()
    assert 'lacks files of the split "test"' in client.data(2, NAME, "--eval_steps", "1", HF_HUB_OFFLINE="1")


def test_a_mistyped_path_is_called_one(dataset, client, dead_end):
    (client.home / "rows").mkdir()
    for name in ("rows/trian", "missing/train.jsonl", "trian", "./owner/tiny"):
        assert "Check the path" in client.data(2, name)
    assert not dataset.tokens
    assert "no such file or folder" in client.data(2, "rwos/train", HF_ENDPOINT=dead_end)


def test_refusals_of_a_data_set_say_what_to_do(dataset, client):
    assert "If the data set is private" in client.fail(2, "owner/typo", "--dataset")
    assert "extra, test, train" in client.fail(2, NAME, "--dataset", "--dataset_test_split", "dev")
    assert "Add --dataset" in client.fail(2, NAME, "--dataset_config", "other")
    dataset.commit, dataset.files = "2" * 40, {"tiny.py": b"", "raw/train.json": b"[]"}
    assert "loading script, tiny.py" in client.fail(2, NAME, "--dataset")


def test_a_data_sets_names_stay_inside_the_cache(dataset, client):
    outside = "../../../../escaped/train.jsonl"
    dataset.files = {
        "README.md": CARD.replace(b"data/test-*", outside.encode()),
        outside: b"{}",
    }
    dataset.files |= dict.fromkeys(SHARDS, b"{}")
    dataset.files[f"data/train-/../{outside}"] = b"{}"
    assert "no file that matches" in client.fail(2, NAME, "--dataset")
    assert not list(client.home.rglob("escaped*"))


@pytest.mark.peers
def test_a_data_set_that_huggingface_hub_cached_is_used_if_it_is_whole(dataset, client, dead_end):
    from huggingface_hub import hf_hub_download, scan_cache_dir

    def download(name):
        hf_hub_download(NAME, name, repo_type="dataset", cache_dir=client.cache, endpoint=dataset.site.url, token=False)

    download(SHARDS[0])
    assert "lacks files of the split" in client.data(2, HF_HUB_OFFLINE="1")
    download(SHARDS[1])
    assert client.data(0, HF_ENDPOINT=dead_end) == 3
    dataset.downloads.clear()
    assert client.data(0) == 3
    assert dataset.downloads == [("README.md", 0)]
    assert not scan_cache_dir(client.cache).warnings
