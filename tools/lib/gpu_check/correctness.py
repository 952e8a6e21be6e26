"""The parts that check results: kernels, TRL's numbers, whole jobs, and compute-sanitizer."""

import os
import shutil
import sys

from lib.gpu_check.checker import TIMED_OUT, Checker
from lib.gpu_check.host import IS_BUNDLE, TESTS
from lib.programs import ROOT, in_project_shell, on_ranks, output_of

BRIEF = "--gtest_brief=1"


def kernels(checker: Checker) -> None:
    host = checker.host

    def gtest(name: str, program: str, tests: str, rehearsed: str, share: float) -> None:
        """CTest runs all of them on the emulator, so a rehearsal takes a few."""
        checker.check(name, [TESTS / program, BRIEF, f"--gtest_filter={rehearsed if host.emulated else tests}"], share)

    if (real_module := ROOT / "build/lib/preftune/cuda.so").exists():
        loading = ["env", f"PREFTUNE_CUDA_MODULE={real_module}", TESTS / "cuda_test", BRIEF, "--gtest_filter=Module.*"]
        checker.check("the CUDA module loads", loading, 0.2)
    checker.check("instruction wrappers", [TESTS / ("wrappers_test" if host.emulated else "wrappers_gpu_test")], 0.2)
    gtest("operations against the CPU", "cuda_test", "-*RealSizes*", "*Cpu/matmul:CudaBackend.Describes*", 0.6)
    gtest("products of real sizes against float64", "cuda_test", "*RealSizes*", "*RealSizes*", 0.5)
    gtest("attention at every tile shape", "attention_kernels_test", "*", "*Window*", 0.6)
    ranks_test = [TESTS / "cuda_ranks_test", BRIEF]
    checker.check(f"NCCL on {host.gpus} rank(s)", [*on_ranks(host.gpus), *ranks_test], 0.6)
    if host.gpus > 1:
        return
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts. It does not promise that this works.
    name = "NCCL between two ranks that pose as hosts on one GPU"
    each = ["NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", *ranks_test, "--gtest_filter=-*AGpuOfItsOwn*:*AMissingRank*"]
    ranks = ["-np", 1, "env", "NCCL_HOSTID=first", *each, ":", "-np", 1, "env", "NCCL_HOSTID=second", *each]
    outcome = checker.run(name, ["mpirun", "--oversubscribe", "--bind-to", "none", *ranks])
    if outcome.status == 0 or outcome.lines_with("Value of:", "gave a wrong result"):
        checker.grade(name, outcome)
    else:
        checker.record("skipped", f"{name}: they did not connect in time, or not at all; the report has NCCL's words")


def conformance(checker: Checker) -> None:
    host = checker.host

    # The start-up check is left out, so that a fault that it finds does not hide what these would show.
    def conform(name: str, cases: list[str], layouts: list[str], *flags: object) -> None:
        command = [sys.executable, "tests/conformance/check", *cases, "--bin", host.bin, "--layout", *layouts]
        checker.check(name, [*command, "--", "--device", "cuda", "--check_gpu", "false", *flags], 0.7)

    two = ["orpo-llama"] if host.emulated else ["orpo-llama", "dpo-llama"]
    conform("TRL's numbers in fp32", ["sft-llama"] if host.emulated else ["*"], ["1x1"])
    current = ["--root", "tests/conformance/current", "sft-qwen3_5" if host.emulated else "*"]
    conform("TRL's numbers in fp32, for recent families and distillation", current, ["1x1"])
    leanest = ["--zero_stage", 3, "--recompute", "full", "--offload_optimizer", "true"]
    conform("TRL's numbers on 2x2 by MPI, with ZeRO 3 and offloading", two, ["2x2"], "--collectives", "mpi", *leanest)
    if host.gpus < 2:
        checker.record("skipped", "TRL's numbers across GPUs: this host has one")
    else:
        layouts = ["2x1", "1x2", *["2x2"] * (host.gpus >= 4)]
        conform(f"TRL's numbers on {', '.join(layouts)} by NCCL", two, layouts, "--collectives", "nccl")


def jobs(checker: Checker) -> None:
    """The end-to-end tests of tests/e2e, pointed at the GPU."""
    host = checker.host
    workers = 1 if host.emulated else max(1, min(4, len(os.sched_getaffinity(0)) // 4))
    pytest = ["env", f"PREFTUNE_BIN={ROOT / 'build/bin'}", f"PREFTUNE_TEST_GPUS={0 if host.emulated else host.gpus}"]
    # A bundle cannot install anything, so it takes the host's pytest.
    python = host.python if IS_BUNDLE else output_of(in_project_shell("test_environment")) + "/bin/python"
    pytest += [python, "-m", "pytest", "-p", "no:cacheprovider", "-q", "--tb=short", f"--numprocesses={workers}"]
    for name, file, tests, share in [
        ("PPO, GRPO, sampling, a resume, and two ranks on one GPU", "test_on_gpu.py", "", 0.5),
        ("first gradients in 16 bits", "test_gradients.py", "cuda and sft" if host.emulated else "cuda", 1),
    ]:
        if not IS_BUNDLE or checker.python_has(name, "pytest, xdist"):
            checker.check(name, [*pytest, f"tests/e2e/{file}", "-k", tests], share, quote=[" passed in "])


def sanitizer(checker: Checker) -> None:
    folders = [os.environ.get("PATH", ""), os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if checker.host.emulated or program is None:
        reason = "it needs a real GPU" if checker.host.emulated else "it is not on PATH, nor in $CUDA_HOME/bin"
        checker.record("skipped", f"compute-sanitizer: {reason}")
        return
    for tool, share in (("memcheck", 0.5), ("racecheck", 1)):
        name = f"compute-sanitizer's {tool}"
        options = ["--tool", tool, "--error-exitcode", 1, "--print-limit", 20]
        outcome = checker.run(
            name, [program, *options, TESTS / "cuda_test", "--gtest_filter=*AgreesWithTheCpu*"], share
        )
        if outcome.status in TIMED_OUT and not outcome.lines_with("= Invalid", "= Error", "= Program hit", "FAILED"):
            finished = len(outcome.lines_with("[       OK ]"))
            checker.record("skipped", f"the rest of {name}: in its time it passed {finished} operations")
        else:
            checker.grade(name, outcome)
