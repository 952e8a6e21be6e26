"""The short form of tools/fault-campaign, and proof that it notices a resume that goes wrong."""

import re
import sys

import pytest

from harness import BIN, ENVIRONMENT, ROOT, execute


def campaign(scratch, *words, programs=BIN, status=0):
    variables = [f"PATH={programs}:{ENVIRONMENT['PATH']}", f"TMPDIR={scratch}"]
    return execute(["env", *variables, sys.executable, ROOT / "tools/fault-campaign", *words], status).stdout


def test_a_run_that_is_killed_and_resumed_ends_as_an_unbroken_one(tmp_path_factory):
    report = campaign(tmp_path_factory.mktemp("k"), "--kills", 9, "--seed", 1, "--scenarios", "kto-lora")
    assert re.search(r"^kills +9 ", report, re.MULTILINE)
    assert re.search(r"^same bits [1-9].*\nrounding +[1-9].*\nfailed +0$", report, re.MULTILINE)


# Each is done to the trial's output after a job has finished, or to its checkpoints before one starts.
SABOTAGE = {
    "a weight": ("", "printf oops | dd of=$run/model.safetensors bs=1 seek=100000 conv=notrunc", "from the unbroken"),
    "a step twice": ("", "sed -i 3p $run/metrics.jsonl", "has the steps [1, 2, 3, 3, "),
    "other rows": ("", """sed -i '3s/"num_tokens":/&1/' $run/metrics.jsonl""", "step 3 has num_tokens"),
    "a new start": ("rm -rf $run/checkpoint-* $run/*.safetensors", "", "checkpoint-|did not go on"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "a weight")) for name in SABOTAGE]
)
def test_a_difference_fails_the_campaign(tmp_path, name):
    before, after, named = SABOTAGE[name]
    wrapper = tmp_path / "preftune"
    wrapper.write_text(
        f'#!/bin/sh\nrun=${{2%.yaml}}\ncase $run in */run) ;; *) exec {BIN}/preftune "$@" ;; esac\n'
        # A request to stop goes to the whole job, and the shell must live to pass on the status.
        f'trap : USR1\n{before}\n{BIN}/preftune "$@" || exit\n{after}\n'
    )
    wrapper.chmod(0o755)
    kills = 4 if before else 1
    report = campaign(
        tmp_path, "--kills", kills, "--seed", 3, "--scenarios", "dpo-bf16-8-bit", programs=tmp_path, status=1
    )
    assert any(words in report for words in named.split("|")), report
