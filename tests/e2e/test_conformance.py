"""Each step and the final weights against TRL's, on the CPU and through the emulated CUDA module."""

import sys
from itertools import product

import pytest

from harness import BIN, CONFORMANCE, EMULATED_BIN, execute

LLAMA = ["orpo-llama", "dpo-llama"]
OTHERS = sorted({case.stem for case in CONFORMANCE.glob("cases/*.yaml")} - set(LLAMA))
STAGES, RECOMPUTE = range(4), ["none", "selective", "full"]
PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def slow(layout):
    return pytest.param(layout, marks=pytest.mark.slow)


def check(case, layout, precision, device, *more, flags=()):
    folder = EMULATED_BIN if device == "cuda" else BIN
    words = [
        case,
        "--bin",
        folder,
        "--layout",
        layout,
        "--precision",
        precision,
        *more,
        "--",
        "--device",
        device,
        *flags,
    ]
    assert execute([sys.executable, CONFORMANCE / "check", *words]).stdout.endswith("1 passed, 0 failed\n")


@PRECISIONS
@pytest.mark.parametrize("case", LLAMA)
@pytest.mark.parametrize("layout", ["1x1", "2x1", "1x2", "2x2", "1x4", "3x2"])
def test_llama_matches_trl_and_resumes_on_another_layout(case, precision, layout):
    check(case, layout, precision, "cpu", "--resume", "3x1")


def leaner(stage, recompute):
    return "--zero_stage", stage, "--recompute", recompute


def in_turn(case):
    """Between them, the cases meet every stage with every way to recompute."""
    index = OTHERS.index(case)
    return leaner(STAGES[index % 4], RECOMPUTE[index % 3])


@pytest.mark.parametrize("case", OTHERS)
@pytest.mark.parametrize("layout", [slow("1x1"), slow("3x1"), "2x2"])
def test_the_other_cases_match_trl_and_resume(case, layout):
    check(case, layout, "fp32", "cpu", "--resume", "1x3", flags=in_turn(case))


# The last step of a case is a single row. In these two it is so sensitive that bf16 exceeds the limit by chance, in
# PyTorch too: through near-ties between experts (docs/models.md), and through a gradient that is the small difference
# of two large numbers (docs/objectives.md). test_adapters.py has the first one's training without that discontinuity.
LEFT_TO_CHANCE = ["lora-dpo-mixtral", "dpo-llama-ipo"]


@pytest.mark.parametrize(
    ("case", "precision"),
    [(case, "fp16") for case in LLAMA + OTHERS] + [(case, "bf16") for case in OTHERS if case not in LEFT_TO_CHANCE],
)
@pytest.mark.parametrize("layout", ["2x1", slow("2x2")])
def test_every_case_matches_trl_in_16_bits(case, precision, layout):
    check(case, layout, precision, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("case", LLAMA + OTHERS)
@pytest.mark.parametrize("layout", ["2x1", "2x2"])
@pytest.mark.parametrize(("stage", "recompute"), list(product(STAGES, RECOMPUTE)))
def test_every_case_matches_trl_with_every_stage_and_recomputation(case, layout, stage, recompute):
    check(case, layout, "fp32", "cpu", flags=leaner(stage, recompute))


@pytest.mark.parametrize(
    ("case", "precision", "layout", "flags"),
    [
        ("orpo-llama", "fp32", "1x1", ()),
        ("dpo-llama", "bf16", "1x1", ()),
        ("orpo-llama", "fp16", "2x2", leaner(3, "full")),
        ("orpo-llama", "bf16", "2x2", leaner(1, "selective")),
        ("dpo-llama", "fp32", "2x2", leaner(2, "none")),
    ],
)
def test_llama_matches_trl_through_the_cuda_sources(case, precision, layout, flags):
    check(case, layout, precision, "cuda", flags=flags)


@pytest.mark.parametrize("case", OTHERS)
@pytest.mark.parametrize("layout", [slow("1x1"), "1x2", slow("2x1")])
def test_the_other_cases_match_trl_through_the_cuda_sources(case, layout):
    check(case, layout, "fp32", "cuda", flags=in_turn(case))
