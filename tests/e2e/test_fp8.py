"""A model that is published in FP8 is the bf16 model that its scales give."""

import json
import shutil

import pytest

from harness import MODEL, copy_model, evaluate, merge, read_weights, the_error, train
from in_transformers import load
from tiny_models import make_model

pytestmark = pytest.mark.peers


def write_both(folder, grid):
    """The tiny Llama in FP8 with this grid of scales, and the same as transformers widens it."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    torch.manual_seed(0)
    narrow, wide = load_file(MODEL / "model.safetensors"), load_file(MODEL / "model.safetensors")
    for name in [name for name in wide if name.endswith("_proj.weight")]:
        scales = (1 + torch.rand(grid)) / 500
        narrow[name] = (wide[name].float() * 300).clamp(-448, 448).to(torch.float8_e4m3fn)
        narrow[f"{name}_scale_inv"] = scales
        narrow[name.replace("weight", "activation_scale")] = torch.tensor(1.0)
        wide[name] = Fp8Dequantize(None)._dequantize_one(narrow[name], scales, torch.bfloat16)
    save_file(narrow, copy_model(folder / "fp8", quantization_config={"quant_method": "fp8"}) / "model.safetensors")
    save_file(wide, copy_model(folder / "bf16") / "model.safetensors")
    return folder / "fp8", folder / "bf16"


@pytest.mark.parametrize("grid", [(), (4, 2)])
def test_it_trains_as_the_widened_model_does_and_is_written_without_its_scales(tmp_path, grid):
    fp8, bf16 = write_both(tmp_path, grid)
    assert "widened to bf16" in train(tmp_path / "a", layout="1x3", model_name_or_path=fp8, max_steps=1).stderr
    train(tmp_path / "b", layout="1x3", model_name_or_path=bf16, max_steps=1)
    assert read_weights(tmp_path / "a") == read_weights(tmp_path / "b")
    assert "quantization_config" not in json.loads((tmp_path / "a/config.json").read_text())


@pytest.mark.parametrize("grid", [(1, 1), (4, 2)])
def test_fused_experts_have_a_grid_of_scales_for_each_expert(tmp_path, grid):
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    bf16 = make_model(tmp_path / "bf16", "qwen3_moe", save_original_format=False)
    fp8 = shutil.copytree(bf16, tmp_path / "fp8")
    narrow, wide = load_file(bf16 / "model.safetensors"), load_file(fp8 / "model.safetensors")
    narrow, wide = ({name: tensor.bfloat16() for name, tensor in each.items()} for each in (narrow, wide))
    for name in [name for name in wide if ".experts." in name]:
        scales = narrow[f"{name}_scale_inv"] = (1 + torch.rand(len(wide[name]), *grid)) / 500
        narrow[name] = (wide[name].float() * 300).to(torch.float8_e4m3fn)
        wide[name] = Fp8Dequantize(None)._dequantize_one(narrow[name], scales, torch.bfloat16)
    save_file(narrow, fp8 / "model.safetensors")
    save_file(wide, bf16 / "model.safetensors")
    assert evaluate(model_name_or_path=fp8, layout="1x2") == evaluate(model_name_or_path=bf16, layout="1x2")


def test_qlora_on_it_merges_to_the_model_that_was_trained(tmp_path):
    tuned, merged = tmp_path / "run", tmp_path / "merged"
    train(tuned, model_name_or_path=write_both(tmp_path, (4, 2))[0], use_peft=True, load_in_4bit=True)
    merge(tuned, merged, "--merge_lora")
    load(merged)
    assert evaluate(model_name_or_path=merged) == pytest.approx(evaluate(model_name_or_path=tuned), rel=1e-5, abs=1e-5)


def test_fp8_without_its_scales_and_other_schemes_are_refused_by_name(tmp_path):
    from safetensors.torch import load_file, save_file

    file = write_both(tmp_path, ())[0] / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if "scale_inv" not in name}, file)
    assert "weight_scale_inv" in the_error(train(tmp_path / "run", model_name_or_path=file.parent, status=2))
    for method in ("compressed-tensors", "gptq", "awq", "hqq", "modelopt", "mxfp4"):  # A dense model has no experts.
        other = copy_model(tmp_path / f"other-{method}", quantization_config={"quant_method": method})
        assert f'is "{method}"' in the_error(train(tmp_path / "run", model_name_or_path=other, status=2))
