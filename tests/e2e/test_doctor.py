"""`preftune doctor` reports on healthy hosts, and fails on faulty ones."""

import os
import re

from harness import ON_EMULATOR, command, execute, the_error
from unlike_ranks import HOST, needs_emulator, side_by_side

TIMES = r"4\.0 MiB( +[\d.]+ us +[\d.]+ GB/s){3}"


def test_it_checks_and_times_cpus_where_there_is_no_gpu():
    words = ["env", "CUDA_VISIBLE_DEVICES=", "taskset", "-c", min(os.sched_getaffinity(0)), *command("doctor")]
    report = execute(side_by_side(words, ["env", "NCCL_COMM_BLOCKING=1", *words])).stdout
    assert f"ranks 0, 1 on {HOST}" in report
    assert "no GPU: " in report
    assert f"warning: rank 1 on {HOST}: NCCL_COMM_BLOCKING=1" in report
    assert "warning: more ranks than cores" in report
    assert re.search(r"(\d\d) of \1 operations agree with plain loops", report)
    assert re.search(TIMES, report)


def test_it_fails_for_a_missing_gpu_or_interface():
    done = execute(["env", "CUDA_VISIBLE_DEVICES=", "NCCL_SOCKET_IFNAME==none", *command("doctor", device="cuda")], 1)
    assert "FAILED: NCCL_SOCKET_IFNAME" in done.stdout
    assert "FAILED: no GPU can be used" in done.stdout
    assert "2 checks failed" in the_error(done)


@needs_emulator
def test_it_names_the_rank_whose_kernel_is_wrong_and_times_nccl():
    words = command("doctor", **ON_EMULATOR)
    report = execute(side_by_side(words, ["env", "PREFTUNE_EMULATOR_FAULT=product", *words]), status=1).stdout
    assert re.search(rf"rank 1 on {HOST}: GPU 0, .*\w{{4}}:\w\w:\w\w\.0, .*peer access to none", report)
    assert re.search(rf"rank 0 on {HOST}: (\d\d) of \1 operations agree with the CPU", report)
    assert f"FAILED: rank 1 on {HOST}: matmul/" in report
    assert "by NCCL" in report
    assert re.search(TIMES, report)


@needs_emulator
def test_it_ends_when_the_gpu_hangs():
    done = execute(
        ["env", "PREFTUNE_EMULATOR_FAULT=hang", *command("doctor", collective_timeout=0.5, **ON_EMULATOR)], 1
    )
    assert "1 GPU in sight" in done.stdout
    assert "waiting for its GPU" in the_error(done)
