"""Each step and the final weights against TRL's, in fp32, on the CPU and through the CUDA sources.

test_gradients.py holds 16 bits against fp32.
"""

import math
import sys

import pytest

from gradients import CURRENT
from harness import BIN, CONFORMANCE, CUDA_BIN, REAL_GPUS, execute

LLAMA = ["orpo-llama", "dpo-llama"]
OTHERS = sorted({case.stem for case in CONFORMANCE.glob("cases/*.yaml")} - set(LLAMA))
OTHERS += CURRENT
STAGES, RECOMPUTE = range(4), ["none", "selective", "full"]


def slow(layout):
    return pytest.param(layout, marks=pytest.mark.slow)


def check(case, layout, device, *more, flags=()):
    folder = CUDA_BIN if device == "cuda" else BIN
    if device == "cuda" and math.prod(map(int, layout.split("x"))) > REAL_GPUS > 0:
        flags = (*flags, "--collectives", "mpi")
    root = CONFORMANCE / "current" if case in CURRENT else CONFORMANCE
    words = [case, "--root", root, "--bin", folder, "--layout", layout, *more, "--", "--device", device, *flags]
    assert execute([sys.executable, CONFORMANCE / "check", *words]).stdout.endswith("1 passed, 0 failed\n")


@pytest.mark.parametrize("case", LLAMA)
@pytest.mark.parametrize("layout", ["1x1", "2x1", "1x2", "2x2", "1x4", "3x2"])
def test_llama_matches_trl_and_resumes_on_another_layout(case, layout):
    check(case, layout, "cpu", "--resume", "3x1")


def leaner(stage, recompute):
    return "--zero_stage", stage, "--recompute", recompute


def in_turn(case):
    """Between them, the cases meet every stage with every way to recompute."""
    index = OTHERS.index(case)
    return leaner(STAGES[index % 4], RECOMPUTE[index % 3])


@pytest.mark.parametrize("case", OTHERS)
@pytest.mark.parametrize("layout", [slow("1x1"), slow("3x1"), "2x2"])
def test_the_other_cases_match_trl_and_resume(case, layout):
    check(case, layout, "cpu", "--resume", "1x3", flags=in_turn(case))


@pytest.mark.slow
@pytest.mark.parametrize("case", LLAMA + OTHERS)
@pytest.mark.parametrize("stage", STAGES)
def test_every_case_matches_trl_with_every_stage_and_every_recomputation(case, stage):
    """The pairs of the two, and the layouts, take turns."""
    turn = (LLAMA + OTHERS).index(case) + stage
    check(case, ["2x1", "2x2"][turn % 2], "cpu", flags=leaner(stage, RECOMPUTE[turn % 3]))


@pytest.mark.parametrize(
    ("case", "layout", "flags"), [("orpo-llama", "1x1", ()), ("dpo-llama", "2x2", leaner(2, "none"))]
)
def test_llama_matches_trl_through_the_cuda_sources(case, layout, flags):
    check(case, layout, "cuda", flags=flags)


@pytest.mark.parametrize("case", OTHERS)
@pytest.mark.parametrize("layout", [slow("1x1"), "1x2", slow("2x1")])
def test_the_other_cases_match_trl_through_the_cuda_sources(case, layout):
    check(case, layout, "cuda", flags=in_turn(case))


def in_context(size):
    return "--context_parallel_size", size


LEAN_ROWS = ("--mlp_tile_tokens", 40, "--activation_offloading", "true")


@pytest.mark.parametrize("case", OTHERS)
@pytest.mark.parametrize("layout", [slow("2x1"), slow("2x2"), "3x1"])
def test_the_other_cases_match_trl_with_their_rows_divided(case, layout):
    flags = in_turn(case)
    check(case, layout, "cpu", flags=(*flags, *in_context(layout[0]), *(LEAN_ROWS if "full" in flags else ())))


@pytest.mark.parametrize("case", LLAMA)
def test_divided_rows_match_trl_and_resume_on_another_layout(case):
    check(case, "2x2", "cpu", "--resume", "4x1", flags=in_context(2))


@pytest.mark.slow
@pytest.mark.parametrize("case", LLAMA + OTHERS)
def test_divided_rows_match_trl_through_the_cuda_sources(case):
    check(case, "2x1", "cuda", flags=(*in_context(2), *LEAN_ROWS))
