"""The manual is true: its commands run as they stand, and its links, paths, flags and lists are the project's.

A page's `sh` and `python` blocks run in order, in a folder that has inputs/ and jobs/. Every name on the hub is a tiny
model or a few rows, and the demo's rows are shortened. A block that cannot run here follows the line
`<!-- not run: REASON -->`, and only its flags and paths are checked.
"""

import functools
import json
import os
import re
import shutil
import subprocess

import pytest

from harness import (
    BIN,
    ENVIRONMENT,
    MODEL,
    PLAIN_TEMPLATE,
    ROOT,
    copy_model,
    execute,
    read_lines,
    read_weights,
    run,
    write_lines,
    write_scripts,
)
from manual import PAGES, anchors_of, blocks_of, links_of, prose_of, text_of
from mock_hub import NAME, Hub, contents

# These are about building and measuring, so all their blocks count as marked.
NEVER_RUN = {f"docs/{name}.md" for name in ("building", "cuda", "performance", "profiling", "reports", "scaling")}
# The job script is the real one. It runs at once, and on two ranks.
STAND_INS = {
    "sbatch": 'until [ -f "$1" ]; do shift; done; RANKS="-np 2" exec "$@"',
    "mpirun": f'exec {shutil.which("mpirun")} --oversubscribe $RANKS "$@"',
}
REPOSITORY_PATH = re.compile(r"(?<![\w/.$}-])(?:tools|jobs|inputs|src|tests|cuda|docs)/[\w./*-]*[\w*]")


def short_rows(name):
    rows = read_lines(ROOT / "inputs/demo" / name)
    return [
        {key: [turn | {"content": turn["content"][-8:]} for turn in turns] for key, turns in row.items()}
        for row in rows
    ]


class AnyName:
    """Sends a request for any repository to the hub of its kind."""

    def __init__(self, models, data):
        self.models, self.data = models, data

    def answer(self, request):
        is_data = "/datasets/" in request.path or request.path.removeprefix("/data/") in self.data.files
        request.path = re.sub(r"[^/]+/[^/]+(?=/revision/|/tree/|/resolve/)", NAME, request.path, count=1)
        (self.data if is_data else self.models).answer(request)


@pytest.fixture
def chat_model(tmp_path):
    folder = copy_model(tmp_path / "tiny")
    shutil.copy(PLAIN_TEMPLATE, folder / "chat_template.jinja")
    return folder


@pytest.fixture
def shell(tmp_path, monkeypatch, hub, chat_model):
    """Runs shell code as a reader would, in a fresh folder that is also the current one."""
    work, stand_ins = tmp_path / "work", tmp_path / "bin"
    shutil.copytree(ROOT / "inputs", work / "inputs")
    for name in ("train.jsonl", "held-out.jsonl"):
        write_lines(work / "inputs/demo" / name, short_rows(name))
    (work / "jobs").symlink_to(ROOT / "jobs")
    (work / "build").mkdir()
    (work / "build/env.sh").touch()
    stand_ins.mkdir()
    write_scripts(stand_ins, STAND_INS)

    data = Hub()
    data.api, data.prefix = "/api/datasets", "/datasets"
    rows = (work / "inputs/demo/held-out.jsonl").read_bytes()
    data.files = {f"data/{split}_prefs-00000-of-00001.jsonl": rows for split in ("train", "test")}
    hub.files = contents(chat_model)
    hub.site.hub = AnyName(hub, data)
    # The caller's tokens, proxies, GPUs and Slurm job must not reach the commands.
    kept = ("OMP", "UCX_", "LD_", "ASAN_", "UBSAN_")
    environment = {key: value for key, value in ENVIRONMENT.items() if key.startswith(kept)}
    environment |= {"PATH": f"{stand_ins}:{BIN}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    environment |= {"HF_ENDPOINT": hub.site.url, "CUDA_VISIBLE_DEVICES": ""}
    monkeypatch.chdir(work)

    def run_code(code):
        words = ["bash", "-euxo", "pipefail", "-c", code]
        done = subprocess.run(words, env=environment, input="", capture_output=True, errors="replace", timeout=600)
        assert done.returncode == 0, done.stderr

    yield run_code
    data.close()


def pages_with_commands():
    for page in sorted(set(PAGES) - NEVER_RUN):
        if any(not block.excuse for block in blocks_of(page, "sh", "python")):
            marks = [pytest.mark.peers] if blocks_of(page, "python") else []
            yield pytest.param(page, marks=[*marks, pytest.mark.slow] if page == "docs/results.md" else marks)


@pytest.mark.parametrize("page", list(pages_with_commands()))
def test_the_commands_run(page, shell, chat_model, tmp_path):
    variables = {}
    for excuse, language, code in blocks_of(page, "sh", "python"):
        if language == "sh" and not excuse:
            shell(code)
        elif not excuse:
            # transformers looks for a folder of the name before it asks the hub.
            shutil.copytree(chat_model, "HuggingFaceTB/SmolLM2-135M-Instruct", dirs_exist_ok=True)
            exec(code, variables)
    if page == "docs/checkpoint-format.md":
        merged = read_weights(tmp_path / "work/tuned-fp32")["model.embed_tokens.weight"]
        assert variables["embedding"].ravel().tolist() == merged.tolist()


@pytest.mark.parametrize("page", sorted(set(PAGES) - NEVER_RUN))
def test_only_a_tool_or_a_build_is_excused_from_running(page):
    assert not blocks_of(page, "bash", "shell", "console"), "a block of commands is fenced as sh"
    for block in blocks_of(page, "sh", "python"):
        assert not block.excuse or any(words[0].startswith(("tools/", "build/")) for words in block.commands()), block


@functools.cache
def flags_of(program, *command):
    if program.startswith("preftune"):
        return set(re.findall(r"--[\w-]+", execute([BIN / program, *command, "--help"]).stdout))
    # A tool is read and not asked, since some set up an environment first. Some pass preftune's flags on.
    sources = [ROOT / program, *(ROOT / "tools/lib").glob("*/*.py")]
    return set(re.findall(r"--[\w-]+", "".join(path.read_text() for path in sources))) | flags_of("preftune", "train")


@pytest.mark.parametrize("page", PAGES)
def test_every_flag_is_one_that_its_program_has(page):
    for block in blocks_of(page, "sh", "bash"):
        for words in block.commands():
            ours = [i for i, word in enumerate(words) if re.fullmatch(r"preftune(-merge)?|tools/[\w-]+", word)]
            if ours:
                program, *rest = words[ours[0] :]
                known = flags_of(program, *rest[: program == "preftune"]) | {"--help", "--version"}
                assert {word.split("=")[0] for word in rest if re.fullmatch(r"--[\w-]+(=.*)?", word)} <= known, words


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    for file, anchor in links_of(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors_of(file), (file, anchor)
    code = re.findall(r"`([^`\n]+)`", prose_of(page)) + [block.code for block in blocks_of(page, "sh", "bash")]
    assert [path for path in REPOSITORY_PATH.findall("\n".join(code)) if not any(ROOT.glob(path))] == []


def test_the_readme_links_to_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {file for file, _ in links_of("README.md")}


def test_the_code_that_is_quoted_is_the_sources():
    sources = "".join(path.read_text() for path in ROOT.glob("src/**/*.cpp"))
    quotations = [block.code for block in blocks_of("docs/extending.md", "cpp")]
    assert quotations and [code for code in quotations if code not in sources] == []


def test_every_family_and_loss_is_described(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "unheard_of"}))
    plan = {"status": 2, "ranks": 1, "gpu": "A40"}
    refusals = {
        "docs/models.md": [run("plan", objective="sft", model_name_or_path=tmp_path, **plan)],
        "docs/objectives.md": [
            run("plan", objective=name, loss_type="unheard_of", model_name_or_path=MODEL, **plan)
            for name in ("dpo", "cpo", "grpo")
        ],
    }
    for page, refused in refusals.items():
        for done in refused:
            names = re.search(r"\w+(, \w+){3,}", done.stderr)[0].split(", ")
            assert [name for name in names if f"`{name}`" not in text_of(page)] == []
