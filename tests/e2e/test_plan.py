"""`preftune plan`, and that what it says is what a run then does."""

import json
import re

import pytest

from harness import MODELS, RECIPE, ROOT, copy_model, read_lines, run, steps_of, the_error, train, write_lines

LORA = {"use_peft": "true", "lora_target_modules": "all-linear", "lora_r": 4}
QLORA = LORA | {"load_in_4bit": "true", "bnb_4bit_use_double_quant": "true"}
LENGTH = 96
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}


def plan(*recipe, **options):
    return json.loads(run(" ".join(["plan", *map(str, recipe)]), json="true", **options).stdout)


def config_alone(folder, **config):
    copy_model(folder, **config)
    for file in folder.iterdir():
        if file.name != "config.json":
            file.unlink()
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return config_alone(tmp_path_factory.mktemp("large") / "model", **LLAMA_70B)


@pytest.fixture(scope="module")
def longest_rows(tmp_path_factory):
    """A one-token prompt, and two answers that are cut to max_length."""
    words = [row["chosen"] for row in read_lines(RECIPE["dataset_name"])]
    rows = [
        {"prompt": "", "chosen": "a " + " ".join(words[i:]), "rejected": "the " + " ".join(words[i:][::-1])}
        for i in range(8)
    ]
    return write_lines(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)


@pytest.mark.parametrize(
    ("family", "layout", "stage", "recompute", "more"),
    [
        ("llama", "1x1", 0, "none", {}),
        ("llama", "2x2", 3, "full", {"objective": "dpo", "precision": "bf16"}),
        ("llama", "3x1", 2, "selective", LORA),
        ("llama", "1x2", 0, "full", {"optim": "adamw_bnb_8bit", "precision": "fp16"}),
        ("mistral", "2x1", 1, "none", {"precision": "bf16", "offload_optimizer": "true"}),
        ("gemma2", "2x1", 3, "selective", QLORA),
        ("gemma2", "1x3", 0, "none", {"sequence_parallel": "false"}),
        ("qwen2", "2x2", 2, "none", LORA | {"precision": "bf16"}),
        ("qwen3", "2x1", 3, "none", {"objective": "cpo"}),
        ("gpt_neox", "1x2", 0, "selective", {"objective": "dpo"}),
        ("phi", "2x2", 1, "full", QLORA),
        ("mixtral", "1x1", 0, "full", {}),
        ("mixtral", "2x2", 3, "none", QLORA | {"objective": "dpo"}),
    ],
)
def test_the_plan_is_within_five_percent_of_the_peak(tmp_path, longest_rows, family, layout, stage, recompute, more):
    data, tensor = map(int, layout.split("x"))
    options = RECIPE | {"model_name_or_path": MODELS / family, "dataset_name": longest_rows, "max_length": LENGTH}
    options |= {"zero_stage": stage, "recompute": recompute, "max_steps": 2, "global_batch_size": 8} | more
    options |= {"per_device_train_batch_size": 2, "save_strategy": "no"}
    planned = plan(ranks=data * tensor, tensor_parallel_size=tensor, **options)
    train(tmp_path, layout=layout, **options)
    last = read_lines(tmp_path / "metrics.jsonl")[-1]
    sizes = planned["bytes_per_rank"]
    assert sizes["total"] == sizes["weights"] + sizes["gradients"] + sizes["optimizer"] + sizes["activations"]
    assert last["peak_memory_bytes"] == pytest.approx(sizes["total"], rel=0.05)
    assert last["reserved_memory_bytes"] == pytest.approx(planned["reserved_bytes"], rel=0.001), "the pool grew"


@pytest.mark.parametrize(("layout", "options"), [("1x1", {}), ("2x2", {"zero_stage": 3, "objective": "dpo"})])
def test_ragged_rows_evaluations_and_saves_stay_inside_the_reservation(tmp_path, layout, options):
    train(tmp_path, layout=layout, eval_fraction=0.3, eval_steps=4, save_steps=4, max_steps=12, **options)
    lines = [line for line in read_lines(tmp_path / "metrics.jsonl") if "loss" in line]
    assert len({line["reserved_memory_bytes"] for line in lines}) == 1
    assert lines[-1]["peak_memory_bytes"] <= lines[-1]["reserved_memory_bytes"]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_large_embeddings_gradient_does_not_linger_into_the_next_micro_batch(tmp_path, longest_rows, stage):
    model = copy_model(tmp_path / "model", vocab_size=16000, tie_word_embeddings=False)
    options = RECIPE | {
        "model_name_or_path": model,
        "random_init": "true",
        "dataset_name": longest_rows,
        "max_length": 16,
    }
    options |= {
        "zero_stage": stage,
        "per_device_train_batch_size": 1,
        "global_batch_size": 4,
        "max_steps": 1,
        "save_strategy": "no",
    }
    train(tmp_path / "out", layout="2x1", **options)
    peak = read_lines(tmp_path / "out/metrics.jsonl")[-1]["peak_memory_bytes"]
    assert peak == pytest.approx(plan(ranks=2, tensor_parallel_size=1, **options)["bytes_per_rank"]["total"], rel=0.01)


def test_on_a_cpu_a_large_saving_is_taken_if_it_is_cheap():
    job = {
        "model_name_or_path": ROOT / "inputs/llama-1b",
        "objective": "orpo",
        "use_peft": True,
        "device_memory": "1TiB",
    }
    cases = [{"device": "cpu"}, {"device": "cpu", "max_length": 16, "global_batch_size": 1}, {"gpu": "h100"}]
    cases.append({"device": "cpu", "recompute": "none"})
    assert [plan(**job, **case)["layout"]["recompute"] for case in cases] == ["selective", "none", "none", "none"]


def test_on_a_cpu_offloading_makes_no_room(large):
    job = {
        "model_name_or_path": large,
        "objective": "orpo",
        "precision": "bf16",
        "offload_optimizer": "true",
        "device_memory": "600GiB",
    }
    assert plan(**job)["fits"]
    assert not plan(device="cpu", **job)["fits"]


def test_each_stage_divides_what_it_should(large):
    job = {"model_name_or_path": large, "objective": "orpo", "ranks": 8, "tensor_parallel_size": 1, "gpu": "h100"}
    plans = [plan(zero_stage=stage, recompute="full", **job) for stage in range(4)]
    count = plans[0]["parameters"]
    assert count == 70_553_706_496
    for stage, (weights, gradients, optimizer) in enumerate([(1, 1, 1), (1, 1, 8), (1, 8, 8), (8, 8, 8)]):
        sizes = plans[stage]["bytes_per_rank"]
        assert sizes["weights"] == pytest.approx(2 * count / weights, rel=0.001)
        assert sizes["gradients"] == pytest.approx(4 * count / gradients, rel=0.001)
        assert sizes["optimizer"] == pytest.approx(12 * count / optimizer, rel=0.001)


def test_recomputation_and_sequence_parallelism_save_activations(large):
    job = {"model_name_or_path": large, "objective": "orpo", "ranks": 8, "tensor_parallel_size": 8, "zero_stage": 0}
    job |= {"device_memory": "1TiB", "micro_batch_tokens": 8192}
    none, selective, full, whole_tokens = (
        plan(**job, **more)["bytes_per_rank"]["activations"]
        for more in (
            {},
            {"recompute": "selective"},
            {"recompute": "full"},
            {"recompute": "full", "sequence_parallel": "false"},
        )
    )
    assert full < selective / 3 < 0.85 * none / 3
    assert full < whole_tokens / 3


def test_a_job_that_does_not_fit_is_told_changes_that_work(large):
    job = {"model_name_or_path": large, "objective": "orpo", "device_memory": "48GiB"}
    planned = plan(ranks=2, **job)
    assert not planned["fits"]
    assert planned["remedies"][:2] == ["use_peft, load_in_4bit with bnb_4bit_use_double_quant", "32 ranks"]
    assert plan(ranks=32, **job)["fits"]
    assert not plan(ranks=16, **job)["fits"]
    assert "It would fit with any one of these" in run("plan", ranks=2, **job).stdout


def test_a_t4_gets_fp16_and_refuses_bf16(large):
    job = {"model_name_or_path": large, "objective": "orpo", "gpu": "Tesla T4"}
    assert plan(**job)["precision"] == "fp16"
    assert "cannot compute in bf16" in the_error(run("plan", status=2, precision="bf16", **job))


def test_train_chooses_a_leaner_layout_when_memory_is_short_and_refuses_when_there_is_none(tmp_path):
    train(tmp_path / "free", layout="2x1")
    reserved = read_lines(tmp_path / "free/metrics.jsonl")[-1]["reserved_memory_bytes"]
    train(tmp_path / "short", layout="2x1", device_memory=f"{reserved * 2 // 3}B")
    assert read_lines(tmp_path / "short/metrics.jsonl")[-1]["reserved_memory_bytes"] <= reserved * 2 // 3
    assert steps_of(tmp_path / "short")[-1] == pytest.approx(steps_of(tmp_path / "free")[-1], rel=1e-4, abs=1e-4)
    assert "does not fit" in the_error(train(tmp_path / "none", layout="2x1", device_memory="100KiB", status=2))
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranks": 6, "tensor_parallel_size": 4}, "Use one of 1, 2, 3, 6, or start 8 ranks"),
        ({"ranks": 8, "tensor_parallel_size": 2, "zero_group_size": 3}, "Use one of 1, 2, 4, or start 12 ranks"),
        ({"ranks": 4, "zero_stage": 0, "zero_group_size": 2}, "Use stage 1, 2 or 3"),
        ({"gpu": "abacus"}, "H100"),
        ({"device_memory": "24"}, "24GiB"),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(options, words):
    assert words in the_error(run("plan", status=2, **RECIPE | {"device": "auto"} | options))


def needed(planned):
    return planned["reserved_bytes"] + planned["overhead_bytes"]


def test_a_gpu_keeps_a_margin(large):
    job = {"model_name_or_path": large, "objective": "orpo", "gpu": "H100", "ranks": 2, **QLORA}
    least = needed(plan(device_memory="1GiB", **job))
    assert not plan(device_memory=f"{least + 2**20}B", **job)["fits"]
    assert plan(device_memory=f"{least + 2**27}B", **job)["fits"]
    assert needed(plan(device_memory="40GiB", **job)) < 0.98 * 40 * 2**30


def test_logits_are_computed_once_where_a_gpu_has_room(large):
    job = {"model_name_or_path": large, "objective": "sft", "gpu": "H100", "max_length": 8192, **QLORA}
    job["activation_offloading"] = "false"
    roomy = plan(device_memory="1000GiB", **job)["layout"]
    assert roomy["logit_chunk_tokens"] >= roomy["micro_batch_tokens"] >= 8192
    least = needed(plan(device_memory="1GiB", **job))
    assert plan(device_memory=f"{least + 2**27}B", **job)["layout"]["logit_chunk_tokens"] <= 2048


def test_a_slower_interconnect_makes_a_slower_step(large):
    job = {"model_name_or_path": large, "objective": "orpo", "ranks": 32, "zero_stage": 3, "tensor_parallel_size": 2}

    def seconds(gpu="A100", **links):
        return plan(gpu=gpu, **job, **links)["step_seconds"]

    usual = seconds()
    assert seconds(inter_node_bandwidth=1) > 2 * usual
    assert seconds(intra_node_bandwidth=4) > seconds("NVIDIA A100 80GB PCIe") > 1.1 * usual


def test_the_whole_runs_hours_and_disk_follow_from_its_rows(large):
    job = {"model_name_or_path": large, "objective": "orpo", "gpu": "H100", "ranks": 32, "global_batch_size": 64}
    assert "hours" not in plan(**job)
    planned = plan(dataset_rows=6400, num_train_epochs=2, save_steps=10, save_total_limit=2, **job)
    assert planned["steps"] == 200
    assert planned["hours"] == pytest.approx(200 * planned["step_seconds"] / 3600)
    assert planned["gpu_hours"] == pytest.approx(32 * planned["hours"])
    disk = planned["disk_bytes"]
    assert disk["total"] == 3 * disk["checkpoint"] + disk["model"]
    for steps in (1, 1_000_000):
        figure = re.search(r"take an estimated (\S+) hours", run("plan", max_steps=steps, **job).stdout)[1]
        assert "e" not in figure
        assert float(figure.replace(",", "")) == pytest.approx(steps * planned["step_seconds"] / 3600, rel=0.01)


def test_more_samples_run_than_the_cache_holds_at_full_length(large):
    job = {"model_name_or_path": large, "objective": "grpo", "gpu": "H100", "global_batch_size": 256, **QLORA}
    layout = plan(max_prompt_length=256, max_completion_length=4096, **job)["layout"]
    assert layout["cached_samples"] < layout["max_concurrent_samples"] <= 4 * layout["cached_samples"]
