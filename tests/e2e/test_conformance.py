"""Each step and the final weights against TRL's, on the CPU and through the emulated CUDA module."""

import sys

import pytest

from harness import BIN, CONFORMANCE, EMULATED_BIN, execute

LLAMA = ["orpo-llama", "dpo-llama"]
OTHERS = sorted(
    {case.stem for kind in ("orpo", "lora", "qlora") for case in CONFORMANCE.glob(f"cases/{kind}-*.yaml")} - set(LLAMA)
)
PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def slow(layout):
    return pytest.param(layout, marks=pytest.mark.slow)


def check(case, layout, precision, device, *more):
    folder = EMULATED_BIN if device == "cuda" else BIN
    words = [case, "--bin", folder, "--layout", layout, "--precision", precision, *more, "--", "--device", device]
    assert execute([sys.executable, CONFORMANCE / "check", *words]).stdout.endswith("1 passed, 0 failed\n")


@PRECISIONS
@pytest.mark.parametrize("case", LLAMA)
@pytest.mark.parametrize("layout", ["1x1", "2x1", "1x2", "2x2", "1x4", "3x2"])
def test_llama_matches_trl_and_resumes_on_another_layout(case, precision, layout):
    check(case, layout, precision, "cpu", "--resume", "3x1")


# lora-dpo-mixtral has no bf16 run here. Its last step is a single row, whose reward depends on near-ties between
# experts: in bf16 that exceeds the limit by chance, in PyTorch too (docs/models.md). test_adapters.py has the same
# training without that discontinuity.
@pytest.mark.parametrize(
    ("case", "precision"),
    [(case, "fp32") for case in OTHERS] + [(case, "bf16") for case in OTHERS if case != "lora-dpo-mixtral"],
)
@pytest.mark.parametrize("layout", [slow("1x1"), slow("2x1"), slow("1x2"), "2x2"])
def test_other_families_and_adapters_match_trl_and_resume(case, precision, layout):
    check(case, layout, precision, "cpu", "--resume", "1x3")


@PRECISIONS
@pytest.mark.parametrize("case", LLAMA)
@pytest.mark.parametrize("layout", ["1x1", "2x2"])
def test_llama_matches_trl_through_the_cuda_sources(case, precision, layout):
    check(case, layout, precision, "cuda")


@pytest.mark.parametrize("case", OTHERS)
@pytest.mark.parametrize("layout", [slow("1x1"), "1x2"])
def test_other_families_and_adapters_match_trl_through_the_cuda_sources(case, layout):
    check(case, layout, "fp32", "cuda")
