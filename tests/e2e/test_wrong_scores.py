"""A reward or a score that is wrong ends the run and says where it came from. It never passes for a result."""

import json
import os
import struct

import pytest

from harness import (
    MODELS,
    RECIPE,
    checkpoints,
    copy_model,
    merge,
    read_weights,
    run,
    steps_of,
    the_error,
    train,
    training,
    write_lines,
)
from online import program, recipe, samples_of, tune

SOUND = {"prompt": "why:", "chosen": " good", "rejected": " bad"}
SPOILT = SOUND | {"rejected": " b7d"}


@pytest.fixture
def spoilt_model(tmp_path):
    """The embedding of the token "7" is NaN. The head has a matrix of its own."""
    model = copy_model(tmp_path / "model", "gpt_neox")
    raw = bytearray((model / "model.safetensors").read_bytes())
    start = 8 + struct.unpack_from("<Q", raw)[0]
    embedding = json.loads(raw[8:start])["gpt_neox.embed_in.weight"]
    token = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]["7"]
    struct.pack_into("<H", raw, start + embedding["data_offsets"][0] + 2 * token * embedding["shape"][1], 0x7FC0)
    (model / "model.safetensors").write_bytes(raw)
    return model


@pytest.mark.parametrize("layout", ["1x1", "2x1"])
@pytest.mark.parametrize(("objective", "row"), [("dpo", SPOILT), ("dpo", SOUND | {"prompt": "7:"}), ("kto", SPOILT)])
def test_a_reference_score_that_is_not_finite_names_its_row(tmp_path, spoilt_model, objective, row, layout):
    first, second = (
        write_lines(tmp_path / "a.jsonl", [SOUND] * 3),
        write_lines(tmp_path / "b.jsonl", [SOUND, row, SOUND]),
    )
    options = {"objective": objective, "model_name_or_path": spoilt_model, "layout": layout}
    options |= {"dataset_name": None, "datasets": json.dumps([{"path": str(first)}, {"path": str(second)}])}
    message = the_error(train(tmp_path / "out", status=2, **options))
    assert f"{second}, line 2: " in message and "not finite" in message


def test_so_does_that_of_a_held_out_row(tmp_path, spoilt_model):
    rows = {"dataset_name": write_lines(tmp_path / "train", [SOUND] * 2)}
    rows["eval_dataset_name"] = write_lines(tmp_path / "held", [SOUND, SOUND, SPOILT])
    options = RECIPE | rows | {"objective": "dpo", "model_name_or_path": spoilt_model, "output_dir": tmp_path / "out"}
    for name in ("train", "eval"):
        assert "held, line 3: " in the_error(run(name, status=2, ref_model_name_or_path=spoilt_model, **options))


@pytest.mark.parametrize("save_strategy", ["steps", "no"])
def test_a_run_whose_last_step_was_skipped_fails_and_keeps_its_weights(tmp_path, spoilt_model, save_strategy):
    options = {"model_name_or_path": spoilt_model, "use_peft": True, "shuffle": False, "global_batch_size": 1}
    options |= {"dataset_name": write_lines(tmp_path / "rows", [SOUND, SOUND, SPOILT]), "lr_scheduler_type": "constant"}
    for resume in (None, "auto"):
        done = train(tmp_path / "out", status=1, save_strategy=save_strategy, resume_from_checkpoint=resume, **options)
        assert "ended with 1 skipped step" in the_error(done)
        assert not list((tmp_path / "out").glob("*.safetensors"))
    merge(tmp_path / "out/checkpoint-3", tmp_path / "kept", "--save_dtype", "fp32")
    train(tmp_path / "two", max_steps=2, **options)
    assert read_weights(tmp_path / "kept") == read_weights(tmp_path / "two")


@pytest.mark.parametrize(("layout", "rows"), [("1x1", 3), ("2x1", 8), ("1x2", 5)])
def test_equal_texts_get_equal_rewards(tmp_path, layout, rows):
    options = recipe("grpo", reward_command=None, reward_model_path=MODELS / "llama-reward", top_k=1, num_generations=8)
    train(tmp_path, layout=layout, **options | {"global_batch_size": 32, "per_device_eval_batch_size": rows})
    assert [step["frac_reward_zero_std"] for step in steps_of(tmp_path)] == [1, 1, 1]
    samples = samples_of(tmp_path)
    texts = {(line["step"], line["prompt"], line["completion"]) for line in samples}
    assert len({(line["step"], line["prompt"], line["completion"], line["reward"]) for line in samples}) == len(texts)


@pytest.mark.parametrize("line", [f"echo 0; {program()}", f"{program()}; echo 0"], ids=["first", "last"])
def test_a_surplus_line_fails_the_run_and_leaves_a_checkpoint(tmp_path, line):
    assert "surplus line" in tune(tmp_path, "grpo", status=2, layout="2x1", reward_command=line).stderr
    assert checkpoints(tmp_path) and not (tmp_path / "model.safetensors").exists()
    rows = {"dataset_train_split": "train[:2]"}
    assert "surplus line" in run("eval", status=2, **RECIPE | recipe("grpo", reward_command=line) | rows).stderr


@pytest.mark.parametrize("kept", [0, 100])
def test_cached_tokens_that_shrink_under_a_run_end_it_with_a_message(tmp_path, kept):
    with training(tmp_path / "out", max_steps=10**6, dataset_cache_dir=tmp_path / "cache") as job:
        (store,) = (tmp_path / "cache").glob("*.tokens")
        os.truncate(store, kept)
        log = job.communicate(timeout=120)[1]
    assert job.returncode == 1
    assert f"{store}: the cached tokens are damaged or cut short" in log
