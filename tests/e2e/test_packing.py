"""Steps that are filled by tokens."""

import json
from itertools import accumulate

import pytest

from harness import MODEL, assert_same_run, read_weights, run, steps_of, the_error, train, write_lines

MAX_LENGTH = 48
ROWS = [{"prompt": f"case {n}:", "completion": " good" + " layer" * (n * 5 % 7)} for n in range(30)]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    data = write_lines(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)
    return {
        "objective": "sft",
        "dataset_name": data,
        "packing": "true",
        "max_length": MAX_LENGTH,
        "global_batch_size": 2,
        "max_steps": None,
        "num_train_epochs": 2,
    }


@pytest.fixture(scope="module")
def whole(packed, tmp_path_factory):
    output = tmp_path_factory.mktemp("whole")
    train(output, **packed, save_steps=2)
    return output


def test_a_step_holds_the_rows_that_fit_and_has_the_loss_of_those_rows_unpacked(packed, tmp_path):
    shown = run("data", objective="sft", dump="true", model_name_or_path=MODEL, dataset_name=packed["dataset_name"])
    rows = map(json.loads, shown.stdout.splitlines())
    steps = [[]]
    for length in (len(row["prompt_ids"]) + len(row["completion_ids"]) for row in rows):
        if sum(steps[-1]) + length > 2 * MAX_LENGTH:
            steps.append([])
        steps[-1].append(length)
    train(tmp_path / "packed", **packed, shuffle="false")
    logged = steps_of(tmp_path / "packed")
    assert [step["num_tokens"] for step in logged] == list(accumulate(map(sum, steps * 2)))
    assert logged[-1]["epoch"] == 2

    unpacked = {"packing": None, "global_batch_size": len(steps[0]), "per_device_train_batch_size": 1, "max_steps": 1}
    train(tmp_path / "plain", **packed | unpacked, shuffle="false")
    assert len(steps[0]) > 2
    for key in ("loss", "grad_norm"):
        assert logged[0][key] == pytest.approx(steps_of(tmp_path / "plain")[0][key], rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "3x1", "zero_stage": 3},
        {"layout": "1x2", "micro_batch_tokens": 70},
        {"per_device_train_batch_size": 1},
    ],
)
def test_any_layout_gives_the_same_run(packed, whole, tmp_path, options):
    train(tmp_path, **packed, **options)
    assert_same_run(tmp_path, whole)


def test_a_resumed_run_is_exact_and_keeps_its_steps(packed, whole, tmp_path):
    resumed = packed | {"resume_from_checkpoint": whole / "checkpoint-2"}
    for change in ({"packing": "false"}, {"max_length": MAX_LENGTH + 1}):
        assert 'packing "to max_length 48", not' in the_error(train(tmp_path, status=2, **resumed | change))
    train(tmp_path, **resumed)
    assert steps_of(tmp_path)[-4:] == steps_of(whole)[-4:]
    assert read_weights(tmp_path) == read_weights(whole)
