"""A reward's code is part of a run's identity, however the command reaches it."""

import shutil
import venv

import pytest

from harness import the_error, train

RUN = {
    "objective": "grpo",
    "max_length": 32,
    "max_steps": 2,
    "resume_from_checkpoint": "auto",
    "num_generations": 2,
    "global_batch_size": 4,
    "max_completion_length": 2,
}


def test_a_finished_run_does_not_pass_for_one_with_an_edited_reward_script(tmp_path):
    script, output = tmp_path / "reward.sh", tmp_path / "run"
    options = RUN | {"reward_command": f"sh '{script}'"}
    script.write_text("while read -r x; do echo 1; done")
    train(output, **options)
    assert "already" in train(output, **options).stderr
    script.write_text("while read -r x; do echo 2; done")
    assert "the script of reward_command" in the_error(train(output, status=2, **options))


@pytest.mark.parametrize(
    "line",
    [
        "cd {0} && python3 judge.py",
        "cd '{0}'; python3 $PWD/judge.py; true",
        "(cd {0}; python3 -m judge 2>log.txt)",
        "{0}/judge",
        "sh -c 'python3 {0}/judge.py'",
        "PYTHONPATH=/nowhere:{0} python3 -m judge",
        "PYTHONPATH={0} python3 {0}/scripts/judge.py",
        "PATH={0}:$PATH judge",
        "sh {0}/judge.sh",
        "env -C {0} python3 -c 'import sys; import judge'",
        "python3 {0}/scripts/by_name.py",
        "python3 -u {0}/plain",
        "python3 {0}/scripts/link.py",
        "python3 {0}",
        'cd {0}; python3 "$(pwd)/judge.py"',
        "bash {0}/wrapper",
        ". {0}/setup.sh && python3 {0}/scripts/judge.py",
        "sh {0}/inside.sh judge.py",
        "python3 {0}/j*e.py",
        "python3 ${{UNSET_JUDGE:-{0}/judge.py}}",
        "cd {0}; python3 -m parts.relative",
        "python3 {0}/by_star.py",
        "python3 {0}/from_windows.py",
        "python3 {0}/a\\ link.py",
        "sh {0}/scripts/above.sh",
        "cd {0}; python3 -um judge",
        "bash -ec 'python3 {0}/judge.py'",
        "python3 {0}/scripts/by_pathlib.py",
        "python3 {0}/scripts/by_process.py",
        "FOLDER={0}; python3 $FOLDER/judge.py",
    ],
)
def test_an_edit_of_what_a_reward_script_imports_is_noticed_however_the_command_is_spelt(tmp_path, line):
    (tmp_path / "parts").mkdir()
    judge = "import sys\nfrom parts import (  # It's split.\n  worth,\n)\n"
    judge += "for line in sys.stdin: print(worth.VALUE, flush=True)\n"
    (tmp_path / "judge.py").write_text(judge)
    (tmp_path / "judge").write_text("#!/usr/bin/env python3\n" + judge)
    (tmp_path / "judge").chmod(0o755)
    (tmp_path / "judge.sh").write_text('# It\'s a wrapper.\nexec python3 "$(dirname "$0")/judge.py"\n')
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/judge.py").write_text(judge)
    (tmp_path / "setup.sh").write_text(f"export PYTHONPATH={tmp_path}\n")
    (tmp_path / "inside.sh").write_text(f'cd {tmp_path}\nexec python3 "$@"\n')
    here = "import subprocess, sys\nfrom pathlib import Path\nROOT = Path(__file__).parents[1]\n"
    (tmp_path / "scripts/by_process.py").write_text(here + "subprocess.run([sys.executable, ROOT / 'judge.py'])")
    (tmp_path / "scripts/by_pathlib.py").write_text(
        "import sys, pathlib\nsys.path.append(str(pathlib.Path(__file__).parents[1] / 'parts'))\n"
        "try: import worth\nfinally: pass\nfor line in sys.stdin: print(worth.VALUE, flush=True)"
    )
    (tmp_path / "a link.py").symlink_to("judge.py")
    (tmp_path / "scripts/above.sh").write_text('cd "$(dirname "$0")/.."\nexec python3 -m parts.main\n')
    (tmp_path / "parts/main.py").write_text(judge)
    (tmp_path / "from_windows.py").write_text("import judge\r\n", encoding="utf-8-sig")
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/__init__.py").write_text("__all__ = ['listed']")
    (tmp_path / "plugins/listed.py").write_text(judge)
    (tmp_path / "by_star.py").write_text("from plugins import *")
    (tmp_path / "parts/relative.py").write_text("import importlib\nimportlib.import_module('.main', __package__)")
    (tmp_path / "plain").write_text(judge)
    (tmp_path / "__main__.py").write_text(judge)
    (tmp_path / "scripts/link.py").symlink_to("../judge.py")
    (tmp_path / "wrapper").write_text('HERE=$(dirname "${BASH_SOURCE[0]}")\nexec python3 "$HERE/judge.py"\n')
    (tmp_path / "scripts/by_name.py").write_text(
        "import importlib, sys\nsys.path.append(sys.path[0] + '/..')\nimportlib.import_module('judge')\n"
    )
    (tmp_path / "parts/worth.py").write_text("VALUE = 1")
    options = RUN | {"reward_command": line.format(tmp_path)}
    train(tmp_path / "run", **options)
    (tmp_path / "unrelated.py").write_text("")
    assert "already" in train(tmp_path / "run", **options).stderr
    (tmp_path / "parts/worth.py").write_text("VALUE = -1")
    assert "the script of reward_command (worth.py)" in the_error(train(tmp_path / "run", status=2, **options))


@pytest.mark.parametrize("by_finder", [False, True])
@pytest.mark.parametrize("key", ["reward_funcs", "reward_command"])
def test_an_edit_of_an_editable_install_is_noticed(tmp_path, key, by_finder):
    venv.create(tmp_path / "env", symlinks=True)
    python, (site,) = tmp_path / "env/bin/python", (tmp_path / "env").glob("lib/python*/site-packages")
    package = tmp_path / "project/judges"
    package.mkdir(parents=True)
    if by_finder:
        finder = (
            f"import os, sys\nMAPPING = {{'judges': '{package}'}}\nsys.path += map(os.path.dirname, MAPPING.values())"
        )
        (site / "__editable___judges_finder.py").write_text(finder)
    (site / "judges.pth").write_text("import __editable___judges_finder" if by_finder else str(package.parent))
    (package / "__init__.py").write_text(
        "from .parts import VALUE\ndef worth(prompts, **_): return [VALUE] * len(prompts)"
    )
    (tmp_path / "judge.py").write_text("import judges, sys\nfor line in sys.stdin: print(judges.VALUE, flush=True)")
    ways = {
        "reward_funcs": {"reward_command": None, "reward_funcs": "judges.worth", "python": python},
        "reward_command": {"reward_command": f"{python} {tmp_path}/judge.py"},
    }
    for value, status in ((1, 0), (1, 0), (-10, 2)):
        (package / "parts.py").write_text(f"VALUE = {value}")
        done = train(tmp_path / "run", status=status, **RUN | ways[key])
    assert f"{key} (judges)" in the_error(done)


@pytest.mark.parametrize("setting", ["export PYTHONPATH=", "cd "])
def test_an_edit_of_a_reward_function_is_noticed_where_a_wrapper_of_python_finds_it(tmp_path, setting):
    (tmp_path / "python.sh").write_text(f'{setting}{tmp_path}\nexec python3 "$@"\n')
    options = RUN | {"reward_command": None, "reward_funcs": "mine.worth", "python": f"sh {tmp_path}/python.sh"}
    for value, status in ((1, 0), (-10, 2)):
        (tmp_path / "mine.py").write_text(f"def worth(completions, **_): return [{value}] * len(completions)")
        done = train(tmp_path / "run", status=status, **options)
    assert "the modules of reward_funcs" in the_error(done)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_an_edit_of_a_reward_script_that_make_runs_is_noticed(tmp_path):
    (tmp_path / "Makefile").write_text("reward:\n\t@sh judge.sh\n")
    for value, status in ((1, 0), (2, 2)):
        (tmp_path / "judge.sh").write_text(f"while read -r x; do echo {value}; done")
        done = train(tmp_path / "run", status=status, **RUN | {"reward_command": f"make -s -C {tmp_path}"})
    assert "the script of reward_command" in the_error(done)


@pytest.mark.parametrize("edited", ["judge.pl", "worth.pl", "launcher"])
def test_an_edit_of_a_reward_in_another_language_is_noticed_and_its_log_is_not(tmp_path, edited):
    (tmp_path / "judge.pl").write_text(
        'require "./worth.pl"; $| = 1; open(LOG, ">>", $ARGV[0]);\nwhile (<STDIN>) { print LOG; print "$worth\\n" }\n'
    )
    (tmp_path / "worth.pl").write_text("$worth = 1;\n")
    shutil.copy(shutil.which("env"), tmp_path / "launcher")
    options = RUN | {"reward_command": f"cd {tmp_path}; ./launcher perl judge.pl requests.txt"}
    train(tmp_path / "run", **options)
    assert "already" in train(tmp_path / "run", **options).stderr
    with (tmp_path / edited).open("a") as file:
        file.write("$worth = -1;\n")
    assert "the script of reward_command" in the_error(train(tmp_path / "run", status=2, **options))
