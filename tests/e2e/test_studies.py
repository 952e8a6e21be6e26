"""tools/scale, tools/report and tools/check-growth, on tiny models and with a stand-in for Slurm."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from harness import BIN, ENVIRONMENT, MODEL, PAIRS, ROOT, execute, read_lines, write_lines, write_scripts

TOOLS = ROOT / "tools"
# A sweep must set aside the evaluation and the saving.
RECIPE = {
    "objective": "orpo",
    "model_name_or_path": str(MODEL),
    "dataset_name": str(PAIRS),
    "eval_dataset_name": str(PAIRS),
    "device": "cpu",
    "precision": "fp32",
    "learning_rate": 3e-3,
    "global_batch_size": 4,
    "eval_steps": 1,
    "save_steps": 1,
    "save_minutes": 1,
    "load_best_model_at_end": True,
    "early_stopping_patience": 1,
}
SHORT = ("--steps", 2, "--warm-up", 1, "--preftune", BIN / "preftune")
LOCAL = (*SHORT, "--launcher-options=--oversubscribe")
SLURM = {
    "sbatch": 'cd "$SLURM"; echo "$OMP_NUM_THREADS $*" >>calls; n=$(wc -l <calls); touch job-$n; echo "$n;cluster"',
    "squeue": 'if [ -f "$SLURM/job-$3" ]; then echo PENDING; else echo "error: Invalid job id" >&2; exit 1; fi',
}


def tool(name, *words, status=0):
    return execute([sys.executable, TOOLS / name, *words], status)


def write_recipe(folder):
    (folder / "recipe.yaml").write_text(json.dumps(RECIPE))
    return folder / "recipe.yaml"


def points_of(folder):
    return {point["name"]: point for point in json.loads((folder / "sweep.json").read_text())["points"]}


class Page(HTMLParser):
    def __init__(self, *folders):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        file = folders[0].parent / "report.html"
        tool("report", *folders, "--output", file)
        self.source = file.read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def strong(tmp_path_factory):
    """The command of a finished sweep, its folder, and what it printed."""
    folder = tmp_path_factory.mktemp("strong")
    words = [write_recipe(folder), *LOCAL, "--output", folder / "sweep", "--ranks", "1", "2x1z3", "1x2"]
    return words, folder / "sweep", tool("scale", *words).stdout


def test_a_strong_sweep_times_the_steps_after_the_warm_up(strong):
    _, folder, printed = strong
    points = points_of(folder)
    assert [point["layout"][:11] for point in points.values()] == ["1x1, ZeRO 0", "2x1, ZeRO 3", "1x2, ZeRO 0"]
    for name, point in points.items():
        warm_up, *steps = read_lines(folder / name / "metrics.jsonl")
        seconds = sum(step["step_seconds"] for step in steps)
        assert point["tokens_per_second"] == pytest.approx((steps[1]["num_tokens"] - warm_up["num_tokens"]) / seconds)
        assert point["samples_per_second"] == pytest.approx(8 / seconds)
        speed_up = point["tokens_per_second"] / points["1"]["tokens_per_second"]
        assert (point["speed_up"], point["efficiency"]) == pytest.approx((speed_up, speed_up / point["ranks"]))
        assert not [*(folder / name).glob("checkpoint*"), *(folder / name).glob("*.safetensors")]
    assert 0 < points["1x2"]["waiting_share"] < 1
    assert "The losses agree" in printed and "pairs/s" in printed and "Projection" not in printed


def test_a_sweep_goes_on_and_outlives_a_failed_point(strong, tmp_path):
    words, folder, _ = strong
    copy = shutil.copytree(folder, tmp_path / "sweep")
    refusal = tool("scale", *words, "--output", copy, "--weak", status=2).stderr
    assert "differs in weak" in refusal
    printed = tool("scale", *words, "1x1", "--output", copy, "--launcher-options=--no-such-option").stdout
    points = points_of(copy)
    assert points.pop("1x1")["status"] == "failed" and "see 1x1.log" in printed
    assert points == points_of(folder)
    tool("scale", *words, "1x1", "--output", copy)
    assert points_of(copy)["1x1"]["status"] == "ok"


def test_losses_that_differ_fail_a_strong_sweep(strong, tmp_path):
    record = json.loads((strong[1] / "sweep.json").read_text())
    record["points"][2]["losses"][1] *= 1.001
    (tmp_path / "sweep.json").write_text(json.dumps(record))
    assert "DIFFER from the first point's at 1x2:" in tool("scale", "--gather", tmp_path, status=1).stdout


def test_a_point_that_does_not_fit_is_named_so(tmp_path):
    words = [write_recipe(tmp_path), *LOCAL, "--ranks", 1, "--output", tmp_path / "sweep"]
    assert "It would fit with" in tool("scale", *words, "--", "--device_memory", "1MiB", status=1).stdout
    assert points_of(tmp_path / "sweep")["1"]["status"] == "does not fit"


def test_a_sweep_refuses_a_flag_whose_secret_it_would_record(tmp_path):
    words = ["--ranks", 1, "--output", tmp_path / "sweep", "--", "--reward_command", "API_KEY=made-up judge"]
    refusal = tool("scale", *words, status=2).stderr
    assert "NAME=$NAME" in refusal and "made-up" not in refusal
    assert not (tmp_path / "sweep").exists()


def test_a_weak_sweep_is_submitted_once_and_gathered_later(tmp_path, monkeypatch):
    write_scripts(tmp_path, SLURM)
    monkeypatch.setitem(ENVIRONMENT, "PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setitem(ENVIRONMENT, "SLURM", str(tmp_path))
    folder = tmp_path / "sweep"
    words = [write_recipe(tmp_path), *SHORT, "--weak", "--ranks", 1, 12, "--launcher", "sbatch", "--threads", 3]
    for _ in range(2):
        assert "--gather" in tool("scale", *words, "--launcher-options=--time 10", "--output", folder).stdout
    first, second = (tmp_path / "calls").read_text().splitlines()
    assert second.startswith("3 ") and "--global_batch_size 48 " in second
    assert (
        f"--nodes=2 --ntasks-per-node=6 --gpus-per-node=6 --cpus-per-task=3 --time 10 {ROOT}/jobs/train.sbatch"
        in second
    )

    with (folder / "1.log").open("w") as log:
        job = first[first.index(f"{ROOT}/jobs/") :].split()
        environment = ENVIRONMENT | {"PATH": f"{BIN}:{ENVIRONMENT['PATH']}", "PRTE_MCA_prte_set_default_slots": "1"}
        subprocess.run(job, env=environment, stdout=log, stderr=log, check=True)
    (tmp_path / "job-1").unlink()
    tool("scale", "--gather", folder)
    assert [point["status"] for point in points_of(folder).values()] == ["ok", "waiting"]
    (tmp_path / "job-2").unlink()
    (folder / "12.log").write_text("slurmstepd: error: CANCELLED DUE TO TIME LIMIT\n")
    assert "12: CANCELLED DUE TO TIME LIMIT" in tool("scale", "--gather", folder).stdout


def test_a_projection_needs_no_run_and_is_marked(tmp_path):
    words = ["--weak", "--batch", 4, "--project-to", 20, "--output", tmp_path, "--preftune", BIN / "preftune"]
    words += ["--", "--objective", "orpo", "--model_name_or_path", MODEL, "--max_length", 101]
    assert "is not among" in tool("scale", "--gpu", "Z9", *words, status=2).stderr
    assert "Projection, not measured" in tool("scale", "--gpu", "h100", *words).stdout
    points = json.loads((tmp_path / "sweep.json").read_text())["projection"]["points"]
    assert [(point["ranks"], point["batch"]) for point in points] == [(n, 4 * n) for n in (1, 2, 4, 8, 16, 20)]
    assert points[-1]["tokens_per_second"] * points[-1]["step_seconds"] == pytest.approx(80 * 201)
    assert 0 < points[-1]["efficiency"] < points[0]["efficiency"] == 1
    tool("report", tmp_path, "--output", tmp_path / "plot.svg")
    assert "projection for the H100" in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()


def test_a_sweeps_page_has_its_curves_and_its_timers(strong):
    page = Page(strong[1])
    expected = {"Strong scaling: speed-up", "tensor parallel, measured", "Loss", "Margin", "Tokens a second"}
    assert expected | {"step/forward", "matmul_forward", "Waiting in collectives"} <= set(page.texts)


def test_a_page_shows_a_runs_text_as_text(tmp_path):
    markup = '</pre><script src="x"></script> & <b onclick="y">'
    run = tmp_path / "<i>run"
    run.mkdir()
    write_lines(run / "metrics.jsonl", [{"step": 1, "loss": 2.0, markup: 1.0}])
    write_lines(run / "samples.jsonl", [{"step": 1, "prompt": markup, "completion": "\ud800\0 東京"}])
    (run / "recipe.yaml").write_text(f"objective: {markup}\n")
    page = Page(run)
    assert not {"script", "b", "i", "link", "img"} & set(page.tags) and not {"src", "href", "onclick"} & page.attributes
    assert {markup, "\ufffd\ufffd 東京", "<i>run"} <= set(page.texts)


def test_a_long_killed_run_keeps_its_spike_and_its_gaps(tmp_path):
    run, idle = tmp_path / "run", tmp_path / "idle"
    run.mkdir()
    idle.mkdir()
    (idle / "metrics.jsonl").touch()
    losses = {54_321: 500, 70_000: None, 70_001: None}
    write_lines(run / "metrics.jsonl", ({"step": step, "loss": losses.get(step, 1)} for step in range(1, 100_001)))
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step":100001,"lo')
    (run / "timers.json").write_text('{"format": 1, "pha')
    page = Page(run, idle)
    assert {"100,000", "500", "run is not finite at 2 steps, from step 70,000.", "idle has logged no step yet."} <= set(
        page.texts
    )
    assert len(page.source) < 30_000 and not re.search(r"\b(nan|inf)\b", page.source)
    (tmp_path / "empty").mkdir()
    assert (
        "has no metrics.jsonl" in tool("report", tmp_path / "empty", "--output", tmp_path / "no.html", status=2).stderr
    )


def test_activations_grow_linearly_with_a_rows_length(monkeypatch):
    printed = tool("check-growth", "--only", "memory", "--longest", 8192, "--bin", BIN).stdout
    assert "8,192 tokens" in printed and "MISS" not in printed

    monkeypatch.syspath_prepend(TOOLS)
    grows_linearly = runpy.run_path(str(TOOLS / "check-growth"))["grows_linearly"]
    tokens = [1024, 2048, 4096, 8192]
    linear, with_a_matrix = [1500 * n for n in tokens], [1500 * n + n * n for n in tokens]
    assert grows_linearly(tokens, linear, linear)
    assert not grows_linearly(tokens, with_a_matrix, with_a_matrix)
    assert not grows_linearly(tokens, linear, with_a_matrix)


@pytest.mark.peers
def test_each_operation_stands_beside_its_limit_and_pytorch():
    program = BIN.parent / "tests/bin/operation_benchmark"
    printed = tool(
        "operation-benchmark", "--program", program, "--python", sys.executable, "--shape=tiny", "--seconds=0"
    ).stdout
    rows = [line.split() for line in printed.splitlines() if "/bf16/" in line[:44] or "/fp32/" in line[:44]]
    alone = {row[0].partition("/")[0] for row in rows if not row[6].endswith("x")}
    assert len(rows) > 60 and alone == {
        "filter_thresholds",
        "dequantize",
        "quantised_matmul",
        "grouped_quantised_matmul",
        "adamw8",
    }
