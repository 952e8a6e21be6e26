"""load_in_8bit: frozen matrices as bitsandbytes' int8 weights."""

import array
import json
import struct

import pytest

from harness import (
    MODELS,
    ON_EMULATOR,
    PAIRS,
    assert_same_run,
    copy_model,
    evaluate,
    merge,
    read_lines,
    run,
    the_error,
    train,
)
from unlike_ranks import needs_emulator

LORA = {"use_peft": True, "lora_r": 5, "lora_target_modules": "all-linear", "max_length": 32, "learning_rate": 0.01}
EIGHT_BITS = {"load_in_8bit": True}
HELD_OUT = {"eval_dataset_name": PAIRS, "eval_samples": 0}


def single(value):
    return array.array("f", [value])[0]


def rounded_row(row):
    largest = max(map(abs, row))
    factor, scale = single(127 / largest), single(largest / 127)
    return [round(single(value * factor)) * scale for value in row]


def rounded_model(folder, family):
    """A copy in fp32, whose layers' matrices, but for routers, hold the values that their 8-bit codes stand for."""
    file = copy_model(folder, family) / "model.safetensors"
    raw = file.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    header, body = {}, b""
    for name, entry in json.loads(raw[8:start]).items():
        if name == "__metadata__":
            continue
        stored = raw[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
        if entry["dtype"] == "BF16":
            stored = b"".join(b"\0\0" + stored[i : i + 2] for i in range(0, len(stored), 2))
        values = array.array("f", struct.unpack(f"<{len(stored) // 2}e", stored) if entry["dtype"] == "F16" else stored)
        if len(entry["shape"]) == 2 and ".layers." in name and not name.endswith(".gate.weight"):
            cols = entry["shape"][1]
            values = array.array(
                "f", [x for i in range(0, len(values), cols) for x in rounded_row(values[i : i + cols])]
            )
        header[name] = entry | {"dtype": "F32", "data_offsets": [len(body), len(body) + 4 * len(values)]}
        body += values.tobytes()
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + body)
    return folder


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8-bits")
    train(folder, **LORA | EIGHT_BITS | HELD_OUT)
    return folder


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mixtral"])
def test_a_run_on_any_layout_is_that_on_the_rounded_weights(tmp_path, family):
    """DPO also reads the base as its reference. Three tensor ranks cut the rows that share a scale."""
    options = LORA | {"objective": "dpo"}
    train(tmp_path / "float", model_name_or_path=rounded_model(tmp_path / "model", family), **options)
    for layout, more in {"1x1": {}, "1x3": {}, "2x2": {"zero_stage": 3}}.items():
        train(tmp_path / layout, layout=layout, model_name_or_path=MODELS / family, **options | EIGHT_BITS | more)
        assert_same_run(tmp_path / layout, tmp_path / "float")


def test_the_rounding_shows_and_sampling_sees_it(tmp_path):
    rounded = rounded_model(tmp_path / "model", "llama")
    scored = evaluate(max_length=32, **EIGHT_BITS)
    assert scored == pytest.approx(evaluate(max_length=32, model_name_or_path=rounded), rel=1e-6, abs=1e-6)
    assert scored != pytest.approx(evaluate(max_length=32), rel=1e-5, abs=1e-5)
    options = {"prompt": "Hi", "max_new_tokens": 12, "precision": "fp32"}
    done = run("generate", model_name_or_path=MODELS / "llama", **options | EIGHT_BITS)
    assert "in 8 bits" in done.stderr
    assert done.stdout == run("generate", model_name_or_path=rounded, **options).stdout


@needs_emulator
def test_the_cuda_sources_give_the_same_run(tmp_path, adapter):
    train(tmp_path, layout="1x2", **LORA | EIGHT_BITS | ON_EMULATOR)
    assert_same_run(tmp_path, adapter)


def test_the_adapter_and_the_merged_model_score_as_the_run_did(tmp_path, adapter):
    trained = read_lines(adapter / "metrics.jsonl")[-1]
    del trained["step"]
    as_trained = pytest.approx(trained, rel=1e-5, abs=1e-5)
    assert evaluate(model_name_or_path=adapter, max_length=32) == as_trained
    for name, source in {"checkpoint": adapter / "checkpoint-3", "folder": adapter}.items():
        assert "8-bit" in merge(source, tmp_path / name, "--merge_lora").stderr
        assert evaluate(model_name_or_path=tmp_path / name, max_length=32) == as_trained
    merge(adapter, tmp_path / "original", "--merge_lora", "--merge_base", "original", "--save_dtype", "fp32")
    assert evaluate(model_name_or_path=tmp_path / "original", max_length=32) != as_trained


def test_further_training_holds_the_base_in_8_bits_and_its_recipe_says_so(tmp_path, adapter):
    train(tmp_path / "told", lora_model_dir=adapter, max_length=32, **EIGHT_BITS)
    train(tmp_path / "untold", lora_model_dir=adapter, max_length=32)
    assert_same_run(tmp_path / "untold", tmp_path / "told")
    assert "load_in_8bit: true" in (tmp_path / "untold/recipe.yaml").read_text()


def test_a_resume_in_another_format_is_refused(tmp_path, adapter):
    done = train(tmp_path, status=2, resume_from_checkpoint=adapter / "checkpoint-3", **LORA | {"max_steps": 4})
    assert 'quantization "int8"' in the_error(done)


def test_the_plan_counts_a_byte_for_each_weight():
    def weight_bytes(**options):
        done = run(
            "plan --json", objective="sft", model_name_or_path=MODELS / "llama", precision="bf16", **LORA | options
        )
        return json.loads(done.stdout)["bytes_per_rank"]["weights"]

    assert weight_bytes(load_in_4bit=True) < weight_bytes(**EIGHT_BITS) < weight_bytes()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (EIGHT_BITS, "8-bit weights (load_in_8bit) cannot be trained"),
        (LORA | EIGHT_BITS | {"load_in_4bit": True}, "Keep one of them"),
        (LORA | EIGHT_BITS | {"bnb_4bit_use_double_quant": True}, "for load_in_4bit alone"),
    ],
)
def test_settings_that_cannot_go_together_are_refused(tmp_path, options, cause):
    assert cause in the_error(train(tmp_path, status=2, **options))


@pytest.mark.parametrize("options", [{"load_in_8bit": False}, {"load_in_4bit": True}])
def test_a_setting_that_contradicts_an_adapter_is_refused(tmp_path, adapter, options):
    assert "trained on a base in int8" in the_error(train(tmp_path, status=2, model_name_or_path=adapter, **options))
