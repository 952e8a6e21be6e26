"""PPO and GRPO: their rounds on any layout, their rewards, their evaluations, and how they stop and go on."""

import json
import math
import re
import shutil
import statistics

import pytest

from harness import (
    MODELS,
    ON_EMULATOR,
    PAIRS,
    PLAIN_TEMPLATE,
    RECIPE,
    ROOT,
    command,
    copy_model,
    evaluate,
    execute,
    read_lines,
    read_weights,
    run,
    steps_of,
    the_error,
    write_lines,
)
from in_transformers import load
from online import LETTERS, OBJECTIVES, assert_same_rounds, evaluations_of, program, recipe, samples_of, tune

slow = pytest.mark.slow
QLORA = {"model_name_or_path": MODELS / "mixtral", "use_peft": True, "load_in_4bit": True}


def assert_memory_was_planned(output, done):
    """The pool would have grown by at least 64 MiB."""
    planned, unit = re.search(r"^memory +([\d.]+) ([KM])iB", done.stderr, re.M).groups()
    (reserved,) = {line["reserved_memory_bytes"] for line in read_lines(output / "metrics.jsonl") if "loss" in line}
    assert reserved == pytest.approx(float(planned) * {"K": 2**10, "M": 2**20}[unit], abs=2**16)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    rows = [{"prompt": row["prompt"]} for row in read_lines(PAIRS)[-3:]]
    return {"eval_dataset_name": write_lines(tmp_path_factory.mktemp("rows") / "held-out.jsonl", rows), "eval_steps": 2}


@pytest.fixture(scope="module")
def plain(tmp_path_factory, held_out):
    """The run of each objective on one rank."""
    outputs = {objective: tmp_path_factory.mktemp(objective) for objective in OBJECTIVES}
    for objective, output in outputs.items():
        tune(output, objective, **held_out)
    return outputs


@pytest.mark.parametrize(
    ("objective", "variant"),
    [
        ("ppo", {"layout": "2x1", "zero_stage": 3, "ds3_gather_for_generation": False}),
        ("ppo", {"layout": "1x2"}),
        ("grpo", {"layout": "2x1", "zero_stage": 3, "ds3_gather_for_generation": True}),
        ("grpo", {"layout": "1x2"}),
        ("grpo", {"micro_batch_tokens": 24, "max_concurrent_samples": 3, "recompute": "full"}),
        pytest.param("ppo", {"layout": "2x1", "zero_stage": 0}, marks=slow),
        pytest.param("ppo", {"layout": "2x2", "zero_stage": 3, "ds3_gather_for_generation": True}, marks=slow),
        pytest.param("grpo", {"layout": "2x1", "zero_stage": 2, "per_device_train_batch_size": 3}, marks=slow),
        pytest.param("grpo", {"layout": "4x1", "zero_stage": 3, "ds3_gather_for_generation": False}, marks=slow),
    ],
)
def test_every_layout_draws_the_same_samples_and_learns_the_same(tmp_path, plain, held_out, objective, variant):
    done = tune(tmp_path, objective, **held_out | variant)
    assert_same_rounds(tmp_path, plain[objective])
    assert_memory_was_planned(tmp_path, done)
    log, gathers = done.stderr, variant.get("ds3_gather_for_generation")
    assert ("from gathered weights" in log, "in lockstep" in log) == (gathers is True, gathers is False)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_resumed_run_is_the_same_bit_for_bit(tmp_path, plain, held_out, objective):
    output = shutil.copytree(plain[objective], tmp_path / "run")
    (output / "model.safetensors").unlink()
    tune(output, objective, resume_from_checkpoint=output / "checkpoint-1", **held_out)
    assert steps_of(output) == steps_of(plain[objective])
    assert evaluations_of(output) == evaluations_of(plain[objective])
    assert read_lines(output / "samples.jsonl") == read_lines(plain[objective] / "samples.jsonl")
    assert read_weights(output) == read_weights(plain[objective])


@slow
@pytest.mark.parametrize(("objective", "layout"), [("ppo", "1x2"), ("grpo", "2x1")])
def test_a_run_resumes_on_another_layout(tmp_path, plain, held_out, objective, layout):
    output = shutil.copytree(plain[objective], tmp_path / "run")
    tune(output, objective, resume_from_checkpoint=output / "checkpoint-1", layout=layout, **held_out)
    assert_same_rounds(output, plain[objective])


@pytest.mark.parametrize(
    ("key", "value"), [("stop_token", "eos"), ("num_generations", 2), ("temperature", 0.5), ("num_iterations", 1)]
)
def test_a_run_does_not_resume_with_other_rounds(tmp_path, plain, key, value):
    done = tune(tmp_path, "grpo", resume_from_checkpoint=plain["grpo"] / "checkpoint-1", status=2, **{key: value})
    assert f"was trained with {key}" in the_error(done)


def test_the_log_agrees_with_the_samples(plain):
    for objective, output in plain.items():
        for line in read_lines(output / "metrics.jsonl"):
            prefix = "" if "loss" in line else "eval_"
            samples = [sample for sample in samples_of(output, bool(prefix)) if sample["step"] == line["step"]]
            rewards = [sum(map(str.islower, sample["completion"])) / 10 for sample in samples]
            assert [sample["reward"] for sample in samples] == rewards
            assert line[prefix + "reward"] == pytest.approx(statistics.mean(rewards))
            cut = statistics.mean(not sample["ended"] for sample in samples)
            assert line[prefix + "completions/clipped_ratio"] == pytest.approx(cut)
            if not prefix:
                assert len(samples) == OBJECTIVES[objective]["global_batch_size"]
                assert line["decode_tokens"] == pytest.approx(len(samples) * (line["completions/mean_length"] - 1))
                parts = [line[f"{part}_seconds"] for part in ("sampling", "reward", "training")]
                assert min(parts) > 0 and sum(parts) <= line["step_seconds"]


def test_only_steps_move_the_kl_coefficient(plain):
    # Each step's KL is far below the target, so the coefficient falls by 0.2 x 5 samples / horizon.
    assert [line["objective/kl_coef"] for line in steps_of(plain["ppo"])] == pytest.approx([0.2, 0.18, 0.162])


def test_the_written_recipe_repeats_the_run(tmp_path, plain):
    execute([*command("train", output_dir=tmp_path), plain["ppo"] / "recipe.yaml"])
    assert steps_of(tmp_path) == steps_of(plain["ppo"])


@pytest.mark.parametrize(("objective", "layout"), [("ppo", "1x1"), ("grpo", "2x1")])
def test_eval_repeats_the_last_evaluation_of_a_run(plain, held_out, objective, layout):
    output = plain[objective]
    metrics = evaluate(**recipe(objective, model_name_or_path=output, layout=layout, **held_out))
    assert metrics["eval_reward"] > 0
    assert metrics == {key: evaluations_of(output)[-1][key] for key in metrics}


def test_the_best_model_is_the_one_with_the_highest_reward(tmp_path, held_out):
    options = held_out | {"eval_steps": 1, "load_best_model_at_end": True}
    # Each step has 5 samples and each evaluation 3, so the second evaluation's are 13 to 15.
    log = tune(tmp_path, "ppo", reward_command=program("9 if 13 <= i <= 15 else i % 3"), **options).stderr
    assert "loading the best model: eval_reward 9.0000, at step 2" in log


def test_the_first_step_has_no_kl_and_a_ratio_of_one(tmp_path):
    # The adapter has been trained, so it is part of the reference, and its dropout shows in the scores.
    shared = {"lora_model_dir": MODELS / "llama-adapter", "max_steps": 2}
    tune(tmp_path / "ppo", "ppo", num_ppo_epochs=1, num_mini_batches=1, **shared)
    first, second = steps_of(tmp_path / "ppo")
    assert (first["objective/kl"], first["policy/approxkl_avg"], first["val/ratio"]) == (0, 0, pytest.approx(1))
    assert second["objective/kl"] != 0
    tune(tmp_path / "grpo", "grpo", lora_dropout=0.5, learning_rate=0, epsilon=1e-6, **shared)
    assert [(line["kl"], line["clip_ratio/region_mean"]) for line in steps_of(tmp_path / "grpo")] == [(0, 0)] * 2


@pytest.mark.peers
def test_two_rounds_of_ppo_match_autograd(tmp_path):
    import torch

    prompts = [row["prompt"] for row in read_lines(PAIRS)[:3]]
    options = {"dataset_name": write_lines(tmp_path / "prompts.jsonl", [{"prompt": text} for text in prompts])}
    options |= {"do_sample": False, "stop_token_id": None, "stop_token": "none", "max_prompt_length": None}
    options |= {"global_batch_size": 3, "num_mini_batches": 1, "adap_kl_ctrl": None, "horizon": None, "max_steps": 2}
    tune(tmp_path / "run", "ppo", max_grad_norm=0, lr_scheduler_type="constant", **options)

    (policy, tokenizer), (reference, _) = load(MODELS / "llama"), load(MODELS / "llama")
    head = torch.nn.Linear(policy.config.hidden_size, 1)
    weights = [*policy.requires_grad_().parameters(), *map(torch.nn.init.zeros_, head.parameters())]
    optimizer = torch.optim.Adam(weights, RECIPE["learning_rate"], eps=RECIPE["adam_epsilon"])

    def scores(model, texts):
        outputs = [model(ids, output_hidden_states=True) for ids in texts]
        logits = torch.cat([output.logits[:, -9:-1] for output in outputs]) / 0.7
        logprobs = logits.log_softmax(-1).gather(-1, torch.cat([ids[:, -8:] for ids in texts])[..., None])
        return logprobs[..., 0], torch.cat([head(output.hidden_states[-1][:, -9:-1]) for output in outputs])[..., 0]

    for line in steps_of(tmp_path / "run"):
        with torch.no_grad():
            texts = [torch.tensor([tokenizer(text)["input_ids"]]) for text in prompts]
            for _ in range(8):
                texts = [torch.cat([ids, policy(ids).logits[:, -1:].argmax(-1)], 1) for ids in texts]
            old, old_values = scores(policy, texts)
            kl = old - scores(reference, texts)[0]
        answers = [tokenizer.decode(ids[0, -8:], skip_special_tokens=True) for ids in texts]
        advantages = -0.05 * kl - old_values
        advantages[:, -1] += torch.tensor([sum(map(str.islower, text)) / 10 for text in answers])
        for t in reversed(range(7)):
            advantages[:, t] += old_values[:, t + 1] + 0.95 * advantages[:, t + 1]
        returns, advantages = advantages + old_values, (advantages - advantages.mean()) / advantages.std()
        updates = []
        for _ in range(2):
            logprobs, values = scores(policy, texts)
            ratio, near = (logprobs - old).exp(), values.clamp(old_values - 0.2, old_values + 0.2)
            loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).mean()
            loss = loss + 0.1 * torch.maximum((values - returns) ** 2, (near - returns) ** 2).mean() / 2
            optimizer.zero_grad()
            loss.backward()
            updates.append((loss.item(), torch.cat([weight.grad.flatten() for weight in weights]).norm().item()))
            optimizer.step()
        expected = (*map(statistics.mean, zip(*updates, strict=True)), kl.sum(1).mean().item())
        assert (line["loss"], line["grad_norm"], line["objective/kl"]) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert line["step"] == 2 and line["objective/kl"] != 0


@pytest.mark.parametrize(("objective", "options"), [("ppo", {"kl_coef": 0.001}), ("grpo", {"beta": 0})])
def test_the_reward_rises(tmp_path, objective, options):
    options = options | {"global_batch_size": 32, "max_steps": 12, "adam_epsilon": 1e-8, "save_steps": None}
    options |= {"stop_token_id": None, "max_prompt_length": 4, "max_completion_length": 4}
    tune(tmp_path, objective, **options)
    rewards = [line["reward"] for line in steps_of(tmp_path)]
    assert statistics.mean(rewards[-2:]) > 1.5 * statistics.mean(rewards[:2])


@pytest.mark.parametrize(("objective", "layout"), [("ppo", "1x2"), ("grpo", "2x1")])
def test_experts_in_4_bits_learn_the_same_on_emulated_gpus(tmp_path, objective, layout):
    options = QLORA | {"max_steps": 2, "global_batch_size": 4, "max_prompt_length": 5, "max_completion_length": 4}
    tune(tmp_path / "cpu", objective, **options)
    done = tune(tmp_path / "cuda", objective, **ON_EMULATOR, layout=layout, **options)
    assert_same_rounds(tmp_path / "cuda", tmp_path / "cpu")
    assert_memory_was_planned(tmp_path / "cuda", done)
    assert all(line["grad_norm"] > 0 for line in steps_of(tmp_path / "cuda"))


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        ("ppo", {"global_batch_size": 1, "num_mini_batches": None, "mini_batch_size": 1}),
        pytest.param("grpo", {"global_batch_size": 4, "use_peft": True, "lora_dropout": 0.3}, marks=slow),
    ],
)
def test_a_batch_of_one_row_works_on_two_ranks(tmp_path, objective, options):
    tune(tmp_path / "one", objective, **options)
    tune(tmp_path / "two", objective, layout="2x1", zero_stage=2, **options)
    assert_same_rounds(tmp_path / "two", tmp_path / "one")
    assert all(line["grad_norm"] > 0 for line in steps_of(tmp_path / "two"))


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_fp16_follows_fp32(tmp_path, plain, objective):
    tune(tmp_path, objective, precision="fp16")
    first, expected = steps_of(tmp_path)[0], steps_of(plain[objective])[0]
    assert first["loss_scale"] > 1
    assert first["reward"] == expected["reward"]
    assert first["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.05)
    assert all(math.isfinite(line["grad_norm"]) for line in steps_of(tmp_path))


@pytest.mark.parametrize(
    ("options", "advice"), [({}, "Check the reward"), ({"min_new_tokens": 8}, "Raise max_completion_length")]
)
def test_equal_rewards_teach_nothing_and_say_so_once(tmp_path, options, advice):
    log = tune(tmp_path, "grpo", reward_command=program("0.3"), beta=0, **options).stderr
    outcomes = [(line["loss"], line["grad_norm"], line["frac_reward_zero_std"]) for line in steps_of(tmp_path)]
    assert outcomes == [(0, 0, 1)] * 3
    assert log.count("nothing is being learned") == 1 and advice in log


def test_a_reward_model_reads_text_and_adds_to_the_program(tmp_path):
    judge = copy_model(tmp_path / "judge", "llama-reward")
    tokenizer = json.loads((judge / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    letters = [token for token in vocabulary if len(token) == 1]
    vocabulary |= dict(zip(letters, [vocabulary[token] for token in reversed(letters)], strict=True))
    (judge / "tokenizer.json").write_text(json.dumps(tokenizer))
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "good node:", "bonus": 3}])

    output = tmp_path / "run"
    rewards = {"reward_model_path": judge, "reward_command": program("sample['bonus']"), "reward_weights": "2,-0.5"}
    done = tune(output, "grpo", dataset_name=prompts, layout="2x1", zero_stage=3, max_steps=2, **rewards)
    assert_memory_was_planned(output, done)
    rows = [{"prompt": "good node:", "completion": sample["completion"]} for sample in samples_of(output)]
    texts = write_lines(tmp_path / "texts.jsonl", rows)
    scored = run("score", model_name_or_path=judge, dataset_name=texts, device="cpu", precision="fp32").stdout
    expected = [2 * json.loads(line)["reward"] - 1.5 for line in scored.splitlines()]
    assert [sample["reward"] for sample in samples_of(output)] == pytest.approx(expected, abs=1e-4)
    assert len(set(expected)) > 2


def test_a_reward_model_reads_the_sampled_turn_of_a_pair_of_conversations(tmp_path):
    options = {"dataset_name": ROOT / "inputs/demo/train.jsonl", "chat_template": PLAIN_TEMPLATE, "max_steps": 1}
    options |= {"reward_command": None, "reward_model_path": MODELS / "llama-reward", "max_prompt_length": 32}
    assert "no chat template" in the_error(tune(tmp_path, "grpo", status=2, **options))
    tune(tmp_path, "grpo", reward_model_chat_template=PLAIN_TEMPLATE, **options)
    assert steps_of(tmp_path)[0]["frac_reward_zero_std"] == 0


def test_a_sample_that_the_reward_model_cannot_read_leaves_a_checkpoint(tmp_path):
    rows = [{"prompt": "good node:"}, {"prompt": [{"role": "user", "content": "good node"}]}]
    options = {"dataset_name": write_lines(tmp_path / "rows.jsonl", rows), "shuffle": False, "global_batch_size": 1}
    options |= {"chat_template": PLAIN_TEMPLATE, "num_mini_batches": 1, "save_strategy": "no", "max_prompt_length": 32}
    options |= {"reward_command": None, "reward_model_path": MODELS / "llama-reward", "save_steps": None}
    done = tune(tmp_path / "run", "ppo", status=2, layout="2x1", **options)
    assert "cannot read a sample" in the_error(done)
    assert (tmp_path / "run/checkpoint-1").is_dir()


@pytest.mark.parametrize(
    ("fault", "sample", "layout", "words", "kept"),
    [
        ("sys.exit('out of luck')", 7, "2x1", "out of luck", 1),
        ("'nan'", 0, "1x1", "not a finite number", 0),
        ("'good'", 11, "1x1", "not a finite number", 2),  # In the evaluation at step 2.
        pytest.param("time.sleep(60)", 14, "1x2", "gave no answer within 3 s", 2, marks=slow),
    ],
)
def test_a_failing_program_leaves_a_checkpoint_to_go_on_from(
    tmp_path, plain, held_out, fault, sample, layout, words, kept
):
    options = held_out | {"save_strategy": "no", "save_steps": None, "reward_timeout": 3}
    failing = program(f"{fault} if i == {sample} else {LETTERS}")
    done = tune(tmp_path, "ppo", reward_command=failing, layout=layout, status=2, **options)
    assert the_error(done).startswith("error: reward_command")
    assert words in done.stderr.split("flush=True)'`")[-1] and '"completion"' in done.stderr
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{kept}"]
    tune(tmp_path, "ppo", resume_from_checkpoint="auto", **options)
    assert_same_rounds(tmp_path, plain["ppo"])


@slow
def test_a_slow_program_is_not_taken_for_a_stuck_rank(tmp_path):
    sleepy = program(f"time.sleep(4) or {LETTERS}")
    tune(tmp_path, "ppo", reward_command=sleepy, reward_workers=3, layout="2x1", collective_timeout=2, max_steps=1)
    step = read_lines(tmp_path / "metrics.jsonl")[0]
    # The programs start on the first completions while the others are being sampled.
    assert step["sampling_seconds"] + step["reward_seconds"] >= 8


def test_shared_prompts_do_not_make_the_planner_recompute(tmp_path):
    log = tune(tmp_path, "grpo", global_batch_size=8, num_generations=8, max_prompt_length=64, max_steps=1).stderr
    assert "recompute none" in log


def test_an_automatic_batch_is_rounded_up_to_whole_groups(tmp_path):
    log = tune(tmp_path, "grpo", global_batch_size=None, num_generations=3, max_steps=1).stderr
    assert "rounded up from 8 to 9 samples" in log
    assert len(samples_of(tmp_path)) == 9


@pytest.mark.parametrize(
    ("objective", "options", "words"),
    [
        ("grpo", {"global_batch_size": 10}, "Use 8 or 12"),
        ("grpo", {"num_generations": 1}, "at least 2"),
        ("ppo", {"reward_command": None}, "needs a reward"),
        ("ppo", {"reward_weights": "1,2"}, "there is one reward"),
        ("ppo", {"num_mini_batches": 6}, "more than a step's samples"),
        ("ppo", {"mini_batch_size": 2}, "Keep one of the two"),
        ("ppo", {"reward_model_path": MODELS / "llama"}, "has no reward head"),
    ],
)
def test_rounds_that_cannot_work_are_refused(tmp_path, objective, options, words):
    assert words in the_error(tune(tmp_path, objective, status=2, **options))


def test_an_answer_may_not_run_past_the_models_longest_text(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = copy_model(tmp_path / "model", rope_parameters=rope, max_position_embeddings=16)
    done = tune(tmp_path / "run", "ppo", model_name_or_path=model, status=2)
    assert "max_prompt_length and max_completion_length" in the_error(done)


def plan(**options):
    return json.loads(run("plan", json=True, **RECIPE | recipe("grpo", reward_command=None, **options)).stdout)


def test_a_plan_counts_the_cache_the_reference_and_the_reward_model():
    bare = plan(beta=0)
    weights = bare["bytes_per_rank"]["weights"]
    assert plan()["bytes_per_rank"]["weights"] == 2 * weights
    assert plan(beta=0, reward_model_path=MODELS / "llama-reward")["bytes_per_rank"]["weights"] > 1.9 * weights

    wide = {"global_batch_size": 256, "max_completion_length": 400, "beta": 0}
    cache = 256 * 400 * 2 * 2 * 3 * 64 * 4  # Samples, tokens, layers, keys and values, heads, their size, bytes.
    assert cache < plan(**wide)["bytes_per_rank"]["activations"] < 1.1 * cache
    assert plan(device_memory=f"{cache // 2**22}MiB", **wide)["fits"]
    assert not plan(device_memory=f"{cache // 2**22}MiB", max_concurrent_samples=256, **wide)["fits"]


@pytest.mark.parametrize(("ranks", "memory"), [(8, "79GiB"), pytest.param(2, "45GiB", marks=slow)])
def test_the_recipe_for_mixtral_fits(tmp_path, ranks, memory):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 32000}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "num_local_experts": 8}
    model = copy_model(tmp_path / "model", "mixtral", num_experts_per_tok=2, **shape)
    options = {"model_name_or_path": model, "ranks": ranks, "device_memory": memory, "json": True}
    report = json.loads(execute([*command("plan", **options), ROOT / "inputs/mixtral-qlora-ppo.yaml"]).stdout)
    assert report["fits"] and round(report["parameters"] / 1e8) == 467
