"""The parts, and how they are divided into calls."""

from collections.abc import Callable
from dataclasses import dataclass

from lib.gpu_check import correctness, real_model, speed
from lib.gpu_check.checker import Checker

# With the unpacking and the start, a call of so many seconds ends within 9 minutes.
CALL_SECONDS = 510


@dataclass(frozen=True)
class Part:
    run: Callable[[Checker], None]
    seconds: int


# In the order of trust: nothing later can be right if the kernels are wrong.
PARTS = {
    "kernels": Part(correctness.kernels, 170),
    "conformance": Part(correctness.conformance, 140),
    "jobs": Part(correctness.jobs, 200),
    "speed": Part(speed.training, 510),
    "sampling": Part(speed.sampling, 260),
    "experts": Part(speed.experts, 150),
    "delta": Part(speed.delta_net, 100),
    "trl": Part(speed.against_trl, 250),
    "operations": Part(speed.operations, 150),
    "sanitizer": Part(correctness.sanitizer, 150),
    "model": Part(real_model.main_job, 510),
}


def calls() -> list[list[str]]:
    """The parts that need nothing but a bundle, in order, in as few calls as hold them."""
    groups: list[list[str]] = [[]]
    for name in [name for name in PARTS if name != "model"]:
        if sum(PARTS[each].seconds for each in [*groups[-1], name]) > CALL_SECONDS:
            groups.append([])
        groups[-1].append(name)
    return groups
