"""Each step and the final weights against TRL's, on the CPU and through the emulated CUDA module."""

import sys

import pytest

from harness import BIN, CONFORMANCE, EMULATED_BIN, execute

CASES = pytest.mark.parametrize("case", ["orpo-llama", "dpo-llama"])
PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def check(*words):
    assert execute([sys.executable, CONFORMANCE / "check", *words]).stdout.endswith("1 passed, 0 failed\n")


@CASES
@PRECISIONS
@pytest.mark.parametrize("layout", ["1x1", "2x1", "1x2", "2x2", "1x4", "3x2"])
def test_the_cpu_matches_trl_and_resumes_on_another_layout(case, precision, layout):
    check(case, "--bin", BIN, "--layout", layout, "--precision", precision, "--resume", "3x1", "--", "--device", "cpu")


@CASES
@PRECISIONS
@pytest.mark.parametrize("layout", ["1x1", "2x2"])
def test_the_cuda_sources_match_trl(case, precision, layout):
    check(case, "--bin", EMULATED_BIN, "--layout", layout, "--precision", precision, "--", "--device", "cuda")
