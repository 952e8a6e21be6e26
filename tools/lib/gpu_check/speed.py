"""The parts that time jobs and operations, beside TRL and PyTorch on the same GPU."""

import json
import os
import re
import shutil
import statistics
from pathlib import Path
from typing import Any

from lib.gpu_check import workloads
from lib.gpu_check.checker import Checker, Outcome
from lib.gpu_check.host import TESTS
from lib.gpu_check.workloads import Workload
from lib.programs import on_ranks, write_recipe

PEERS = "torch, datasets, peft, transformers, trl"
# transformers' Trainer would spread a batch over all the GPUs that it sees.
FIRST_GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
FOR_PEERS = ["env", "HF_HUB_OFFLINE=1", f"CUDA_VISIBLE_DEVICES={FIRST_GPU}"]
MOST_CHECK_SECONDS = 5
CHECK_CACHE = "check-cache"
Figures = dict[str, float]


def steady_figures(folder: Path) -> Figures:
    """The median of each metric, without the first step, which loads kernels."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    steps = [line for line in lines if "step_seconds" in line][1:]
    return {
        key: statistics.median(step[key] for step in steps)
        for key, value in steps[0].items()
        if isinstance(value, int | float)
    }


def train(checker: Checker, name: str, recipe: dict[str, Any], ranks: int) -> tuple[Outcome, Path]:
    folder = checker.host.scratch / "run"
    shutil.rmtree(folder, ignore_errors=True)
    cache = ["env", f"XDG_CACHE_HOME={checker.host.scratch / CHECK_CACHE}"]
    command = [*cache, *on_ranks(ranks), checker.host.bin / "preftune", "train", write_recipe(recipe, folder)]
    return checker.run(name, command, 0.5), folder


def grade_start_up_check(checker: Checker, outcome: Outcome) -> None:
    for line in outcome.lines_with("much slower kernel"):
        checker.record("FAILED", line)
    for line in outcome.lines_with("GPU check"):
        checker.note(line)
        seconds = float(re.findall(r"in ([\d.]+) s", line)[0])
        if seconds > MOST_CHECK_SECONDS and not checker.host.emulated:
            checker.record("FAILED", f"the start-up check took {seconds} s, and may take {MOST_CHECK_SECONDS}")
    for line in outcome.lines_with("attention runs in our own kernels, which have passed"):
        checker.record("FAILED", line)
    for line in outcome.lines_with("attention  "):
        checker.note(line)


def train_past_a_failed_check(checker: Checker, name: str, recipe: dict[str, Any], ranks: int) -> tuple[Outcome, Path]:
    """Without the check there is no cuDNN, so it is turned off only once it has failed."""
    outcome, folder = train(checker, name, recipe, ranks)
    if not outcome.lines_with("the GPU failed its check"):
        return outcome, folder
    checker.grade(f"the start-up check of {name}", outcome)
    return train(checker, name, recipe | {"check_gpu": False}, ranks)


def time_ours(checker: Checker, work: Workload, ranks: int = 1) -> Figures:
    """Empty if it failed or does not fit."""
    shutil.rmtree(checker.host.scratch / CHECK_CACHE, ignore_errors=True)  # So the start-up check runs in full.
    outcome, folder = train_past_a_failed_check(checker, work.title, work.recipe, ranks)
    if outcome.lines_with("the job does not fit"):
        checker.record("skipped", f"{work.title}: it does not fit this GPU")
        return {}
    if not checker.grade(work.title, outcome):
        return {}
    grade_start_up_check(checker, outcome)
    ours = steady_figures(folder)
    checker.write((folder / "metrics.jsonl").read_text())
    checker.note(
        f"{ours['step_seconds']:.3f} s a step, {ours['tokens_per_second']:,.0f} tokens/s, MFU {ours['mfu']:.1%}, "
        f"{ours['peak_memory_bytes'] / 2**30:.1f} GiB"
    )
    if "decode_seconds" in ours:
        checker.note(
            f"sampling takes {ours['sampling_seconds']:.3f} s, and a decode step "
            f"{ours['decode_seconds'] / ours['decode_steps'] * 1e3:.2f} ms"
        )
    return ours


def profile_ours(checker: Checker, work: Workload) -> None:
    """A run of its own, because timing each kernel slows a step."""
    name = f"profile of {work.title}"
    settings = {"profile": True, "profile_steps": 2, "max_steps": 2}
    if "min_new_tokens" in work.recipe:  # A trace has room for only so many decode steps.
        tokens = min(work.recipe["min_new_tokens"], 32)
        settings |= {"min_new_tokens": tokens, "max_completion_length": tokens}
    outcome, folder = train_past_a_failed_check(checker, name, work.recipe | settings, 1)
    if not checker.grade(name, outcome):
        return
    for file in ("timers.json", "trace.json"):
        checker.keep_profile(folder / file, f"{work.key}-{file}")
    rows = []
    for operation in json.loads((folder / "timers.json").read_text())["operations"]:
        seconds, calls, flops, moved = (operation[key]["mean"] for key in ("seconds", "calls", "flops", "bytes"))
        rows.append((seconds, operation["name"], calls, flops / max(seconds, 1e-9), moved / max(seconds, 1e-9)))
    total = sum(row[0] for row in rows)
    checker.write(f"{'operation':28}{'ms':>10}{'share':>8}{'calls':>9}{'TFLOP/s':>9}{'GB/s':>8}")
    for seconds, operation, calls, flops, moved in sorted(rows, reverse=True):
        rates = f"{flops / 1e12:9.1f}{moved / 1e9:8.0f}"
        checker.write(f"{operation:28}{seconds * 1e3:10.1f}{seconds / total:8.1%}{calls:9.0f}{rates}")
    checker.note(", ".join(f"{row[1]} {row[0] / total:.0%}" for row in sorted(rows, reverse=True)[:5]))


def time_peer(checker: Checker, work: Workload) -> Figures:
    """Its last step is profiled, and not timed. Empty if it failed or does not fit."""
    host, name = checker.host, f"the peer in {work.title}"
    if not checker.python_has(name, PEERS):
        return {}
    for attempt in work.peer_attempts:
        folder = host.scratch / f"peer-{work.key}"
        recipe = work.recipe | {"device": host.peer_device, "max_steps": min(work.recipe["max_steps"], 3) + 1}
        recipe |= attempt | {"profile": True}
        command = [*FOR_PEERS, host.python, "tools/lib/benchmark_trl.py", write_recipe(recipe, folder)]
        outcome = checker.run(name, command, 0.6)
        if outcome.lines_with("OutOfMemoryError"):
            continue
        if not checker.grade(name, outcome):
            return {}
        checker.keep_profile(folder / "profile.txt", f"{work.key}-peer.txt")
        first = json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])
        peer = steady_figures(folder)
        checker.note(f"{first['versions']}, with {attempt}: {peer.get('peak_memory_bytes', 0) / 2**30:.1f} GiB")
        return peer
    checker.record("skipped", f"{name}: it does not fit this GPU")
    return {}


def compare(checker: Checker, work: Workload, ours: Figures, peer: Figures) -> None:
    if "step_seconds" not in ours or "step_seconds" not in peer:
        return
    if "decode_steps" in peer:
        mine, theirs = (each["decode_seconds"] / each["decode_steps"] for each in (ours, peer))
        checker.note(
            f"{work.title}: {theirs / mine:.2f}x transformers' generate, whose step takes {theirs * 1e3:.2f} ms"
        )
        return
    whose = "TRL" if work.peer_attempts else "TRL with LoRA on a 16-bit base"
    seconds = peer["step_seconds"]
    checker.note(f"{work.title}: {seconds / ours['step_seconds']:.2f}x {whose}, whose step takes {seconds:.3f} s")


def time_all(checker: Checker, works: list[Workload]) -> None:
    """What matters most comes first, in case the time runs out: our figures, then our profiles, then the peers."""
    figures = [time_ours(checker, work) for work in works]
    for work, ours in zip(works, figures, strict=True):
        if ours:
            profile_ours(checker, work)
    peer: Figures = {}
    for work, ours in zip(works, figures, strict=True):
        if work.peer_attempts:
            peer = time_peer(checker, work)
        compare(checker, work, ours, peer)


def training(checker: Checker) -> None:
    if (gpus := checker.host.gpus) > 1:
        title = f"ORPO on all weights of Qwen2.5-1.5B's shape, on {gpus} GPUs"
        time_ours(checker, Workload("orpo", title, workloads.orpo(checker.host, "qwen2.5-1.5b", gpus)), gpus)
    time_all(checker, workloads.training_workloads(checker.host))


def experts(checker: Checker) -> None:
    time_all(checker, workloads.expert_workloads(checker.host))


def delta_net(checker: Checker) -> None:
    time_all(checker, workloads.delta_net_workloads(checker.host))


def sampling(checker: Checker) -> None:
    time_all(checker, workloads.sampling_workloads(checker.host))


def against_trl(checker: Checker) -> None:
    """Both start from the same weights, so this also checks the first step's numbers at a real size."""
    host, name = checker.host, "ORPO against TRL from the same weights, on the shape of inputs/llama-1b"
    if not checker.python_has(name, PEERS):
        return
    # TRL takes a step's 8 pairs at once and keeps all their logits, so these are short.
    count, longest = (8, 12) if host.emulated else (64, 384)
    command: list[object] = [*FOR_PEERS, host.python, "tools/benchmark", "--no-build"]
    command += ["--python", host.python, "--device", host.peer_device]
    command += ["--precision", "bf16" if host.half == "bf16" and not host.emulated else "fp32"]
    command += ["--model", workloads.model_folder(host, "llama-1b"), "--data", workloads.pairs(host, count, longest)]
    command += ["--pairs", count, "--work", "orpo", *["lora"] * (not host.emulated)]
    checker.check(name, command, quote=["preftune trains", "did NOT"])


def operations(checker: Checker) -> None:
    host, program = checker.host, TESTS / "operation_benchmark"
    options = [
        "--precision",
        host.half,
        *(["--shape", "tiny", "--seconds", "0"] if host.emulated else ["--shape", "large", "--seconds", "0.03"]),
    ]
    name = "operations against their limits and PyTorch"
    command = [host.python, "tools/operation-benchmark", "--python", host.python, "--program", program]
    compared = checker.python_has(name, "torch") and checker.check(
        name, [*command, "--device", host.peer_device, *options], 0.7, quote=["Faster than", "The geometric"]
    )
    if host.emulated or not compared:
        checker.check(
            "operations against their limits", [program, "--device", "cuda", "--module", host.module, *options]
        )
