"""A model whose experts are published in MXFP4 is the model that transformers dequantises it to."""

import json
import shutil

import pytest

from harness import ON_GPUS, assert_same_run, evaluate, merge, read_weights, run, steps_of, the_error, train
from in_transformers import ROWS, assert_same_logprobs, load
from tiny_models import make_model

pytestmark = pytest.mark.peers
LORA = {"use_peft": True, "lora_r": 4, "lora_target_modules": "q_proj,o_proj,gate_up_proj,down_proj"}


def with_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A tiny gpt-oss with random codes and scales, and the same as transformers widens it."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = tmp_path_factory.mktemp("mxfp4")
    wide_folder = make_model(folder / "wide", "gpt_oss")
    narrow_folder = shutil.copytree(wide_folder, folder / "narrow")
    wide = {name: tensor.clone() for name, tensor in load_file(wide_folder / "model.safetensors").items()}
    narrow = dict(wide)
    for name in [name for name in wide if name.endswith("_proj")]:
        experts, inputs, outputs = narrow.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        blocks[:, 0] = 0
        blocks[:, 1::3] &= 0xBB  # Blocks that do not use the largest codes.
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        narrow |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        wide[name] = convert_moe_packed_tensors(blocks, scales).float()
    save_file(wide, wide_folder / "model.safetensors", {"format": "pt"})
    save_file(narrow, narrow_folder / "model.safetensors", {"format": "pt"})
    return with_config(narrow_folder, quantization_config={"quant_method": "mxfp4"}), wide_folder


def test_it_scores_as_it_does_in_transformers(both, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, Mxfp4Config

    options = {"quantization_config": Mxfp4Config(dequantize=True), "dtype": torch.float32}
    model = AutoModelForCausalLM.from_pretrained(both[0], attn_implementation="eager", **options)
    assert_same_logprobs(model.requires_grad_(False), both[0], tmp_path)


def test_a_full_run_widens_it_and_writes_a_model_that_is_not_quantised(both, tmp_path):
    narrow, wide = both
    assert "MXFP4 experts are widened" in train(tmp_path / "a", layout="1x3", model_name_or_path=narrow).stderr
    train(tmp_path / "b", layout="1x3", model_name_or_path=wide)
    assert read_weights(tmp_path / "a") == read_weights(tmp_path / "b")
    assert "quantization_config" not in json.loads((tmp_path / "a/config.json").read_text())
    load(tmp_path / "a")


@pytest.mark.parametrize(
    "options", [{"layout": "1x1"}, {"layout": "1x3"}, {"layout": "2x2", "zero_stage": 3, "recompute": "full"}, ON_GPUS]
)
def test_lora_keeps_the_experts_in_4_bits_and_trains_as_on_the_widened_model(both, tmp_path, options):
    narrow, wide = both
    short = LORA | {"max_length": 48, "max_steps": 2}
    assert "294,912 in MXFP4" in train(tmp_path / "a", model_name_or_path=narrow, **short | options).stderr
    train(tmp_path / "b", model_name_or_path=wide, **short)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_it_samples_what_the_widened_model_does(both):
    lines = "".join(json.dumps({"prompt": row["prompt"]}) + "\n" for row in ROWS)
    options = {"stdin": lines, "device": "cpu", "precision": "fp32", "do_sample": False, "max_new_tokens": 12}
    narrow, wide = (run("generate", model_name_or_path=folder, **options).stdout.splitlines() for folder in both)
    assert len(narrow) == len(ROWS)
    assert [json.loads(line)["completion_ids"] for line in narrow] == [
        json.loads(line)["completion_ids"] for line in wide
    ]


@pytest.mark.parametrize(("key", "held"), [(None, None), ("load_in_4bit", "NF4"), ("load_in_8bit", "8 bits")])
def test_a_merge_scores_as_the_run_did_and_quantisation_is_for_the_other_matrices(both, tmp_path, key, held):
    tuned = tmp_path / "run"
    log = train(tuned, layout="1x2", model_name_or_path=both[0], **LORA | ({key: True} if key else {})).stderr
    assert "294,912 in MXFP4" in log
    assert f"55,296 in {held}" in log if key else "55,296 in" not in log
    assert steps_of(tuned)[-1]["grad_norm"] > 0
    expected = evaluate(model_name_or_path=tuned)
    for source, merged in ((tuned, tmp_path / "of-folder"), (tuned / "checkpoint-3", tmp_path / "of-checkpoint")):
        merge(source, merged, "--merge_lora")
        assert evaluate(model_name_or_path=merged) == pytest.approx(expected, rel=1e-5, abs=1e-5)
    assert_same_logprobs(load(merged)[0], merged, tmp_path)


def test_files_that_contradict_their_config_or_lack_scales_are_refused(both, tmp_path):
    from safetensors.torch import load_file, save_file

    wide = with_config(shutil.copytree(both[1], tmp_path / "wide"), quantization_config={"quant_method": "mxfp4"})
    assert "not stored in MXFP4" in the_error(train(tmp_path / "run", model_name_or_path=wide, status=2))
    narrow = shutil.copytree(both[0], tmp_path / "narrow")
    tensors = load_file(both[0] / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(tensors, narrow / "model.safetensors")
    assert "down_proj_scales" in the_error(train(tmp_path / "run", model_name_or_path=narrow, status=2))
