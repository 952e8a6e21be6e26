"""A recipe's sweep as the tasks of a job array, and tools/report on its folder."""

import json
import subprocess
import sys

import pytest

from harness import ENVIRONMENT, RECIPE, ROOT, command, execute, read_weights, the_error, train

SWEEP = {"learning_rate": [1e-3, 3e-3], "gradient_checkpointing": [True, False, None], "beta": [0.1, 0.5]}


@pytest.fixture
def recipe(tmp_path):
    settings = {key: str(value) for key, value in RECIPE.items()} | {"max_steps": 1, "run_name": "lab"}
    (tmp_path / "recipe.yaml").write_text(json.dumps(settings | {"output_dir": f"{tmp_path}/grid", "sweep": SWEEP}))
    return tmp_path / "recipe.yaml"


def test_each_task_trains_its_own_combination_in_its_own_folder_and_the_report_shows_them(tmp_path, recipe):
    for task in ("0", "9"):
        variables = ENVIRONMENT | {"SLURM_ARRAY_TASK_ID": task, "PREFTUNE_BATCH_JOB": f"7_{task}"}
        subprocess.run(command(f"train {recipe}"), env=variables, capture_output=True, check=True)
    execute(command(f"train {recipe}", sweep_index=1))
    names = [
        "learning_rate=0.001,gradient_checkpointing=true,beta=0.1",
        "learning_rate=0.001,gradient_checkpointing=true,beta=0.5",
        "learning_rate=0.003,gradient_checkpointing=false,beta=0.5",
    ]
    assert sorted(folder.name for folder in (tmp_path / "grid").iterdir()) == names
    last = tmp_path / "grid" / names[-1]
    train(tmp_path / "alone", max_steps=1, beta=0.5)
    assert read_weights(last) == read_weights(tmp_path / "alone")
    written = (last / "recipe.yaml").read_text()
    assert f'run_name: "lab {names[-1]}"' in written and "\nsweep" not in written
    assert "already" in execute(command(f"train {last}/recipe.yaml", resume_from_checkpoint="auto")).stderr

    def reported():
        execute([sys.executable, ROOT / "tools/report", tmp_path / "grid", "-o", tmp_path / "page.html"])
        page = (tmp_path / "page.html").read_text()
        return all(name in page for name in [*names, "Settings that differ"])

    assert reported()
    train(tmp_path / "grid", max_steps=1)
    assert reported()


def test_plan_takes_the_first_combination(recipe):
    assert "sweep      run 0 of 0-11" in execute(command(f"plan {recipe}")).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "sweep has 12 runs, and this job has not been told which it is. Start them all with sbatch --array 0-11"),
        ({"sweep_index": 12}, '"12" is not the index of one'),
        ({"sweep_index": 0, "beta": 1}, "but the sweep varies it"),
        ({"sweep_index": 0, "sweep": "{min_lr: [0]}", "min_learning_rate": 0}, "but the sweep varies it"),
        ({"sweep_index": 0, "sweep": "{max_seq_length: [32]}", "max_length": 16}, "but the sweep varies it"),
        ({"sweep_index": 0, "sweep": "{beta: 0.1}"}, "needs a list of values"),
        ({"sweep_index": 0, "sweep": "{beta: [0.1, 0.1]}"}, "stands twice"),
        ({"sweep_index": 0, "sweep": "{bta: [0.1]}"}, "beta"),
        ({"sweep_index": 0, "sweep": "{output_dir: [a]}"}, "cannot vary"),
        ({"sweep_index": 1, "sweep": "{beta: [1, -1]}"}, 'beta is "-1"'),
        ({"sweep_index": 0, "sweep": json.dumps({key: list(range(40)) for key in ("seed", "beta")})}, "over 1000"),
        ({"sweep_index": 0, "sweep": "None"}, "there is no sweep"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(tmp_path, recipe, flags, message):
    assert message in the_error(execute(command(f"train {recipe}", **flags), status=2))
    assert not (tmp_path / "grid").exists()
