"""When a run saves, what stops it, what guards it, and who may use its folder."""

import json
import os
import shlex
import shutil
import signal
import sys
import time

import pytest

from harness import (
    PAIRS,
    RECIPE,
    checkpoints,
    command,
    execute,
    merge,
    read_lines,
    read_weights,
    run,
    steps_of,
    the_error,
    train,
    training,
    write_lines,
)

SHORT = {"max_length": 32, "lr_scheduler_type": "constant"}
ENDLESS = SHORT | {"max_steps": 10**6, "save_strategy": "no"}
# The rate is 0 at step 1. So step 2 is sound too, and its update ruins the weights.
DIVERGING = {"max_length": 32, "lr_scheduler_type": "constant_with_warmup", "warmup_steps": 1, "max_steps": 20}


def hidden(folder):
    return sorted(path.name for path in folder.glob(".*"))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def held_in_step_2(statement):
    """Options for GRPO with a reward program that runs this statement before each sample after the first step's."""
    source = (
        f"import os, sys, time\nfor i, _ in enumerate(sys.stdin):\n if i >= 4:\n  {statement}\n print(i, flush=True)"
    )
    sampling = {"global_batch_size": 4, "num_generations": 2, "max_prompt_length": 8, "max_completion_length": 2}
    return sampling | {"objective": "grpo", "reward_command": shlex.join([sys.executable, "-S", "-c", source])}


def stalling_reward(folder):
    """Step 2 never ends. The reward program leaves its process id when it gets there."""
    return held_in_step_2(f"os.mkdir('{folder}/pid-%d' % os.getpid()); time.sleep(600)")


@pytest.mark.parametrize("options", [{"layout": "2x1", "zero_stage": 0}, {"layout": "1x2", "optim": "adamw_8bit"}])
def test_a_background_save_holds_the_state_of_its_step(tmp_path, options):
    options = SHORT | options | {"objective": "dpo", "max_steps": 4, "save_steps": 1}
    assert "stalled" in train(tmp_path / "behind", **options).stderr
    assert checkpoints(tmp_path / "behind") == [1, 2, 3, 4]
    resumed = {"resume_from_checkpoint": tmp_path / "behind/checkpoint-2", "save_in_background": False}
    assert "stalled" not in train(tmp_path / "ahead", **options | resumed).stderr
    assert read_weights(tmp_path / "ahead") == read_weights(tmp_path / "behind")
    assert hidden(tmp_path / "behind") == hidden(tmp_path / "ahead") == []


def test_the_plan_counts_the_snapshot_and_a_run_does_without_one_that_does_not_fit(tmp_path):
    options = SHORT | {"save_steps": 1, "recompute": "none", "micro_batch_tokens": 32, "logit_chunk_tokens": 32}
    plan = json.loads(run("plan --json", **RECIPE | options).stdout)
    assert 12 <= plan["snapshot_host_bytes"] / plan["trained_parameters"] < 12.1
    options["device_memory"] = f"{plan['reserved_bytes'] + plan['snapshot_host_bytes'] // 2}B"
    assert "no room for a snapshot" in the_error(train(tmp_path, status=2, save_in_background=True, **options))
    assert "holds training up" in train(tmp_path, **options).stderr
    assert checkpoints(tmp_path) == [1, 2, 3]


def test_a_checkpoint_gets_its_name_while_a_step_is_still_going_on(tmp_path):
    options = held_in_step_2(f"while not os.path.exists('{tmp_path}/checkpoint-1'): time.sleep(0.01)")
    train(tmp_path, layout="2x1", max_steps=2, save_steps=1, reward_timeout=60, **options)
    assert checkpoints(tmp_path) == [1, 2]


def test_ranks_agree_on_when_save_minutes_have_passed(tmp_path):
    with training(tmp_path, layout="2x1", save_minutes=0.002, **ENDLESS) as job:
        wait_for(lambda: len(checkpoints(tmp_path)) >= 2 or job.poll() is not None)
        assert job.poll() is None
        merge(tmp_path / f"checkpoint-{checkpoints(tmp_path)[1]}", "--check")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_cancelled_job_saves_and_does_not_look_like_a_success(tmp_path, number):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    with training(tmp_path, **ENDLESS) as job:
        signal.signal(signal.SIGINT, inherited)
        job.send_signal(number)
        assert "stopped: by" in job.communicate(timeout=120)[1]
    assert job.returncode == 128 + number
    assert checkpoints(tmp_path) == [steps_of(tmp_path)[-1]["step"]]
    assert hidden(tmp_path) == []


def test_a_second_sigterm_ends_the_job_at_once(tmp_path):
    with training(tmp_path / "out", **stalling_reward(tmp_path)) as job:
        wait_for(lambda: list(tmp_path.glob("pid-*")))
        wait_for(lambda: job.terminate() or job.poll() is not None)
    assert job.returncode == -signal.SIGTERM


def test_a_sigterm_that_also_ends_the_reward_program_is_not_blamed_on_it(tmp_path):
    with training(tmp_path / "out", **stalling_reward(tmp_path)) as job:
        wait_for(lambda: list(tmp_path.glob("pid-*")))
        job.terminate()
        os.kill(int(next(tmp_path.glob("pid-*")).name[4:]), signal.SIGTERM)
        assert "stopped: by SIGTERM" in job.communicate(timeout=120)[1]
    assert (job.returncode, checkpoints(tmp_path / "out")) == (143, [1])


def test_a_job_stops_before_its_allocation_ends(tmp_path):
    def ending(seconds, **options):
        words = command("train", output_dir=tmp_path, resume_from_checkpoint="auto", **RECIPE | ENDLESS | options)
        return ["env", f"SLURM_JOB_END_TIME={int(time.time()) + seconds}", *words]

    assert "stopped: before the time limit" in execute(ending(3), status=75).stderr
    (last,) = checkpoints(tmp_path)
    assert "is not in the future" in execute(ending(-5, max_steps=last + 2)).stderr


def test_a_run_in_jobs_with_no_time_to_spare_is_the_unbroken_run(tmp_path):
    """Each job scores one batch of the reference pass, or takes one step and leaves its evaluation to the next."""
    held_out = write_lines(tmp_path / "held", read_lines(PAIRS)[:2])
    options = SHORT | {"objective": "dpo", "max_steps": 2, "eval_dataset_name": held_out, "eval_steps": 1}
    options |= {"eval_samples": 1, "eval_max_new_tokens": 2, "resume_from_checkpoint": "auto"}
    train(tmp_path / "unbroken", **options)
    out = tmp_path / "out"
    for _ in range(4):
        train(out, status=75, time_limit_minutes=1e-6, **options)
    assert checkpoints(out) == [1]
    # As if a job had been killed after that evaluation, in the middle of a later line.
    for name in ("metrics.jsonl", "samples.jsonl"):
        (out / name).write_text((tmp_path / "unbroken" / name).read_text()[:-9])
    train(out, time_limit_minutes=1e-6, **options)
    assert read_weights(out) == read_weights(tmp_path / "unbroken")
    assert [(row["step"], "loss" in row) for row in read_lines(out / "metrics.jsonl")] == [
        (step, trained) for step in (1, 2) for trained in (True, False)
    ]
    assert read_lines(out / "samples.jsonl") == read_lines(tmp_path / "unbroken/samples.jsonl")


def test_a_second_job_is_refused_and_a_killed_job_leaves_no_lock_that_holds(tmp_path):
    with training(tmp_path, **ENDLESS) as job:
        job.send_signal(signal.SIGSTOP)
        before = {path.name for path in tmp_path.iterdir()}
        refusal = the_error(train(tmp_path, status=2, overwrite_output_dir=True))
        job.kill()
    assert f"in use by another job (process {job.pid} on" in refusal
    assert {path.name for path in tmp_path.iterdir()} == before
    for litter in (".checkpoint-7.partial", ".removed-checkpoint-3", ".model.partial"):
        (tmp_path / litter).mkdir()
    assert "waiting" not in train(tmp_path, **SHORT).stderr
    assert hidden(tmp_path) == []


def test_a_checkpoint_that_a_kill_caught_between_two_names_is_found(tmp_path):
    train(tmp_path, **SHORT)
    (tmp_path / "checkpoint-3").rename(tmp_path / ".checkpoint-3.replaced")
    assert (
        "checkpoint-3"
        in train(tmp_path, resume_from_checkpoint="auto", max_steps=4, **SHORT).stderr.split("resuming")[1]
    )


def test_auto_passes_over_proven_damage_alone_and_deletes_none_of_it(tmp_path):
    options = SHORT | {"resume_from_checkpoint": "auto", "overwrite_output_dir": True}
    train(tmp_path, **options)
    manifest = tmp_path / "checkpoint-3/manifest.json"
    text = manifest.read_text()
    manifest.write_text(text.replace('"format_version": 1', '"format_version": 2'))
    assert "newer preftune" in the_error(train(tmp_path, status=2, **options))
    manifest.write_text(text)
    shard = tmp_path / "checkpoint-3/rank-00000.h5"
    shard.unlink()
    shard.symlink_to(shard.name)
    assert "cannot be read" in the_error(train(tmp_path, status=2, **options))
    shard.unlink()
    assert "none is resumed" in train(tmp_path, **options).stderr
    assert {path.name for path in tmp_path.glob("earlier-*")} == {
        "earlier-checkpoint-3",
        "earlier-metrics.jsonl",
        "earlier-model",
        "earlier-recipe.yaml",
    }


def test_auto_leaves_a_finished_model_that_has_no_checkpoint(tmp_path):
    options = SHORT | {"save_strategy": "no"}
    train(tmp_path, **options)
    written = (tmp_path / "model.safetensors").stat().st_mtime_ns
    assert "already" in train(tmp_path, resume_from_checkpoint="auto", **options).stderr
    assert "finished run, which was trained with seed" in the_error(
        train(tmp_path, status=2, resume_from_checkpoint="auto", seed=1, **options)
    )
    assert (tmp_path / "model.safetensors").stat().st_mtime_ns == written


def test_a_run_that_diverges_ends_with_its_last_sound_checkpoint_kept(tmp_path):
    options = DIVERGING | {"learning_rate": 1e9, "weight_decay": 1e9, "save_steps": 1, "save_total_limit": 1}
    done = train(tmp_path, status=1, layout="2x1", **options)
    assert "step 3 is skipped" in done.stderr and "Its rows are at lines" in done.stderr
    assert "not finite in 5 steps in a row" in the_error(done)
    assert (checkpoints(tmp_path)[0], checkpoints(tmp_path)[-1]) == (1, 7)
    assert [row["grad_norm"] is None for row in steps_of(tmp_path)] == [False] * 2 + [True] * 5
    assert not (tmp_path / "model.safetensors").exists()


def test_the_loss_watchdog_saves_the_state_from_before_the_high_losses(tmp_path):
    options = DIVERGING | {"learning_rate": 30, "save_strategy": "no"}
    train(tmp_path / "two", **options | {"max_steps": 2})
    threshold = 2 * max(row["loss"] for row in steps_of(tmp_path / "two"))
    done = train(tmp_path / "out", status=1, loss_watchdog_threshold=threshold, loss_watchdog_patience=2, **options)
    assert "above loss_watchdog_threshold" in the_error(done)
    assert [row["loss"] > threshold for row in steps_of(tmp_path / "out")] == [False, False, True, True]
    merge(tmp_path / "out/checkpoint-4", tmp_path / "kept")
    assert read_weights(tmp_path / "kept") == read_weights(tmp_path / "two")


def test_a_resume_with_other_settings_is_refused_unless_it_is_allowed(tmp_path):
    options = SHORT | {"objective": "dpo", "beta": 0.1}
    train(tmp_path / "first", **options | {"max_steps": 1})

    def resume(**change):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return train(tmp_path / "out", resume_from_checkpoint=tmp_path / "first/checkpoint-1", **options | change)

    assert "beta" not in resume(beta="1e-1").stderr
    assert 'beta "0.1", not "0.2"' in the_error(resume(beta=0.2, status=2))
    assert "loss_type" in the_error(resume(loss_type="ipo", status=2))
    assert 'beta "0.1", not "0.2"' in resume(beta=0.2, changed_resume="allow").stderr
    assert '# Up to step 1, it was trained with beta "0.1"' in (tmp_path / "out/recipe.yaml").read_text()
    assert 'objective "dpo", not "orpo"' in resume(objective="orpo", changed_resume="allow").stderr
    # The steps go on, and each sees the rows that it would have seen in a run with the new settings.
    rows = {"dataset_name": write_lines(tmp_path / "rows", read_lines(PAIRS)[5:]), "learning_rate": 0}
    assert "changed_resume" in the_error(resume(status=2, **rows))
    assert "other rows" in resume(changed_resume="allow", **rows).stderr
    train(tmp_path / "fresh", **options | rows)
    ours, theirs = ([row["num_tokens"] for row in steps_of(tmp_path / name)] for name in ("out", "fresh"))
    assert (len(ours), ours[1] - ours[0]) == (2, theirs[2] - theirs[1])
