"""On a GPU in 16 bits, LoRA is computed inside the base matmuls. It must train as the plain operations do on a CPU."""

import json
import math

import pytest

from harness import CONFORMANCE, CUDA_BIN, MODELS, ON_GPUS, read_weights, steps_of, train
from online import recipe

pytestmark = pytest.mark.skipif(not CUDA_BIN.exists(), reason="the emulated CUDA module is not built")
LORA = {"use_peft": True, "lora_r": 8, "lora_alpha": 24, "lora_target_modules": "all-linear", "precision": "fp16"}
# B starts at zero, so only later steps depend on it, and on its copies being up to date.
SHORT = {"max_length": 48, "global_batch_size": 4, "learning_rate": 2e-2, "lr_scheduler_type": "constant"}
DROPOUT = {"lora_dropout": 0.2, "disable_dropout": False}
CURRENT = CONFORMANCE / "current/models"


def operations_of(output):
    return {operation["name"] for operation in json.loads((output / "timers.json").read_text())["operations"]}


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "dpo", "model_name_or_path": MODELS / "qwen2"},
        DROPOUT | {"recompute": "selective", "lora_r": 24},
        {"layout": "2x1", "zero_stage": 3, "recompute": "full", "lora_target_modules": "q_proj,v_proj,up_proj"},
        DROPOUT | {"layout": "1x2", "sequence_parallel": False},
        {"layout": "2x2", "load_in_4bit": True, "zero_stage": 3, "global_batch_size": 12},
        {"model_name_or_path": MODELS / "phi", "load_in_4bit": True, "precision": "bf16"},
        {"model_name_or_path": CURRENT / "qwen3_5"},
        {"model_name_or_path": CURRENT / "gemma4"},
    ],
)
def test_its_adapters_end_where_the_cpus_do(tmp_path, options):
    options = LORA | SHORT | options
    train(tmp_path / "cpu", **options | {"precision": "fp32"})
    train(tmp_path / "gpu", **options | ON_GPUS)
    assert {"lora_project", "lora_gradients", "copy_blocks"} <= operations_of(tmp_path / "gpu")
    rounding = 2**-8 if options["precision"] == "bf16" else 2**-11
    for key in ("loss", "grad_norm"):
        got, expected = ([step[key] for step in steps_of(tmp_path / name)] for name in ("gpu", "cpu"))
        assert got == pytest.approx(expected, rel=32 * rounding)
    got, expected = read_weights(tmp_path / "gpu"), read_weights(tmp_path / "cpu")
    for name, values in expected.items():
        assert math.dist(got[name], values) <= 64 * rounding * math.hypot(*values), name


@pytest.mark.parametrize("options", [{}, {"load_in_4bit": True}, {"layout": "2x1", "zero_stage": 3}])
def test_the_sampler_has_each_rounds_adapter(tmp_path, options):
    options = recipe(
        "grpo", **LORA | ON_GPUS | options, global_batch_size=8, learning_rate=0.1, eval_samples=0, lora_dropout=0
    )
    train(tmp_path, lr_scheduler_type="constant", **options)
    steps = steps_of(tmp_path)
    assert steps[-1]["kl"] > 0.01
    assert max(step["sampling/sampling_logp_difference/max"] for step in steps) < 0.02
