"""Starts jobs whose ranks differ, and finds a rank's process."""

import os
import socket
from pathlib import Path

import pytest

from harness import EMULATED_BIN

HOST = socket.gethostname()
needs_emulator = pytest.mark.skipif(not EMULATED_BIN.exists(), reason="the emulated CUDA module is not built")


def side_by_side(*ranks):
    """One job, with a command for each rank."""
    words = [word for rank in ranks for word in (":", "-np", "1", *rank)]
    return [str(word) for word in ("mpirun", "--oversubscribe", "--bind-to", "none", *words[1:])]


def process_of_rank(rank, output):
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            words, variables = ((folder / name).read_bytes().split(b"\0") for name in ("cmdline", "environ"))
        except OSError:
            continue
        if os.fsencode(output) in words and f"OMPI_COMM_WORLD_RANK={rank}".encode() in variables:
            return int(folder.name)
    raise AssertionError(f"rank {rank} is not running")
