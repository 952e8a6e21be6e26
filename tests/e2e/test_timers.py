"""What a run tells of its own costs: timers.json, the trace of --profile, NVTX ranges and mfu. No test sets a speed."""

import json
import math
import time
from collections import Counter

import pytest

from harness import (
    MODEL,
    MODELS,
    ON_EMULATOR,
    PAIRS,
    RECIPE,
    command,
    copy_model,
    execute,
    read_lines,
    read_weights,
    run,
    train,
)
from online import recipe
from unlike_ranks import needs_emulator

ROWS = {"max_length": 64, "global_batch_size": 3, "max_steps": 2, "shuffle": False, "save_strategy": "no"}
LORA = {"use_peft": True, "lora_r": 8, "lora_target_modules": "all-linear"}
LISTS = ("phases", "operations", "collectives")


def aligned(values):
    """How many places a tensor takes in its unit."""
    return math.ceil(len(values) / 128) * 128


def timers_of(output):
    return json.loads((output / "timers.json").read_text())


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def total(entries, figure):
    return sum(entry[figure]["mean"] for entry in entries)


def tensor_traffic(timers):
    return {(one["group"], one["kind"]): one for one in timers["collectives"] if one["memory"] == "device"}


def events_of(output, category=None):
    events = json.loads((output / "trace.json").read_text())["traceEvents"]
    return [event for event in events if category in (None, event.get("cat"))]


def assert_events_nest(events):
    """A viewer drops an event that overlaps another of its lane in part."""
    for lane in {(event["pid"], event["tid"]) for event in events}:
        spans = [(one["ts"], one["dur"]) for one in events if (one["pid"], one["tid"]) == lane and one["ph"] == "X"]
        ends = [math.inf]
        for start, minus_length in sorted((round(start * 1e3), -round(length * 1e3)) for start, length in spans):
            while ends[-1] <= start:
                ends.pop()
            assert start >= 0 and start <= start - minus_length <= ends[-1], lane
            ends.append(start - minus_length)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """The folder of a data-parallel job whose first step is traced, how long it took, and what it printed."""
    # Its vocabulary needs no padding, which would add to what is sent and computed.
    model = copy_model(tmp_path_factory.mktemp("models") / "llama", vocab_size=304)
    output, start = tmp_path_factory.mktemp("two_ranks"), time.perf_counter()
    options = {"zero_stage": 0, "per_device_train_batch_size": 1, "profile": True, "profile_steps": 1}
    done = train(output, layout="2x1", model_name_or_path=model, random_init=True, **ROWS | options)
    return output, time.perf_counter() - start, done.stderr


def test_phases_add_up_to_the_wall_time(two_ranks):
    output, elapsed, printed = two_ranks
    timers = timers_of(output)
    assert [timers[key] for key in ("format", "ranks", "device", "finished", "steps")] == [1, 2, "cpu", True, 2]
    phases = by_name(timers["phases"])
    assert {"start", "device", "rows", "plan", "loading", "step/backward/head", "export", "other"} <= phases.keys()
    assert total(phases.values(), "seconds") == pytest.approx(timers["wall_seconds"]["mean"])
    assert timers["wall_seconds"]["max"] < elapsed
    for name, phase in phases.items():
        within = [one for path, one in phases.items() if f"{path}/".startswith(f"{name}/")]
        assert total(within, "seconds") == pytest.approx(phase["inclusive_seconds"]["mean"]), name
        assert phase["operation_seconds"]["mean"] + phase["wait_seconds"]["mean"] <= phase["seconds"]["mean"], name
    assert total(phases.values(), "operation_seconds") == pytest.approx(total(timers["operations"], "seconds"))
    assert total(phases.values(), "wait_seconds") == pytest.approx(total(timers["collectives"], "wait_seconds"))
    assert "min s" in printed and "matmul_forward" in printed and "wait in a collective" in printed


def test_min_mean_and_max_run_over_the_ranks(two_ranks):
    timers = timers_of(two_ranks[0])
    spreads = [value for name in LISTS for one in timers[name] for value in one.values() if isinstance(value, dict)]
    assert len(spreads) > 100
    for spread in spreads:
        assert 0 <= spread["min"] <= spread["max"]
        assert spread["mean"] == pytest.approx((spread["min"] + spread["max"]) / 2)
    # Two steps of three rows, each a micro-batch. The trace tells which rank had how many in the first.
    calls = by_name(timers["phases"])["step/forward"]["calls"]
    assert calls["mean"] == 3 and calls["min"] in (2, 3)
    flops = by_name(timers["phases"])["step/forward"]["flops"]
    assert 0 < flops["min"] < flops["max"]


def test_data_ranks_send_each_gradient_once_a_step(two_ranks):
    output = two_ranks[0]
    gradients = 4 * sum(map(aligned, read_weights(output).values()))
    ((key, summing),) = tensor_traffic(timers_of(output)).items()
    assert key == ("the data group", "all_reduce")
    # A ring of two sends half of them to scatter, and half to gather.
    assert summing["bytes_sent"] == dict.fromkeys(("min", "mean", "max"), 2 * gradients)
    for step in read_lines(output / "metrics.jsonl"):
        assert gradients < step["sent_bytes_per_second"] * step["step_seconds"] < gradients + 2000
        assert 0 < step["collective_wait_seconds"] < step["step_seconds"]


def test_zero_scatters_the_gradients_and_gathers_the_weights(tmp_path):
    train(tmp_path, layout="3x1", zero_stage=1, **ROWS | {"max_steps": 1})
    weights = read_weights(tmp_path)
    matrices = 4 * sum(len(values) for name, values in weights.items() if "norm" not in name)
    vectors = 4 * sum(aligned(values) for name, values in weights.items() if "norm" in name)
    sent = {key[1]: one["bytes_sent"]["max"] for key, one in tensor_traffic(timers_of(tmp_path)).items()}
    # Each unit is padded to equal parts.
    assert sent["reduce_scatter"] == pytest.approx(matrices * 2 / 3, rel=0.01)
    assert sent["all_reduce"] == pytest.approx(2 * vectors * 2 / 3)
    gathers = sent["all_gather"] / sent["reduce_scatter"]
    assert gathers == pytest.approx(round(gathers)) and gathers >= 1


def test_the_trace_holds_the_first_steps_of_each_rank(two_ranks):
    output = two_ranks[0]
    events = events_of(output)
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert [names[rank][:6] for rank in (0, 1)] == ["rank 0", "rank 1"]
    assert {event["ph"] for event in events} == {"M", "X"}
    assert_events_nest(events)
    steps = [event for event in events_of(output, "phase") if event["name"] == "step"]
    assert [step["pid"] for step in steps] == [0, 1]
    # Neither rank can end a step before the other has begun it.
    assert max(step["ts"] for step in steps) < min(step["ts"] + step["dur"] for step in steps)
    first = read_lines(output / "metrics.jsonl")[0]
    flops = sum(event["args"]["flops"] for event in events_of(output, "operation"))
    assert flops == pytest.approx(logged_flops(first, timers_of(output)))
    assert "all_reduce" in {event["name"] for event in events_of(output, "collective")}


def test_a_stopped_job_leaves_timers(tmp_path):
    train(tmp_path, status=75, time_limit_minutes=1e-6, **ROWS)
    assert [timers_of(tmp_path)[key] for key in ("finished", "steps")] == [False, 1]


def test_a_report_never_fails_a_run(tmp_path):
    (tmp_path / "file").touch()
    reports = {"profile": True, "report_to": "tensorboard", "logging_dir": tmp_path / "file/events"}
    # Of the files that this run writes, only the trace is larger than the limit.
    reports |= {"save_final_model": False, "max_steps": 10, "profile_steps": 10}
    words = command("train", output_dir=tmp_path / "out", **RECIPE | ROWS | reports)
    printed = execute(["prlimit", "--fsize=50000", *words]).stderr
    assert "trace.json: cannot be written" in printed and "no more events for TensorBoard" in printed
    assert timers_of(tmp_path / "out")["finished"] and not list(tmp_path.glob("out/*.partial"))
    assert "profile is not set" in train(tmp_path / "refused", status=2, profile_steps=1).stderr


@needs_emulator
@pytest.mark.parametrize("profile", [False, True])
def test_on_gpus_each_phase_is_an_nvtx_range_and_a_profile_times_the_operations(tmp_path, profile):
    output, options = tmp_path / "output", {"max_length": 12, "global_batch_size": 2, "max_steps": 1}
    words = command("train", "2x1", output_dir=output, profile=profile, **RECIPE | ROWS | ON_EMULATOR | options)
    execute(["env", f"PREFTUNE_EMULATOR_COUNTS={tmp_path}", *words])
    timers = timers_of(output)
    ranges = Counter(line["range"] for file in tmp_path.glob("*.jsonl") for line in read_lines(file))
    phases = {name: 2 * one["calls"]["mean"] for name, one in by_name(timers["phases"]).items()}
    # The first ones begin before the GPU is open.
    assert phases.keys() - ranges.keys() == {"start", "other"}
    assert all(phases[name] == count for name, count in ranges.items() if name != "device")
    assert timers["device"] == "cuda"
    assert tensor_traffic(timers)["the data group", "all_reduce"]["wait_seconds"]["min"] > 0
    assert {one["seconds"] is not None for one in timers["operations"]} == {profile}
    assert (output / "trace.json").exists() == profile
    if profile:
        assert_events_nest(events_of(output))
        assert {event["tid"] for event in events_of(output, "operation")} == {1}
        assert {event["tid"] for event in events_of(output, "phase")} == {0}


def logged_flops(step, timers):
    return step["mfu"] * step["step_seconds"] * timers["peak_flops"] * timers["ranks"]


def flops_by_hand(model, prompt, answers, targets, rank=0):
    """Forward and backward. A product costs 2 FLOPs a term, once more for each factor that needs a gradient."""
    config = json.loads((model / "config.json").read_text())
    hidden, inner, layers = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    q, kv = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    matrices = [(hidden, q), (hidden, kv), (hidden, kv), (q, hidden)]
    matrices += [(hidden, inner), (hidden, inner), (inner, hidden)] * config.get("num_experts_per_tok", 1)
    weights = sum(inputs * outputs for inputs, outputs in matrices) + hidden * config.get("num_local_experts", 0)
    adapters = rank * sum(map(sum, matrices))
    positions = [*range(prompt), *(prompt + token for answer in answers for token in range(answer))]
    keys = sum(min(position + 1, config.get("sliding_window") or math.inf) for position in positions)
    for_weights = 4 if rank else 6
    in_a_layer = len(positions) * (for_weights * weights + 6 * adapters) + 6 * 2 * keys * q
    return layers * in_a_layer + for_weights * targets * hidden * config["vocab_size"]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("1x1", {"objective": "orpo"}),
        ("1x2", {"objective": "orpo", "recompute": "full"}),
        ("1x1", {"objective": "dpo", "model_name_or_path": MODELS / "mistral"}),
        ("1x1", {"objective": "dpo", "model_name_or_path": MODELS / "mixtral"}),
        ("1x1", {"objective": "dpo"} | LORA),
        ("1x1", {"objective": "orpo", "load_in_4bit": True} | LORA),
    ],
)
def test_mfu_counts_a_prompt_once_and_nothing_recomputed_or_frozen(tmp_path, layout, options):
    options = ROWS | {"max_steps": 1, "model_name_or_path": MODEL, "dataset_name": PAIRS} | options
    train(tmp_path, layout=layout, **options)
    expected = 0
    for line in run("data --dump", **options).stdout.splitlines()[:3]:
        prompt, *answers = (len(json.loads(line)[f"{part}_ids"]) for part in ("prompt", "chosen", "rejected"))
        targets = sum(answers) + (prompt - 1 if options["objective"] == "orpo" else 0)
        expected += flops_by_hand(options["model_name_or_path"], prompt, answers, targets, options.get("lora_r", 0))
    (step,), timers = read_lines(tmp_path / "metrics.jsonl"), timers_of(tmp_path)
    assert logged_flops(step, timers) == pytest.approx(expected, rel=1e-9)
    done = timers["ranks"] * total([one for one in timers["phases"] if one["name"].startswith("step")], "flops")
    assert done > 1.25 * expected if "recompute" in options else done == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("objective", ["ppo", "grpo"])
def test_mfu_counts_every_pass_of_a_round(tmp_path, objective):
    train(tmp_path, **recipe(objective, max_steps=1, save_strategy="no"))
    (step,), timers = read_lines(tmp_path / "metrics.jsonl"), timers_of(tmp_path)
    phases = {name: one for name, one in by_name(timers["phases"]).items() if name.startswith("step")}
    assert {"step/sampling", "step/reward", "step/old_policy/forward", "step/reference/forward"} <= phases.keys()
    assert logged_flops(step, timers) == pytest.approx(total(phases.values(), "flops"), rel=0.01)
