"""Runs the programs as a user would, and reads what they leave."""

import array
import json
import math
import os
import shutil
import struct
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONFORMANCE = ROOT / "tests/conformance"
MODELS = CONFORMANCE / "models"
MODEL = MODELS / "llama"
PAIRS = CONFORMANCE / "data/pairs.jsonl"
COMPLETIONS = CONFORMANCE / "data/completions.jsonl"
UNPAIRED = CONFORMANCE / "data/unpaired.jsonl"
PLAIN_TEMPLATE = ROOT / "inputs/plain-chat.jinja"
BIN = Path(os.environ.get("PREFTUNE_BIN", ROOT / "build/bin")).resolve()
EMULATED_BIN = BIN.parent / "emulated/bin"
# With PREFTUNE_TEST_GPUS=N, the tests of the CUDA back end use this host's N GPUs, and not the emulator.
REAL_GPUS = int(os.environ.get("PREFTUNE_TEST_GPUS", "0"))
CUDA_BIN = BIN if REAL_GPUS else EMULATED_BIN
ON_GPUS = {"folder": CUDA_BIN, "device": "cuda"}
ON_EMULATOR = {"folder": EMULATED_BIN, "device": "cuda"}
ENVIRONMENT = os.environ | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "offline",
    "WANDB_DIR": str(BIN.parent / "tests"),
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "XDG_CACHE_HOME": str(BIN.parent / "tests/cache"),
}
# A large epsilon makes an update follow its gradient's size, so that a wrongly scaled gradient shows in the weights.
RECIPE = {
    "objective": "orpo",
    "model_name_or_path": MODEL,
    "dataset_name": PAIRS,
    "device": "cpu",
    "precision": "fp32",
    "save_dtype": "fp32",
    "learning_rate": 3e-3,
    "adam_epsilon": 5e-3,
    "global_batch_size": 7,
    "max_steps": 3,
    "logging_steps": 1,
}


def command(name, layout="1x1", folder=BIN, **options):
    """An option that is None is left out."""
    data, tensor = map(int, layout.split("x"))
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", data * tensor] if data * tensor > 1 else []
    if data * tensor > 1:
        options.setdefault("tensor_parallel_size", tensor)
    if folder == BIN and options.get("device") == "cuda" and data * tensor > REAL_GPUS > 0:
        options.setdefault("collectives", "mpi")  # NCCL does not let ranks share a GPU.
    flags = [word for key, value in options.items() if value is not None for word in (f"--{key}", value)]
    return [str(word) for word in (*launcher, folder / "preftune", *name.split(), *flags)]


def execute(words, status=0, stdin="", **keywords):
    words = [str(word) for word in words]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, env=ENVIRONMENT, timeout=600, **keywords)
    assert done.returncode == status, done.stdout + done.stderr
    assert "more memory than was planned" not in done.stderr
    return done


def run(name, status=0, stdin="", **options):
    return execute(command(name, **options), status, stdin)


def train(output, **options):
    return run("train", output_dir=output, **RECIPE | options)


@contextmanager
def training(output, **options):
    """A job that has logged a step and is still running."""
    words, log = command("train", output_dir=output, **RECIPE | options), output / "metrics.jsonl"
    with subprocess.Popen(words, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as job:
        try:
            while not log.exists() or not log.read_text():
                assert job.poll() is None, job.stderr.read()
                time.sleep(0.02)
            yield job
        finally:
            job.terminate()


def evaluate(**options):
    return json.loads(run("eval", **RECIPE | options).stdout)


def merge(*words, status=0):
    return execute([BIN / "preftune-merge", *words], status)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_scripts(folder, bodies):
    """A shell script for each name, to stand in for that program."""
    for name, body in bodies.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)


def flip_a_byte(file):
    damaged = bytearray(file.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    file.write_bytes(damaged)


def snapshot(folder):
    """The bytes of every file in it, by path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checkpoints(output):
    """Their steps, in order."""
    return sorted(int(folder.name.split("-")[1]) for folder in output.glob("checkpoint-*"))


def steps_of(output):
    """The training lines of metrics.jsonl, without what depends on the machine."""
    measured = ("second", "mfu", "memory")
    rows = [row for row in read_lines(output / "metrics.jsonl") if "loss" in row]
    return [{key: value for key, value in row.items() if not any(word in key for word in measured)} for row in rows]


def copy_model(folder, family="llama", without=(), **config):
    """A copy of a tiny model, with some keys of its config.json replaced or left out."""
    shutil.copytree(MODELS / family, folder)
    config = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))
    return folder


def read_weights(folder):
    (file,) = folder.glob("*model.safetensors")
    raw = file.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    weights = {}
    for name, entry in json.loads(raw[8:start]).items():
        if name != "__metadata__":
            assert entry["dtype"] == "F32"
            weights[name] = array.array("f", raw[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]])
    return weights


def assert_same_weights(got, expected):
    """To rounding."""
    ours, theirs = read_weights(got), read_weights(expected)
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        assert math.dist(ours[name], values) / math.sqrt(len(values)) < 2e-7, name


def assert_same_run(got, expected, first_step=1):
    """Metrics and weights agree to rounding."""
    wanted = [row for row in steps_of(expected) if row["step"] >= first_step]
    assert [row.keys() for row in steps_of(got)] == [row.keys() for row in wanted] != []
    for ours, theirs in zip(steps_of(got), wanted, strict=True):
        for key, value in theirs.items():
            assert math.isclose(ours[key], value, rel_tol=1e-4, abs_tol=1e-4), (theirs["step"], key)
    assert_same_weights(got, expected)


def the_error(done):
    """The one message that a failed job printed."""
    lines = done.stderr.replace("\0", "").splitlines()  # Open MPI ends a notice of its own with a NUL.
    errors = [line for line in lines if line.startswith("error")]
    assert len(errors) == 1, done.stderr
    return errors[0]
