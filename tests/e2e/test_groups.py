"""What is done with groups of samples: RLOO, filter_groups and steps_per_generation; and the sampler's gap."""

import collections
import runpy
import statistics

import pytest

from harness import MODEL, PAIRS, RECIPE, command, execute, read_lines, steps_of, the_error, write_lines
from online import assert_same_rounds, program, recipe, samples_of, tune, tune_with

GAP = "sampling/sampling_logp_difference/"
# Few answers begin with such an id, so many groups have only zeros.
RARE = program("int(sample['completion_ids'][0] % 8 == 0)")
FILTERED = {"reward_command": RARE, "filter_groups": True, "use_peft": True, "lora_dropout": 0.2}
PATCHY = """
import json

def first(completion_ids, **kwargs):
    with open("sampled.json", "a") as file:
        print(json.dumps(completion_ids), file=file)
    # The last group has one reward, and one sample of the first has none.
    return [None if i in (1, 9, 10, 11) else ids[0] % 7 / 3 for i, ids in enumerate(completion_ids)]

async def length(completion_ids, **kwargs):
    return [None if i % 2 or i > 8 else len(ids) / 4 for i, ids in enumerate(completion_ids)]
"""


def run_trl(folder, objective, options):
    """Its logged lines, for two rounds on the completions that preftune sampled."""
    import datasets
    import trl

    sampled = read_lines(folder / "sampled.json")
    base = getattr(trl, f"{objective.upper()}Trainer")

    class Given(base):
        def _generate_single_turn(self, *_):
            return sampled.pop(0) if objective == "rloo" else (sampled.pop(0), None, None)

    config = getattr(trl, f"{objective.upper()}Config")(
        output_dir="theirs",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
        logging_steps=1,
        max_steps=2 * options["num_iterations"],
        per_device_train_batch_size=12,
        num_generations=4,
        max_completion_length=8,
        shuffle_dataset=False,
        lr_scheduler_type="constant",
        learning_rate=RECIPE["learning_rate"],
        adam_epsilon=RECIPE["adam_epsilon"],
        **options,
    )
    functions = runpy.run_path("patchy.py")
    rows = datasets.Dataset.from_list(read_lines(folder / "rows.jsonl"))
    trainer = Given(str(MODEL), reward_funcs=[functions["first"], functions["length"]], args=config, train_dataset=rows)
    trainer.eos_token_ids = [int(token) for token in recipe(objective)["stop_token_id"].split(",")]
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


@pytest.mark.peers
@pytest.mark.parametrize(
    ("objective", "options"),
    [
        ("rloo", {"beta": 0.0, "num_iterations": 1}),
        ("rloo", {"beta": 0.5, "num_iterations": 2, "temperature": 0.8, "epsilon": 0.05, "epsilon_high": 0.1}),
        ("rloo", {"beta": 0.5, "num_iterations": 2, "normalize_advantages": True, "reward_clip_range": (0.5, 1.5)}),
        ("rloo", {"beta": 0.5, "num_iterations": 2, "mask_truncated_completions": True}),
        ("grpo", {"beta": 0.0, "num_iterations": 2}),
    ],
)
def test_two_steps_on_given_completions_match_trl(tmp_path, monkeypatch, objective, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "patchy.py").write_text(PATCHY)
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": row["prompt"]} for row in read_lines(PAIRS)[:3]])
    options = options | {"reward_weights": [1, 0.5]}
    ours = {key: ",".join(map(str, v)) if isinstance(v, (list, tuple)) else v for key, v in options.items()}
    ours |= {"dataset_name": rows, "shuffle": False, "max_prompt_length": None, "lr_scheduler_type": "constant"}
    tune_with(tmp_path, objective, ["patchy.first", "patchy.length"], max_steps=2, **ours)

    # The second step is the first with a KL.
    theirs, updates = run_trl(tmp_path, objective, options), options["num_iterations"]
    for step, line in enumerate(steps_of(tmp_path / "run")):
        lines = theirs[step * updates : (step + 1) * updates]
        keys = ["loss", "grad_norm", "entropy", "clip_ratio/region_mean", "reward", "reward_std"]
        keys += ["frac_reward_zero_std", "rewards/first/mean", "rewards/length/std"] + ["kl"] * (options["beta"] > 0)
        for key in keys:
            expected = statistics.mean(one[key] for one in lines if key in one)
            assert line[key] == pytest.approx(expected, rel=1e-3, abs=1e-5), (step, key)
    assert step == 1 and line["grad_norm"] > 0 and line.get("kl") != 0


@pytest.mark.peers
def test_what_trls_rloo_config_writes_is_a_recipe(tmp_path):
    import trl

    config = trl.RLOOConfig(str(tmp_path / "run"), use_cpu=True, bf16=False, max_steps=1, max_completion_length=4)
    (tmp_path / "config.json").write_text(config.to_json_string())
    flags = {"model_name_or_path": MODEL, "dataset_name": PAIRS, "reward_command": program()}
    assert "training   rloo" in execute([*command("train", **flags), tmp_path / "config.json"]).stderr


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        ("rloo", {"normalize_advantages": True}),
        ("grpo", FILTERED),
        ("grpo", {"steps_per_generation": 5, "min_p": 0.5}),
    ],
)
def test_any_layout_gives_the_same_run_and_a_resume_the_same_bits(tmp_path, objective, options):
    tune(tmp_path / "one", objective, **options)
    for layout in ("3x1", "2x2"):
        tune_with(tmp_path, objective, [], output=layout, layout=layout, **{"reward_command": program()} | options)
        assert_same_rounds(tmp_path / layout, tmp_path / "one")
    tune(tmp_path / "resumed", objective, resume_from_checkpoint=tmp_path / "one/checkpoint-1", **options)
    (weights,) = (tmp_path / "one").glob("*model.safetensors")
    assert (tmp_path / "resumed" / weights.name).read_bytes() == weights.read_bytes()


def test_groups_of_equal_rewards_are_replaced_and_the_others_stay(tmp_path):
    def groups_of(output):
        groups = collections.defaultdict(list)
        for index, sample in enumerate(one for one in samples_of(output) if one["step"] == 1):
            groups[index % 6].append((sample["prompt"], sample["completion"], sample["reward"]))
        return list(groups.values())

    def is_equal(group):
        return len({reward for _, _, reward in group}) == 1

    tune(tmp_path / "plain", "grpo", reward_command=RARE, global_batch_size=24)
    tune(tmp_path / "filtered", "grpo", reward_command=RARE, global_batch_size=24, filter_groups=True)
    plain, filtered = groups_of(tmp_path / "plain"), groups_of(tmp_path / "filtered")
    assert 0 < sum(map(is_equal, plain)) < 6 and not any(map(is_equal, filtered))
    assert all(is_equal(before) or before == after for before, after in zip(plain, filtered, strict=True))
    before, after = steps_of(tmp_path / "plain")[0], steps_of(tmp_path / "filtered")[0]
    assert after["filter_groups/replaced_ratio"] == pytest.approx(before["frac_reward_zero_std"])
    assert after["filter_groups/unfiltered_reward"] == before["reward"]
    resumed = {"resume_from_checkpoint": tmp_path / "filtered/checkpoint-1", "global_batch_size": 24}
    assert "filter_groups" in the_error(tune(tmp_path / "other", "grpo", status=2, **resumed))


def test_the_search_for_other_groups_is_bounded(tmp_path):
    done = tune(tmp_path, "grpo", reward_command=program("1"), filter_groups=True, max_num_gen_batches=3)
    assert {(line["filter_groups/batches"], line["frac_reward_zero_std"]) for line in steps_of(tmp_path)} == {(3, 1)}
    assert "nothing is being learned" in done.stderr


def test_steps_per_generation_samples_for_several_updates_at_once(tmp_path):
    options = {"global_batch_size": None, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"num_iterations": 1, "max_steps": 1, "beta": 0, "epsilon": 1e-4}
    for count, samples in ((1, 4), (2, 4), (6, 12)):
        tune(tmp_path / str(count), "grpo", steps_per_generation=count, **options)
        assert len(samples_of(tmp_path / str(count))) == samples
        # Only an update that follows another has ratios to clip.
        assert (steps_of(tmp_path / str(count))[0]["clip_ratio/region_mean"] > 0) == (count == 6)
    refused = tune(tmp_path / "3", "grpo", steps_per_generation=3, status=2, **options)
    assert "multiple of gradient_accumulation_steps" in the_error(refused)


@pytest.mark.parametrize("objective", ["ppo", "grpo", "rloo"])
def test_the_samplers_gap_is_rounding_unless_dropout_separates_the_two(tmp_path, objective):
    tune(tmp_path / "exact", objective, temperature=0.7, top_k=20)
    assert all(0 <= line[GAP + "mean"] <= line[GAP + "max"] < 1e-4 for line in steps_of(tmp_path / "exact"))
    if objective == "ppo":
        return
    # One update finds the gap by itself, and two have a pass before them.
    options = {"lora_model_dir": MODEL.parent / "llama-adapter", "use_peft": True, "lora_dropout": 0.5, "beta": 0}
    tune(tmp_path / "one", objective, num_iterations=1, max_steps=1, layout="2x1", **options)
    tune(tmp_path / "two", objective, num_iterations=2, max_steps=1, **options)
    (one,), (two,) = steps_of(tmp_path / "one"), steps_of(tmp_path / "two")
    assert one[GAP + "max"] > one[GAP + "mean"] > 1e-3
    assert (one[GAP + "mean"], one[GAP + "max"]) == pytest.approx((two[GAP + "mean"], two[GAP + "max"]), rel=1e-3)
