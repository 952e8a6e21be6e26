"""In bf16 and fp16, each tensor's first gradient is within twice PyTorch's own error of the one in fp32."""

import json
import math

import pytest

from gradients import CASES, PYTORCH_ERRORS, Case, relative_errors, scale_errors, sizes_of
from harness import CUDA_BIN, ON_GPUS, PAIRS, read_lines, steps_of, train, write_lines

THEIR_ERRORS = json.loads(PYTORCH_ERRORS.read_text())["errors"]
FP32_ERROR = 1e-4  # Two layouts in fp32 may differ by so much.
# Rounding sends a few tokens to other experts, in PyTorch too. Which tensors that hits is chance.
CHOOSE_EXPERTS = ["lora-dpo-mixtral", "orpo-mixtral", "dpo-gemma4-moe", "dpo-qwen3_moe", "dpo-gpt_oss"]
CHOOSE_EXPERTS += ["dpo-qwen3_5_moe", "dpo-qwen3_next"]
DENSE = [name for name in CASES if name not in CHOOSE_EXPERTS]
# PyTorch's own error in bf16 reaches 4% with Gemma 4's unscaled scores, and 9% in a delta net's gates. So only fp16
# can show one of 5%.
COARSE_IN_BF16 = ["dpo-gemma4", "dpo-qwen3_5", "sft-qwen3_5", "lora-dpo-qwen3_5", "dpo-all-and-shared-experts"]
LAYOUTS = [
    {"layout": "1x1"},
    {"layout": "2x1", "zero_stage": 3, "recompute": "full"},
    {"layout": "1x2", "recompute": "selective"},
    {"layout": "2x2", "zero_stage": 1},
    {"layout": "3x1", "zero_stage": 2},
]


def wrong_tensors(name, precision, rounded, exact):
    """Rounding errors point every way, so an error of scale alone may not even reach PyTorch's largest error."""
    theirs = THEIR_ERRORS[name][precision]
    largest = max(theirs.values())
    errors, of_scale = relative_errors(rounded, exact), scale_errors(rounded, exact)
    assert errors.keys() == theirs.keys()
    limits = {
        tensor: 2 * max(largest if name in CHOOSE_EXPERTS else error, FP32_ERROR) for tensor, error in theirs.items()
    }
    return {
        tensor: f"{error:.2g} against {limits[tensor]:.2g}, and {of_scale[tensor]:.2g} in scale against {largest:.2g}"
        for tensor, error in errors.items()
        if not (error <= limits[tensor] and of_scale[tensor] <= largest)
    }


def assert_gradients_follow_fp32(name, scratch, **options):
    case = Case(name, scratch)
    exact = case.gradient("fp32", device="cpu", precision="fp32")
    for precision in ("bf16", "fp16"):
        rounded = case.gradient(precision, precision=precision, **options)
        assert wrong_tensors(name, precision, rounded, exact) == {}, precision


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(tmp_path, name):
    assert_gradients_follow_fp32(name, tmp_path, device="cpu", **LAYOUTS[CASES.index(name) % len(LAYOUTS)])


@pytest.mark.skipif(not CUDA_BIN.exists(), reason="the emulated CUDA module is not built")
@pytest.mark.parametrize("name", CASES)
def test_through_the_cuda_sources(tmp_path, name):
    layout = {"layout": "2x2", "zero_stage": 3, "recompute": "full"} if name == "orpo-llama" else {}
    assert_gradients_follow_fp32(name, tmp_path, **ON_GPUS | layout)


@pytest.mark.parametrize("name", DENSE)
def test_an_error_of_5_percent_fails_in_every_tensor(tmp_path, name):
    """Each tensor is judged by itself, so this holds too where only one is wrong."""
    case = Case(name, tmp_path)
    narrow = "fp16" if name in COARSE_IN_BF16 else "bf16"
    exact, rounded = (case.gradient(precision, device="cpu", precision=precision) for precision in ("fp32", narrow))
    with_gradient = {tensor for tensor, size in sizes_of(exact).items() if size < 1.001 * math.hypot(*exact[tensor])}
    assert len(with_gradient) >= len(exact) - 3
    for factor in (0.95, 1.05):
        planted = {tensor: [factor * value for value in values] for tensor, values in rounded.items()}
        assert wrong_tensors(name, narrow, planted, exact).keys() >= with_gradient


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_later_steps_use_the_updated_weights_also_after_a_resume_on_another_layout(tmp_path, precision):
    """Every step has the same rows, so the loss falls only through the updates."""
    options = {"dataset_name": write_lines(tmp_path / "rows.jsonl", read_lines(PAIRS)[:7]), "max_length": 48}
    options |= {"learning_rate": 1e-2, "lr_scheduler_type": "constant", "save_steps": 2}
    train(tmp_path / "fp32", **options)
    train(tmp_path / "first", precision=precision, layout="2x2", zero_stage=1, **options)
    resumed = {"resume_from_checkpoint": tmp_path / "first/checkpoint-2", "layout": "3x1", "zero_stage": 3}
    train(tmp_path / "resumed", precision=precision, **options | resumed)
    exact, first, last = ([step["loss"] for step in steps_of(tmp_path / name)] for name in ("fp32", "first", "resumed"))
    assert exact[2] < 0.95 * exact[1] < 0.95**2 * exact[0]
    assert [*first, last[-1]] == pytest.approx([*exact, exact[-1]], rel=0.005)
