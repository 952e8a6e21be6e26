"""report_to wandb and mlflow, against their real clients: offline, and on a local store."""

import json
import os
import signal
import struct
import subprocess
import sys

import pytest

from harness import ENVIRONMENT, RECIPE, command, read_lines, steps_of, train, write_scripts
from online import recipe

EVALUATED = {"eval_fraction": 0.1, "eval_max_new_tokens": 3, "eval_samples": 2, "max_length": 48}
BLOCK = 32768


def tracked(folder, trackers, status=0, variables=None, **options):
    """In `folder`, where the clients keep their files."""
    options = {"output_dir": folder / "run", "report_to": trackers, "python": sys.executable} | options
    environment = ENVIRONMENT | {"HOME": str(folder), "WANDB_DIR": str(folder)} | (variables or {})
    environment = {name: value for name, value in environment.items() if value is not None}
    words = command("train", **RECIPE | options)
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done


def wandb_records(job):
    """Of an offline run's file, which is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = job.glob("*.wandb")
    raw, place, pieces = file.read_bytes(), 7, b""
    while place + 7 <= len(raw):
        if BLOCK - place % BLOCK < 7:
            place += BLOCK - place % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", raw, place)
        pieces += raw[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def wandb_job(folder):
    """The record of its run, and its rows of history."""
    records = list(wandb_records(folder))
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    return next(record.run for record in records if record.HasField("run")), rows


@pytest.mark.peers
def test_wandb_gets_settings_metrics_rewards_and_tables_and_a_later_job_goes_on_with_its_run(tmp_path):
    options = recipe("grpo", run_name="mine", wandb_project="lab", eval_fraction=0.1, resume_from_checkpoint="auto")
    options["reward_command"] = """API_KEY=hunter22; while read -r x; do echo '{"short": 1, "kind": 2}'; done"""
    done = tracked(tmp_path, "wandb", max_steps=2, layout="2x1", **options)
    tracked(tmp_path, "wandb", max_steps=3, **options)
    folders = sorted(tmp_path.glob("wandb/offline-run-*"))
    assert f"wandb sync {folders[0]}" in done.stderr
    (first, rows), (second, later) = map(wandb_job, folders)
    assert (first.display_name, first.project, second.run_id, second.resume) == ("mine", "lab", first.run_id, True)
    config = {item.key: json.loads(item.value_json) for item in first.config.update}
    assert (config["objective"], config["learning_rate"], config["adam_beta1"]) == ("grpo", 3e-3, 0.9)
    assert "hunter22" not in str(first)

    logged = [row for row in rows + later if "train/loss" in row]
    for row, line in zip(logged, steps_of(tmp_path / "run"), strict=True):
        assert row["train/global_step"] == line["step"]
        assert [row[f"train/{key}"] for key in ("loss", "rewards/kind/mean")] == [line["loss"], 2]
    assert any("eval/reward" in row for row in rows)
    tables = [json.loads(file.read_text()) for file in folders[1].glob("files/media/table/completions*")]
    (table,) = tables
    sent = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    written = [
        line for line in read_lines(tmp_path / "run/samples.jsonl") if (line["step"], line["held_out"]) == (3, False)
    ]
    assert [(row["completion"], row["rewards/short"]) for row in sent] == [(line["completion"], 1) for line in written]


@pytest.mark.peers
def test_wandb_goes_offline_where_it_cannot_connect_and_sends_no_completions_if_told(tmp_path, dead_end):
    variables = {"WANDB_MODE": None, "WANDB_API_KEY": None, "WANDB_BASE_URL": dead_end}
    done = tracked(tmp_path, "wandb", variables=variables, log_completions="false", **EVALUATED)
    assert "is offline, because it cannot connect" in done.stderr
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    run, rows = wandb_job(folder)
    assert (run.display_name, run.project) == ("run", "preftune")
    assert [row["train/global_step"] for row in rows] == [1, 2, 3, 3]
    assert not list(folder.glob("files/media/table/**/*.json"))


@pytest.mark.peers
def test_mlflow_keeps_one_run_through_a_cancelled_job(tmp_path):
    from mlflow import MlflowClient

    store = f"sqlite:///{tmp_path}/store.db"
    options = EVALUATED | {"mlflow_tracking_uri": store, "mlflow_experiment_name": "lab", "max_steps": 10**6}
    options |= {"resume_from_checkpoint": "auto", "eval_steps": 10**6, "logging_steps": 50}
    words = command("train", output_dir="run", report_to="mlflow", python=sys.executable, **RECIPE | options)
    with subprocess.Popen(words, cwd=tmp_path, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as job:
        assert any(line.startswith("mlflow     run") for line in job.stderr)
        os.kill(job.pid, signal.SIGTERM)
        job.communicate(timeout=120)
    client = MlflowClient(store)
    experiment = client.get_experiment_by_name("lab").experiment_id
    assert [run.info.status for run in client.search_runs([experiment])] == ["KILLED"]

    (checkpoint,) = (tmp_path / "run").glob("checkpoint-*")
    last = int(checkpoint.name.split("-")[1]) + 1
    tracked(tmp_path, "mlflow", **options | {"max_steps": last})
    (run,) = client.search_runs([experiment])
    assert (run.info.status, run.info.run_name, run.data.params["objective"]) == ("FINISHED", "run", "orpo")
    assert run.data.tags["resumed_with.max_steps"] == str(last)
    history = sorted((one.step, one.value) for one in client.get_metric_history(run.info.run_id, "loss"))
    assert history == [(line["step"], line["loss"]) for line in steps_of(tmp_path / "run")]
    assert run.data.metrics["eval_loss"] == read_lines(tmp_path / "run/metrics.jsonl")[-1]["eval_loss"]
    (file,) = tmp_path.rglob("eval_completions/*.json")
    assert len(json.loads(file.read_text())["data"]) == 2


@pytest.mark.parametrize(
    ("python", "why"),
    [
        (f"{sys.executable} -S", "has no module {0}. Run `pip install {0}`"),
        ("no-such-python", "its process ended with status 127"),
        ("TOKEN=hunter22 sh -c 'echo $TOKEN >&2; kill -9 $$'", "its process"),
    ],
    ids=["no client", "no interpreter", "killed"],
)
def test_a_tracker_that_fails_never_ends_training(tmp_path, python, why):
    done = tracked(tmp_path, "wandb,mlflow", python=python)
    for name in ("wandb", "mlflow"):
        (warning,) = [line for line in done.stderr.splitlines() if f"sends nothing more to {name}" in line]
        assert why.format(name) in warning
    assert "hunter22" not in done.stderr + (tmp_path / "run/recipe.yaml").read_text()
    assert len(steps_of(tmp_path / "run")) == 3


@pytest.mark.slow
def test_a_tracker_that_hangs_is_left_behind(tmp_path):
    write_scripts(tmp_path, {"python": "sleep 1000"})
    done = tracked(tmp_path, "wandb", python=tmp_path / "python")
    assert "it has not closed the run in 120 s" in done.stderr


@pytest.mark.parametrize("uri", ["postgresql://me:hunter22@localhost/runs", "sqlite:///runs.db?password=hunter22"])
def test_a_credential_in_the_stores_address_is_refused_unseen(tmp_path, uri):
    done = train(tmp_path, status=2, report_to="mlflow", mlflow_tracking_uri=uri)
    assert "MLFLOW_TRACKING_URI" in done.stderr
    assert "hunter22" not in done.stderr
