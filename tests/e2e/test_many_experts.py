"""Layers of many experts: whole experts on tensor ranks, adapters on some of them, and a GPU's launches."""

import json
import re

import pytest

from harness import ON_EMULATOR, ROOT, assert_same_run, copy_model, read_weights, run, steps_of, train
from test_gpu_counts import count, of
from unlike_ranks import needs_emulator

LORA = {"use_peft": True, "lora_r": 8, "lora_target_modules": "all-linear"}
DROPOUT = {"lora_dropout": 0.1, "disable_dropout": False}
KINDS = {
    "all weights": {},
    "8-bit moments": {"optim": "adamw_bnb_8bit", "max_steps": 1},
    "lora": LORA | DROPOUT,
    "qlora": LORA | DROPOUT | {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "8 bits": LORA | {"load_in_8bit": True},
    # Rank 0 of three holds no adapted expert, and experts 8 and 9 lie on two ranks.
    "some experts": LORA | DROPOUT | {"lora_target_modules": r".*experts\.(6\.w1|(8|9|12)\.w[123])"},
}


def model_with(folder, experts, **config):
    copy_model(folder, "mixtral", num_local_experts=experts, **config)
    return {"model_name_or_path": folder, "random_init": True, "max_length": 32, "router_aux_loss_coef": 0.1}


@pytest.fixture(scope="module")
def thirteen(tmp_path_factory):
    """Two or three tensor ranks hold unequal numbers of whole experts. Four hold a share of each."""
    folder = tmp_path_factory.mktemp("thirteen") / "model"
    return model_with(folder, 13, num_experts_per_tok=3, intermediate_size=24, initializer_range=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_gives_the_run_of_one_rank(tmp_path, thirteen, kind):
    options = thirteen | KINDS[kind]
    train(tmp_path / "alone", **options)
    assert steps_of(tmp_path / "alone")[-1]["grad_norm"] > 0
    for layout, more in {"1x3": {}, "2x2": {"zero_stage": 3}, "1x4": {"gradient_checkpointing": True}}.items():
        train(tmp_path / layout, layout=layout, **options | more)
        assert_same_run(tmp_path / layout, tmp_path / "alone")


@needs_emulator
@pytest.mark.parametrize("kind", ["all weights", "qlora", "8 bits", "some experts"])
def test_gpus_that_hold_whole_experts_give_the_run_of_one_cpu(tmp_path, thirteen, kind):
    """Memory starts as NaN in the emulator, so this also shows that no rank reads the slots of another's experts."""
    options = thirteen | KINDS[kind] | {"max_steps": 2, "global_batch_size": 2}
    train(tmp_path / "cpu", **options)
    train(tmp_path / "gpus", layout="1x2", check_gpu=False, **options | ON_EMULATOR)
    assert_same_run(tmp_path / "gpus", tmp_path / "cpu")


def test_a_rank_saves_its_experts_whole_and_any_layout_resumes(tmp_path, thirteen):
    train(tmp_path / "first", layout="1x3", save_steps=2, **thirteen)
    manifest = json.loads((tmp_path / "first/checkpoint-2/manifest.json").read_text())
    assert "model.layers.0.block_sparse_moe.experts.12.w2.weight" in manifest["sections"]["weights"]
    train(tmp_path / "second", layout="1x4", resume_from_checkpoint=tmp_path / "first/checkpoint-2", **thirteen)
    assert_same_run(tmp_path / "second", tmp_path / "first", first_step=3)


def test_an_adapter_on_some_experts_has_only_theirs(tmp_path, thirteen):
    train(tmp_path, **thirteen | KINDS["some experts"])
    weights = read_weights(tmp_path)
    adapted = {tuple(name.split(".")[-4:-2]) for name in weights}
    assert adapted == {("6", "w1")} | {(str(e), w) for e in (8, 9, 12) for w in ("w1", "w2", "w3")}
    assert all(any(values) for values in weights.values())  # B starts as zeros.


def test_whole_experts_give_the_completions_of_one_rank(tmp_path, thirteen):
    train(tmp_path, max_steps=1, **thirteen)
    options = {"model_name_or_path": tmp_path, "prompt": "Hi", "max_new_tokens": 8, "precision": "fp32"}
    for weights in ({}, {"load_in_4bit": True}, {"load_in_8bit": True}):
        # Under mpirun the output is a terminal, for which control characters are escaped.
        shown = run("generate", layout="1x3", **options | weights).stdout
        text = re.sub(r"\\u([0-9a-f]{4})", lambda match: chr(int(match[1], 16)), shown)
        assert text == run("generate", **options | weights).stdout


@needs_emulator
@pytest.mark.parametrize("kind", ["all weights", "8-bit moments", "lora", "qlora", "8 bits"])
def test_128_experts_launch_as_many_kernels_as_4(tmp_path, kind):
    passes, steps = [], []
    for experts in (4, 128):
        model = model_with(tmp_path / f"model-{experts}", experts, intermediate_size=8, num_hidden_layers=1)
        short = {"max_length": 16, "global_batch_size": 1, "max_steps": 1, "save_strategy": "no"}
        ((step,),) = count(tmp_path / str(experts), precision="bf16", **model | KINDS[kind] | short)
        passes.append(of(step, "step/forward", "launches"))
        steps.append(step[-1]["launches"])
    assert passes[0] == passes[1]
    assert min(passes[0]) > 10
    # The rest of a step may differ by a few kernels that depend on sizes, such as the second stage of a long sum.
    assert steps[1] <= steps[0] + 4


@pytest.mark.parametrize(
    "job",
    [LORA | {"load_in_4bit": True, "ranks": 1, "device_memory": "48GiB"}, {"ranks": 8, "gpu": "h100"}],
    ids=["qlora on one GPU", "all weights on eight"],
)
def test_qwen3_30b_a3b_fits(tmp_path, job):
    config = json.loads((ROOT / "inputs/qwen3-moe-4-layers/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 48}))
    plan = json.loads(run("plan --json", objective="dpo", model_name_or_path=tmp_path, precision="bf16", **job).stdout)
    assert plan["fits"]
    assert plan["parameters"] == 30_532_122_624
