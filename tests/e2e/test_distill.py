"""Distillation: its loss, teachers and layouts, and what it refuses. test_conformance.py compares it with TRL."""

import json
import math

import pytest

from gradients import ONE_LINEAR_STEP, relative_errors, store_tensors, stored_tensors, values_of
from harness import (
    MODEL,
    MODELS,
    ON_GPUS,
    PAIRS,
    RECIPE,
    ROOT,
    assert_same_weights,
    command,
    copy_model,
    evaluate,
    execute,
    read_lines,
    read_weights,
    run,
    steps_of,
    the_error,
    train,
    write_lines,
)

DISTILL = {
    "objective": "distill",
    "teacher_model_name_or_path": MODELS / "gemma2",  # Narrower than the student, and with a soft cap.
    "beta": 0.4,
    "max_prompt_length": 12,
    "max_completion_length": 6,
    "stop_token_id": ",".join(map(str, range(1, 300, 10))),  # So that the answers differ in length.
    "eval_samples": 100,
}
# The divergence at an answer's first token does not depend on what is drawn.
FIRST_TOKENS = {"max_steps": 1, "max_completion_length": 1, "shuffle": False}
QLORA = {"use_peft": True, "load_in_4bit": True, "lora_target_modules": "all-linear"}


def distill(output, **options):
    train(output, **DISTILL | options)
    return output


def refusal(output, **options):
    return the_error(train(output, status=2, **DISTILL | options))


def first_loss(output, **options):
    return steps_of(distill(output, **FIRST_TOKENS | options))[0]["loss"]


def losses_of(output):
    lines = read_lines(output / "metrics.jsonl")
    return [line[key] for line in lines for key in ("loss", "grad_norm", "entropy", "eval_loss") if key in line]


def with_rows(folder, family, count):
    """A tiny model whose embedding and head have so many rows. Further ones repeat the first."""
    tensors = stored_tensors(copy_model(folder, family, vocab_size=count) / "model.safetensors")
    for name, (entry, data) in tensors.items():
        if "embed_tokens" in name or "lm_head" in name:
            rows, *rest = entry["shape"]
            tensors[name] = (entry | {"shape": [count, *rest]}, (data + data)[: len(data) // rows * count])
    return store_tensors(folder, tensors)


def with_tokenizer(folder, change):
    file = copy_model(folder, "gemma2") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    change(tokenizer)
    file.write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    rows = [{"prompt": row["prompt"]} for row in read_lines(PAIRS)[-3:]]
    return {"eval_dataset_name": write_lines(tmp_path_factory.mktemp("rows") / "held-out.jsonl", rows), "eval_steps": 3}


@pytest.fixture(scope="module")
def plain(tmp_path_factory, held_out):
    return distill(tmp_path_factory.mktemp("plain"), save_steps=1, **held_out)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("student", "teacher", "beta"), [("gemma2", "granite", 0), ("phi", "gemma2", 0.7), ("granite", "phi", 1)]
)
def test_soft_caps_head_scales_and_biases_count_as_in_transformers(tmp_path, student, teacher, beta):
    import torch
    from transformers import AutoModelForCausalLM

    granite = {"model_type": "granite", "architectures": ["GraniteForCausalLM"], "logits_scaling": 0.4}
    folders = [
        copy_model(tmp_path / name, "llama", **granite) if name == "granite" else MODELS / name
        for name in (student, teacher)
    ]
    options = DISTILL | FIRST_TOKENS | {"beta": beta, "temperature": 0.8}
    options |= {"model_name_or_path": folders[0], "teacher_model_name_or_path": folders[1]}
    (step,) = steps_of(distill(tmp_path / "run", layout="1x2", logit_chunk_tokens=3, **options))

    rows = run("data --dump", **RECIPE | options).stdout.splitlines()[: RECIPE["global_batch_size"]]
    prompts = [torch.tensor([json.loads(row)["prompt_ids"]]) for row in rows]
    models = [
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        for folder in folders
    ]
    p, q = (torch.stack([model(ids).logits[0, -1] / 0.8 for ids in prompts]).double().softmax(1) for model in models)
    m = (1 - beta) * p + beta * q
    of_student, of_teacher = ((one * (one / m).log()).sum(1).mean() for one in (p, q))
    loss = {0: of_teacher, 1: of_student}.get(beta, beta * of_teacher + (1 - beta) * of_student)
    loss.backward()
    norm = math.hypot(*(weight.grad.norm().item() for weight in models[0].parameters()))
    expected = [loss.item(), norm, -(p * p.log()).sum(1).mean().item()]
    assert [step["loss"], step["grad_norm"], step["entropy"]] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "2x2", "zero_stage": 3, "recompute": "full", "logit_chunk_tokens": 4},
        {"layout": "3x1", "zero_stage": 3, "per_device_train_batch_size": 2},  # A rank runs out of rows.
        {"layout": "1x3", "recompute": "selective", "micro_batch_tokens": 24},
    ],
)
def test_every_layout_gives_the_same_run(tmp_path, plain, held_out, options):
    distill(tmp_path, **held_out | options)
    assert read_lines(tmp_path / "samples.jsonl") == read_lines(plain / "samples.jsonl")
    assert losses_of(tmp_path) == pytest.approx(losses_of(plain), rel=1e-4)
    assert_same_weights(tmp_path, plain)


def test_a_resume_gives_the_same_bits_and_needs_the_same_teacher(tmp_path, plain, held_out):
    resumed = held_out | {"resume_from_checkpoint": plain / "checkpoint-1"}
    moved = copy_model(tmp_path / "moved", "gemma2")
    distill(tmp_path / "same", teacher_model_name_or_path=moved, **resumed)
    assert read_weights(tmp_path / "same") == read_weights(plain)

    assert "teacher's quantization" in refusal(tmp_path / "quantised", teacher_load_in_4bit=True, **resumed)
    tensors = stored_tensors(moved / "model.safetensors")
    entry, data = tensors["model.norm.weight"]
    other = store_tensors(
        copy_model(tmp_path / "other", "gemma2"), tensors | {"model.norm.weight": (entry, bytes(len(data)))}
    )
    assert "another teacher" in refusal(tmp_path / "changed", teacher_model_name_or_path=other, **resumed)


def test_evaluation_gives_the_held_out_divergence_and_no_reward(plain, held_out):
    lines = read_lines(plain / "metrics.jsonl")
    assert not [key for line in lines + read_lines(plain / "samples.jsonl") for key in line if key.endswith("reward")]
    (logged,) = (line for line in lines if "eval_loss" in line)
    again = evaluate(**DISTILL | held_out | {"model_name_or_path": plain})
    assert again.keys() >= {"eval_loss", "eval_entropy", "eval_completions/mean_length"}
    assert again == pytest.approx({key: logged[key] for key in again}, rel=1e-4)


def test_training_lowers_the_held_out_divergence(tmp_path, held_out):
    options = {"max_steps": 12, "adam_epsilon": 1e-8, "eval_on_start": True, "load_best_model_at_end": True}
    done = train(tmp_path, **DISTILL | held_out | options)
    losses = [line["eval_loss"] for line in read_lines(tmp_path / "metrics.jsonl") if "eval_loss" in line]
    assert losses[-1] < 0.8 * losses[0]
    assert "nothing is being learned" not in done.stderr


@pytest.mark.parametrize("key", ["teacher_load_in_4bit", "teacher_load_in_8bit"])
def test_a_quantised_teacher_is_the_model_that_a_student_so_quantised_is(tmp_path, key):
    itself = {"teacher_model_name_or_path": MODEL, "use_peft": True, "beta": 1, key: True}
    alike = first_loss(tmp_path / "alike", **itself | {key.removeprefix("teacher_"): True})
    assert abs(alike) < 1e-6
    assert 1e-5 < first_loss(tmp_path / "unlike", **itself) < 0.2


def test_qlora_from_a_quantised_mixture_is_the_same_under_zero_3(tmp_path):
    options = QLORA | {"teacher_model_name_or_path": MODELS / "mixtral", "teacher_load_in_4bit": True, "max_steps": 2}
    one = distill(tmp_path / "one", **options)
    four = distill(tmp_path / "four", layout="2x2", zero_stage=3, recompute="full", **options)
    assert losses_of(four) == pytest.approx(losses_of(one), rel=1e-4)
    assert_same_weights(four, one)


@pytest.mark.parametrize("device", [{"device": "cpu"}, ON_GPUS], ids=["cpu", "cuda"])
def test_the_gradient_in_16_bits_is_near_that_in_fp32(tmp_path, device):
    start = {name: values_of(*tensor) for name, tensor in stored_tensors(MODEL / "model.safetensors").items()}

    def gradient(precision, **options):
        options |= FIRST_TOKENS | ONE_LINEAR_STEP | {"precision": precision, "logit_chunk_tokens": 4}
        weights = read_weights(distill(tmp_path / precision, **options))
        return {name: [a - b for a, b in zip(start[name], weights[name], strict=True)] for name in start}

    exact = gradient("fp32")
    # Sixteen roundings of each type.
    for precision, limit in (("bf16", 2**-4), ("fp16", 2**-7)):
        assert max(relative_errors(gradient(precision, **device), exact).values()) < limit, precision


def test_rows_of_padding_that_only_one_model_has_are_left_out(tmp_path):
    models = {"model_name_or_path": MODELS / "mistral", "teacher_model_name_or_path": MODELS / "qwen3"}
    expected = pytest.approx(first_loss(tmp_path / "plain", **models), rel=1e-5)
    teacher = {"teacher_model_name_or_path": with_rows(tmp_path / "teacher", "qwen3", 352)}
    assert first_loss(tmp_path / "of-teacher", layout="1x2", **models | teacher) == expected

    # The last of three ranks has only padding.
    student = with_rows(tmp_path / "student", "mistral", 512)
    assert first_loss(tmp_path / "of-student", layout="1x3", **models | {"model_name_or_path": student}) == expected
    before = values_of(*stored_tensors(student / "model.safetensors")["lm_head.weight"])
    after, known = read_weights(tmp_path / "of-student")["lm_head.weight"], len(before) // 512 * 301
    assert list(after[known:]) == list(before[known:])
    assert list(after[:known]) != list(before[:known])


def test_another_vocabulary_is_refused(tmp_path):
    def swap(tokenizer):
        # Each is half of a character, so both decode to the same replacement mark.
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["\u00e0"], vocabulary["\u00e1"] = vocabulary["\u00e1"], vocabulary["\u00e0"]

    def add(tokenizer):
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": 301, "content": "<new>"})

    for teacher, words in {
        with_tokenizer(tmp_path / "swapped", swap): 'is "\u00e1" in the teacher, and "\u00e0" in the student',
        with_tokenizer(tmp_path / "added", add): "the teacher has 302 tokens, and the student 301",
        with_rows(tmp_path / "short", "gemma2", 296): "embeddings for 296 tokens",
    }.items():
        error = refusal(tmp_path / "run", teacher_model_name_or_path=teacher)
        assert f"{teacher} has another vocabulary" in error and words in error


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"teacher_model_name_or_path": None}, "needs a teacher"),
        ({"beta": 1.5}, "from 0, the forward KL, to 1"),
        ({"temperature": 0}, "temperature"),
        ({"reward_command": "cat"}, "distill does not use it"),
        ({"num_generations": 2}, "distill does not use it"),
        ({"objective": "grpo", "reward_command": "cat"}, "grpo does not use it"),
        ({"teacher_load_in_4bit": True, "teacher_load_in_8bit": True}, "Keep one of the two"),
        ({"teacher_model_init_kwargs": "{subfolder: other}"}, "cannot load a teacher that way"),
        ({"lmbda": 0.5}, "GKD"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, options, words):
    assert words in refusal(tmp_path, **options)


def test_several_teachers_are_refused(tmp_path):
    (tmp_path / "job.json").write_text(json.dumps({"teacher_model_name_or_path": {"math": "one", "code": "other"}}))
    words = command("train", output_dir=tmp_path / "run", **RECIPE | {"objective": "distill"})
    assert "teacher_model_name_or_path" in the_error(execute([*words, tmp_path / "job.json"], status=2))


def test_the_teachers_folder_is_not_written_to(tmp_path):
    teacher = copy_model(tmp_path / "teacher", "gemma2")
    before = (teacher / "model.safetensors").read_bytes()
    assert str(teacher) in refusal(teacher, teacher_model_name_or_path=teacher, overwrite_output_dir=True)
    assert (teacher / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "1x1"},
        {"layout": "2x1", "zero_stage": 3, "recompute": "full", "teacher_load_in_4bit": True} | QLORA,
    ],
)
def test_the_plan_counts_the_teacher_within_5_percent(tmp_path, options):
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": "7" * 100}] * 8)
    sizes = {"max_completion_length": 24, "min_new_tokens": 24, "global_batch_size": 8, "logit_chunk_tokens": 64}
    layout = {"tensor_parallel_size": 1, "zero_stage": 0, "recompute": "none"}
    options = RECIPE | DISTILL | layout | sizes | options | {"dataset_name": rows, "max_steps": 1}
    options["teacher_model_name_or_path"] = MODELS / "phi"
    (step,) = read_lines(distill(tmp_path / "run", **options) / "metrics.jsonl")

    def plan(**changes):
        alone = {"layout": "1x1", "ranks": options["layout"][0], "json": True}
        return json.loads(run("plan", **options | alone | changes).stdout)["bytes_per_rank"]

    planned = plan()
    assert planned["total"] == pytest.approx(step["peak_memory_bytes"], rel=0.05)
    untaught = {"objective": "grpo", "beta": 0, "teacher_model_name_or_path": None, "teacher_load_in_4bit": None}
    assert plan(**untaught)["weights"] < 0.8 * planned["weights"]


def test_mfu_counts_the_teacher(tmp_path):
    (step,) = read_lines(distill(tmp_path, max_steps=1, save_strategy="no") / "metrics.jsonl")
    timers = json.loads((tmp_path / "timers.json").read_text())
    flops = {one["name"]: one["flops"]["mean"] for one in timers["phases"] if one["name"].startswith("step")}
    assert flops["step/forward/teacher"] > 0.03 * sum(flops.values())
    assert step["mfu"] * step["step_seconds"] * timers["peak_flops"] == pytest.approx(sum(flops.values()), rel=0.01)


def test_a_recipe_of_trls_is_understood(tmp_path):
    keys = {"teacher_model_name_or_path": str(MODELS / "gemma2"), "use_vllm": True, "max_completion_length": 2}
    keys["teacher_model_init_kwargs"] = {"dtype": "bfloat16", "load_in_4bit": True}
    (tmp_path / "job.json").write_text(json.dumps(keys))
    flags = RECIPE | {"objective": None, "max_steps": 1, "output_dir": tmp_path / "run"}
    execute([*command("train", **flags), tmp_path / "job.json"])
    lines = (tmp_path / "run/recipe.yaml").read_text().splitlines()
    assert {"objective: distill", "beta: 1", "teacher_load_in_4bit: true"} <= set(lines)


@pytest.mark.peers
def test_the_defaults_that_trl_writes_out_are_taken(tmp_path):
    import trl

    config = trl.DistillationConfig(use_cpu=True, teacher_model_name_or_path=str(MODELS / "gemma2"))
    (tmp_path / "job.json").write_text(config.to_json_string())
    flags = RECIPE | {"objective": None, "max_steps": 1, "max_completion_length": 2, "output_dir": tmp_path / "run"}
    execute([*command("train", **flags), tmp_path / "job.json"])
    assert "objective: distill\n" in (tmp_path / "run/recipe.yaml").read_text()


def test_the_shipped_recipe_is_planned():
    models = {"model_name_or_path": MODEL, "teacher_model_name_or_path": MODELS / "phi"}
    words = command("plan", json=True, ranks=1, device_memory="8GiB", **models)
    assert json.loads(execute([*words, ROOT / "inputs/distill.yaml"]).stdout)["fits"]
