"""What a job takes from the hub's cache: nothing incomplete, nothing stale, and on a resume nothing new."""

import json
import os
import shutil

import pytest

from harness import MODEL, PAIRS, PLAIN_TEMPLATE, RECIPE, read_weights, the_error
from mock_hub import NAME, WEIGHTS, contents, status

TEMPLATE = "chat_template.jinja"
OFFLINE = {"HF_HUB_OFFLINE": "1"}
OLD, NEW = "1" * 40, "2" * 40


@pytest.fixture
def model(hub):
    hub.files = contents(MODEL) | {TEMPLATE: PLAIN_TEMPLATE.read_bytes()}
    return hub


def tune(client, output="out", status=0, variables=None, **options):
    return client.run(
        "train", status, variables, **RECIPE | {"model_name_or_path": NAME, "output_dir": output} | options
    )


def forget_the_listing(client):
    """As in a cache that another program has filled, one file at a time."""
    shutil.rmtree(client.repository / ".preftune")


def move_the_branch(hub):
    hub.commit, hub.files[WEIGHTS] = NEW, hub.files[WEIGHTS][:-2] + b"\1\1"


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("name", [TEMPLATE, "generation_config.json", "tokenizer_config.json"])
def test_a_snapshot_that_lacks_a_file_is_refused_or_completed(model, client, dead_end, name, listed):
    (client.fetch() / name).unlink()
    if not listed:
        forget_the_listing(client)
    for no_hub in (OFFLINE, {"HF_ENDPOINT": dead_end}):
        message = the_error(tune(client, status=2, variables=no_hub))
        assert name in message and f"preftune fetch {NAME}" in message
    tune(client)
    assert (client.home / "out" / TEMPLATE).read_bytes() == PLAIN_TEMPLATE.read_bytes()
    assert (client.repository / "snapshots" / OLD / name).exists()


def test_a_template_that_is_cut_short_is_refused_or_fetched_again(model, client):
    os.truncate(client.fetch() / TEMPLATE, 5)
    assert "cut short" in the_error(tune(client, status=2, variables=OFFLINE))
    tune(client)
    assert (client.home / "out" / TEMPLATE).read_bytes() == PLAIN_TEMPLATE.read_bytes()


@pytest.mark.parametrize("proof", ["marks", "huggingface_hub's listing"])
def test_a_model_that_is_known_to_have_no_template_needs_no_network(model, client, proof):
    del model.files[TEMPLATE]
    client.fetch()
    forget_the_listing(client)
    if proof != "marks":
        shutil.rmtree(client.repository / ".no_exist")
        files = {name: {"size": model.size(name), "blob_id": model.etag(name)} for name in model.files}
        (client.repository / "trees").mkdir()
        (client.repository / f"trees/{OLD}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    assert OLD in tune(client, variables=OFFLINE).stderr


def test_a_template_in_its_older_file_is_fetched(model, client):
    model.files["chat_template.json"] = json.dumps({"chat_template": model.files.pop(TEMPLATE).decode()}).encode()
    tune(client)
    assert (client.home / "out" / TEMPLATE).read_bytes() == PLAIN_TEMPLATE.read_bytes()


def test_a_new_run_takes_the_branch_as_it_is_now_and_records_the_commit(model, client, dead_end):
    client.fetch()
    move_the_branch(model)
    assert f"model {NAME} at main, commit {NEW}\n" in tune(client, use_peft=True).stderr
    assert f'model_revision: "{NEW}"' in (client.home / "out/recipe.yaml").read_text()
    assert json.loads((client.home / "out/adapter_config.json").read_text())["revision"] == NEW
    assert f"{NEW}, as the cache has it" in tune(client, "alone", variables={"HF_ENDPOINT": dead_end}).stderr


def test_a_hub_that_is_down_leaves_the_cached_commit_in_use(model, client):
    client.fetch()
    model.faults["listing"] = [status(503)] * 6
    assert f"{OLD}, as the cache has it, since the hub could not be asked (HTTP status 503)" in tune(client).stderr


def test_a_plan_does_not_point_offline_nodes_at_a_commit_without_weights(model, client):
    client.fetch()
    move_the_branch(model)
    assert NEW in client.run("plan", objective="orpo", model_name_or_path=NAME, gpu="A40").stderr
    assert OLD in tune(client, variables=OFFLINE).stderr


@pytest.mark.parametrize("key", ["model_name_or_path", "ref_model_name_or_path"])
@pytest.mark.parametrize("resume", ["auto", "out/checkpoint-1"])
def test_a_resumed_run_keeps_its_commit_though_the_branch_and_the_cache_have_moved(model, client, key, resume):
    options = {"objective": "dpo", "model_name_or_path": MODEL, "lr_scheduler_type": "constant"} | {key: NAME}
    tune(client, "unbroken", **options)
    tune(client, **options | {"max_steps": 1})
    move_the_branch(model)
    client.fetch()
    log = tune(client, resume_from_checkpoint=resume, **options).stderr
    assert OLD in log and NEW not in log
    assert f"models/{NAME} at {OLD}" in (client.home / "out/recipe.yaml").read_text()
    assert read_weights(client.home / "out") == read_weights(client.home / "unbroken")
    assert (client.repository / "refs/main").read_text() == NEW


def test_a_resumed_run_keeps_the_commit_of_its_rows(hub, client):
    hub.api, hub.prefix, hub.files = "/api/datasets", "/datasets", {"train.jsonl": PAIRS.read_bytes()}
    options = {"model_name_or_path": MODEL, "dataset_name": NAME, "lr_scheduler_type": "constant"}
    tune(client, max_steps=1, **options)
    hub.commit, hub.files["train.jsonl"] = NEW, PAIRS.read_bytes() * 2
    assert NEW in tune(client, "other", **options).stderr
    assert OLD in tune(client, resume_from_checkpoint="auto", **options).stderr
    assert f'dataset_revision: "{OLD}"' in (client.home / "out/recipe.yaml").read_text()
