"""What a training step asks of a GPU, as the emulator counts it in each phase."""

import pytest

from harness import MODELS, ON_EMULATOR, RECIPE, command, copy_model, execute, read_lines
from online import recipe
from unlike_ranks import needs_emulator

pytestmark = needs_emulator
SHORT = {"max_length": 48, "global_batch_size": 4, "per_device_train_batch_size": 1, "save_strategy": "no"}
LORA = {"use_peft": True, "lora_r": 8, "lora_target_modules": "all-linear"}
QLORA = LORA | {"load_in_4bit": True}
EXPERTS = {"model_name_or_path": MODELS / "mixtral"}


def count(folder, **options):
    """For each rank and step, the ranges that ended in it. The step's own comes last."""
    folder.mkdir(exist_ok=True)
    words = command("train", output_dir=folder / "output", **RECIPE | ON_EMULATOR | {"check_gpu": False} | options)
    execute(["env", f"PREFTUNE_EMULATOR_COUNTS={folder}", *words])
    ranks = []
    for file in sorted(folder.glob("*.jsonl")):
        steps = [[]]
        for line in read_lines(file):
            if line["range"].startswith("step"):
                steps[-1].append(line)
            if line["range"] == "step":
                steps.append([])
        ranks.append(steps[:-1])
    return ranks


def of(step, name, key):
    return [line[key] for line in step if line["range"] == name]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("1x1", {"precision": "bf16"}),
        ("1x1", LORA | {"lora_dropout": 0.1, "disable_dropout": False}),
        ("1x1", QLORA | {"objective": "reward"}),
        ("1x1", EXPERTS | {"router_aux_loss_coef": 0.1, "gradient_checkpointing": True}),
        ("2x1", QLORA | {"zero_stage": 3}),
        ("2x2", EXPERTS | {"router_aux_loss_coef": 0.1, "zero_stage": 2}),
        ("1x2", EXPERTS | QLORA),
    ],
)
def test_a_steady_step_waits_once_a_micro_batch_and_neither_allocates_nor_chooses_algorithms(tmp_path, layout, options):
    ranks = count(tmp_path, layout=layout, **SHORT | options)
    data, tensor = map(int, layout.split("x"))
    assert len(ranks) == data * tensor
    for first, *steady in ranks:
        assert first[-1]["heuristic_queries"] > 0
        sizes = [of(step, "step/forward", "uploaded_bytes") for step in steady]
        assert {size for step in sizes for size in step} - set(of(first, "step/forward", "uploaded_bytes"))
        for step in steady:
            passes = len(of(step, "step/forward", "waits"))
            assert of(step, "step/forward", "waits") == of(step, "step/backward", "waits") == [0] * passes
            assert of(step, "step/head", "waits") == [1] * passes
            assert step[-1]["waits"] == passes + 2  # For the gradient's norm, and for the update.
            assert step[-1]["allocations"] == step[-1]["heuristic_queries"] == 0
            assert (step[-1]["collectives"] > 0) == (len(ranks) > 1)


def test_a_lora_step_launches_little_more_than_a_full_one(tmp_path):
    """With the layers of Llama-3-8B, so that the head and the embedding weigh as little as there."""
    deep = copy_model(tmp_path / "deep", num_hidden_layers=32, num_attention_heads=2, num_key_value_heads=1)
    options = SHORT | {"model_name_or_path": deep, "random_init": True, "precision": "bf16", "max_steps": 1}
    options |= {"max_length": 16, "global_batch_size": 3}
    full, lora = (
        count(tmp_path / name, **options | more)[0][0][-1] for name, more in {"full": {}, "lora": LORA}.items()
    )
    assert full["launches"] < lora["launches"] <= 1.35 * full["launches"]


@pytest.mark.parametrize("layout", ["1x1", "1x2"])
def test_filters_add_no_wait_to_sampling(tmp_path, layout):
    options = recipe("grpo", global_batch_size=4, eval_samples=0, max_steps=2, min_new_tokens=8, layout=layout)
    plain, filtered = (
        count(tmp_path / name, **options | more)[0][-1][-1]
        for name, more in {"plain": {}, "filtered": {"top_k": 20, "top_p": 0.9, "min_p": 0.01}}.items()
    )
    assert filtered["launches"] > plain["launches"]
    assert filtered["waits"] == plain["waits"]


def test_finished_sequences_cost_a_graph_only_at_each_halving(tmp_path):
    """Of 32 sequences, a tenth end with each token. Each size of a step is one graph."""
    options = recipe("grpo", global_batch_size=32, num_iterations=1, eval_samples=0, max_completion_length=24)
    ((*_, last),) = steps = count(tmp_path, precision="bf16", max_steps=3, **options)
    assert 3 <= sum(step[-1]["captures"] for step in steps[0]) <= 6
    assert last[-1]["graphs"] >= 20


@pytest.mark.parametrize(("stage", "forward"), [(3, True), (2, False)])
def test_products_leave_room_for_nccl_where_it_runs_beside_them(tmp_path, stage, forward):
    for (step,) in count(tmp_path, layout="2x1", zero_stage=stage, **SHORT | {"max_steps": 1}):
        assert all(of(step, "step/backward", "products_beside_nccl"))
        assert any(of(step, "step/forward", "products_beside_nccl")) == forward


def test_log_probabilities_and_values_come_in_one_wait(tmp_path):
    ((_, step),) = count(tmp_path, **recipe("ppo", max_steps=2, eval_samples=0))
    waits = [line["waits"] for line in step if line["range"].endswith("/head") and "backward" not in line["range"]]
    assert set(waits) == {1}


@pytest.mark.parametrize("options", [SHORT | {"layout": "1x2"}, recipe("grpo", global_batch_size=4, eval_samples=0)])
def test_an_odd_vocabulary_keeps_every_product_aligned_for_tensor_cores(tmp_path, options):
    """The tiny models have 301 tokens."""
    for (step,) in count(tmp_path, precision="bf16", max_steps=1, **options):
        assert step[-1]["launches"] > 100
        assert step[-1]["unaligned_products"] == 0
