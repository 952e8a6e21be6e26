"""Decoding's limit for tools/benchmark: the least that it must read and multiply, at the rates of this host."""

import re
import sys
from dataclasses import dataclass
from typing import Any

from lib.programs import ROOT, built, output_of

OPERATION_BENCHMARK = ROOT / "build/tests/bin/operation_benchmark"


@dataclass(frozen=True)
class Work:
    steps: int
    bytes_read: int
    flops: int


@dataclass(frozen=True)
class Rates:
    bytes_a_second: float
    flops_a_second: float


def decoding_work(sizes: dict[str, Any], precision: str, prompts_in_step: int, samples: int, new_tokens: int) -> Work:
    """For a dense model with full attention. A step reads each weight once, and each prompt's keys and values once."""
    lengths = sizes["prompt_lengths"]
    fed = new_tokens - 1  # A sample's first token comes from its prompt's pass.
    steps, tokens = fed * len(lengths) // prompts_in_step, fed * len(lengths) * samples
    prompt_keys, own_keys = fed * sum(lengths), tokens * (fed + 1) // 2
    values = steps * sizes["matrix_weights"] + 2 * (prompt_keys + own_keys) * sizes["key_values"]
    flops = 2 * tokens * sizes["matrix_weights"] + 4 * (samples * prompt_keys + own_keys) * sizes["query_values"]
    return Work(steps, values * (4 if precision == "fp32" else 2), flops)


def measure_rates(device: str, precision: str, cores: int) -> Rates:
    """The back end's peak for matrix products, and the rate at which it sums the squares of 113 MB."""
    where = ["--threads", str(cores)] if device == "cpu" else ["--device", device]
    table = output_of(built(str(OPERATION_BENCHMARK), *where, "--precision", precision, "sum_squares"))
    found = re.search(r"peak (\d+) GFLOP/s.*^sum_squares\S* +\S+ +- +([\d.]+)", table, re.DOTALL | re.MULTILINE)
    if not found:
        sys.exit(f"{OPERATION_BENCHMARK} printed no rates:\n{table}")
    return Rates(float(found[2]) * 1e9, float(found[1]) * 1e9)


def share_of_limit(work: Work, rates: Rates, seconds: float) -> str:
    reading, multiplying = work.bytes_read / rates.bytes_a_second, work.flops / rates.flops_a_second
    return (
        f"preftune decodes at {max(reading, multiplying) / seconds:.0%} of the limit: "
        f"a step takes {seconds / work.steps * 1e3:.1f} ms, against the larger of\n"
        f"  {reading / work.steps * 1e3:.1f} ms to read {work.bytes_read / work.steps / 1e6:.0f} MB "
        f"at {rates.bytes_a_second / 1e9:.1f} GB/s\n"
        f"  {multiplying / work.steps * 1e3:.1f} ms for {work.flops / work.steps / 1e9:.2f} GFLOP "
        f"at {rates.flops_a_second / 1e9:.0f} GFLOP/s"
    )
